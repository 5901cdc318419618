//! `cluster.*`: whether the cluster is known, and settings of k3s and RKE2 that do not do what
//! their author meant.

use std::collections::BTreeSet;

use futures_util::future::join_all;

use super::daemon::lagging;
use crate::discover::SourceStatus;
use crate::doctor::finding::{Check, Finding};
use crate::gateway::{Destination, Gateway};
use crate::node::inventory::Inventory;
use crate::node::program::first_word;
use crate::node::rancher::{Installation, Role, SERVER_ONLY};
use crate::node::registries;
use crate::route::Action;
use crate::text::listed;

pub fn discovery(sources: &[SourceStatus]) -> Option<Finding> {
    sources.first()?;
    Some(match lagging(sources) {
        None => {
            let names = listed(sources.iter().map(|it| &it.source));
            Check::ClusterDiscovery.ok(format_args!("learned the cluster from {names}"))
        }
        Some(lagging) => Check::ClusterDiscovery.warning(
            format_args!("part of the cluster may be unknown to these checks: {lagging}"),
            "run doctor as root while the API is up, or give it a --kubeconfig that may list Nodes",
        ),
    })
}

/// Flags that the program never sees, or that belong on a server.
pub fn flags(installation: &Installation) -> Vec<Finding> {
    let (name, settings) = (installation.distribution.name(), &installation.settings);
    let mut findings = Vec::new();
    for setting in settings.swallowed() {
        // Any other value may be the cluster's token.
        let value =
            if SERVER_ONLY.contains(&setting.key) { first_word(setting.list) } else { "VALUE" };
        let (key, file) = (setting.key, setting.file.display());
        findings.push(Check::ClusterQuotedFlag.error(
            format_args!(
                "{name} never sees --{key}: it is quoted as one word with a value or a flag"
            ),
            format_args!("write '--{key}' '{value}' as two words in {file}"),
        ));
    }
    let misplaced = SERVER_ONLY.iter().filter_map(|key| settings.last(key));
    for setting in misplaced.filter(|_| installation.role == Role::Agent) {
        let (key, value, file) = (setting.key, first_word(setting.list), setting.file.display());
        findings.push(Check::ClusterServerFlag.warning(
            format_args!("this {name} agent is given {key}, which only a server takes"),
            format_args!("remove it from {file}, and give every server `{key}: {value}`"),
        ));
    }
    findings
}

/// The hosts of `tls-san` and of registry mirrors. They may be external, so discovery makes no
/// rules of them.
pub fn named_hosts(node: &mut Inventory) -> Vec<Destination> {
    let mut named = BTreeSet::new();
    for installation in &node.installations {
        let names = installation.settings.all("tls-san").flat_map(|it| it.list.split(','));
        named.extend(names.map(|name| name.trim().to_owned()));
        named.extend(registries::mirror_endpoints(&mut node.files, installation));
    }
    named.iter().flat_map(|text| text.parse()).collect()
}

pub async fn suggest_bypass(hosts: &[Destination], gateway: &Gateway) -> Option<Finding> {
    let routes = join_all(hosts.iter().map(|destination| gateway.explain(destination))).await;
    let upstream = hosts.iter().zip(routes).filter(|(_, it)| it.route == Action::Upstream);
    let upstream: BTreeSet<_> = upstream.map(|(it, _)| it.target.host.to_string()).collect();
    (!upstream.is_empty()).then(|| {
        Check::ClusterBypass.advise(
            format_args!(
                "these of tls-san and the registry mirrors go upstream: {}",
                listed(upstream)
            ),
            "add those that are inside your network to `bypass`",
        )
    })
}
