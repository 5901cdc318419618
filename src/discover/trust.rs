//! Turns facts into rules, as far as they deserve it: a Node's owner chooses its name and addresses.
//!
//! So only a Node's `InternalIP` and pod CIDRs go direct on any port. Its names and `ExternalIP`
//! count on the kubelet's ports alone. From any source, a prefix shorter than /8 (/32 in IPv6), a
//! kubelet port below 1024 and a domain that is a public suffix are ignored with a warning.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::learned::Learned;
use crate::net::dns::is_listed_suffix;
use crate::node::facts::Fact;
use crate::route::{Action, Hosts, Origin, Pattern, Provenance, Rule};
use crate::target::Host;

pub const KUBELET_PORT: u16 = 10250;

/// Gives what follows from each origin's facts, and a warning for each fact that it refuses.
///
/// Rules that `before` has are shared with it: both are in use for a while, and may be many.
pub fn judge<'a>(
    origins: impl Iterator<Item = (&'a Provenance, &'a Vec<Fact>)>,
    before: &Learned,
) -> (Learned, Vec<String>) {
    let mut learned = Learned { kubelet_ports: vec![KUBELET_PORT], ..Learned::default() };
    learned.rules.reserve(before.rules.len() + 64);
    learned.nodes.reserve(before.nodes.len());
    let earlier: HashMap<_, _> = (before.rules.chunk_by(|a, b| a.origin == b.origin))
        .filter_map(|rules| match &rules[0].origin {
            Origin::Discovered(origin) => Some((&**origin, rules)),
            _ => None,
        })
        .collect();
    let mut warnings = Vec::new();
    for (origin, facts) in origins {
        let mut trusted = Vec::with_capacity(facts.len());
        for fact in facts {
            match objection(fact) {
                Some(objection) => warnings.push(format!("{origin}: ignoring {objection}")),
                None => trusted.push(fact),
            }
        }
        let first = learned.rules.len();
        learn(&mut learned, origin, &trusted);
        let new = &mut learned.rules[first..];
        if let Some(same) = earlier.get(origin).filter(|&&old| old == new) {
            new.clone_from_slice(same);
        }
    }
    learned.kubelet_ports.sort_unstable();
    learned.pod_networks = IpNet::aggregate(&learned.pod_networks);
    (learned, warnings)
}

pub(super) fn objection(fact: &Fact) -> Option<String> {
    match fact {
        Fact::Pods(net) | Fact::Services(net) | Fact::Subnet(net)
            if net.prefix_len() < if net.addr().is_ipv4() { 8 } else { 32 } =>
        {
            Some(format!("{net}, which would send much of the internet direct"))
        }
        Fact::Domain(name) if is_listed_suffix(name.as_str()) => {
            Some(format!("the domain {name}, which is a public suffix"))
        }
        // With port 443, a Node named after a registry would capture its pulls.
        Fact::KubeletPort(port @ ..1024) => {
            Some(format!("the kubelet port {port}, which belongs to another service"))
        }
        _ => None,
    }
}

fn learn(learned: &mut Learned, provenance: &Provenance, facts: &[&Fact]) {
    let own_port = facts.iter().find_map(|fact| match fact {
        Fact::KubeletPort(port) if *port != KUBELET_PORT => Some(*port),
        _ => None,
    });
    learned.kubelet_ports.extend(own_port.filter(|port| !learned.kubelet_ports.contains(port)));
    let kubelet = [Some(KUBELET_PORT), own_port];
    let kubelet = &kubelet[..1 + usize::from(own_port.is_some())];
    let any: &[_] = &[None];

    let discovered = Origin::Discovered(provenance.clone().into());
    for &fact in facts {
        let (hosts, ports) = match fact {
            Fact::Host(Host::Ip(ip)) | Fact::InternalIp(ip) if is_this_host(*ip) => continue,
            Fact::ProxiedServer(Host::Ip(ip)) if is_this_host(*ip) => continue,
            Fact::Host(host) | Fact::ProxiedServer(host) => (host.clone().into(), any),
            Fact::Domain(name) => (Hosts::Domain(name.clone()), any),
            Fact::Pods(net) | Fact::Services(net) | Fact::Subnet(net) => {
                (Hosts::Net(net.trunc()), any)
            }
            Fact::InternalIp(ip) => (Hosts::Net((*ip).into()), any),
            Fact::ExternalIp(ip) => (Hosts::Net((*ip).into()), kubelet),
            Fact::NodeName(name) => (Hosts::Exact(name.clone()), kubelet),
            Fact::KubeletPort(_) => continue,
        };
        let origin = match (fact, provenance) {
            (Fact::Subnet(_), Provenance::Interface(name)) => Origin::Attached((**name).into()),
            (Fact::Subnet(_), other) => Origin::Attached(other.to_string().into()),
            _ => discovered.clone(),
        };
        // Between rules for the same host, the one that sends it upstream wins.
        let action =
            if matches!(fact, Fact::ProxiedServer(_)) { Action::Upstream } else { Action::Direct };
        learned.rules.extend(ports.iter().map(|&port| {
            let pattern = Pattern { hosts: hosts.clone(), port };
            Arc::new(Rule { pattern, action, origin: origin.clone() })
        }));
        match fact {
            Fact::Pods(net) => learned.pod_networks.push(*net),
            Fact::NodeName(name) => {
                let addresses = node_addresses(facts);
                // Any Node can list another's name among its addresses, but only one can bear it.
                let bears_it =
                    matches!(provenance, Provenance::Node(own) if **own == *name.as_str());
                if !addresses.is_empty() && (bears_it || !learned.nodes.contains_key(name)) {
                    learned.nodes.insert(name.clone(), addresses);
                }
            }
            _ => {}
        }
    }
}

