//! The list dialect: Go's `NO_PROXY`, widened to what other tools' lists mean.

use std::net::{IpAddr, Ipv4Addr};
use std::ops::Range;

use ipnet::{IpNet, Ipv4Net};

use super::rule::{Hosts, Pattern};
use crate::target::{Host, UrlParts, split_port, without_login};

/// One word of a list, and what it means or why it means nothing.
#[derive(Debug)]
pub struct Entry {
    pub span: Range<usize>,
    pub meaning: Result<Meaning, String>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Meaning {
    Pattern(Pattern),
    /// A URL, of which only the host counts. It deserves a warning.
    Url(Pattern),
    /// `<-loopback>`
    NotLoopback,
}

/// Reads every entry of `list`. A bad one never voids its neighbours.
pub fn parse(list: &str) -> impl Iterator<Item = Entry> {
    let separates = |c: char| c.is_whitespace() || ",;|\"'“”‘’\u{feff}".contains(c);
    list.split(separates).filter(|word| !word.is_empty()).map(move |word| {
        let start = word.as_ptr().addr() - list.as_ptr().addr();
        Entry { span: start..start + word.len(), meaning: meaning(word) }
    })
}

fn meaning(word: &str) -> Result<Meaning, String> {
    if word.eq_ignore_ascii_case("<-loopback>") {
        Ok(Meaning::NotLoopback)
    } else if word.contains("://") {
        // No message quotes the URL: it may hold a password.
        let host = pattern(UrlParts::of(word).authority);
        host.map(Meaning::Url).map_err(|why| format!("a URL in the list has no usable host: {why}"))
    } else {
        pattern(word).map(Meaning::Pattern).map_err(|why| {
            let shown = without_login(word).escape_debug();
            let kind = if word.contains('/') { "a network" } else { "a name or an address" };
            format!("`{shown}` is not {kind}: {why}")
        })
    }
}

fn pattern(word: &str) -> Result<Pattern, String> {
    if let Some((address, prefix)) = word.split_once('/') {
        let (prefix, port) = split_port(prefix).map_err(|why| why.to_string())?;
        return Ok(Pattern { hosts: Hosts::Net(network(address, prefix)?), port });
    }
    let (host, port) = split_port(word).map_err(|why| why.to_string())?;
    Ok(Pattern { hosts: hosts(host)?, port })
}

fn hosts(word: &str) -> Result<Hosts, String> {
    if word == "*" {
        return Ok(Hosts::All);
    }
    if word.eq_ignore_ascii_case("<local>") {
        return Ok(Hosts::Dotless);
    }
    let numeric = |c: char| c.is_ascii_digit() || c == '.' || c == '*';
    if word.starts_with(|c: char| c.is_ascii_digit()) && word.chars().all(numeric) {
        return wildcard_network(word.strip_suffix('.').unwrap_or(word)).map(Hosts::Net);
    }
    // Java's `*example.com` is a suffix match; at a label boundary that is the plain form.
    let word = word.strip_prefix('*').unwrap_or(word);
    if word.contains('*') {
        return Err("`*` may only start a name or end an IPv4 address".into());
    }
    let hosts = match word.strip_prefix('.') {
        Some(domain) => domain.parse().map(Hosts::Subdomains),
        None if word.contains(':') => word.parse::<Host>().map(Hosts::from),
        None => word.parse().map(Hosts::Domain),
    };
    hosts.map_err(|why| why.to_string())
}

/// `10.1.2.3`, `10.*` or `192.168.*.*`
fn wildcard_network(word: &str) -> Result<IpNet, String> {
    let fixed = word.trim_end_matches(".*");
    let octets = fixed.split('.').count();
    if fixed.contains('*') || word.split('.').count() > 4 {
        Err("an IPv4 address has four numbers, and `*` may only replace the last ones".into())
    } else if fixed == word && octets < 4 {
        Err(format!("an IPv4 address has four numbers; for a range write `{word}.*`"))
    } else {
        network(fixed, &(8 * octets).to_string())
    }
}

/// The address may be cut short (`169.254/16`), and the prefix may be a netmask.
fn network(address: &str, prefix: &str) -> Result<IpNet, String> {
    let bare = address.strip_prefix('[').and_then(|a| a.strip_suffix(']')).unwrap_or(address);
    let missing =
        if bare.contains(':') { 0 } else { 4_usize.saturating_sub(bare.split('.').count()) };
    let address: IpAddr = format!("{bare}{}", ".0".repeat(missing))
        .parse()
        .map_err(|_| "the address is neither valid IPv4 nor valid IPv6")?;
    let length = match prefix.parse::<Ipv4Addr>() {
        Ok(mask) => ipnet::ipv4_mask_to_prefix(mask).map_err(|_| "the netmask has a gap")?,
        Err(_) if !prefix.is_empty() && prefix.bytes().all(|b| b.is_ascii_digit()) => {
            prefix.parse().unwrap_or(u8::MAX)
        }
        Err(_) => return Err("a prefix length follows the `/`".into()),
    };
    let net = IpNet::new(address, length).map_err(|_| match address {
        IpAddr::V4(_) => "an IPv4 prefix is at most 32",
        IpAddr::V6(_) => "an IPv6 prefix is at most 128",
    })?;
    Ok(canonical(net))
}

/// Without host bits, and as IPv4 if it is IPv4-mapped: no target has that form.
pub fn canonical(net: IpNet) -> IpNet {
    match (net, net.addr().to_canonical()) {
        (IpNet::V6(_), IpAddr::V4(mapped)) if net.prefix_len() >= 96 => {
            Ipv4Net::new_assert(mapped, net.prefix_len() - 96).trunc().into()
        }
        _ => net.trunc(),
    }
}
