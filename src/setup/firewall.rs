//! What needs root each time the daemon starts: the nftables table of `--transparent`, and the
//! address of `--pods`. One script does both, and the service runs it.

use std::io;
use std::net::IpAddr;
use std::path::Path;

use ipnet::IpNet;

use super::plan::{Content, Plan};
use super::record::{Redirection, Stage};
use crate::config::Config;
use crate::node::paths::{FIREWALL_TABLE, PODS_ADDRESS};
use crate::node::tool;
use crate::route::METADATA;
use crate::target::{Host, Target};

pub const SCRIPT: &str = "/etc/firsthop/network.sh";

const DEFAULT_PORTS: [u16; 2] = [80, 443];
/// The interfaces on which containers' and pods' packets come in.
const BRIDGES: &str = "docker* br-* cni* nerdctl* podman* cali* lxc* lxdbr* incusbr*";
/// The interfaces that lead to the pods of other nodes, or hold Services' addresses.
const OVERLAYS: &str = "flannel* cilium_* vxlan.calico tunl* kube-*";

pub fn is_for_containers(interface: &str) -> bool {
    let matches = |pattern: &str| match pattern.strip_suffix('*') {
        Some(start) => interface.starts_with(start),
        None => interface == pattern,
    };
    BRIDGES.split(' ').chain(OVERLAYS.split(' ')).any(matches)
}

/// Reads a value of `--transparent-interfaces`, which goes into the table between quotes.
pub fn interface_pattern(text: &str) -> Result<String, &'static str> {
    let name = text.strip_suffix('*').unwrap_or(text);
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    match is_plain && !name.is_empty() && text.len() < 16 {
        true => Ok(text.into()),
        false => Err("write an interface's name, or its start and a `*`"),
    }
}

/// Plans the script and its table, and says whether there is a script.
pub fn plan(config: &Config, pod_networks: &[IpNet], plan: &mut Plan<'_>) -> io::Result<bool> {
    let choices = plan.record.choices.clone();
    let table = choices.transparent.and_then(|it| table(&it, config, pod_networks));
    if !choices.pods && table.is_none() {
        return Ok(false);
    }
    let address = if choices.pods { format!("{PODS_ADDRESS}/32") } else { String::new() };
    let path = if table.is_some() { FIREWALL_TABLE } else { "" };
    let body = include_str!("network.sh").split_once("\n\n").unwrap_or_default().1;
    let script = format!("pods_address={address}\ntable={path}\n\n{body}");
    if let Some(table) = table {
        plan.want(Stage::Firsthop, FIREWALL_TABLE, Content::text(&table))?;
    }
    plan.want(Stage::Firsthop, SCRIPT, Content::text(&script))?;
    Ok(true)
}

/// Runs one of the script's actions, if this node has it.
pub fn run_script(action: &str) -> io::Result<()> {
    match Path::new(SCRIPT).exists() {
        true => tool::run(&["sh", SCRIPT, action]).map(drop),
        false => Ok(()),
    }
}

/// Fills in `transparent.nft`. There is no table without a transparent listener.
fn table(choice: &Redirection, config: &Config, pod_networks: &[IpNet]) -> Option<String> {
    let listeners = &config.transparent;
    let port = listeners.first()?.address.port();
    let ports = if choice.ports.is_empty() { &DEFAULT_PORTS } else { &choice.ports[..] };
    // Programs that are pointed at an upstream on one of those ports must still reach it.
    let upstreams = config.upstreams.iter().filter_map(|it| match &it.url.as_ref()?.address {
        Target { host: Host::Ip(ip), port } if ports.contains(port) => Some(IpNet::from(*ip)),
        _ => None,
    });
    let ports = ports.iter().map(u16::to_string).collect::<Vec<_>>().join(", ");
    let mut bridges: Vec<_> = choice.interfaces.iter().map(String::as_str).collect();
    if bridges.is_empty() {
        bridges.extend(BRIDGES.split(' '));
    }
    // Containers that are not served are still reached directly. A `br-` that was not chosen may be
    // the way out, though.
    let unserved = BRIDGES.split(' ').filter(|name| *name != "br-*" && !bridges.contains(name));
    let inner: Vec<_> =
        bridges.iter().copied().chain(unserved).chain(OVERLAYS.split(' ')).collect();
    let each = |names: &[&str], key: &str, verdict: &str| -> String {
        names.iter().map(|name| format!("\t\t{key} \"{name}\" {verdict}\n")).collect()
    };

    let addresses = || listeners.iter().map(|listen| listen.address.ip());
    if !addresses().any(|ip| ip.is_unspecified()) {
        bridges.clear();
    }
    let has_ipv4 = addresses().any(|ip| ip.is_ipv4() || ip.is_unspecified());
    let family = match (has_ipv4, addresses().any(|ip| ip.is_ipv6())) {
        (true, true) => "",
        (true, false) => "meta nfproto ipv4 ",
        (false, _) => "meta nfproto ipv6 ",
    };

    let metadata = METADATA.split(',').flat_map(str::parse::<IpAddr>).map(IpNet::from);
    let link_local = ["169.254.0.0/16", "fe80::/10"].into_iter().flat_map(str::parse);
    let spared = metadata.chain(link_local).chain(upstreams).chain(pod_networks.to_vec()).collect();
    let spare = |net: &IpNet| {
        format!("\t\t{} daddr {net} return\n", if net.addr().is_ipv4() { "ip" } else { "ip6" })
    };
    let spared: String = IpNet::aggregate(&spared).iter().map(spare).collect();

    Some(format!(
        include_str!("transparent.nft"),
        port = port,
        ports = ports,
        family = family,
        spared = spared,
        to_containers = each(&inner, "oifname", "return"),
        from_containers = each(&bridges, "iifname", "goto forwarded"),
        between_containers = each(&inner, "fib daddr oifname", "return"),
    ))
}
