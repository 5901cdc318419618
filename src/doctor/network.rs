//! What setup has put into the kernel, which other programs may take out again.

use tokio::task::spawn_blocking;

use super::finding::{Check, Finding, listed};
use super::report::Notes;
use crate::config::Config;
use crate::node::files::Files;
use crate::setup::network::{self, PODS_ADDRESS};
use crate::sys::netlink;

const RELOAD: &str = "reload firsthop (`systemctl reload firsthop` or `rc-service firsthop \
    reload`), or start it if it is stopped; if that does not help, read its log";

pub fn pods_address(config: &Config) -> Option<Finding> {
    let is_wanted = config.listen.iter().any(|listen| listen.address.ip() == PODS_ADDRESS);
    (is_wanted && !netlink::is_local(PODS_ADDRESS.into())).then(|| {
        let message = format!("lo lacks {PODS_ADDRESS}, where k3s, RKE2 and pods reach firsthop");
        Check::DaemonPodsAddress.error(message, RELOAD)
    })
}

/// Gives the ports on which this process's own connections may be redirected.
pub async fn table(config: &Config, notes: &Notes) -> Vec<u16> {
    let ports = network::redirected_ports(&mut Files::under(&config.root));
    let Some(ports) = ports.filter(|_| !config.transparent.is_empty()) else { return Vec::new() };
    let is_loaded = spawn_blocking(network::is_table_loaded).await;
    let is_loaded = is_loaded.unwrap_or_else(|why| Err(why.into()));
    let (table, shown) = ("the nftables table `inet firsthop`", listed(&ports));
    notes.add(match &is_loaded {
        Ok(true) => Check::DaemonTable.ok(format_args!("{table} redirects ports {shown}")),
        Ok(false) => Check::DaemonTable.error(
            format_args!("{table} is not loaded, so ports {shown} are not redirected to firsthop"),
            RELOAD,
        ),
        Err(why) => Check::DaemonTable.warning(
            format_args!("{table} cannot be looked at: {why}"),
            "run doctor as root, with nftables installed",
        ),
    });
    if is_loaded.unwrap_or(true) { ports } else { Vec::new() }
}
