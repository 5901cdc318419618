//! The `registries.yaml` of k3s and RKE2, which configures their containerd.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::files::Files;
use super::rancher::Installation;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Registries {
    mirrors: Option<BTreeMap<String, Option<Mirror>>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Mirror {
    endpoint: Option<Vec<String>>,
}

/// The endpoints of all mirrors, as they are written.
pub fn mirror_endpoints(files: &mut Files, installation: &Installation) -> Vec<String> {
    let usual = format!("/etc/rancher/{}/registries.yaml", installation.distribution.name());
    let file = installation.settings.last("private-registry").map_or(&*usual, |it| it.list);
    let mirrors = files.yaml::<Registries>(file).and_then(|it| it.mirrors).unwrap_or_default();
    mirrors.into_values().flatten().flat_map(|mirror| mirror.endpoint).flatten().collect()
}
