//! Settings of k3s and RKE2 that do not do what their author meant, and hosts that they name.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use futures_util::future::join_all;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::finding::{Check, Finding, listed};
use super::node::Node;
use crate::gateway::{Gateway, Question};
use crate::node::files::Files;
use crate::node::rancher::{Installation, Role, SERVER_ONLY};
use crate::route::Action;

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

pub fn flags(installation: &Installation) -> Vec<Finding> {
    let (name, settings) = (installation.distribution.name(), &installation.settings);
    let mut findings = Vec::new();
    for setting in settings.swallowed() {
        // Any other value may be the cluster's token.
        let value =
            if SERVER_ONLY.contains(&setting.key) { first_word(setting.list) } else { "VALUE" };
        let (key, file) = (setting.key, setting.file.display());
        findings.push(Check::ClusterQuotedFlag.error(
            format_args!(
                "{name} never sees --{key}: it is quoted as one word with a value or a flag"
            ),
            format_args!("write '--{key}' '{value}' as two words in {file}"),
        ));
    }
    let misplaced = SERVER_ONLY.iter().filter_map(|key| settings.last(key));
    for setting in misplaced.filter(|_| installation.role == Role::Agent) {
        let (key, value, file) = (setting.key, first_word(setting.list), setting.file.display());
        findings.push(Check::ClusterServerFlag.warning(
            format_args!("this {name} agent is given {key}, which only a server takes"),
            format_args!("remove it from {file}, and give every server `{key}: {value}`"),
        ));
    }
    findings
}

/// A value without the flags that its quoting swallowed, any of which may be the cluster's token.
pub fn first_word(value: &str) -> &str {
    value.split_whitespace().next().unwrap_or_default()
}

/// The hosts of `tls-san` and of registry mirrors. They may be external, so no rule is made of them.
pub fn named_hosts(node: &mut Node) -> Vec<Question> {
    let mut named = BTreeSet::new();
    for Installation { distribution, settings, .. } in &node.installations {
        let names = settings.all("tls-san").flat_map(|setting| setting.list.split(','));
        named.extend(names.map(|name| name.trim().to_owned()));
        let usual = format!("/etc/rancher/{}/registries.yaml", distribution.name());
        let file = settings.last("private-registry").map_or(&*usual, |setting| setting.list);
        let mirrors = node.files.yaml::<Registries>(file).and_then(|it| it.mirrors);
        let mirrors = mirrors.unwrap_or_default().into_values().flatten();
        named.extend(mirrors.flat_map(|mirror| mirror.endpoint).flatten());
    }
    named.iter().flat_map(|text| text.parse()).collect()
}

pub async fn suggest_bypass(hosts: &[Question], gateway: &Gateway) -> Option<Finding> {
    let routes = join_all(hosts.iter().map(|question| gateway.explain(question))).await;
    let upstream = hosts.iter().zip(routes).filter(|(_, it)| it.route == Action::Upstream);
    let upstream: BTreeSet<_> = upstream.map(|(it, _)| it.target.host.to_string()).collect();
    (!upstream.is_empty()).then(|| {
        Check::ClusterBypass.advise(
            format_args!(
                "these of tls-san and the registry mirrors go upstream: {}",
                listed(upstream)
            ),
            "add those that are inside your network to `bypass`",
        )
    })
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
        text.split("\n---").flat_map(crate::node::files::parse_yaml).any(is_outside)
    });
    // Whatever else is in there is not doctor's to judge.
    files.take_problems();
    found
}
