//! Where discovery found a fact.
//!
//! The displayed text is also the stored form, in `cluster.json`. Any text parses, and is displayed
//! again as it was, so a file of another release loses nothing.

use std::fmt;
use std::path::Path;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub enum Provenance {
    /// A Node of the API, by name.
    Node(Box<str>),
    ServiceCidr(Box<str>),
    ConfigMap(Box<str>),
    /// An object that the API once gave and now withholds. It may be a former cluster's.
    Unconfirmed(Box<Self>),
    /// An interface of this host, by name.
    Interface(Box<str>),
    /// A route that the CNI has made, by the name of its link.
    Route(Box<str>),
    HostName,
    /// A longer form of the host's name, from `/etc/hosts`.
    HostAlias,
    Setting {
        key: Box<str>,
        file: Box<str>,
    },
    /// What a distribution does when `key` is not set. A provisional default gives way to what
    /// the API says.
    Default {
        distribution: Box<str>,
        key: Box<str>,
        provisional: bool,
    },
    /// An environment variable, or anything that another release has stored.
    Other(Box<str>),
}

const PROVISIONAL: &str = " (provisional)";
const UNCONFIRMED: &str = " (unconfirmed)";

impl Provenance {
    pub fn setting(key: &str, file: &Path) -> Self {
        Self::Setting { key: key.into(), file: file.to_string_lossy().into() }
    }

    pub fn default_of(distribution: &str, key: &str) -> Self {
        Self::Default { distribution: distribution.into(), key: key.into(), provisional: false }
    }

    pub fn is_provisional(&self) -> bool {
        matches!(self, Self::Default { provisional: true, .. })
    }

    /// Whether it is an object that names the cluster's Service networks in full. Any other
    /// ServiceCIDR only adds to them.
    pub fn defines_services(&self) -> bool {
        match self {
            Self::ServiceCidr(name) => &**name == "kubernetes",
            Self::ConfigMap(name) => &**name == "kubeadm-config",
            _ => false,
        }
    }
}

impl fmt::Display for Provenance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node(name) => write!(f, "Node {name}"),
            Self::ServiceCidr(name) => write!(f, "ServiceCIDR {name}"),
            Self::ConfigMap(name) => write!(f, "ConfigMap {name}"),
            Self::Unconfirmed(object) => write!(f, "{object}{UNCONFIRMED}"),
            Self::Interface(name) => write!(f, "interface {name}"),
            Self::Route(link) => write!(f, "route {link}"),
            Self::HostName => f.write_str("host name"),
            Self::HostAlias => f.write_str("host name in /etc/hosts"),
            Self::Setting { key, file } => write!(f, "{key} in {file}"),
            Self::Default { distribution, key, provisional } => {
                let mark = if *provisional { PROVISIONAL } else { "" };
                write!(f, "{distribution} default {key}{mark}")
            }
            Self::Other(text) => f.write_str(text),
        }
    }
}

impl From<&str> for Provenance {
    fn from(text: &str) -> Self {
        match text.split_once(' ') {
            Some(("Node", name)) => Self::Node(name.into()),
            Some((kind @ ("ServiceCIDR" | "ConfigMap"), name)) => {
                let object = if kind == "ConfigMap" { Self::ConfigMap } else { Self::ServiceCidr };
                match name.strip_suffix(UNCONFIRMED) {
                    Some(name) => Self::Unconfirmed(object(name.into()).into()),
                    None => object(name.into()),
                }
            }
            Some(("interface", name)) => Self::Interface(name.into()),
            Some(("route", link)) => Self::Route(link.into()),
            Some(("host", "name")) => Self::HostName,
            Some(("host", "name in /etc/hosts")) => Self::HostAlias,
            Some((distribution, rest)) if let Some(key) = rest.strip_prefix("default ") => {
                let unmarked = key.strip_suffix(PROVISIONAL);
                Self::Default {
                    distribution: distribution.into(),
                    key: unmarked.unwrap_or(key).into(),
                    provisional: unmarked.is_some(),
                }
            }
            _ => match text.split_once(" in ") {
                Some((key, file)) => Self::Setting { key: key.into(), file: file.into() },
                None => Self::Other(text.into()),
            },
        }
    }
}

impl From<String> for Provenance {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl From<Provenance> for String {
    fn from(provenance: Provenance) -> Self {
        provenance.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::Provenance::{self, *};

    #[test]
    fn what_version_1_stored_keeps_its_meaning() {
        let setting = |key, file: &str| Provenance::setting(key, file.as_ref());
        let guess = Default { distribution: "rke2".into(), key: "a-b".into(), provisional: true };
        for (text, meaning) in [
            ("Node a in b", Node("a in b".into())),
            ("ServiceCIDR extra", ServiceCidr("extra".into())),
            ("ConfigMap c (unconfirmed)", Unconfirmed(ConfigMap("c".into()).into())),
            ("interface eth0", Interface("eth0".into())),
            ("host name", HostName),
            ("host name in /etc/hosts", HostAlias),
            ("pod network in /a in b", setting("pod network", "/a in b")),
            ("server in /a default (provisional)", setting("server", "/a default (provisional)")),
            ("k3s default cluster-cidr", Provenance::default_of("k3s", "cluster-cidr")),
            ("rke2 default a-b (provisional)", guess),
            ("KUBERNETES_SERVICE_HOST", Other("KUBERNETES_SERVICE_HOST".into())),
        ] {
            assert_eq!((Provenance::from(text), meaning.to_string()), (meaning, text.into()));
        }
    }

    #[test]
    fn any_text_is_displayed_as_it_was_stored() {
        let words = "Node ConfigMap interface host name in default (provisional) (unconfirmed) a ";
        let mut texts = vec![String::new()];
        for _ in 0..4 {
            let longer = |text| words.split(' ').map(move |word| format!("{word} {text}"));
            texts = texts.iter().flat_map(longer).collect();
            for text in texts.iter().flat_map(|text| [text, text.trim_end()]) {
                assert_eq!(Provenance::from(text).to_string(), text);
            }
        }
    }
}
