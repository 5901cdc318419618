//! A rule: a pattern, an action and an origin.

use std::fmt;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::glob::Glob;
use super::provenance::Provenance;
use crate::target::{Host, Name};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub pattern: Pattern,
    pub action: Action,
    pub origin: Origin,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Pattern {
    pub hosts: Hosts,
    /// `None` matches every port.
    pub port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Hosts {
    All,
    Dotless,
    /// This name alone. Only discovery makes these: a Node does not own its subdomains.
    Exact(Name),
    /// This name and its subdomains.
    Domain(Name),
    Subdomains(Name),
    Glob(Glob),
    /// Host bits are zero.
    Net(IpNet),
}

/// In the order in which they win a tie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Block,
    Upstream,
    Direct,
}

/// Where a rule came from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    File(Arc<Path>, usize),
    /// A flag or an environment variable.
    Setting(Arc<str>),
    /// What discovery read it from, such as `Node worker-1`.
    Discovered(Arc<Provenance>),
    /// The interface that has this subnet. Only a guess, so any `never_bypass` beats it.
    Attached(Arc<str>),
    BuiltIn,
}

impl Origin {
    /// The lower rank wins a tie.
    pub(super) fn rank(&self) -> u8 {
        match self {
            Self::File(..) | Self::Setting(_) => 0,
            Self::Discovered(_) => 1,
            Self::Attached(_) => 2,
            Self::BuiltIn => 3,
        }
    }
}

impl From<Hosts> for Pattern {
    fn from(hosts: Hosts) -> Self {
        Self { hosts, port: None }
    }
}

impl From<Host> for Hosts {
    fn from(host: Host) -> Self {
        match host {
            Host::Name(name) => Self::Exact(name),
            Host::Ip(address) => Self::Net(address.into()),
        }
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts {
            Hosts::All => f.write_str("*"),
            Hosts::Dotless => f.write_str("<local>"),
            Hosts::Exact(name) | Hosts::Domain(name) => name.fmt(f),
            Hosts::Subdomains(name) => write!(f, ".{name}"),
            Hosts::Glob(glob) => glob.fmt(f),
            Hosts::Net(net) => {
                match net.addr() {
                    IpAddr::V6(address) if self.port.is_some() => write!(f, "[{address}]")?,
                    address => address.fmt(f)?,
                }
                let single = net.prefix_len() == net.max_prefix_len();
                if single { Ok(()) } else { write!(f, "/{}", net.prefix_len()) }
            }
        }?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path, line) => write!(f, "{}:{line}", path.display()),
            Self::Setting(name) => f.write_str(name),
            Self::Discovered(provenance) => provenance.fmt(f),
            Self::Attached(interface) => write!(f, "interface {interface}"),
            Self::BuiltIn => f.write_str("built-in"),
        }
    }
}

impl Serialize for Rule {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        use serde::ser::SerializeStruct as _;
        let mut rule = serializer.serialize_struct("Rule", 3)?;
        rule.serialize_field("rule", &self.pattern.to_string())?;
        rule.serialize_field("route", &self.action)?;
        rule.serialize_field("origin", &self.origin.to_string())?;
        rule.end()
    }
}

impl Action {
    /// The `route` of a log line.
    pub fn word(self) -> &'static str {
        match self {
            Self::Block => "block",
            Self::Upstream => "upstream",
            Self::Direct => "direct",
        }
    }
}
