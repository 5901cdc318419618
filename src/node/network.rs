//! The node's default route, and the firewall table that setup has given it.

use std::io;

use super::files::Files;
use super::paths::FIREWALL_TABLE;
use super::tool;

/// The interface of the IPv4 default route with the lowest metric.
pub fn default_interface(files: &mut Files) -> Option<String> {
    let table = files.text("/proc/net/route")?;
    let defaults =
        table.lines().filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [interface, "00000000", _, _, _, _, metric, "00000000", ..] => {
                Some((metric.parse::<u32>().ok()?, interface))
            }
            _ => None,
        });
    defaults.min().map(|(_, interface)| interface.to_owned())
}

/// The ports that the table's file redirects, if the node has one. The file is read because setup's
/// record is closed to other users, and because an administrator may have edited the table.
pub fn redirected_ports(files: &mut Files) -> Option<Vec<u16>> {
    let table = files.text(FIREWALL_TABLE)?;
    let (ports, _) = table.split_once("tcp dport {")?.1.split_once('}')?;
    Some(ports.split(',').flat_map(|port| port.trim().parse()).collect())
}

/// Whether the kernel has the table, with its rules. Only root may ask.
pub fn is_table_loaded() -> io::Result<bool> {
    let tables = tool::run(&["nft", "list", "tables"])?;
    Ok(tables.lines().any(|line| line == "table inet firsthop")
        && tool::run(&["nft", "list", "table", "inet", "firsthop"])?.contains("redirect to"))
}
