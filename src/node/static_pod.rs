//! The manifests from which the kubelet runs kubeadm's control plane.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::files::Files;
use super::proxy_variables::ProxyVariables;
use super::variables::Variable;

pub const API_SERVER: &str = "/etc/kubernetes/manifests/kube-apiserver.yaml";
pub const CONTROLLER_MANAGER: &str = "/etc/kubernetes/manifests/kube-controller-manager.yaml";
const SCHEDULER: &str = "/etc/kubernetes/manifests/kube-scheduler.yaml";
pub const CONTROL_PLANE: [&str; 3] = [API_SERVER, CONTROLLER_MANAGER, SCHEDULER];

#[derive(Default, Deserialize)]
#[serde(default)]
struct Pod {
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Container {
    command: Vec<String>,
    args: Vec<String>,
    env: Vec<Assignment>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Assignment {
    name: String,
    value: String,
}

/// Every manifest of the kubelet's, which passes over hidden files and no others.
pub fn manifests(files: &mut Files) -> Vec<PathBuf> {
    let directory = Path::new("/etc/kubernetes/manifests");
    let names = files.list(directory).into_iter().filter(|name| !name.starts_with('.'));
    names.map(|name| directory.join(name)).collect()
}

pub fn containers(files: &mut Files, manifest: &Path) -> Vec<Container> {
    files.yaml::<Pod>(manifest).unwrap_or_default().spec.containers
}

/// The proxy variables of a pod. kubeadm copies them from the shell that ran it.
pub fn proxy_variables(files: &mut Files, manifest: &Path) -> ProxyVariables {
    let assignments = containers(files, manifest).into_iter().flat_map(|container| container.env);
    let variables = assignments.map(|it| (it.name, Variable::new(it.value, manifest)));
    ProxyVariables::new(manifest.display(), variables)
}

impl Container {
    /// Its whole command line.
    pub fn words(&self) -> Vec<&str> {
        self.command.iter().chain(&self.args).map(String::as_str).collect()
    }
}
