//! What the sources say, before it is judged. This is also the stored form.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;

use ipnet::IpNet;
use serde::{Deserialize, Deserializer, Serialize};

use super::files::Files;
use crate::route::{Provenance, list};
use crate::target::{Host, Name, UrlParts, split_port};

/// Facts by source, such as `k3s` or `Nodes`.
pub type Knowledge = BTreeMap<String, Facts>;

/// One source's facts by provenance, such as `Node worker-1`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Facts(pub BTreeMap<Provenance, Vec<Fact>>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fact {
    Host(#[serde(with = "as_text")] Host),
    /// A server that this node's agent is meant to reach by the proxy, whatever else is known of it.
    ProxiedServer(#[serde(with = "as_text")] Host),
    Domain(#[serde(with = "as_text")] Name),
    Pods(
        #[serde(serialize_with = "as_text::serialize", deserialize_with = "stored_network")] IpNet,
    ),
    Services(
        #[serde(serialize_with = "as_text::serialize", deserialize_with = "stored_network")] IpNet,
    ),
    /// A subnet of the interface that the provenance names.
    Subnet(
        #[serde(serialize_with = "as_text::serialize", deserialize_with = "stored_network")] IpNet,
    ),
    // The rest describe a Node, and are read together with the others of their provenance.
    NodeName(#[serde(with = "as_text")] Name),
    InternalIp(#[serde(deserialize_with = "stored_address")] IpAddr),
    ExternalIp(#[serde(deserialize_with = "stored_address")] IpAddr),
    KubeletPort(u16),
}

/// Reads one value of a setting, or says what it should have been.
pub type Reader = fn(&str) -> Result<Fact, &'static str>;

impl Fact {
    /// From a name, an address, either with a port, or a URL.
    pub fn host(text: &str) -> Result<Self, &'static str> {
        host(text).map(Self::Host)
    }

    pub fn proxied_server(text: &str) -> Result<Self, &'static str> {
        host(text).map(Self::ProxiedServer)
    }

    pub fn domain(text: &str) -> Result<Self, &'static str> {
        text.trim_start_matches('.').parse().map(Self::Domain).map_err(|_| "a domain")
    }

    pub fn pods(text: &str) -> Result<Self, &'static str> {
        network(text).map(Self::Pods)
    }

    pub fn services(text: &str) -> Result<Self, &'static str> {
        network(text).map(Self::Services)
    }
}

impl Facts {
    pub fn add(&mut self, from: &Provenance, facts: impl IntoIterator<Item = Fact>) {
        for fact in facts {
            let known = self.0.entry(from.clone()).or_default();
            if !known.contains(&fact) {
                known.push(fact);
            }
        }
    }

    /// Adds each value of a comma-separated setting, and complains of those that mean nothing.
    pub fn add_setting(&mut self, files: &mut Files, setting: Setting<'_>, read: Reader) {
        let Setting { key, list, file } = setting;
        for value in values(list) {
            match read(value) {
                Ok(fact) => self.add(&Provenance::setting(key, file), [fact]),
                Err(expected) => files.complain(file, format_args!("{key} is not {expected}")),
            }
        }
    }

    pub fn merge(&mut self, other: Self) {
        other.0.into_iter().for_each(|(from, facts)| self.add(&from, facts));
    }

    pub fn iter(&self) -> impl Iterator<Item = &Fact> {
        self.0.values().flatten()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[derive(Clone, Copy)]
pub struct Setting<'a> {
    pub key: &'a str,
    pub list: &'a str,
    pub file: &'a Path,
}

pub fn values(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(|value| value.trim().trim_matches(['"', '\''])).filter(|it| !it.is_empty())
}

pub fn host(text: &str) -> Result<Host, &'static str> {
    let host = split_port(UrlParts::of(text).authority).and_then(|(host, _)| host.parse());
    host.map_err(|_| "a name or an address")
}

fn network(text: &str) -> Result<IpNet, &'static str> {
    text.parse().map(list::canonical).map_err(|_| "a network")
}

fn stored_network<'de, D: Deserializer<'de>>(from: D) -> Result<IpNet, D::Error> {
    as_text::deserialize(from).map(list::canonical)
}

fn stored_address<'de, D: Deserializer<'de>>(from: D) -> Result<IpAddr, D::Error> {
    IpAddr::deserialize(from).map(|address| address.to_canonical())
}

mod as_text {
    use std::fmt::Display;
    use std::str::FromStr;

    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(value: &impl Display, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(value)
    }

    pub fn deserialize<'de, D: Deserializer<'de>, T>(from: D) -> Result<T, D::Error>
    where
        T: FromStr<Err: Display>,
    {
        String::deserialize(from)?.parse().map_err(de::Error::custom)
    }
}
