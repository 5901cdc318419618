//! Faults in the proxy variables that a service really gets.

use super::daemon::Presence;
use super::finding::{Check, Finding, excerpt, listed};
use super::node::{Choice, Kind, PROXIES, Program};
use super::overruled::Overruled;
use crate::config::{Config, ProxyScheme};
use crate::node::go_proxy::{self, NoProxy};
use crate::route::Hosts;
use crate::route::list::{self, Meaning};
use crate::target::{Host, split_scheme};

pub fn examine(program: &Program, firsthop: &Presence) -> Vec<Finding> {
    let mut findings = vec![proxy(program, firsthop)];
    findings.extend(PROXIES.iter().chain(&["NO_PROXY"]).filter_map(|name| cases(program, name)));
    let mut proxies: Vec<_> = program.proxies().collect();
    proxies.dedup_by(|one, other| one.variable.value == other.variable.value);
    findings.extend(proxies.iter().flat_map(|choice| url(choice, firsthop)));
    // firsthop routes what Go fails to match.
    if !proxies.iter().all(|choice| firsthop.is_named_by(choice)) {
        findings.extend(program.lists().filter(|it| !it.is_setups()).filter_map(dead_entries));
    }
    findings
}

pub fn bypass(program: &Program, firsthop: &Presence, config: &Config) -> Option<Finding> {
    program.proxies().find(|choice| firsthop.is_named_by(choice))?;
    let (name, overruled) = (&program.name, Overruled::by(&program.no_proxy(), config)?);
    Some(Check::ServiceBypass.warning(
        format_args!("{name} bypasses firsthop for {overruled}, by an entry of its NO_PROXY"),
        program.narrowing(),
    ))
}

fn proxy(program: &Program, firsthop: &Presence) -> Finding {
    let name = &program.name;
    let Some(choice) = program.get("HTTPS_PROXY") else {
        return match program.get("HTTP_PROXY").or_else(|| program.get("ALL_PROXY")) {
            Some(other) => Check::ServiceProxy.warning(
                format_args!(
                    "{name} has {} but no HTTPS_PROXY, so its HTTPS requests go direct",
                    other.name
                ),
                format_args!("set HTTPS_PROXY too, in {}", other.file()),
            ),
            None if firsthop.is_needed && program.kind != Kind::Kubernetes => Check::ServiceProxy
                .warning(
                    format_args!("{name} has no proxy, so its pulls do not go by the upstream"),
                    format_args!("run `firsthop setup`, and restart {name}"),
                ),
            None => Check::ServiceProxy.ok(format_args!("{name} uses no proxy")),
        };
    };
    let proxy = match choice.url() {
        Ok((url, _)) if firsthop.serves(&url) => format!("firsthop at {url}"),
        Ok((url, _)) => url.to_string(),
        Err(_) => "a proxy".to_owned(),
    };
    let (variable, file) = (choice.name, choice.file());
    Check::ServiceProxy.ok(format_args!("{name} uses {proxy} ({variable} in {file})"))
}

fn cases(program: &Program, name: &str) -> Option<Finding> {
    let mut cases = program.cases(name);
    let (upper, lower) = cases.next().zip(cases.next())?;
    let agree = if name == "NO_PROXY" {
        // Entries that only the upper case has are in force, so nothing is lost.
        let in_force: Vec<_> = upper.variable.value.split(',').map(str::trim).collect();
        let mut entries = lower.variable.value.split(',').map(str::trim);
        program.merges_lists() || entries.all(|it| it.is_empty() || in_force.contains(&it))
    } else {
        let bare = |choice: &Choice<'_>| choice.variable.value.trim_end_matches('/').to_owned();
        bare(&upper) == bare(&lower)
    };
    (!agree).then(|| {
        Check::ServiceCase.warning(
            format_args!(
                "{upper} ({}) and {} ({}) disagree; Go reads only the first, curl the second",
                upper.file(),
                lower.name,
                lower.file()
            ),
            "give both the same value",
        )
    })
}

fn url(choice: &Choice<'_>, firsthop: &Presence) -> Vec<Finding> {
    let (value, file) = (&choice.variable.value, choice.file());
    let url = match (choice.url(), go_proxy::url_fault(value)) {
        (Ok((url, _)), None) => url,
        (Err(why), _) => {
            let fix = format_args!("write http://HOST:PORT in {file}");
            return vec![
                Check::ServiceUrl.error(format_args!("{choice} is no proxy's URL: {why}"), fix),
            ];
        }
        (_, Some(fault)) => {
            let by_setup =
                choice.by_setup().map(|how| format!("; or {how}, which takes it as it is"));
            return vec![Check::ServiceUrl.error(
                format_args!("{choice} {fault}, so Go misreads it"),
                format_args!(
                    "in {file} write the bare URL, with %5C for \\, %23 for #, %2F for / and %25 \
                     for %{}",
                    by_setup.unwrap_or_default()
                ),
            )];
        }
    };
    let (address, mut findings) = (&url.address, Vec::new());
    if split_scheme(value).0.is_none() {
        findings.push(Check::ServiceScheme.warning(
            format_args!("{choice} has no scheme: Go assumes http://, but other clients refuse it"),
            format_args!("put http:// before it in {file}"),
        ));
    } else if url.scheme == ProxyScheme::Https && firsthop.serves(&url) {
        findings.push(Check::ServiceScheme.warning(
            format_args!("{choice} is https://, which works only where firsthop's CA is trusted"),
            format_args!("write http://{address} in {file}; that hop never leaves this host"),
        ));
    }
    if matches!(choice.program.kind, Kind::Rancher(_))
        && matches!(&address.host, Host::Name(name) if name.is_localhost())
    {
        findings.push(Check::ServiceLocalhost.error(
            format_args!(
                "{choice} names {}, which the API server's egress tunnel takes for a Node's name",
                address.host
            ),
            format_args!("write 127.0.0.1:{} in {file}", address.port),
        ));
    }
    findings
}

fn dead_entries(list: Choice<'_>) -> Option<Finding> {
    // `[::1]` is there for other tools, and Go never sends loopback to a proxy.
    let mut dead = NoProxy::parse(&list.variable.value).dead;
    dead.retain(|entry| entry != "[::1]");
    dead.first()?;
    // An entry that is a URL may hold a password.
    let shown = dead.iter().map(|it| format!("`{}`", excerpt(it.rsplit('@').next().unwrap_or(it))));
    let meant =
        dead.iter().flat_map(|entry| list::parse(entry)).filter_map(|it| match it.meaning {
            Ok(Meaning::Pattern(pattern) | Meaning::Url(pattern)) => Some(pattern),
            _ => None,
        });
    let meant = meant.filter(|pattern| pattern.hosts != Hosts::Dotless).map(|it| it.to_string());
    let meant: Vec<_> = meant.filter(|entry| NoProxy::parse(entry).dead.is_empty()).collect();
    let instead =
        if meant.is_empty() { "names and CIDRs, with commas".into() } else { meant.join(",") };
    Some(Check::ServiceNoProxySyntax.warning(
        format_args!("{list} has entries that match nothing in Go: {}", listed(shown)),
        format_args!("in {} write instead: {instead}", list.file()),
    ))
}
