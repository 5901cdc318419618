//! The services that need the proxy: the container runtimes, and those of each distribution.

use super::distribution::Distribution;
use super::docker;
use super::files::Files;
use super::service::{Manager, Service};

pub const RUNTIMES: [&str; 3] = ["containerd", "crio", docker::SERVICE];

/// Those that are installed, whether or not they are in use, in the order in which to restart them.
pub fn installed(manager: Manager, files: &mut Files) -> Vec<Service> {
    let may_be_known =
        |name: &str| RUNTIMES.contains(&name) || Distribution::of_service(name).is_some();
    let mut services = manager.services(files, may_be_known);
    // The installer's INSTALL_K3S_NAME makes `k3s-NAME`, but people also give such names to units
    // that run something else.
    let has_role =
        |it: &Service| it.commands().flatten().any(|word| word == "server" || word == "agent");
    services.retain(|it| usual_names().any(|name| name == it.name) || has_role(it));
    services.sort_by_key(|service| restart_order(&service.name));
    services
}

/// The services that are pointed at firsthop even before they are installed.
pub fn set_up_ahead() -> impl Iterator<Item = &'static str> {
    Distribution::ALL.iter().filter(|it| it.set_up_ahead).flat_map(|it| it.services).copied()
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
