//! kubeadm: the static pods of a control-plane node, and the cluster's own configuration.

use std::path::Path;

use serde::Deserialize;

use super::facts::{self, Fact, Reader, Setting};
use super::files::{self, Files};
use super::reading::{KubeconfigPath, Reading};
use super::{flags, kubelet, static_pod};
use crate::route::Provenance;

pub const NAME: &str = "kubeadm";

/// The kubelet's own credentials may read `kubeadm-config`, but not list Nodes.
const KUBELET_KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";
const KUBECONFIGS: [&str; 3] =
    ["/etc/kubernetes/admin.conf", "/etc/kubernetes/controller-manager.conf", KUBELET_KUBECONFIG];
const MANIFESTS: [&str; 2] = [static_pod::API_SERVER, static_pod::CONTROLLER_MANAGER];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClusterConfiguration {
    control_plane_endpoint: String,
    networking: Networking,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Networking {
    pod_subnet: String,
    service_subnet: String,
    dns_domain: String,
}

pub fn read(files: &mut Files) -> Reading {
    let mut reading = Reading::default();
    if !MANIFESTS.iter().chain(&KUBECONFIGS).any(|path| files.exists(path)) {
        return reading;
    }
    for file in MANIFESTS.map(Path::new) {
        for container in static_pod::containers(files, file) {
            for (key, value) in flags::parse(&container.words()) {
                let (list, read): (_, Reader) = match key {
                    "cluster-cidr" => (value, Fact::pods),
                    "service-cluster-ip-range" => (value, Fact::services),
                    "advertise-address" | "etcd-servers" => (value, Fact::host),
                    "service-account-issuer" => (issuer_domain(value), Fact::domain),
                    _ => continue,
                };
                reading.facts.add_setting(files, Setting { key, list, file }, read);
            }
        }
    }
    kubelet::read(files, Path::new("/var/lib/kubelet/config.yaml"), &mut reading.facts);
    let services = kubelet::default_services(&reading.facts, "10.96.0.0/12");
    reading.guesses.add(&Provenance::default_of(NAME, "serviceSubnet"), services);
    for path in KUBECONFIGS {
        let lists_nodes = path != KUBELET_KUBECONFIG;
        reading.kubeconfigs.push(KubeconfigPath { path: path.into(), lists_nodes });
    }
    reading
}

/// What the `ClusterConfiguration` in the `kubeadm-config` ConfigMap says.
pub fn cluster_facts(yaml: &str) -> Result<Vec<Fact>, String> {
    let ClusterConfiguration { control_plane_endpoint, networking } = files::parse_yaml(yaml)?;
    let mut found = Vec::new();
    for (key, list, read) in [
        ("controlPlaneEndpoint", &control_plane_endpoint, Fact::host as Reader),
        ("podSubnet", &networking.pod_subnet, Fact::pods),
        ("serviceSubnet", &networking.service_subnet, Fact::services),
        ("dnsDomain", &networking.dns_domain, Fact::domain),
    ] {
        for value in facts::values(list) {
            found.push(read(value).map_err(|expected| format!("{key} is not {expected}"))?);
        }
    }
    Ok(found)
}

/// Empty for any issuer but kubeadm's own, which may well be public.
fn issuer_domain(issuer: &str) -> &str {
    let authority = crate::target::UrlParts::of(issuer).authority;
    authority
        .split(':')
        .next()
        .and_then(|it| it.strip_prefix("kubernetes.default.svc."))
        .unwrap_or("")
}
