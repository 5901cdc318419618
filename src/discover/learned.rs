//! What discovery hands to the router.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use crate::route::Rule;
use crate::target::Name;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Learned {
    pub rules: Vec<Arc<Rule>>,
    /// The addresses in each Node's status, under each of its names. The names are their owners'
    /// choice, so they hold only on `kubelet_ports`.
    pub nodes: HashMap<Name, Vec<IpAddr>>,
    pub kubelet_ports: Vec<u16>,
    /// Who may use a listener for pods.
    pub pod_networks: Vec<IpNet>,
    /// Nodes are followed, or are about to be, here or by `firsthop discover`: an unknown name on
    /// a kubelet's port is worth a short wait.
    pub follows_nodes: bool,
    /// The API server's name, unless its kubeconfig gives an address or asks for a proxy.
    pub api_server: Option<Name>,
    /// The API has been asked for its first list, here or by `firsthop discover`, and has neither
    /// given it nor failed. A private address that has no rule may be about to get one.
    pub first_list_pending: bool,
}
