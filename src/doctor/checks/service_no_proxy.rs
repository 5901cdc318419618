//! `service.no-proxy`: which of the cluster's nodes, networks and domains a `NO_PROXY` misses.

use std::collections::BTreeMap;

use ipnet::IpNet;

use crate::discover::Learned;
use crate::doctor::advice;
use crate::doctor::finding::{Check, Finding, Severity};
use crate::doctor::own_listeners::OwnListeners;
use crate::node::go_proxy::NoProxy;
use crate::node::inventory::Inventory;
use crate::node::network::default_interface;
use crate::node::program::{Program, ProgramKind};
use crate::route::{Hosts, Origin, Pattern, Provenance, Rule};
use crate::target::{Host, Name};
use crate::text::listed;

/// All that must not reach a corporate proxy, and where each was learned.
pub struct ClusterMembers<'a> {
    members: BTreeMap<Pattern, String>,
    /// This host's subnets. One is suggested in place of an address in it, which a boot may change.
    subnets: Vec<IpNet>,
    learned: &'a Learned,
}

impl<'a> ClusterMembers<'a> {
    pub fn new(learned: &'a Learned, node: &mut Inventory) -> Self {
        let is_node = !node.installations.is_empty()
            || node.programs.iter().any(|program| program.kind == ProgramKind::Kubernetes);
        // Kubernetes takes the default route's address for the node's, unless it is told one.
        let is_told = node.installations.iter().any(|it| it.settings.last("node-ip").is_some());
        let uplink = default_interface(&mut node.files)
            .filter(|_| is_node && !is_told && learned.nodes.is_empty());
        let is_uplink = |interface: &str| Some(interface) == uplink.as_deref();

        let mut cluster = Self { members: BTreeMap::new(), subnets: Vec::new(), learned };
        for Rule { pattern, origin, .. } in learned.rules.iter().map(AsRef::as_ref) {
            let is_member = match (origin, &pattern.hosts) {
                (Origin::Attached(_), Hosts::Net(subnet)) => {
                    cluster.subnets.push(*subnet);
                    false
                }
                (Origin::Discovered(source), hosts) => match &**source {
                    Provenance::Interface(interface) => {
                        is_uplink(interface) && matches!(hosts, Hosts::Net(IpNet::V4(_)))
                    }
                    Provenance::HostName | Provenance::HostAlias => false,
                    _ => true,
                },
                _ => false,
            };
            if is_member {
                cluster.members.entry(pattern.clone()).or_insert_with(|| origin.to_string());
            }
        }
        if is_node && !learned.rules.is_empty() {
            let has_domain = cluster.members.keys().any(|it| matches!(it.hosts, Hosts::Domain(_)));
            let usual = ["svc", "cluster.local"].into_iter().take(if has_domain { 1 } else { 2 });
            for domain in usual.flat_map(str::parse) {
                cluster.members.insert(Hosts::Domain(domain).into(), "Services".into());
            }
        }
        cluster
    }

    pub fn examine(&self, program: &Program, firsthop: &OwnListeners) -> Option<Finding> {
        let (name, variable) = (program.name(), program.proxies().next()?);
        let proxy = variable.url().filter(|_| !self.members.is_empty())?;
        let missed = self.missed_by(&program.no_proxy());
        if missed.is_empty() {
            let message = format!("NO_PROXY of {name} covers all that is known of the cluster");
            return Some(Check::ServiceNoProxy.ok(message));
        } else if firsthop.serves(&proxy) {
            let message = format!("firsthop sends direct what NO_PROXY of {name} misses");
            return Some(Check::ServiceNoProxy.ok(message));
        }

        let is_dialled = |pattern: &Pattern| match &pattern.hosts {
            Hosts::Net(_) => pattern.port.is_none(),
            Hosts::Exact(_) if pattern.port.is_none() => true,
            Hosts::Exact(node) => program.dials_names || !self.learned.nodes.contains_key(node),
            _ => false,
        };
        let breaks =
            program.kind != ProgramKind::Runtime && missed.iter().any(|(it, _)| is_dialled(it));
        let shown = missed.iter().map(|(it, origin)| format!("{} ({origin})", entry(&it.hosts)));
        let has_names = missed.iter().any(|(it, _)| matches!(it.hosts, Hosts::Exact(_)));
        let remark = if has_names { "; a CIDR never matches a name" } else { "" };
        let mut entries: Vec<_> = missed.iter().map(|(it, _)| self.widened(&it.hosts)).collect();
        entries.dedup();
        let fix = advice::exempt(program, variable, &entries.join(","));
        Some(Check::ServiceNoProxy.found(
            if breaks { Severity::Error } else { Severity::Warning },
            format_args!(
                "NO_PROXY of {name} misses {}, which {name} sends to {proxy}{remark}",
                listed(shown)
            ),
            fix,
        ))
    }

    /// The members that `list` misses, without those that a wider one among them includes.
    fn missed_by(&self, list: &NoProxy) -> Vec<(&Pattern, &String)> {
        let is_covered = |pattern: &Pattern| match &pattern.hosts {
            Hosts::Exact(_) | Hosts::Net(_) => list.includes(pattern),
            Hosts::Domain(domain) => service_in(domain).is_none_or(|it| list.covers(&it, None)),
            _ => true,
        };
        let mut missed: Vec<_> = self.members.iter().filter(|(it, _)| !is_covered(it)).collect();
        // The map's order puts a network right before those inside it.
        missed.dedup_by(|(later, _), (kept, _)| match (&kept.hosts, &later.hosts) {
            (Hosts::Net(wide), Hosts::Net(narrow)) => wide.contains(narrow),
            (kept, later) => kept == later,
        });
        missed
    }

    /// The entry to suggest for `hosts`.
    fn widened(&self, hosts: &Hosts) -> String {
        let holds = |subnet: &&IpNet| matches!(hosts, Hosts::Net(net) if subnet.contains(net));
        self.subnets.iter().find(holds).map_or_else(|| entry(hosts), ToString::to_string)
    }
}

/// A name such as a Service in `domain` has.
fn service_in(domain: &Name) -> Option<Host> {
    let infix = if domain.as_str() == "svc" { "" } else { "svc." };
    format!("any.namespace.{infix}{domain}").parse().ok()
}

fn entry(hosts: &Hosts) -> String {
    match hosts {
        Hosts::Domain(domain) => format!(".{domain}"),
        hosts => Pattern::from(hosts.clone()).to_string(),
    }
}
