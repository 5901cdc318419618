//! What points at firsthop by settings that are not setup's, and so would outlast `--undo`.
//!
//! kubeadm and the installer of k3s copy the proxy variables of the shell that runs them.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use super::machine::Machine;
use crate::config::{DEFAULT_LISTEN, Needs};
use crate::net;
use crate::node::paths::SERVICE_VARIABLES;
use crate::node::proxy_variables::{PREFIXES, ProxyVariable, ProxyVariables};
use crate::node::{docker, known_services, login, running, static_pod};

#[derive(Default)]
pub struct Dependents {
    /// The services among them.
    pub services: BTreeSet<String>,
    /// Each of them, as a person would look for it.
    pub places: BTreeSet<String>,
}

impl Dependents {
    /// Those that a file points at firsthop.
    pub fn in_files(machine: &Machine) -> Self {
        let (mut found, listeners) = (Self::default(), &listeners(machine));
        let files = &mut machine.tree.files().hiding(SERVICE_VARIABLES);
        for service in known_services::installed(machine.manager, files) {
            for variables in PREFIXES.map(|prefix| ProxyVariables::of_service(&service, prefix)) {
                for (variable, _) in pointers(&variables, listeners) {
                    found.places.insert(format!(
                        "{}, in {}",
                        service.name,
                        variable.file.display()
                    ));
                    found.services.insert(service.name.clone());
                }
            }
        }
        let mut others = login::proxy_variables(files);
        others.push(docker::proxy_variables(files));
        for manifest in static_pod::manifests(files) {
            others.push(static_pod::proxy_variables(files, &manifest));
        }
        others.retain(|variables| pointers(variables, listeners).next().is_some());
        found.places.extend(others.into_iter().map(|variables| variables.owner));
        found
    }

    /// Adds the pods that run with such variables. kubeadm gives them to kube-proxy too, whose
    /// manifest is in no file.
    pub fn add_pods(&mut self, machine: &Machine) {
        let listeners = &listeners(machine);
        for pod in running::pods() {
            let variables = ProxyVariables::new(&pod.name, pod.variables);
            // Any other pod's loopback is its own, and perhaps has a sidecar on it.
            let is_ours = |address: SocketAddr| pod.has_host_network || !address.ip().is_loopback();
            if pointers(&variables, listeners).any(|(_, address)| is_ours(address)) {
                self.places.insert(format!("the running pod of {}", pod.name));
            }
        }
    }
}

/// `--undo` has to work on a node whose configuration is broken, too.
fn listeners(machine: &Machine) -> Vec<SocketAddr> {
    machine.stored_config(Needs::Settings).map_or(vec![DEFAULT_LISTEN], |it| it.addresses())
}

/// Those of `variables` that name one of `listeners`, each with the address that it names.
fn pointers<'a>(
    variables: &'a ProxyVariables,
    listeners: &'a [SocketAddr],
) -> impl Iterator<Item = (ProxyVariable<'a>, SocketAddr)> {
    let named = variables.proxies().filter_map(|it| Some((it, it.url()?.known_address()?)));
    named.filter(|(_, address)| listeners.iter().any(|&own| net::reaches(*address, own)))
}
