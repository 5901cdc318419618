//! The manifests from which the kubelet runs kubeadm's control plane.

use std::path::Path;

use serde::Deserialize;

use super::files::Files;

pub const API_SERVER: &str = "/etc/kubernetes/manifests/kube-apiserver.yaml";
pub const CONTROLLER_MANAGER: &str = "/etc/kubernetes/manifests/kube-controller-manager.yaml";
pub const SCHEDULER: &str = "/etc/kubernetes/manifests/kube-scheduler.yaml";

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
    pub env: Vec<Assignment>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Assignment {
    pub name: String,
    pub value: String,
}

pub fn containers(files: &mut Files, manifest: &Path) -> Vec<Container> {
    files.yaml::<Pod>(manifest).unwrap_or_default().spec.containers
}

impl Container {
    /// Its whole command line.
    pub fn words(&self) -> Vec<&str> {
        self.command.iter().chain(&self.args).map(String::as_str).collect()
    }
}
