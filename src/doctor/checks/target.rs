//! `target.*`: the route of a TARGET, what comes of trying it, and who answers on the other route.
//!
//! That a proxy re-signs TLS is certain only when the direct route shows another CA. Otherwise it is
//! inferred from a CA that is untrusted or that an administrator has added, and a server's own
//! private CA looks the same.

use std::cell::LazyCell;
use std::sync::Arc;

use crate::admin::explain::sentence;
use crate::config::{Config, Traffic};
use crate::discover::Learned;
use crate::doctor::advice;
use crate::doctor::attempt::Attempt;
use crate::doctor::certificate::{Chain, Flaw, roots_in, system_roots};
use crate::doctor::context::CheckContext;
use crate::doctor::finding::{Check, Finding, millis};
use crate::doctor::report::Section;
use crate::failure::{Cause, Failure, Hop, Phase};
use crate::gateway::{Destination, Explanation, Gateway};
use crate::node::files::Files;
use crate::node::go_proxy::NoProxy;
use crate::node::overruled::built_in_list;
use crate::node::program::Program;
use crate::node::trust_store::added_authorities;
use crate::route::{Action, Client, Hosts, Origin, Rule};

pub async fn examine(destination: &Destination, context: &CheckContext<'_>, section: &Section) {
    let explanation = context.gateway.explain(destination).await;
    section.add(route(destination, &explanation));
    match explanation.route {
        Action::Block => return section.extend(bypassers(destination, context)),
        Action::Direct if explanation.rule.is_none() => {}
        Action::Direct => section.extend(strays(destination, context)),
        Action::Upstream => section.extend(bypassers(destination, context)),
    }
    if let Some(barred) = context.barring(Check::TargetConnection, &explanation) {
        return section.add(barred);
    }

    let port = destination.target.port;
    let gateway = other_way(destination, context, explanation.route);
    // A direct attempt on a redirected port would only come back to firsthop.
    let is_futile = gateway.is_some()
        && explanation.route == Action::Upstream
        && context.redirected.contains(&port);
    let other = async {
        let gateway = gateway.filter(|_| !is_futile)?;
        Some(Attempt::make(destination, &gateway).await)
    };
    let (attempt, other) = tokio::join!(Attempt::make(destination, context.gateway), other);
    let (target, way) = (&destination.target, attempt.way());
    section.extend(attempt.connected.map(|took| {
        Check::TargetConnection.ok(format_args!("connected to {target} {way} in {}", millis(took)))
    }));
    if let Some((chain, took)) = &attempt.chain {
        let own = other.as_ref().and_then(|other| other.chain.as_ref()).map(|(it, _)| it);
        let upstream = attempt.trail.upstream.as_ref();
        let resigned = upstream.and_then(|it| resigned(destination, context, it, chain, own));
        section.add(resigned.unwrap_or_else(|| certificate(destination, chain, *took)));
    }
    section.extend(answer(destination, &attempt));
    section.extend(attempt.failure.as_ref().map(|failure| {
        let check =
            if attempt.chain.is_some() { Check::TargetAnswer } else { Check::TargetConnection };
        check.error(format_args!("{destination}, {way}: {failure}"), remedy(destination, failure))
    }));
    section.extend(other.map(|other| compare(destination, &attempt, &other)));
    section.extend(is_futile.then(|| {
        Check::TargetOtherRoute.ok(format_args!(
            "{destination} was not tried directly, as port {port} is redirected to firsthop"
        ))
    }));
}

/// The services that would give a corporate proxy what a rule sends direct.
fn strays(destination: &Destination, context: &CheckContext<'_>) -> Vec<Finding> {
    let target = &destination.target;
    let stray = |program: &Program| {
        let (name, proxy_variable) = (program.name(), program.get(variable_name(destination))?);
        let proxy = proxy_variable.url()?;
        let is_direct = program.no_proxy().covers(&target.host, Some(target.port));
        (!is_direct && !context.firsthop.serves(&proxy)).then(|| {
            Check::TargetService.warning(
                format_args!("{target} should go direct, but {name} sends it to {proxy}"),
                advice::exempt(program, proxy_variable, &target.host.to_string()),
            )
        })
    };
    context.programs.iter().filter_map(stray).collect()
}

