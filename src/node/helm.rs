//! The HelmCharts among the manifests that a server of k3s or RKE2 applies by itself.

use std::path::PathBuf;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::files::{Files, parse_yaml};
use super::rancher::Installation;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Manifest {
    kind: String,
    spec: Chart,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Chart {
    chart: String,
    repo: String,
    chart_content: Option<IgnoredAny>,
}

/// The first of a server's manifests with a HelmChart that a job pod has to download.
pub fn outside_chart(files: &mut Files, installation: &Installation) -> Option<PathBuf> {
    let directory = installation.data_dir().join("server/manifests");
    let is_outside = |Manifest { kind, spec }: Manifest| {
        let is_remote = |url: &String| url.contains("://") && !url.contains("%{KUBERNETES_API}%");
        kind == "HelmChart"
            && spec.chart_content.is_none()
            && (is_remote(&spec.repo) || is_remote(&spec.chart))
    };
    let found = files.list(&directory).into_iter().map(|name| directory.join(name)).find(|path| {
        let text = files.text(path).unwrap_or_default();
        text.split("\n---").flat_map(parse_yaml).any(is_outside)
    });
    // The directory holds any kind of manifest, and a fault in one is not ours to report.
    files.take_problems();
    found
}
