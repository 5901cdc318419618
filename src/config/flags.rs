//! The options that every command takes.

use std::path::PathBuf;

use super::error::Place;
use super::tree::{Node, Table, Value};

/// Has no `Debug`: an upstream's URL may hold a password.
#[derive(Clone, Default, PartialEq, clap::Args)]
#[command(next_help_heading = "Settings", about = None, long_about = None)]
pub struct Flags {
    /// Configuration file [default: /etc/firsthop/config.toml and config.d/*.toml beside it]
    #[arg(long, global = true, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Address for HTTP, CONNECT, SOCKS5 and TLS clients; repeats [default: 127.0.0.1:3128]
    #[arg(long, global = true, value_name = "ADDR")]
    pub listen: Vec<String>,
    /// Client addresses that may connect, beside this host's
    #[arg(long, global = true, value_name = "LIST")]
    pub allow: Vec<String>,
    /// Certificate for https:// clients [default: one from a local CA]
    #[arg(long, global = true, value_name = "FILE")]
    pub tls_cert: Option<String>,
    /// Private key of that certificate
    #[arg(long, global = true, value_name = "FILE")]
    pub tls_key: Option<String>,
    /// Address for connections that the firewall redirects; repeats [alone: [::]:3129]
    #[arg(long, global = true, value_name = "ADDR")]
    #[arg(num_args = 0..=1, default_missing_value = "[::]:3129")]
    pub transparent: Vec<String>,
    /// The corporate proxy: http://, https://, socks5:// or `direct`; repeats, in failover order
    #[arg(long, global = true, value_name = "URL")]
    pub upstream: Vec<String>,
    /// Roots for https:// upstreams, on top of the system's
    #[arg(long, global = true, value_name = "FILE")]
    pub upstream_ca: Option<String>,
    /// PAC script that picks the way for whatever no rule decides
    #[arg(long, global = true, value_name = "URL|FILE")]
    pub pac: Option<String>,
    /// Go direct to these, written as in NO_PROXY; repeats
    #[arg(long, global = true, value_name = "LIST")]
    pub bypass: Vec<String>,
    /// The same, from a file with # comments; repeats
    #[arg(long, global = true, value_name = "FILE")]
    pub bypass_file: Vec<String>,
    /// Go upstream to these, even inside a wider bypass; repeats
    #[arg(long, global = true, value_name = "LIST")]
    pub never_bypass: Vec<String>,
    /// Refuse these; repeats
    #[arg(long, global = true, value_name = "LIST")]
    pub block: Vec<String>,
    /// Do not look names up to match them against CIDR rules
    #[arg(long, global = true)]
    pub no_resolve: bool,
    /// For a name whose lookup gets no answer: upstream or refuse [default: upstream]
    #[arg(long, global = true, value_name = "WAY")]
    pub unresolved: Option<String>,
    /// Follow this cluster's Nodes [default: the distribution's own credentials]
    #[arg(long, global = true, value_name = "FILE")]
    pub kubeconfig: Option<String>,
    /// Learn nothing from this host or its cluster
    #[arg(long, global = true)]
    pub no_discovery: bool,
    /// Read and write the node's files under DIR
    #[arg(long, global = true, value_name = "DIR")]
    pub root: Option<PathBuf>,
    /// Where to keep state [default: $STATE_DIRECTORY, else $XDG_STATE_HOME/firsthop]
    #[arg(long, global = true, value_name = "DIR")]
    pub state_dir: Option<String>,
    /// Address or Unix socket for /healthz, /readyz, /metrics and `status`
    #[arg(long, global = true, value_name = "ADDR|PATH")]
    pub admin: Option<String>,
    /// off, error, warn, info, debug or trace [default: info]
    #[arg(long, global = true, value_name = "LEVEL")]
    pub log_level: Option<String>,
    /// text or json [default: text]
    #[arg(long, global = true, value_name = "FORMAT")]
    pub log_format: Option<String>,
}

impl Flags {
    /// Whether any of them bears on which way a target goes.
    pub fn has_routing(&self) -> bool {
        let lists =
            [&self.upstream, &self.bypass, &self.bypass_file, &self.never_bypass, &self.block];
        lists.iter().any(|list| !list.is_empty())
            || self.pac.is_some()
            || self.kubeconfig.is_some()
            || self.no_resolve
            || self.unresolved.is_some()
            || self.no_discovery
    }

    /// The flags under the keys that they have in a file.
    pub(super) fn table(&self) -> Table {
        let off = |given: bool| given.then(|| "false".to_owned());
        let (resolve, discover) = (off(self.no_resolve), off(self.no_discovery));
        let flags: [(&str, &str, &[String]); 19] = [
            ("--listen", "listen", &self.listen),
            ("--allow", "allow", &self.allow),
            ("--tls-cert", "tls.cert", self.tls_cert.as_slice()),
            ("--tls-key", "tls.key", self.tls_key.as_slice()),
            ("--transparent", "transparent", &self.transparent),
            ("--upstream", "upstream", &self.upstream),
            ("--pac", "pac", self.pac.as_slice()),
            ("--bypass", "bypass", &self.bypass),
            ("--bypass-file", "bypass_files", &self.bypass_file),
            ("--never-bypass", "never_bypass", &self.never_bypass),
            ("--block", "block", &self.block),
            ("--no-resolve", "resolve", resolve.as_slice()),
            ("--unresolved", "unresolved", self.unresolved.as_slice()),
            ("--kubeconfig", "discovery.kubeconfig", self.kubeconfig.as_slice()),
            ("--no-discovery", "discovery.enabled", discover.as_slice()),
            ("--state-dir", "state_dir", self.state_dir.as_slice()),
            ("--admin", "admin", self.admin.as_slice()),
            ("--log-level", "log.level", self.log_level.as_slice()),
            ("--log-format", "log.format", self.log_format.as_slice()),
        ];
        let mut table = Table::default();
        for (flag, key, values) in flags {
            let node = match values {
                [] => continue,
                [value] => Node::setting(flag, value),
                _ => Node {
                    value: Value::List(values.iter().map(|v| Node::setting(flag, v)).collect()),
                    place: Place::Setting(flag.into()),
                },
            };
            table.overlay(Table::with(key, node));
        }
        table
    }
}
