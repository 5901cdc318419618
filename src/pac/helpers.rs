//! The native half of the functions that a script may call. Nothing can interrupt these, so each
//! takes time in proportion to its input.

use std::net::{IpAddr, UdpSocket};

use ipnet::IpNet;
use rquickjs::prelude::Func;
use rquickjs::{Coerced, Ctx, Function, Object};

use crate::sys::interfaces;
use crate::target::{Host, Name};

type Text = Coerced<String>;

/// Defines the helpers as globals. `resolve` gives `None` when the run is being stopped.
pub fn install(
    ctx: &Ctx<'_>,
    resolve: impl Fn(Name) -> Option<Vec<IpAddr>> + 'static,
) -> rquickjs::Result<()> {
    let resolve = move |host: Text| match host.parse() {
        Ok(Host::Name(name)) => resolve(name).map(spell),
        Ok(Host::Ip(address)) => Some(spell([address])),
        Err(_) => Some(Vec::new()),
    };
    let alert = |text: Text| tracing::debug!("the PAC script says: {:.500}", *text);
    let native = Object::new(ctx.clone())?;
    native.set("resolve", Func::from(resolve))?;
    native.set("alert", Func::from(alert))?;
    native.set("ownAddresses", Func::from(|| spell(own_addresses())))?;
    native.set("matchStars", Func::from(|text: Text, glob: Text| match_stars(&text, &glob)))?;
    native.set("dottedQuad", Func::from(|text: Text| dotted_quad(&text)))?;
    native.set("isInNetEx", Func::from(|list: Text, net: Text| is_in_net(&list, &net)))?;
    native.set("sortAddresses", Func::from(|list: Text| sort_addresses(&list)))?;
    ctx.eval::<Function, _>(include_str!("helpers.js"))?.call((native,))
}

fn spell(addresses: impl IntoIterator<Item = IpAddr>) -> Vec<String> {
    addresses.into_iter().map(|address| address.to_string()).collect()
}

/// The source addresses of the default routes, or else the addresses of the interfaces.
fn own_addresses() -> Vec<IpAddr> {
    // Reserved for documentation, so only a default route leads there.
    let far: [IpAddr; 2] = [[203, 0, 113, 1].into(), [0x2001, 0xdb8, 0, 0, 0, 0, 0, 1].into()];
    let routed: Vec<_> = far.into_iter().filter_map(source_for).collect();
    if !routed.is_empty() {
        return routed;
    }
    let is_link_local = |address: &IpAddr| match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    let all = interfaces::addresses().unwrap_or_default().into_iter();
    let live = all.filter(|it| it.link.has_carrier).map(|it| it.net.addr());
    live.filter(|address| !address.is_loopback() && !is_link_local(address)).collect()
}

/// Connecting a datagram socket picks a route and sends nothing.
fn source_for(destination: IpAddr) -> Option<IpAddr> {
    let any = if destination.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" };
    let socket = UdpSocket::bind(any).ok()?;
    socket.connect((destination, 9)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

/// Matches a pattern whose only special character is `*`, which spares most calls of `shExpMatch`
/// the compiling of a regular expression. `None` for any other pattern.
fn match_stars(text: &str, pattern: &str) -> Option<bool> {
    if pattern.contains(['?', '[', ']', '(', ')', '{', '}', '|', '+', '^', '$', '\\']) {
        return None;
    }
    let mut pieces = pattern.split('*');
    let (first, Some(last)) = (pieces.next()?, pieces.next_back()) else {
        return Some(text == pattern);
    };
    let middle = text.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    let rest = middle
        .and_then(|middle| pieces.try_fold(middle, |rest, piece| Some(rest.split_once(piece)?.1)));
    Some(rest.is_some())
}

/// Unlike `Ipv4Addr`, reads `255.255.000.000`, as browsers do.
fn dotted_quad(text: &str) -> Option<u32> {
    let is_octet = |part: &&str| part.len() <= 3 && !part.starts_with('+');
    let mut parts = text.split('.');
    let mut octets = [0; 4];
    for octet in &mut octets {
        *octet = parts.next().filter(is_octet)?.parse().ok()?;
    }
    parts.next().is_none().then_some(u32::from_be_bytes(octets))
}

/// `list` is one address, or several as `dnsResolveEx` gives them. As in Chromium, an IPv4 address
/// and its IPv4-mapped form are the same, on either side.
fn is_in_net(list: &str, net: &str) -> bool {
    let mut addresses = list.split(';').filter_map(|text| text.trim().parse::<IpAddr>().ok());
    let like = |net: IpNet, address: IpAddr| match (net, address) {
        (IpNet::V6(_), IpAddr::V4(address)) => address.to_ipv6_mapped().into(),
        (IpNet::V6(_), _) => address,
        (IpNet::V4(_), _) => address.to_canonical(),
    };
    net.parse().is_ok_and(|net: IpNet| addresses.any(|address| net.contains(&like(net, address))))
}

/// IPv6 first, each family in ascending order, and each address spelled as it was.
fn sort_addresses(list: &str) -> Option<String> {
    // Sorting takes many times the list's size, which the engine's memory limit does not see.
    const MAX_LENGTH: usize = 64 << 10;
    if list.len() > MAX_LENGTH {
        return None;
    }
    let texts = list.split(';').map(str::trim).filter(|text| !text.is_empty());
    let parsed = texts.map(|text| Some((text.parse::<IpAddr>().ok()?, text)));
    let mut addresses: Vec<_> = parsed.collect::<Option<_>>()?;
    addresses.sort_by_key(|&(address, _)| (address.is_ipv4(), address));
    let texts: Vec<_> = addresses.into_iter().map(|(_, text)| text).collect();
    (!texts.is_empty()).then(|| texts.join(";"))
}
