//! What needs root each time the daemon starts: the pods' address, and the firewall's table.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::path::Path;

use ipnet::IpNet;

use super::plan::{Content, Plan};
use super::record::{Redirection, Stage};
use super::{manager, usage};
use crate::config::{Config, DEFAULT_LISTEN, Listen};
use crate::daemon::Error;
use crate::node::files::Files;
use crate::route::METADATA;
use crate::target::{Host, Target};

pub const SCRIPT: &str = "/etc/firsthop/network.sh";
const TABLE: &str = "/etc/firsthop/transparent.nft";

/// Link-local, so that it is the same on every node and is routed to none.
pub const PODS_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 31, 28);

const PORTS: [u16; 2] = [80, 443];
/// Where containers' and pods' packets come in.
const BRIDGES: &str = "docker* br-* cni* nerdctl* podman* cali* lxc* lxdbr* incusbr*";
/// What leads to the pods of other nodes, or holds Services' addresses.
const OVERLAYS: &str = "flannel* cilium_* vxlan.calico tunl* kube-*";
/// Where containers get their addresses. The table keeps out other hosts that have such ones.
const PRIVATE: &str = "10.0.0.0/8 100.64.0.0/10 172.16.0.0/12 192.168.0.0/16 fc00::/7";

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

/// Adds the pods' listener to `config`, on the port of the first other one, and gives its address.
pub fn listen_for_pods(config: &mut Config) -> Result<SocketAddr, Error> {
    config.listen.retain(|listen| listen.address.ip() != PODS_ADDRESS);
    let mut fixed = config.listen.iter().map(|it| it.address).filter(|it| it.port() != 0);
    let port = fixed.clone().next().map_or(DEFAULT_LISTEN.port(), |it| it.port());
    if let Some(all) = fixed.find(|it| it.ip().is_unspecified() && it.port() == port) {
        return Err(usage(format_args!(
            "--pods needs a listener of its own, which {all} overlaps; listen on single addresses"
        )));
    }
    let address = SocketAddr::new(PODS_ADDRESS.into(), port);
    config.listen.push(Listen { address, allow: Vec::new(), pods: true });
    Ok(address)
}

/// Fits the listeners of `--transparent` to what a redirection needs.
pub fn listen_for_redirected(config: &mut Config) -> Result<(), Error> {
    let has_ipv6 = UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).is_ok();
    let port = config.transparent.first().map(|listen| listen.address.port());
    for Listen { address, allow, .. } in &mut config.transparent {
        // The kernel redirects to no other loopback address.
        let is_localhost =
            address.ip() == Ipv4Addr::LOCALHOST || address.ip() == Ipv6Addr::LOCALHOST;
        if !(address.ip().is_unspecified() || is_localhost)
            || address.port() == 0
            || Some(address.port()) != port
        {
            return Err(usage(
                "setup redirects to one fixed port: give --transparent alone, or as [::]:PORT, \
                 or as 127.0.0.1:PORT to leave containers out",
            ));
        }
        if address.ip().is_unspecified() {
            *allow = PRIVATE.split(' ').flat_map(str::parse).collect();
            address.set_ip(if has_ipv6 { address.ip() } else { Ipv4Addr::UNSPECIFIED.into() });
        }
    }
    Ok(())
}

/// Plans the script and its table, and says whether there is a script.
pub(super) fn plan(
    config: &Config,
    pod_networks: &[IpNet],
    plan: &mut Plan<'_>,
) -> io::Result<bool> {
    let choices = plan.record.choices.clone();
    let table = choices.transparent.and_then(|it| table(&it, config, pod_networks));
    if !choices.pods && table.is_none() {
        return Ok(false);
    }
    let address = if choices.pods { format!("{PODS_ADDRESS}/32") } else { String::new() };
    let path = if table.is_some() { TABLE } else { "" };
    let body = include_str!("network.sh").split_once("\n\n").unwrap_or_default().1;
    let script = format!("pods_address={address}\ntable={path}\n\n{body}");
    if let Some(table) = table {
        plan.want(Stage::Firsthop, TABLE, Content::text(&table))?;
    }
    plan.want(Stage::Firsthop, SCRIPT, Content::text(&script))?;
    Ok(true)
}

/// Runs one of the script's actions, if this node has it.
pub fn run(action: &str) -> io::Result<()> {
    match Path::new(SCRIPT).exists() {
        true => manager::run(&["sh", SCRIPT, action]).map(drop),
        false => Ok(()),
    }
}

/// The ports that the node's table is written to redirect, if it has one.
pub fn redirected_ports(files: &mut Files) -> Option<Vec<u16>> {
    let table = files.text(TABLE)?;
    let (ports, _) = table.split_once("tcp dport {")?.1.split_once('}')?;
    Some(ports.split(',').flat_map(|port| port.trim().parse()).collect())
}

/// Whether the kernel has the table, with its rules. Only root may ask.
pub fn is_table_loaded() -> io::Result<bool> {
    let tables = manager::run(&["nft", "list", "tables"])?;
    Ok(tables.lines().any(|line| line == "table inet firsthop")
        && manager::run(&["nft", "list", "table", "inet", "firsthop"])?.contains("redirect to"))
}

fn table(choice: &Redirection, config: &Config, pod_networks: &[IpNet]) -> Option<String> {
    let listeners = &config.transparent;
    let port = listeners.first()?.address.port();
    let ports = if choice.ports.is_empty() { &PORTS } else { &choice.ports[..] };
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
