//! cntlm.conf, read as cntlm reads it: keys in any case, the first of two counts, and sections
//! mean nothing.

use std::net::Ipv4Addr;

use ipnet::{Ipv4Net, Ipv4Subnets};

use super::settings::{ASKS_CLIENTS, Line, NO_EQUIVALENT, OldProxy};

pub fn parse(text: &str) -> Result<OldProxy, String> {
    let lines = lines(text)?;
    let first = |key: &str| lines.iter().find(|line| line.key == key);
    let value = |key| first(key).map(|line| line.value.clone());
    let is_on = |key| first(key).is_some_and(|line| line.value.eq_ignore_ascii_case("yes"));
    let has_socks_users = lines.iter().any(|line| line.key.starts_with("socks5user"));
    let (mut old, mut headers) = (OldProxy { pac: value("pac"), ..OldProxy::default() }, vec![]);
    for line in &lines {
        match line.key.as_str() {
            "proxy" => old.add_upstream(line, &line.value.replacen([' ', '\t'], ":", 1))?,
            "noproxy" => old.add_bypass(line),
            "header" => headers.push(line.value.as_str()),
            "socks5proxy" if has_socks_users => old.leave_out(line, "it would lose its password"),
            "listen" | "socks5proxy" => {
                let default = if is_on("gateway") { "0.0.0.0" } else { "127.0.0.1" };
                let (host, port) = line.value.rsplit_once(':').unwrap_or((default, &line.value));
                old.add_listener(line, host, port.parse().map_err(|_| line.says("has no port"))?);
            }
            "ntlmtobasic" if is_on("ntlmtobasic") => return Err(line.says(ASKS_CLIENTS)),
            "auth" if ["ntlmv2", "gss"].contains(&&*line.value.to_lowercase()) => {}
            "auth" | "passlm" => old.leave_out(line, "firsthop speaks only version 2 of NTLM"),
            "tunnel" => old.leave_out(line, "for ssh, use `firsthop connect`"),
            "username" | "domain" | "password" | "passnt" | "passntlmv2" | "pac" | "gateway"
            | "allow" | "deny" | "ntlmtobasic" => {}
            "workstation" | "flags" | "sspi" | "socks5user" | "socks5users" | "isascannersize"
            | "isascanneragent" => old.leave_out(line, NO_EQUIVALENT),
            // The word may be a password that has slipped onto a line of its own.
            _ => old.left_out.push(format!("line {} is no setting of cntlm", line.number)),
        }
    }
    if old.serves_other_hosts() {
        old.allow = admitted(&lines, &mut old).into_iter().map(Into::into).collect();
    }
    if !headers.is_empty() {
        old.login.insert("headers", headers.join("\n"));
    }
    if value("auth").is_some_and(|auth| auth.eq_ignore_ascii_case("gss")) {
        old.login.insert("auth", "negotiate".into());
    } else if let Some(user) = value("username") {
        // cntlm hashes the domain in capitals, so `PassNTLMv2` is right only for that spelling.
        let domain = value("domain").map(|domain| domain.to_ascii_uppercase() + "\\");
        old.login.insert("username", domain.unwrap_or_default() + &user);
        // cntlm never sends the password itself, whatever the upstream asks for.
        old.login.insert("auth", "ntlm".into());
        match (value("password"), first("passntlmv2"), first("passnt")) {
            (Some(password), ..) => old.login.insert("password", password),
            (_, Some(line), _) => old.login.insert("ntlmv2_hash", hash(line)?),
            (.., Some(line)) => old.login.insert("nt_hash", hash(line)?),
            _ => None,
        };
    }
    Ok(old)
}

/// cntlm writes a hash with every bit inverted.
fn hash(line: &Line<'_>) -> Result<String, String> {
    let inverted = u128::from_str_radix(&line.value, 16).ok().filter(|_| line.value.len() == 32);
    Ok(format!("{:032x}", !inverted.ok_or_else(|| line.says("is not 32 hexadecimal digits"))?))
}

fn lines(text: &str) -> Result<Vec<Line<'_>>, String> {
    let mut lines = Vec::new();
    for (index, line) in text.lines().map(str::trim).enumerate() {
        let end = line.find(|c: char| !c.is_ascii_alphanumeric()).unwrap_or(line.len());
        let (key, rest) = (&line[..end], line[end..].trim_start());
        if key.is_empty() || rest.is_empty() || rest.starts_with(['#', ';']) {
            continue;
        }
        // Despite cntlm's manual, a `;` within a value is part of it.
        let value = match rest.strip_prefix('"').map(|quoted| quoted.split_once('"')) {
            Some(Some((value, _))) => value,
            Some(None) => return Err(format!("line {}: a quote is not closed", index + 1)),
            None => rest.split('#').next().unwrap_or(rest).trim_end(),
        };
        lines.push(Line::new(index, key, value));
    }
    Ok(lines)
}

/// The networks that `Allow` and `Deny` admit. The first rule to match decides, and an address
/// that none matches is admitted.
fn admitted(lines: &[Line<'_>], old: &mut OldProxy) -> Vec<Ipv4Net> {
    let mut networks = vec![Ipv4Net::default()];
    for line in lines.iter().rev().filter(|line| ["allow", "deny"].contains(&line.key.as_str())) {
        match (network(&line.value), line.key == "allow") {
            (Some(allowed), true) => networks.push(allowed),
            (Some(denied), false) => {
                networks = networks.into_iter().flat_map(|it| without(it, denied)).collect();
            }
            (None, true) => old.leave_out(line, "it is no IPv4 network"),
            (None, false) => {
                old.leave_out(line, "it is no IPv4 network, so only earlier lines admit anybody");
                networks.clear();
            }
        }
    }
    // A network within another adds nothing, and this host is admitted anyway.
    networks.sort_by_key(|it| (it.network(), it.prefix_len()));
    networks.dedup_by(|later, earlier| earlier.contains(&*later));
    networks.retain(|it| !it.network().is_loopback());
    networks
}

fn network(text: &str) -> Option<Ipv4Net> {
    let (address, length) = text.split_once('/').unwrap_or((text, "32"));
    let address = match address {
        "*" => return Some(Ipv4Net::default()),
        "0" => Ipv4Addr::UNSPECIFIED,
        _ => address.parse().ok()?,
    };
    Some(Ipv4Net::new(address, length.parse().ok()?).ok()?.trunc())
}

fn without(network: Ipv4Net, hole: Ipv4Net) -> Vec<Ipv4Net> {
    if hole.contains(&network) {
        return Vec::new();
    } else if !network.contains(&hole) {
        return vec![network];
    }
    let halves = Ipv4Subnets::new(network.network(), network.broadcast(), network.prefix_len() + 1);
    halves.flat_map(|half| without(half, hole)).collect()
}
