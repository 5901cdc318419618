//! This host: its names, addresses, subnets and routes, and what a pod is told of its cluster.

use std::io;
use std::net::IpAddr;

use super::cni;
use crate::node::facts::{Fact, Facts};
use crate::node::files::Files;
use crate::route::Provenance;
use crate::sys::{self, interfaces};

const API_VARIABLE: &str = "KUBERNETES_SERVICE_HOST";

pub fn interfaces() -> io::Result<Facts> {
    let addresses = interfaces::addresses()?;
    let in_pod = if std::env::var_os(API_VARIABLE).is_some() { &addresses[..] } else { &[] };
    let mut facts = cni::facts(interfaces::routes(|route| cni::leads_to_pods(route, in_pod))?);
    for interfaces::Address { net, link } in addresses {
        // These are built in. Leaving them out spares a new table for each pod that starts.
        if net.addr().is_loopback()
            || matches!(net.addr(), IpAddr::V6(a) if a.is_unicast_link_local())
        {
            continue;
        }
        // An unused `docker0` often overlaps corporate ranges, and a VPN's subnet is one.
        let attached =
            link.is_segment && link.has_carrier && net.prefix_len() < net.max_prefix_len();
        // Not `Facts::add`, which would search: kube-proxy's IPVS mode adds every Service's address.
        let known = facts.0.entry(Provenance::Interface((*link.name).into())).or_default();
        known.push(Fact::Host(crate::target::Host::Ip(net.addr())));
        known.extend(attached.then(|| Fact::Subnet(net.trunc())).filter(|it| !known.contains(it)));
    }
    Ok(facts)
}

/// The host's name, and its longer forms in `/etc/hosts`.
pub fn names(files: &mut Files) -> Facts {
    let mut facts = Facts::default();
    // The kernel announces no new name, but whoever sets one writes this file too.
    files.exists("/etc/hostname");
    let name = sys::hostname().to_ascii_lowercase();
    let short = name.split('.').next().unwrap_or(&name);
    if short == "localhost" {
        return facts;
    }
    facts.add(&Provenance::HostName, Fact::host(&name));
    let hosts = files.text("/etc/hosts").unwrap_or_default();
    for line in hosts.lines().filter_map(|line| line.split('#').next()) {
        let names = || line.split_whitespace().skip(1).map(str::to_ascii_lowercase);
        if names().any(|other| other == name) {
            let longer = names().filter(|other| other.split('.').next() == Some(short));
            let longer = longer.filter(|other| *other != name).flat_map(|it| Fact::host(&it));
            facts.add(&Provenance::HostAlias, longer);
        }
    }
    facts
}

/// `None` outside a pod.
pub fn pod(files: &mut Files) -> Option<Facts> {
    let mut facts = Facts::default();
    let api = std::env::var(API_VARIABLE).ok()?;
    facts.add(&Provenance::Other(API_VARIABLE.into()), Fact::host(&api));
    let resolver = files.text("/etc/resolv.conf").unwrap_or_default();
    let words = |key| {
        resolver.lines().filter_map(move |it| it.strip_prefix(key)).flat_map(str::split_whitespace)
    };
    let from = |key| Provenance::setting(key, "/etc/resolv.conf".as_ref());
    // With the node's own file, as under `dnsPolicy: Default`, there is no such domain.
    for domain in words("search").filter_map(|it| it.strip_prefix("svc.")) {
        facts.add(&from("search"), Fact::domain(domain));
        let servers = words("nameserver").flat_map(str::parse);
        facts.add(&from("nameserver"), servers.map(Fact::Host));
    }
    Some(facts)
}
