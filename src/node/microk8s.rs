//! MicroK8s: the files of arguments from which the snap starts each component.

use std::path::Path;

use super::facts::{Fact, Reader, Setting};
use super::files::Files;
use super::flags;
use super::proxy_variables::ProxyVariables;
use super::reading::{KubeconfigPath, Reading};
use super::shell::Shell;

pub const CONTAINERD: &str = "snap.microk8s.daemon-containerd";
/// The API server, the kubelet and the rest, in one process.
pub const KUBELITE: &str = "snap.microk8s.daemon-kubelite";
const DATA: &str = "/var/snap/microk8s/current";

pub fn read(files: &mut Files) -> Reading {
    let (mut reading, data) = (Reading::default(), Path::new(DATA));
    for component in ["kube-apiserver", "kube-proxy", "kubelet"] {
        let file = &data.join("args").join(component);
        let text = files.text(file).unwrap_or_default();
        let words: Vec<_> = text.lines().flat_map(|line| Shell::default().words(line)).collect();
        for (key, list) in flags::parse(&words) {
            let read: Reader = match key {
                "cluster-cidr" => Fact::pods,
                "service-cluster-ip-range" => Fact::services,
                "cluster-domain" => Fact::domain,
                "advertise-address" | "node-ip" | "cluster-dns" => Fact::host,
                _ => continue,
            };
            reading.facts.add_setting(files, Setting { key, list, file }, read);
        }
    }
    if !reading.is_empty() {
        let path = data.join("credentials/proxy.config");
        reading.kubeconfigs.push(KubeconfigPath { path, lists_nodes: true });
    }
    reading
}

/// What containerd's start script sets, over the variables of its unit.
pub fn containerd_variables(files: &mut Files) -> ProxyVariables {
    let (mut shell, file) = (Shell::default(), Path::new(DATA).join("args/containerd-env"));
    shell.source(files, &file);
    ProxyVariables::new(file.display(), shell.variables)
}
