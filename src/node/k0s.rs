//! k0s: a controller's `k0s.yaml`, and the configuration that a worker writes for its kubelet.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::facts::{Fact, Reader, Setting};
use super::files::Files;
use super::reading::{KubeconfigPath, Reading};
use super::service::{Manager, Service};
use super::{flags, kubelet};
use crate::route::Provenance;
use crate::target::Host;

pub const NAME: &str = "k0s";
pub const SERVICES: [&str; 2] = [CONTROLLER, "k0sworker"];
pub const CONTROLLER: &str = "k0scontroller";
const DEFAULT_PODS: &str = "10.244.0.0/16";
const DEFAULT_SERVICES: &str = "10.96.0.0/12";

#[derive(Default, Deserialize)]
#[serde(default)]
struct ClusterConfig {
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    api: Api,
    network: Network,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Api {
    address: String,
    external_address: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Network {
    #[serde(rename = "podCIDR")]
    pods: String,
    #[serde(rename = "serviceCIDR")]
    services: String,
    cluster_domain: String,
    dual_stack: DualStack,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct DualStack {
    enabled: bool,
    #[serde(rename = "IPv6podCIDR")]
    pods: String,
    #[serde(rename = "IPv6serviceCIDR")]
    services: String,
}

pub fn read(files: &mut Files) -> Reading {
    let mut reading = Reading::default();
    let services = Manager::ALL.map(|it| it.services(files, |name| SERVICES.contains(&name)));
    for service in services.iter().flatten() {
        let is_controller = service.name == CONTROLLER;
        if is_controller {
            read_config(
                files,
                &path_of(service, &["config", "c"], "/etc/k0s/k0s.yaml"),
                &mut reading,
            );
            let path = data_dir(service).join("pki/admin.conf");
            reading.kubeconfigs.push(KubeconfigPath { path, lists_nodes: true });
        } else {
            kubelet::read(files, Path::new("/run/k0s/kubelet/config.yaml"), &mut reading.facts);
            let path = data_dir(service).join("kubelet.conf");
            reading.kubeconfigs.push(KubeconfigPath { path, lists_nodes: false });
        }
        let assumed = if is_controller { &mut reading.defaults } else { &mut reading.guesses };
        if !reading.facts.iter().any(|fact| matches!(fact, Fact::Pods(_))) {
            assumed.add(&Provenance::default_of(NAME, "podCIDR"), Fact::pods(DEFAULT_PODS));
        }
        let services = kubelet::default_services(&reading.facts, DEFAULT_SERVICES);
        assumed.add(&Provenance::default_of(NAME, "serviceCIDR"), services);
    }
    reading
}

/// A controller's kubelet dials its own host, which would make each controller's list another.
pub fn api_servers(service: &Service, files: &mut Files) -> Vec<Host> {
    let kubeconfigs =
        ["kubelet.conf", "kubelet-bootstrap.conf"].map(|it| data_dir(service).join(it));
    if service.name == CONTROLLER { Vec::new() } else { kubelet::servers_in(files, kubeconfigs) }
}

fn read_config(files: &mut Files, file: &Path, reading: &mut Reading) {
    let Spec { api, network } = files.yaml::<ClusterConfig>(file).unwrap_or_default().spec;
    let ipv6 = Some(network.dual_stack).filter(|it| it.enabled).unwrap_or_default();
    for (key, list, read) in [
        ("address", &api.address, Fact::host as Reader),
        ("externalAddress", &api.external_address, Fact::host),
        ("podCIDR", &network.pods, Fact::pods),
        ("serviceCIDR", &network.services, Fact::services),
        ("clusterDomain", &network.cluster_domain, Fact::domain),
    ] {
        reading.facts.add_setting(files, Setting { key, list, file }, read);
    }
    // These add to the networks above, and so must not displace their defaults.
    for (key, list, read) in [
        ("IPv6podCIDR", &ipv6.pods, Fact::pods as Reader),
        ("IPv6serviceCIDR", &ipv6.services, Fact::services),
    ] {
        reading.defaults.add_setting(files, Setting { key, list, file }, read);
    }
}

fn data_dir(service: &Service) -> PathBuf {
    path_of(service, &["data-dir"], "/var/lib/k0s")
}

/// The value of the flag with one of these `names`.
fn path_of(service: &Service, names: &[&str], default: &str) -> PathBuf {
    let given = flags::parse(&service.command).into_iter().rfind(|(name, _)| names.contains(name));
    given.map_or(default, |(_, value)| value).into()
}