/// A Node's internal addresses, and then its external ones.
fn node_addresses(facts: &[&Fact]) -> Vec<IpAddr> {
    let internal = facts.iter().filter_map(|fact| match fact {
        Fact::InternalIp(ip) => Some(*ip),
        _ => None,
    });
    let external = facts.iter().filter_map(|fact| match fact {
        Fact::ExternalIp(ip) => Some(*ip),
        _ => None,
    });
    internal.chain(external).collect()
}

/// These have built-in rules, which are the user's to take back.
fn is_this_host(address: IpAddr) -> bool {
    address.is_loopback() || address.is_unspecified()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::target::Name;

    fn rules(facts: &str) -> (Vec<String>, usize) {
        let facts: Vec<Fact> = serde_json::from_str(facts).unwrap();
        let (learned, warnings) =
            judge([(&"test".into(), &facts)].into_iter(), &Learned::default());
        (learned.rules.iter().map(|rule| rule.pattern.to_string()).collect(), warnings.len())
    }

    #[test]
    fn mapped_addresses_count_as_ipv4() {
        let (rules, warnings) = rules(
            r#"[{"internal_ip":"::ffff:10.0.0.1"},{"external_ip":"::ffff:10.0.0.2"},
                {"pods":"::ffff:10.42.0.0/112"},{"services":"::ffff:0.0.0.0/96"}]"#,
        );
        assert_eq!((&*rules.join(" "), warnings), ("10.0.0.1 10.0.0.2:10250 10.42.0.0/16", 1));
        assert_eq!(Fact::pods("::ffff:10.42.0.0/112"), Fact::pods("10.42.0.0/16"));
    }

    #[test]
    fn names_and_external_addresses_count_only_on_the_kubelets_ports() {
        let (rules, _) = rules(
            r#"[{"node_name":"n.example"},{"internal_ip":"10.0.0.1"},{"external_ip":"192.0.2.1"},
                {"pods":"10.42.1.0/24"},{"kubelet_port":20250}]"#,
        );
        assert_eq!(
            rules.join(" "),
            "n.example:10250 n.example:20250 10.0.0.1 192.0.2.1:10250 192.0.2.1:20250 10.42.1.0/24"
        );
    }

    #[test]
    fn a_name_leads_to_the_node_that_bears_it() {
        let nodes: std::collections::BTreeMap<Provenance, Vec<Fact>> = serde_json::from_str(
            r#"{"Node a": [{"node_name":"a"},{"node_name":"m"},{"internal_ip":"10.0.0.1"}],
                "Node m": [{"node_name":"m"},{"internal_ip":"10.0.0.2"}],
                "Node z": [{"node_name":"z"},{"node_name":"m"},{"internal_ip":"10.0.0.3"}]}"#,
        )
        .unwrap();
        let (learned, _) = judge(nodes.iter(), &Learned::default());
        assert_eq!(learned.nodes[&"m".parse::<Name>().unwrap()], [IpAddr::from([10, 0, 0, 2])]);
    }

    #[test]
    fn what_would_swallow_the_internet_is_refused_with_a_warning() {
        let (kept, warnings) = rules(
            r#"[{"pods":"0.0.0.0/0"},{"services":"8.0.0.0/7"},{"subnet":"2000::/31"},
                {"domain":"com"},{"domain":"io"},{"domain":"co.uk"},{"kubelet_port":443},
                {"pods":"10.0.0.0/8"},{"pods":"fd00::/32"},{"domain":"k8s"},{"domain":"corp.uk"},
                {"domain":"home.arpa"},{"node_name":"registry.example"}]"#,
        );
        assert_eq!(
            kept.join(" "),
            "10.0.0.0/8 fd00::/32 k8s corp.uk home.arpa registry.example:10250"
        );
        assert_eq!(warnings, 7);
    }
}
