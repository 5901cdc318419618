//! Rancher's system agent, which downloads, installs and starts k3s or RKE2 in one step.

use serde::Deserialize;

use super::facts;
use super::files::{Files, parse_yaml};
use crate::target::Host;

pub const SERVICE: &str = "rancher-system-agent";
const CONNECTION: &str = "/var/lib/rancher/agent/rancher2_connection_info.json";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Connection {
    kube_config: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Kubeconfig {
    clusters: Vec<Named>,
}

#[derive(Deserialize)]
struct Named {
    cluster: Cluster,
}

#[derive(Deserialize)]
struct Cluster {
    server: String,
}

/// The Rancher server from which it takes its plans.
pub fn servers(files: &mut Files) -> Vec<Host> {
    let text = files.yaml::<Connection>(CONNECTION).unwrap_or_default().kube_config;
    let clusters = parse_yaml::<Kubeconfig>(&text).unwrap_or_default().clusters;
    clusters.iter().flat_map(|it| facts::host(&it.cluster.server)).collect()
}
