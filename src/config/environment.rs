//! Settings from environment variables.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::error::Error;
use super::tree::{Node, Table, Value};
use super::{Traffic, units};

const PREFIX: &str = "FIRSTHOP_";

/// The keys outside any table, as variables.
const PLAIN: &str = "listen allow allow_users transparent pac pac_refresh bypass bypass_files \
    never_bypass block resolve unresolved state_dir admin threads";
const TABLES: [&str; 7] =
    ["tls", "client", "pac_credentials", "discovery", "log", "timeouts", "limits"];

pub(super) fn is_top_level(key: &str) -> bool {
    PLAIN.split(' ').any(|plain| plain == key)
}

/// The variables that are set. An empty one counts as unset.
#[derive(Clone, Default)]
pub struct Environment(BTreeMap<String, String>);

/// What the `FIRSTHOP_*` variables say.
#[derive(Default)]
pub(super) struct Own {
    pub table: Table,
    /// `FIRSTHOP_UPSTREAM_*`: keys for every upstream that does not set them itself.
    pub upstream: Table,
    pub warnings: Vec<String>,
}

impl Environment {
    pub fn of_process() -> Self {
        let text = |os: std::ffi::OsString| os.to_string_lossy().into_owned();
        std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect()
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// Without the variables that name a proxy for other programs.
    pub fn without_proxies(mut self) -> Self {
        self.0.retain(|name, _| !name.to_ascii_uppercase().ends_with("_PROXY"));
        self
    }

    pub fn set_default(&mut self, name: &str, value: &str) {
        self.0.entry(name.to_owned()).or_insert_with(|| value.to_owned());
    }

    /// The names of the variables that configure firsthop, any of which may hold a secret.
    pub fn own_names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str).filter(|name| name.starts_with(PREFIX))
    }

    /// An XDG base directory.
    pub(super) fn xdg(&self, name: &str, in_home: &str) -> Option<PathBuf> {
        let home = || Some(PathBuf::from(self.get("HOME")?).join(in_home));
        self.get(name).map(PathBuf::from).or_else(home)
    }

    /// The upstreams that `HTTPS_PROXY`, `HTTP_PROXY` and `ALL_PROXY` name.
    pub(super) fn proxies(&self) -> Vec<(Node, Traffic)> {
        let first = |names: [&str; 3]| {
            let cases = names.into_iter().flat_map(|name| [name.into(), name.to_ascii_lowercase()]);
            cases.into_iter().find_map(|name: String| Some((self.get(&name)?, name)))
        };
        let node = |(url, name): (&str, String)| Node::setting(&name, url);
        let tunnels = first(["HTTPS_PROXY", "ALL_PROXY", "HTTP_PROXY"]);
        match tunnels.zip(first(["HTTP_PROXY", "ALL_PROXY", "HTTPS_PROXY"])) {
            None => Vec::new(),
            Some((tunnels, requests)) if tunnels.0 == requests.0 => {
                vec![(node(tunnels), Traffic::All)]
            }
            Some((tunnels, requests)) => {
                vec![(node(tunnels), Traffic::Tunnels), (node(requests), Traffic::Requests)]
            }
        }
    }

    pub(super) fn own(&self) -> Result<Own, Error> {
        let mut own = Own::default();
        for (name, value) in &self.0 {
            let Some(key) = name.strip_prefix(PREFIX).map(str::to_ascii_lowercase) else {
                continue;
            };
            let node = Node::setting(name, value);
            let negated = |path: &str| -> Result<Table, Error> {
                let on = !node.parse(&key, units::switch)?;
                Ok(Table::with(path, Node::setting(name, on.to_string())))
            };
            let in_table = |table: &&str| {
                Some(format!("{table}.{}", key.strip_prefix(table)?.strip_prefix('_')?))
            };
            let table = match key.as_str() {
                "config" | "root" | "upstream_ca" | "handover" => continue,
                // Kubernetes sets these in every pod when there is a Service named firsthop.
                _ if key.starts_with("service_") || key.starts_with("port") => continue,
                "no_resolve" => negated("resolve")?,
                "no_discovery" => negated("discovery.enabled")?,
                "kubeconfig" => Table::with("discovery.kubeconfig", node),
                "bypass_file" => Table::with("bypass_files", node),
                "upstream" => {
                    // Only white space separates URLs: a password may hold a comma.
                    let urls = value.split_whitespace().map(|url| Node::setting(name, url));
                    Table::with("upstream", Node { value: Value::List(urls.collect()), ..node })
                }
                key if is_top_level(key) => Table::with(key, node),
                key => {
                    if let Some(key) = key.strip_prefix("upstream_") {
                        own.upstream.overlay(Table::with(key, node));
                    } else if let Some(path) = TABLES.iter().find_map(in_table) {
                        own.table.overlay(Table::with(&path, node));
                    } else {
                        own.warnings.push(format!("{name} is not a setting of firsthop"));
                    }
                    continue;
                }
            };
            own.table.overlay(table);
        }
        Ok(own)
    }
}

impl<K: Into<String>, V: Into<String>> FromIterator<(K, V)> for Environment {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(variables: I) -> Self {
        let variables = variables.into_iter().map(|(name, value)| (name.into(), value.into()));
        let blank = |value: &str| value.chars().all(|c| c.is_whitespace() || c == '"' || c == '\'');
        Self(variables.filter(|(_, value): &(String, String)| !blank(value)).collect())
    }
}