/// The services that use firsthop, but would dial by themselves what it does not send direct.
fn bypassers(destination: &Destination, context: &CheckContext<'_>) -> Vec<Finding> {
    let target = &destination.target;
    let covers = |list: NoProxy| list.covers(&target.host, Some(target.port));
    if covers(NoProxy::parse(&built_in_list())) || context.redirected.contains(&target.port) {
        return Vec::new();
    }
    let programs = context.programs.iter().filter(|program| {
        program.get(variable_name(destination)).is_some_and(|it| context.firsthop.is_named_by(&it))
            && covers(program.no_proxy())
    });
    let finding = |program: &Program| {
        let name = program.name();
        let message = format!("{name} bypasses firsthop for {target}, by an entry of its NO_PROXY");
        Check::TargetService.warning(message, advice::narrow_list(program))
    };
    programs.map(finding).collect()
}

/// A gateway that sends a URL the way that the rules do not.
fn other_way(
    destination: &Destination,
    context: &CheckContext<'_>,
    route: Action,
) -> Option<Gateway> {
    destination.url.as_ref()?;
    let (target, mut config) = (&destination.target, Config::clone(&context.gateway.config));
    config.rules.retain(|rule| rule.action == Action::Block);
    if route == Action::Upstream {
        (config.upstreams, config.pac) = (Vec::new(), None);
    } else {
        // At an upstream, loopback and the metadata addresses would be its own.
        let is_ours = context.gateway.table().refuse(Client::Remote, &target.host, target.port);
        config
            .upstreams
            .retain(|it| it.url.as_ref().is_some_and(|url| !context.barred.contains(url)));
        if is_ours.is_some() || config.upstreams.is_empty() {
            return None;
        }
        let (pattern, origin) =
            (Hosts::from(target.host.clone()).into(), Origin::Setting("doctor".into()));
        config.rules.push(Arc::new(Rule { pattern, action: Action::Upstream, origin }));
    }
    Gateway::detached(&Arc::new(config), Learned::default()).ok()
}

/// Whether `upstream` has replaced the server's certificate with `chain`. `own` is what the server
/// shows when it is asked directly, if it can be.
fn resigned(
    destination: &Destination,
    context: &CheckContext<'_>,
    upstream: &str,
    chain: &Chain,
    own: Option<&Chain>,
) -> Option<Finding> {
    let (host, authority) = (&destination.target.host, &chain.authority);
    let flaw = chain.flaw(host, Some(&system_roots(None)));
    let added = LazyCell::new(|| {
        let authorities = added_authorities(&mut Files::under(&context.gateway.config.root));
        authorities.iter().any(|pem| chain.leads_to(&roots_in(pem)))
    });
    let doubt = match (own, flaw) {
        (_, Some(flaw)) if flaw != Flaw::Untrusted => return None,
        (Some(own), _) if own.authority == *authority => return None,
        (Some(own), _) => format!("; the server's own CA is \"{}\"", own.authority),
        (None, _) if flaw.is_some() || *added => {
            ", unless that is the server's own private CA".into()
        }
        (None, _) => return None,
    };
    let message = format!("{upstream} re-signs TLS for {host} with the CA \"{authority}\"{doubt}");
    let pods = "pods and helm jobs have their images' roots, and each needs that CA too";
    Some(match flaw {
        None => Check::TargetResigned.advise(message, format_args!("this host trusts it; {pods}")),
        Some(_) => Check::TargetResigned.error(
            message,
            format_args!(
                "get that CA's certificate from the proxy's owners, add it to this host's roots \
                 (update-ca-certificates or update-ca-trust), and restart k3s, containerd and \
                 Docker; {pods}. firsthop does not: it passes tunnels untouched"
            ),
        ),
    })
}

fn variable_name(destination: &Destination) -> &'static str {
    if destination.traffic == Traffic::Requests { "HTTP_PROXY" } else { "HTTPS_PROXY" }
}

