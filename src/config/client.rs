//! What a client is told, so that it uses firsthop.

use std::net::{Ipv4Addr, SocketAddr};

use super::listen::Listen;
use crate::route::METADATA;

/// The URL for a client on this host. It has an IP address, as k3s takes a name for a node's.
pub fn client_url(listeners: &[Listen]) -> Option<String> {
    Some(format!("http://{}", client_address(listeners)?))
}

/// Where a client on this host connects.
pub fn client_address(listeners: &[Listen]) -> Option<SocketAddr> {
    let addresses =
        listeners.iter().map(|listen| listen.address).filter(|address| address.port() != 0);
    let local = addresses.map(|address| match address.ip().is_unspecified() {
        true => SocketAddr::new(Ipv4Addr::LOCALHOST.into(), address.port()),
        false => address,
    });
    local.min_by_key(|address| !address.ip().is_loopback())
}

/// The variables, in both cases, for a client of the proxy at `url`.
///
/// kubeadm copies them into the API server, which finds a webhook's `name.namespace.svc` only if it
/// dials that by itself. `.cluster.local` is left to firsthop, which can look such names up.
pub fn client_variables(url: &str) -> Vec<(String, String)> {
    let direct = format!("localhost,127.0.0.1,127.0.0.0/8,::1,{METADATA},.svc");
    [("HTTP_PROXY", url), ("HTTPS_PROXY", url), ("NO_PROXY", &direct)]
        .into_iter()
        .flat_map(|(name, value)| {
            [name.to_owned(), name.to_lowercase()].map(|name| (name, value.to_owned()))
        })
        .collect()
}
