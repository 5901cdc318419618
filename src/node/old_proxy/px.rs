//! px.ini, which px reads with Python's `configparser`: `=` or `:` ends a key, an indented line
//! continues a value, a comment has a line to itself, and `%%` is `%`.

use ipnet::Ipv4Net;

use super::settings::{ASKS_CLIENTS, Line, NO_EQUIVALENT, OldProxy};
use crate::route::list::{self, Meaning};
use crate::route::{Hosts, Pattern};

const EVERYBODY: [&str; 2] = ["*.*.*.*", "0.0.0.0/0"];
/// What `px --save` writes for settings that nobody has chosen.
const DEFAULTS: &str = "kerberos=0 client_nosspi=0 workers=1 threads=32 idle=30 socktimeout=20.0 \
    proxyreload=60 foreground=0 log=0";

pub fn is_its_file(text: &str) -> bool {
    text.lines().any(|line| line.trim().starts_with("[proxy]"))
}

pub fn parse(text: &str) -> Result<OldProxy, String> {
    let (lines, mut old) = (lines(text)?, OldProxy::default());
    for line in lines.iter().filter(|line| !line.value.is_empty()) {
        let Line { key, value, .. } = line;
        match key.as_str() {
            "server" => items(value).try_for_each(|address| old.add_upstream(line, address))?,
            "pac" => old.pac = Some(value.clone()),
            "noproxy" => old.add_bypass(line),
            "username" => _ = old.login.insert("username", value.clone()),
            "useragent" => _ = old.login.insert("headers", format!("User-Agent: {value}")),
            "auth" => match value.to_ascii_lowercase().trim_start_matches("only") {
                "any" => {}
                scheme @ ("negotiate" | "ntlm" | "digest" | "basic") => {
                    old.login.insert("auth", scheme.into());
                }
                _ => old.leave_out(line, "firsthop takes one scheme, or the strongest on offer"),
            },
            "client_auth" if !value.eq_ignore_ascii_case("none") => {
                return Err(line.says(ASKS_CLIENTS));
            }
            "listen" | "port" | "gateway" | "hostonly" | "allow" | "client_auth" => {}
            _ if DEFAULTS.split(' ').any(|it| it.split_once('=') == Some((key, value))) => {}
            _ => old.leave_out(line, NO_EQUIVALENT),
        }
    }
    listeners(&lines, &mut old)?;
    Ok(old)
}

fn listeners(lines: &[Line<'_>], old: &mut OldProxy) -> Result<(), String> {
    let find = |key: &str| lines.iter().find(|line| line.key == key);
    let number = |key| {
        let line = find(key).filter(|line| !line.value.is_empty());
        line.map(|it| it.value.parse::<u16>().map_err(|_| it.says("is not a number"))).transpose()
    };
    let port = number("port")?.unwrap_or(3128);
    let (is_gateway, is_host_only) =
        (number("gateway")? == Some(1), number("hostonly")? == Some(1));
    match find("listen").filter(|line| !line.value.is_empty()) {
        _ if is_gateway || is_host_only => old.listen.push(([0; 4], port).into()),
        Some(line) => items(&line.value).for_each(|host| old.add_listener(line, host, port)),
        None => old.listen.push(([127, 0, 0, 1], port).into()),
    }
    match find("allow").filter(|line| !EVERYBODY.contains(&line.value.as_str())) {
        _ if !old.serves_other_hosts() || (is_host_only && !is_gateway) => {}
        None if is_host_only => {}
        None => old.allow.push(Ipv4Net::default().into()),
        Some(line) => {
            for entry in list::parse(&line.value) {
                match entry.meaning {
                    Ok(Meaning::Pattern(Pattern { hosts: Hosts::Net(network), port: None })) => {
                        old.allow.push(network);
                    }
                    _ => return Err(line.says("has an entry that is no address or network")),
                }
            }
        }
    }
    Ok(())
}

fn lines(text: &str) -> Result<Vec<Line<'_>>, String> {
    let (mut lines, mut key_indent) = (Vec::<Line<'_>>::new(), usize::MAX);
    for (index, whole) in text.lines().enumerate() {
        let (line, indent) = (whole.trim(), whole.len() - whole.trim_start().len());
        if line.is_empty() || line.starts_with(['#', ';']) {
            continue;
        }
        if let Some(last) = lines.last_mut().filter(|_| indent > key_indent) {
            last.value = format!("{} {}", last.value, line.replace("%%", "%")).trim().into();
        } else if line.starts_with('[') {
            key_indent = usize::MAX;
        } else if let Some((key, value)) = line.split_once(['=', ':']) {
            let line = Line::new(index, key.trim(), &value.trim().replace("%%", "%"));
            if lines.iter().any(|earlier| earlier.key == line.key) {
                return Err(line.says("is set twice"));
            }
            lines.push(line);
            key_indent = indent;
        } else {
            return Err(format!("line {} is neither a [section] nor `key = value`", index + 1));
        }
    }
    Ok(lines)
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}
