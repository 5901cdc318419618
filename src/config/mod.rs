//! Files, flags and the environment, turned into one validated, immutable value.
//!
//! Every source becomes a [`tree`] whose values remember where they stood. The trees are laid
//! over each other and read once, so a setting has one parser however it was given.

mod client;
mod environment;
mod error;
mod files;
mod flags;
mod read;
mod rules;
mod secret;
mod tree;
mod units;
mod upstream;

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Serialize, Serializer};

pub use self::client::{client_address, client_url, client_variables};
pub use self::environment::Environment;
pub use self::error::Error;
pub use self::flags::Flags;
pub use self::read::CREDENTIAL_STORE;
pub use self::secret::Secret;
pub use self::upstream::{Auth, Credentials, ProxyScheme, ProxyUrl, Traffic, Upstream};
use crate::route::{Origin, Rule};
use crate::target::Host;

pub const DEFAULT_LISTEN: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 3128));

/// Serializes as `check` prints it, with secrets hidden.
#[derive(Clone, Debug, Serialize)]
pub struct Config {
    /// The configuration files that were read, in order.
    pub files: Vec<PathBuf>,
    /// Where the node's files are: `/` unless `--root` moved it.
    pub root: PathBuf,
    pub listen: Vec<Listen>,
    /// Sockets from the service manager take the default's place.
    #[serde(skip)]
    pub is_listen_default: bool,
    /// For a listener that has no list of its own.
    #[serde(serialize_with = "each_shown")]
    pub allow: Vec<IpNet>,
    pub transparent: Vec<Listen>,
    /// Who may connect from this host, beside root. Empty admits everybody.
    pub allow_users: Vec<User>,
    #[serde(rename = "client")]
    pub clients: Vec<Login>,
    pub tls: ListenerTls,
    /// In failover order.
    #[serde(rename = "upstream")]
    pub upstreams: Vec<Upstream>,
    pub pac: Option<Pac>,
    #[serde(serialize_with = "each_rule")]
    pub rules: Vec<Arc<Rule>>,
    /// False when a list held `<-loopback>`.
    pub bypass_loopback: bool,
    pub resolve: bool,
    pub unresolved: Unresolved,
    pub discovery: Discovery,
    pub state_dir: Option<PathBuf>,
    pub admin: Option<Admin>,
    pub threads: Option<usize>,
    pub log: Log,
    pub timeouts: Timeouts,
    pub limits: Limits,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Listen {
    pub address: SocketAddr,
    /// Who may connect, beside this host.
    #[serde(serialize_with = "each_shown")]
    pub allow: Vec<IpNet>,
    /// Admits the cluster's pods too, and serves them only what goes upstream.
    pub pods: bool,
}

/// A user's name or id.
#[derive(Clone, Debug, Serialize)]
#[serde(transparent)]
pub struct User {
    pub name: String,
    #[serde(skip)]
    pub origin: Origin,
}

/// Credentials that a client may present.
#[derive(Clone, Debug, Serialize)]
pub struct Login {
    pub username: String,
    pub password: Secret,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct ListenerTls {
    /// Without one, a local CA issues the certificate.
    #[serde(flatten)]
    pub identity: Option<Identity>,
    /// More names for the local CA to vouch for.
    #[serde(serialize_with = "each_shown")]
    pub names: Vec<Host>,
}

/// The files of a certificate chain and its private key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Identity {
    pub cert: PathBuf,
    pub key: PathBuf,
}

#[derive(Clone, Debug, Serialize)]
pub struct Pac {
    pub source: PacSource,
    #[serde(serialize_with = "units::show_duration")]
    pub refresh: Duration,
    /// For proxies that the script names and no `[[upstream]]` entry does.
    pub credentials: Credentials,
    /// Roots for the `https://` proxies that the script names, from `--upstream-ca`.
    pub ca_file: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum PacSource {
    File(PathBuf),
    /// `http://` or `https://`, without credentials.
    Url(#[serde(serialize_with = "without_query")] String),
}

/// What becomes of a name when the lookup that would match it against networks gets no answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Unresolved {
    /// It goes upstream, unless it is presumed internal.
    #[default]
    Upstream,
    /// Every name is presumed internal, so none goes upstream on a guess.
    Refuse,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Discovery {
    pub enabled: bool,
    pub kubeconfig: Option<PathBuf>,
    /// Where `firsthop discover` writes what it knows, if not in the usual place.
    pub state_file: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum Admin {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Log {
    #[serde(serialize_with = "shown")]
    pub level: tracing::level_filters::LevelFilter,
    pub format: LogFormat,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Timeouts {
    /// For a client to send a whole request head or handshake.
    #[serde(serialize_with = "units::show_duration")]
    pub head: Duration,
    /// Between two plain requests on a connection. Tunnels have no idle limit.
    #[serde(serialize_with = "units::show_duration")]
    pub idle: Duration,
    /// For a lookup that only serves to match a name against CIDR rules.
    #[serde(serialize_with = "units::show_duration")]
    pub lookup: Duration,
    /// For the lookup of a next hop, and again for connecting to it.
    #[serde(serialize_with = "units::show_duration")]
    pub dial: Duration,
    #[serde(serialize_with = "units::show_duration")]
    pub tls: Duration,
    /// For an upstream to open a tunnel.
    #[serde(serialize_with = "units::show_duration")]
    pub upstream: Duration,
    /// For the head of the answer to a plain request, which may be a long poll.
    #[serde(serialize_with = "units::show_duration")]
    pub response: Duration,
    #[serde(serialize_with = "units::show_duration")]
    pub pac: Duration,
    /// For open connections to end after a stop.
    #[serde(serialize_with = "units::show_duration")]
    pub drain: Duration,
    /// For open connections to end after a hand-over to a new binary.
    #[serde(serialize_with = "units::show_duration")]
    pub upgrade: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Limits {
    pub head_size: usize,
    pub connections: usize,
    /// For each client address.
    pub connections_per_client: usize,
    /// Lookups under way.
    pub lookups: usize,
    /// Names in the lookup cache.
    pub names: usize,
    /// Connections kept open to next hops for plain requests.
    pub idle_connections: usize,
    pub config_size: usize,
    pub list_size: usize,
    pub pac_size: usize,
    pub pac_memory: usize,
}

/// How much of what the configuration names has to be there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Needs {
    /// Secrets and keys may be unreadable, as they are for a user who runs `explain`.
    Settings,
    Everything,
}

impl Config {
    /// Where it is to listen for clients.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.listen.iter().chain(&self.transparent).map(|listen| listen.address).collect()
    }

    /// Flags over the files over the environment over the defaults.
    pub fn load(flags: &Flags, environment: &Environment, needs: Needs) -> Result<Self, Error> {
        read::config(flags, environment, needs)
    }
}

/// Where the node's `path` is when its files are under `root`.
pub fn under(root: &Path, path: impl AsRef<Path>) -> PathBuf {
    let path = path.as_ref();
    root.join(path.strip_prefix("/").unwrap_or(path))
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            head: Duration::from_secs(30),
            // Longer than the 90 s for which Go keeps a connection, so that the client closes first.
            idle: Duration::from_mins(2),
            lookup: Duration::from_secs(1),
            dial: Duration::from_secs(10),
            tls: Duration::from_secs(10),
            upstream: Duration::from_secs(20),
            response: Duration::from_mins(5),
            pac: Duration::from_secs(5),
            drain: Duration::from_secs(5),
            upgrade: Duration::from_hours(24),
        }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            head_size: 128 << 10,
            connections: 65_536,
            connections_per_client: 16_384,
            lookups: 128,
            names: 8_192,
            idle_connections: 256,
            config_size: 16 << 20,
            list_size: 16 << 20,
            pac_size: 8 << 20,
            pac_memory: 64 << 20,
        }
    }
}

impl std::fmt::Display for Admin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(path) => path.display().fmt(f),
        }
    }
}

fn shown<S: Serializer>(value: &impl std::fmt::Display, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(value)
}

/// A query may hold a token.
fn without_query<S: Serializer>(url: &str, to: S) -> Result<S::Ok, S::Error> {
    match url.split_once('?') {
        Some((start, _)) => to.collect_str(&format_args!("{start}?<hidden>")),
        None => to.serialize_str(url),
    }
}

fn each_shown<S: Serializer>(values: &[impl ToString], to: S) -> Result<S::Ok, S::Error> {
    to.collect_seq(values.iter().map(ToString::to_string))
}

fn each_rule<S: Serializer>(rules: &[Arc<Rule>], to: S) -> Result<S::Ok, S::Error> {
    to.collect_seq(rules.iter().map(Arc::as_ref))
}
