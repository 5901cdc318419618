//! The settings of the Docker daemon.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use super::files::Files;
use super::proxy_variables::ProxyVariables;
use super::variables::Variable;

pub const SERVICE: &str = "docker";
pub const DAEMON_JSON: &str = "/etc/docker/daemon.json";

#[derive(Default, Deserialize)]
struct DaemonJson {
    proxies: Option<BTreeMap<String, String>>,
}

/// The `proxies` of `daemon.json`. dockerd lays each over its own variable, in both cases.
pub fn proxy_variables(files: &mut Files) -> ProxyVariables {
    let proxies = files.yaml::<DaemonJson>(DAEMON_JSON).and_then(|json| json.proxies);
    let proxies = proxies.into_iter().flatten().filter(|(_, value)| !value.is_empty());
    let variables = proxies.flat_map(|(key, value)| {
        let name = key.replace('-', "_");
        [name.to_uppercase(), name].map(|it| (it, Variable::new(&value, Path::new(DAEMON_JSON))))
    });
    ProxyVariables::new(DAEMON_JSON, variables)
}
