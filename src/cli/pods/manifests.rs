//! `firsthop generate pod-policy`: the objects that give a namespace's pods their settings.
//!
//! The policy's CEL is in `policy.yaml`, and what it does for CAs in `policy_ca.yaml`. It patches
//! with JSONPatch, because an apply configuration fails on a pod that repeats a variable.

use std::fmt::Write as _;
use std::process::ExitCode;

use serde_json::Value;

use super::settings::PodSettings;
use crate::command::{Error, Sources, print, warn};
use crate::config;
use crate::node::tool;

/// The first minor version of Kubernetes that serves each version of the policy's API.
const API_VERSIONS: [(u32, &str); 3] = [(STABLE, "v1"), (34, "v1beta1"), (32, "v1alpha1")];
/// Before this one, the feature gate and the API are both off by default.
const STABLE: u32 = 36;

/// Print an admission policy that points the pods of labelled namespaces at firsthop
///
/// The API server runs this MutatingAdmissionPolicy itself. It gives new pods the variables of
/// `firsthop env --for pod` and this node's CAs, and leaves their own values alone. A pod opts out
/// with the label firsthop/proxy=disabled.
///
/// Kubernetes 1.36 and later need nothing. From 1.32 to 1.35 the API server needs
/// --feature-gates=MutatingAdmissionPolicy=true, and --runtime-config with
/// admissionregistration.k8s.io/v1beta1=true (v1alpha1 before 1.34). Older ones have only the
/// ConfigMaps.
#[derive(clap::Args)]
#[command(after_help = "Example:
  sudo firsthop generate pod-policy | kubectl apply --server-side --namespace apps -f -
  kubectl label namespace apps firsthop/proxy=enabled")]
pub struct PodPolicy {
    /// The cluster's version, such as 1.34 [default: this node's, else 1.36]
    #[arg(long, value_name = "VERSION", value_parser = minor_version)]
    kubernetes: Option<u32>,
    /// Print only the ConfigMaps, for pods to name in envFrom
    #[arg(long)]
    config_map: bool,
}

impl PodPolicy {
    pub fn run(self, sources: &Sources) -> Result<ExitCode, Error> {
        let settings = PodSettings::find(sources)?;
        let minor = self.kubernetes.or_else(version_of_node).unwrap_or(STABLE);
        let api = API_VERSIONS.into_iter().find(|&(first, _)| minor >= first && !self.config_map);
        if settings.needs_node_ip {
            let why = "a ConfigMap cannot hold each node's address, where this listener is";
            let fix = "give them the `env` that `firsthop env --for pod` prints";
            match api {
                Some(_) => {
                    warn(format_args!("{why}, so containers with envFrom get nothing; {fix}"))
                }
                None => {
                    return Err(config::Error::new(format_args!("{why}; for pods, {fix}")).into());
                }
            }
        }
        let mut documents = config_maps(&settings);
        match api {
            Some((_, version)) => documents.push(policy(&settings, minor, version)),
            None => documents[0].insert_str(0, &usage_by_hand(&settings)),
        }
        print(&documents.join("---\n"))
    }
}

/// Reads `1.34`, `v1.34.2` or `v1.34.2+k3s1`.
fn minor_version(text: &str) -> Result<u32, &'static str> {
    let rest = text.trim_start_matches('v').strip_prefix("1.");
    let minor = rest.and_then(|rest| rest.split('.').next()?.parse().ok());
    minor.ok_or("write a version of Kubernetes, such as 1.34")
}

fn version_of_node() -> Option<u32> {
    let said =
        ["k3s", "rke2", "kubelet"].iter().find_map(|it| tool::run(&[it, "--version"]).ok())?;
    said.split_whitespace().find_map(|word| minor_version(word).ok())
}

fn config_maps(settings: &PodSettings) -> Vec<String> {
    let config_map = |name: &str, data: &[(String, String)]| {
        let mut text =
            format!("apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: {name}\ndata:\n");
        for (key, value) in data {
            _ = match value.contains('\n') {
                true => {
                    writeln!(text, "  {key}: |\n    {}", value.trim_end().replace('\n', "\n    "))
                }
                false => writeln!(text, "  {key}: {}", Value::from(value.as_str())),
            };
        }
        text
    };
    let env = (!settings.needs_node_ip).then(|| config_map("firsthop-env", &settings.variables));
    let bundle =
        settings.authorities.as_ref().map(|it| ("ca-bundle.crt".into(), it.bundle.clone()));
    env.into_iter().chain(bundle.map(|it| config_map("firsthop-ca", &[it]))).collect()
}

fn usage_by_hand(settings: &PodSettings) -> String {
    let mut text =
        "# Apply this to each namespace with `kubectl apply --server-side`. Give each container:\n\
        #   envFrom: [{configMapRef: {name: firsthop-env}}]\n"
            .to_owned();
    if settings.authorities.is_some() {
        text += "#   volumeMounts: [{name: firsthop-ca, mountPath: /etc/firsthop-ca}]\n\
            # and its pod:\n\
            #   volumes: [{name: firsthop-ca, configMap: {name: firsthop-ca}}]\n";
    }
    text
}

/// The policy and its binding. A JSON string is a CEL string too.
fn policy(settings: &PodSettings, minor: u32, version: &str) -> String {
    let needs = match minor {
        STABLE.. => String::new(),
        _ => format!(
            "# Its API server needs --feature-gates=MutatingAdmissionPolicy=true and\n\
             # --runtime-config=admissionregistration.k8s.io/{version}=true.\n"
        ),
    };
    // The values of a CEL map must be of one type.
    let entry = |entry: &Value| match entry.get("valueFrom") {
        Some(source) => {
            format!(r#"{{"name": dyn({}), "valueFrom": dyn({source})}}"#, entry["name"])
        }
        None => entry.to_string(),
    };
    let env: Vec<_> =
        settings.env().iter().map(|it| format!("          dyn({})", entry(it))).collect();
    let mounts = settings.authorities.as_ref().map(|authorities| {
        let added = Value::from(authorities.added.as_str()).to_string();
        include_str!("policy_ca.yaml").replace("@AUTHORITIES@", &added)
    });
    let policy = include_str!("policy.yaml")
        .replace("@VERSION@", version)
        .replace("@ENV@", &env.join(",\n"))
        .replace("@CA@", &mounts.unwrap_or_default());
    format!(
        "# This is for Kubernetes 1.{minor}; --kubernetes names another version.\n{needs}{policy}"
    )
}
