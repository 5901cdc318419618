//! The services that need the proxy: the container runtimes, and those of each distribution.

use std::collections::BTreeSet;

use super::distribution::Distribution;
use super::files::Files;
use super::proxy_variables::ProxyVariables;
use super::service::{Manager, Service};
use super::{docker, microk8s, system_agent};
use crate::target::Host;

/// The services that only pull images, and so need to know nothing of the cluster.
pub const RUNTIMES: [&str; 5] =
    ["containerd", "crio", docker::SERVICE, microk8s::CONTAINERD, system_agent::SERVICE];

/// What the last part of a service's name is, if it pulls images and setup does not know it.
const OTHER_RUNTIMES: [&str; 11] = [
    "balena-engine",
    "buildkit",
    "buildkitd",
    "containerd",
    "dockerd",
    "incus",
    "isulad",
    "kubelet",
    "lxd",
    "microshift",
    "podman",
];

/// Those that are installed, whether or not they are in use, in the order in which to restart them.
pub fn installed(manager: Manager, files: &mut Files) -> Vec<Service> {
    let mut services = manager.services(files, may_be_known);
    // The installer's INSTALL_K3S_NAME makes `k3s-NAME`, but people also give such names to units
    // that run something else.
    let has_role =
        |it: &Service| it.commands().flatten().any(|word| word == "server" || word == "agent");
    services.retain(|it| usual_names().any(|name| name == it.name) || has_role(it));
    services.sort_by_key(|service| restart_order(&service.name));
    services
}

/// The runtimes that are installed but that setup leaves alone, each with its proxy variables.
pub fn left_out(manager: Manager, files: &mut Files) -> Vec<ProxyVariables> {
    let is_runtime = |name: &str| {
        let last = name.trim_end_matches(".daemon").rsplit('.').next().unwrap_or(name);
        !may_be_known(name) && OTHER_RUNTIMES.contains(&last)
    };
    let services = manager.services(files, is_runtime);
    let mut found: Vec<_> = services.iter().map(|it| ProxyVariables::of_service(it, "")).collect();
    // podman needs no service.
    let names: BTreeSet<_> = services.iter().map(|it| it.name.as_str()).collect();
    if !names.contains("podman") && files.exists("/usr/bin/podman") {
        found.push(ProxyVariables::new("podman", []));
    }
    found
}

fn may_be_known(name: &str) -> bool {
    RUNTIMES.contains(&name) || Distribution::of_service(name).is_some()
}

/// The services that are pointed at firsthop even before they are installed.
pub fn set_up_ahead(manager: Manager) -> impl Iterator<Item = &'static str> {
    let ahead = Distribution::ALL.iter().filter(move |it| it.set_up_ahead.contains(&manager));
    let agent = (manager == Manager::Systemd).then_some(system_agent::SERVICE);
    ahead.flat_map(|it| it.services).copied().chain(agent)
}

/// The variables that a service takes from a file of its own, which beat those of its manager.
pub fn overrides(name: &str, files: &mut Files) -> Option<ProxyVariables> {
    match name {
        docker::SERVICE => Some(docker::proxy_variables(files)),
        microk8s::CONTAINERD => Some(microk8s::containerd_variables(files)),
        _ => None,
    }
}

/// The servers by which the service belongs to its cluster, unless it is one of them.
pub fn api_servers(service: &Service, files: &mut Files) -> Vec<Host> {
    match Distribution::of_service(&service.name) {
        Some(distribution) => (distribution.api_servers)(service, files),
        None if service.name == system_agent::SERVICE => system_agent::servers(files),
        None => Vec::new(),
    }
}

/// A key to sort by, so that a runtime is restarted before what depends on it.
pub fn restart_order(name: &str) -> usize {
    usual_names().position(|usual| usual == name).unwrap_or(usize::MAX)
}

/// Whether the service copies its proxy variables into the pods of helm jobs.
pub fn starts_helm_jobs(name: &str) -> bool {
    Distribution::of_service(name).is_some_and(|it| it.variables_reach_pods)
}

/// The runtimes, and then the distributions' services from the last row to the first. That puts a
/// plain kubelet before k3s and RKE2 on a node that has both.
pub fn usual_names() -> impl Iterator<Item = &'static str> {
    RUNTIMES.into_iter().chain(Distribution::ALL.iter().rev().flat_map(|it| it.services).copied())
}
