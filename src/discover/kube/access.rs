//! Credentials for the API, and what to ask for with them.

use super::objects::Kind;
use crate::node::kubeconfig::Kubeconfig;
use crate::target::{Host, Name};

#[derive(Clone, PartialEq, Eq)]
pub struct ApiAccess {
    pub kubeconfig: Kubeconfig,
    pub kinds: &'static [Kind],
    /// Whether a refusal to list Nodes is a fault.
    pub lists_nodes: bool,
}

impl ApiAccess {
    pub fn is_usable(&self) -> bool {
        self.kubeconfig.credentials.is_ok()
    }

    /// Whether `new` differs at most in its credentials.
    pub fn continues(&self, new: &Self) -> bool {
        self.kubeconfig.server == new.kubeconfig.server
            && self.kubeconfig.file == new.kubeconfig.file
    }

    /// The server's name, if it is up to DNS whether the server goes direct.
    pub fn server_name(&self) -> Option<&Name> {
        let server = &self.kubeconfig.server;
        match &server.target.host {
            Host::Name(name) if !server.proxied => Some(name),
            _ => None,
        }
    }
}