fn route(destination: &Destination, explanation: &Explanation) -> Finding {
    let (sentence, target) = (sentence(explanation), &destination.target);
    let fix = match explanation {
        Explanation { dns_error: Some(_), .. } => {
            format!(
                "mend this host's DNS; or, if {} belongs upstream, add it to `never_bypass`",
                target.host
            )
        }
        Explanation { route: Action::Block, .. } => {
            format!("if {target} should be reachable, take that rule out of `block`")
        }
        Explanation { pac_error: Some(_), .. } => {
            "mend the PAC script, or add a rule for this host".into()
        }
        _ => return Check::TargetRoute.ok(sentence.trim_end()),
    };
    Check::TargetRoute.error(sentence.trim_end(), fix)
}

fn certificate(destination: &Destination, chain: &Chain, took: std::time::Duration) -> Finding {
    let host = &destination.target.host;
    let subject = format!("TLS with {host} took {}; its certificate", millis(took));
    let Some(flaw) = chain.flaw(host, Some(&system_roots(None))) else {
        return Check::TargetCertificate.ok(format_args!("{subject} {chain}"));
    };
    let message = format!("{subject} {}", chain.describe(flaw, host));
    match flaw {
        // A client may bring a CA of its own, as kubectl does.
        Flaw::Untrusted => {
            Check::TargetCertificate.warning(message, "give that CA to the clients that call it")
        }
        Flaw::OtherName => {
            Check::TargetCertificate.error(message, "call the server by a name that it has")
        }
        Flaw::Expired | Flaw::NotYetValid => Check::TargetCertificate
            .error(message, "if this host's clock is right, tell the server's owners"),
    }
}

fn answer(destination: &Destination, attempt: &Attempt) -> Option<Finding> {
    let ((reply, took), way) = (attempt.reply.as_ref()?, attempt.way());
    let message =
        |who| format!("GET {destination}, {way}: {who} answered in {} with {reply}", millis(*took));
    Some(if attempt.reply_of_origin().is_none() {
        Check::TargetAnswer.error(message("the proxy itself"), bypass_or_ask(destination))
    } else if reply.status.is_server_error() {
        Check::TargetAnswer
            .warning(message("the server"), "look at the log of the one that those fields name")
    } else {
        Check::TargetAnswer.ok(message("the server"))
    })
}

fn compare(destination: &Destination, attempt: &Attempt, other: &Attempt) -> Finding {
    let outcome = match (&other.reply, &other.failure) {
        (Some((reply, _)), _) => reply.to_string(),
        (_, Some(failure)) => failure.to_string(),
        _ => "a connection".into(),
    };
    let message = format!("{destination}, {} instead: {outcome}", other.way());
    let key = if other.trail.upstream.is_some() { "never_bypass" } else { "bypass" };
    let switch = format!("to go that way, add {} to `{key}`", destination.target.host);
    match (attempt.reply_of_origin(), other.reply_of_origin()) {
        (Some(one), Some(other)) if !one.resembles(other) => Check::TargetOtherRoute.warning(
            format_args!("{message}; so the two routes lead to different servers"),
            format_args!("decide which of them is meant; {switch}"),
        ),
        (None, Some(_)) => Check::TargetOtherRoute.advise(message, switch),
        _ => Check::TargetOtherRoute.ok(message),
    }
}

fn remedy(destination: &Destination, failure: &Failure) -> String {
    let host = &destination.target.host;
    match (&failure.hop, failure.phase, failure.cause) {
        (Hop::Upstream(_), _, Cause::Credentials) => {
            "mend the upstream's username and password".into()
        }
        (Hop::Upstream(_), Phase::Answer, _) => bypass_or_ask(destination),
        (Hop::Upstream(_), ..) => "mend the upstream first".into(),
        (Hop::Origin(_), Phase::Lookup, _)
        | (Hop::Origin(_), Phase::Dial, Cause::Timeout | Cause::NetworkUnreachable) => {
            format!("if only an upstream can reach it, add {host} to `never_bypass`")
        }
        (Hop::Origin(_), ..) => "check the scheme and the port, and that the server runs".into(),
        (Hop::Here | Hop::Client, ..) => "change the setting or the URL that this names".into(),
    }
}

fn bypass_or_ask(destination: &Destination) -> String {
    let host = &destination.target.host;
    format!("if {host} is inside your network, add it to `bypass`; if not, ask the proxy's owners")
}
