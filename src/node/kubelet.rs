//! The kubelet's configuration: all that a worker's disk says of the cluster's Services.

use std::net::IpAddr;
use std::path::Path;

use ipnet::IpNet;
use serde::Deserialize;

use super::facts::{Fact, Facts, Setting};
use super::files::Files;
use crate::route::Provenance;
use crate::target::Host;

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
