//! What points at firsthop by settings that are not setup's, and so would outlast `--undo`.
//!
//! kubeadm and the installer of k3s copy the proxy variables of the shell that runs them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use super::machine::Machine;
use crate::config::{DEFAULT_LISTEN, Needs};
use crate::net;
use crate::node::paths::SERVICE_VARIABLES;
use crate::node::proxy_variables::{PREFIXES, ProxyVariable, ProxyVariables};
use crate::node::{known_services, login, running, static_pod};
use crate::text::listed;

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
        // Every service counts, as setup itself advises giving the variables to those it leaves out.
        let mut by_file = BTreeMap::<_, BTreeSet<_>>::new();
        for service in machine.manager.services(files, |_| true) {
            for variables in PREFIXES.map(|prefix| ProxyVariables::of_service(&service, prefix)) {
                for (variable, _) in pointers(&variables, listeners) {
                    let file = variable.file.display().to_string();
                    by_file.entry(file).or_default().insert(service.name.clone());
                    found.services.insert(service.name.clone());
                }
            }
        }
        for (file, names) in by_file {
            found.places.insert(format!("{}, in {file}", listed(names)));
        }
        let mut others = login::proxy_variables(files);
        for name in known_services::RUNTIMES {
            others.extend(known_services::overrides(name, files));
        }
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
