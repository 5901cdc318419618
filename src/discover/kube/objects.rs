//! The few fields that matter of the API's objects. The parser skips the rest without keeping it.

use std::net::IpAddr;

use serde::Deserialize;

use crate::discover::trust::KUBELET_PORT;
use crate::node::facts::Fact;
use crate::node::kubeadm;
use crate::route::Provenance;
use crate::target::Host;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Nodes,
    ServiceCidrs,
    KubeadmConfig,
}

#[derive(Deserialize)]
pub struct Event<T> {
    #[serde(rename = "type")]
    pub change: Change,
    pub object: T,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Change {
    Added,
    Modified,
    Deleted,
    Bookmark,
    Error,
}

/// The body of a refusal.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Refusal {
    pub code: u16,
    pub message: String,
    pub details: Details,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Details {
    pub retry_after_seconds: Option<u64>,
    causes: Vec<Cause>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Cause {
    reason: String,
}

impl Details {
    /// Whether the version that was asked for is newer than any that the cluster has.
    pub fn is_from_the_future(&self) -> bool {
        self.causes.iter().any(|cause| cause.reason == "ResourceVersionTooLarge")
    }
}

/// An object of any [`Kind`].
#[derive(Deserialize)]
pub struct Object {
    #[serde(default)]
    pub metadata: Metadata,
    spec: Option<Spec>,
    status: Option<Status>,
    data: Option<Data>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    name: String,
    pub resource_version: String,
    #[serde(rename = "continue")]
    pub next_page: String,
}

#[derive(Default, Deserialize)]
struct Spec {
    #[serde(rename = "podCIDR")]
    pod_cidr: Option<String>,
    #[serde(rename = "podCIDRs")]
    pod_cidrs: Option<Vec<String>>,
    cidrs: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    addresses: Option<Vec<Address>>,
    daemon_endpoints: DaemonEndpoints,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Address {
    #[serde(rename = "type")]
    kind: String,
    address: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DaemonEndpoints {
    kubelet_endpoint: Endpoint,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Endpoint {
    #[serde(rename = "Port", alias = "port")]
    port: i64,
}

#[derive(Deserialize)]
struct Data {
    #[serde(rename = "ClusterConfiguration", default)]
    configuration: String,
}

/// A kubelet reports a handful. One Node must not be able to fill the memory of all the others.
const MAX_ADDRESSES: usize = 256;
/// The API server allows no longer one.
const MAX_NAME: usize = 253;

impl Kind {
    /// Nodes come first.
    pub const ALL: &[Self] = &[Self::Nodes, Self::ServiceCidrs, Self::KubeadmConfig];
    /// Those that any cluster may have.
    pub const BUILT_IN: &[Self] = &[Self::Nodes, Self::ServiceCidrs];

    pub fn source(self) -> &'static str {
        match self {
            Self::Nodes => "Nodes",
            Self::ServiceCidrs => "ServiceCIDRs",
            Self::KubeadmConfig => "kubeadm-config",
        }
    }

    pub(super) fn path(self) -> &'static str {
        match self {
            Self::Nodes => "/api/v1/nodes",
            Self::ServiceCidrs => "/apis/networking.k8s.io/v1/servicecidrs",
            Self::KubeadmConfig => "/api/v1/namespaces/kube-system/configmaps",
        }
    }

    pub fn provenance(self, object: &Object) -> Provenance {
        let name = object.metadata.name.escape_default().take(MAX_NAME).collect();
        match self {
            Self::Nodes => Provenance::Node(name),
            Self::ServiceCidrs => Provenance::ServiceCidr(name),
            Self::KubeadmConfig => Provenance::ConfigMap(name),
        }
    }

    /// The API `server` is left out: whether it goes direct depends on its addresses.
    pub fn facts(self, object: Object, server: &Host) -> Result<Vec<Fact>, String> {
        Ok(match self {
            Self::Nodes => node_facts(object),
            Self::ServiceCidrs => {
                let cidrs = object.spec.and_then(|spec| spec.cidrs).unwrap_or_default();
                cidrs.iter().flat_map(|cidr| Fact::services(cidr)).collect()
            }
            Self::KubeadmConfig => {
                let yaml = object.data.map(|data| data.configuration).unwrap_or_default();
                let mut facts = kubeadm::cluster_facts(&yaml)?;
                facts.retain(|fact| !matches!(fact, Fact::Host(host) if host == server));
                facts
            }
        })
    }
}

/// The API server does not check a Node's addresses, so one that means nothing is left out.
fn node_facts(node: Object) -> Vec<Fact> {
    let (spec, status) = (node.spec.unwrap_or_default(), node.status.unwrap_or_default());
    let name = node.metadata.name.parse().ok().and_then(named);
    let addresses = status.addresses.iter().flatten().take(MAX_ADDRESSES).filter_map(|it| {
        match (it.kind.as_str(), it.address.parse().ok()?) {
            ("InternalIP", Host::Ip(ip)) => usable(ip).map(Fact::InternalIp),
            (_, host) => named(host),
        }
    });
    let pods = spec.pod_cidr.iter().chain(spec.pod_cidrs.iter().flatten()).take(MAX_ADDRESSES);
    let port = u16::try_from(status.daemon_endpoints.kubelet_endpoint.port).ok();
    let port = port.filter(|port| ![0, KUBELET_PORT].contains(port)).map(Fact::KubeletPort);

    let mut facts = Vec::new();
    for fact in
        name.into_iter().chain(addresses).chain(pods.flat_map(|it| Fact::pods(it))).chain(port)
    {
        if !facts.contains(&fact) {
            facts.push(fact);
        }
    }
    facts.shrink_to_fit();
    facts
}

/// A Node may be named after an address, which then counts as an external one does.
fn named(host: Host) -> Option<Fact> {
    match host {
        Host::Name(name) => Some(Fact::NodeName(name)),
        Host::Ip(address) => usable(address).map(Fact::ExternalIp),
    }
}

fn usable(address: IpAddr) -> Option<IpAddr> {
    (!address.is_unspecified() && !address.is_multicast()).then_some(address)
}
