//! The kubelet's configuration: all that a worker's disk says of its API server and its Services.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use ipnet::IpNet;
use serde::Deserialize;

use super::facts::{Fact, Facts, Setting};
use super::files::Files;
use super::flags;
use super::kubeconfig::Kubeconfig;
use super::service::Service;
use crate::route::Provenance;
use crate::target::Host;

pub const SERVICE: &str = "kubelet";
/// Those of kubeadm, and then that of EKS, AKS and GKE.
const KUBECONFIGS: [&str; 3] = [
    "/etc/kubernetes/kubelet.conf",
    "/etc/kubernetes/bootstrap-kubelet.conf",
    "/var/lib/kubelet/kubeconfig",
];
const DNS: &str = "clusterDNS";

#[derive(Default, Deserialize)]
struct Configuration {
    #[serde(rename = "clusterDomain")]
    domain: Option<String>,
    #[serde(rename = "clusterDNS")]
    dns: Option<Vec<String>>,
}

pub fn read(files: &mut Files, file: &Path, facts: &mut Facts) {
    let Configuration { domain, dns } = files.yaml(file).unwrap_or_default();
    if let Some(list) = &domain {
        facts.add_setting(files, Setting { key: "clusterDomain", list, file }, Fact::domain);
    }
    for list in dns.iter().flatten() {
        facts.add_setting(files, Setting { key: DNS, list, file }, Fact::host);
    }
}

/// The API servers that the kubelet dials. A script may hide its flags, so the usual files count too.
pub fn api_servers(service: &Service, files: &mut Files) -> Vec<Host> {
    let flags = service.commands().flat_map(|command| flags::parse(command));
    let given = flags.filter(|(name, _)| ["kubeconfig", "bootstrap-kubeconfig"].contains(name));
    servers_in(files, given.map(|(_, path)| path).chain(KUBECONFIGS).map(PathBuf::from))
}

/// A kubeconfig with a `proxy-url` pays no heed to the variables, and so does not count.
pub fn servers_in(files: &mut Files, kubeconfigs: impl IntoIterator<Item = PathBuf>) -> Vec<Host> {
    let read = kubeconfigs.into_iter().filter_map(|path| Kubeconfig::read(files, &path));
    read.filter(|it| !it.server.proxied).map(|it| it.server.target.host).collect()
}

/// The distribution's default range for Services, unless `facts` name another or put the DNS
/// Service of its family outside it.
pub fn default_services(facts: &Facts, default: &str) -> Option<Fact> {
    let named = facts.iter().any(|fact| matches!(fact, Fact::Services(_)));
    let holds = !named && dns_lies_in(facts, default) != Some(false);
    Fact::services(default).ok().filter(|_| holds)
}

/// `None` if no DNS address has the family of `network`. A link-local one is a cache on the node,
/// and says nothing.
pub fn dns_lies_in(facts: &Facts, network: &str) -> Option<bool> {
    let network: IpNet = network.parse().ok()?;
    let servers = facts
        .0
        .iter()
        .filter(|(from, _)| matches!(from, Provenance::Setting { key, .. } if **key == *DNS));
    let verdicts = servers.flat_map(|(_, servers)| servers).filter_map(|server| match server {
        Fact::Host(Host::Ip(IpAddr::V4(ip))) if ip.is_link_local() => None,
        Fact::Host(Host::Ip(IpAddr::V6(ip))) if ip.is_unicast_link_local() => None,
        Fact::Host(Host::Ip(ip)) if ip.is_ipv4() == network.addr().is_ipv4() => {
            Some(network.contains(ip))
        }
        _ => None,
    });
    verdicts.max()
}
