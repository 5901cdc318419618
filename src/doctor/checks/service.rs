//! `service.*`: faults in the proxy variables that a service really gets.

use crate::config::{Config, ProxyScheme, ProxyUrl};
use crate::doctor::advice;
use crate::doctor::finding::{Check, Finding, Severity, excerpt};
use crate::doctor::own_listeners::OwnListeners;
use crate::node::go_proxy::{self, NoProxy};
use crate::node::overruled::Overruled;
use crate::node::program::{Program, ProgramKind};
use crate::node::proxy_variables::ProxyVariable;
use crate::node::service::Misread;
use crate::route::Hosts;
use crate::route::list::{self, Meaning};
use crate::target::{Host, split_scheme, without_login};
use crate::text::listed;

pub fn examine(program: &Program, firsthop: &OwnListeners, config: &Config) -> Vec<Finding> {
    let mut findings = misread(program);
    // To call its proxy `ok` would vouch for what the user has not written.
    let proxy = proxy(program, firsthop, config);
    if findings.is_empty() || proxy.severity != Severity::Ok {
        findings.push(proxy);
    }
    let names = ["HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY"];
    findings.extend(names.into_iter().filter_map(|name| cases(program, name)));
    let mut proxies: Vec<_> = program.proxies().collect();
    proxies.dedup_by_key(|variable| variable.value);
    findings.extend(proxies.iter().flat_map(|variable| url(program, variable, firsthop)));
    // A dead entry does no harm behind firsthop, which routes what Go fails to match.
    if !proxies.iter().all(|variable| firsthop.is_named_by(variable)) {
        findings
            .extend(program.lists().filter(|it| !advice::is_setups(it)).filter_map(dead_entries));
    }
    findings.extend(bypass(program, firsthop, config));
    findings
}

fn misread(program: &Program) -> Vec<Finding> {
    let finding = |(name, Misread { why, file }): &(String, Misread)| {
        let (owner, file) = (program.name(), file.display());
        Check::ServiceProxy.error(
            format_args!("{owner} does not get {name} as {file} has it: systemd {why}"),
            format_args!("in {file}, {}", why.remedy()),
        )
    };
    program.misread.iter().map(finding).collect()
}

/// Whether a program without a proxy is cut off from the internet.
fn needs_proxy(config: &Config) -> bool {
    let is_behind =
        !config.upstreams.is_empty() && config.upstreams.iter().all(|it| it.url.is_some());
    (is_behind || config.pac.is_some()) && config.transparent.is_empty()
}

fn bypass(program: &Program, firsthop: &OwnListeners, config: &Config) -> Option<Finding> {
    program.proxies().find(|variable| firsthop.is_named_by(variable))?;
    let (name, overruled) = (program.name(), Overruled::by(&program.no_proxy(), config)?);
    Some(Check::ServiceBypass.warning(
        format_args!("{name} bypasses firsthop for {overruled}, by an entry of its NO_PROXY"),
        advice::narrow_list(program),
    ))
}

fn proxy(program: &Program, firsthop: &OwnListeners, config: &Config) -> Finding {
    let name = program.name();
    let Some(variable) = program.get("HTTPS_PROXY") else {
        return match program.get("HTTP_PROXY").or_else(|| program.get("ALL_PROXY")) {
            Some(other) => Check::ServiceProxy.warning(
                format_args!(
                    "{name} has {} but no HTTPS_PROXY, so its HTTPS requests go direct",
                    other.name
                ),
                format_args!("set HTTPS_PROXY too, in {}", other.file.display()),
            ),
            None if needs_proxy(config) && program.kind != ProgramKind::Kubernetes => {
                Check::ServiceProxy.warning(
                    format_args!("{name} has no proxy, so its pulls do not go by the upstream"),
                    format_args!("run `firsthop setup`, and restart {name}"),
                )
            }
            None => Check::ServiceProxy.ok(format_args!("{name} uses no proxy")),
        };
    };
    let proxy = match variable.url() {
        Some(url) if firsthop.serves(&url) => format!("firsthop at {url}"),
        Some(url) => url.to_string(),
        None => "a proxy".to_owned(),
    };
    let (set_by, file) = (variable.name, variable.file.display());
    Check::ServiceProxy.ok(format_args!("{name} uses {proxy} ({set_by} in {file})"))
}

/// Whether the upper-case and the lower-case form of `name` disagree.
fn cases(program: &Program, name: &str) -> Option<Finding> {
    let mut cases = program.variables.cases(name);
    let (upper, lower) = cases.next().zip(cases.next())?;
    let agree = if name == "NO_PROXY" {
        // Entries that only the upper case has are in force, so nothing is lost.
        let in_force: Vec<_> = upper.value.split(',').map(str::trim).collect();
        let mut entries = lower.value.split(',').map(str::trim);
        program.merges_lists() || entries.all(|it| it.is_empty() || in_force.contains(&it))
    } else {
        let bare = |variable: &ProxyVariable<'_>| variable.value.trim_end_matches('/').to_owned();
        bare(&upper) == bare(&lower)
    };
    (!agree).then(|| {
        Check::ServiceCase.warning(
            format_args!(
                "{upper} ({}) and {} ({}) disagree; Go reads only the first, curl the second",
                upper.file.display(),
                lower.name,
                lower.file.display()
            ),
            "give both the same value",
        )
    })
}

fn url(program: &Program, variable: &ProxyVariable<'_>, firsthop: &OwnListeners) -> Vec<Finding> {
    let (value, file) = (variable.value, variable.file.display());
    let url = match (ProxyUrl::parse(value), go_proxy::url_fault(value)) {
        (Ok((url, _)), None) => url,
        (Err(why), _) => {
            let fix = format_args!("write http://HOST:PORT in {file}");
            return vec![
                Check::ServiceUrl.error(format_args!("{variable} is no proxy's URL: {why}"), fix),
            ];
        }
        (_, Some(fault)) => {
            let by_setup = advice::replace_by_setup(variable)
                .map(|how| format!("; or {how}, which takes it as it is"));
            return vec![Check::ServiceUrl.error(
                format_args!("{variable} {fault}, so Go misreads it"),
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
            format_args!(
                "{variable} has no scheme: Go assumes http://, but other clients refuse it"
            ),
            format_args!("put http:// before it in {file}"),
        ));
    } else if url.scheme == ProxyScheme::Https && firsthop.serves(&url) {
        findings.push(Check::ServiceScheme.warning(
            format_args!("{variable} is https://, which works only where firsthop's CA is trusted"),
            format_args!("write http://{address} in {file}; that hop never leaves this host"),
        ));
    }
    if program.kind == ProgramKind::Rancher
        && matches!(&address.host, Host::Name(name) if name.is_localhost())
    {
        findings.push(Check::ServiceLocalhost.error(
            format_args!(
                "{variable} names {}, which the API server's egress tunnel takes for a Node's name",
                address.host
            ),
            format_args!("write 127.0.0.1:{} in {file}", address.port),
        ));
    }
    findings
}

fn dead_entries(list: ProxyVariable<'_>) -> Option<Finding> {
    // `[::1]` is there for other tools, and Go never sends loopback to a proxy.
    let mut dead = NoProxy::parse(list.value).dead;
    dead.retain(|entry| entry != "[::1]");
    dead.first()?;
    // An entry that is a URL may hold a password.
    let shown = dead.iter().map(|it| format!("`{}`", excerpt(without_login(it))));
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
        format_args!("in {} write instead: {instead}", list.file.display()),
    ))
}
