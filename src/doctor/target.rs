//! A TARGET: its route, what comes of trying it, and who answers on the other route.

use std::cell::LazyCell;
use std::sync::Arc;

use rustls::RootCertStore;

use super::attempt::Attempt;
use super::certificate::{Chain, Flaw, roots_in, system_roots};
use super::daemon::Presence;
use super::finding::{Check, Finding, millis};
use super::node::{Node, Program};
use super::overruled::usual_list;
use super::report::Notes;
use crate::config::{Config, Traffic};
use crate::discover::Learned;
use crate::failure::{Cause, Failure, Hop, Phase};
use crate::gateway::{Explanation, Gateway, Question};
use crate::node::files::Files;
use crate::node::go_proxy::NoProxy;
use crate::route::{Action, Client, Hosts, Origin, Rule};

/// Where Debian, Red Hat, SUSE and Arch keep the CAs that an administrator has added.
const ADDED_AUTHORITIES: [&str; 4] = [
    "/usr/local/share/ca-certificates",
    "/etc/pki/ca-trust/source/anchors",
    "/etc/pki/trust/anchors",
    "/etc/ca-certificates/trust-source/anchors",
];

pub struct Targets<'a> {
    pub gateway: &'a Gateway,
    pub node: &'a Node,
    pub firsthop: &'a Presence,
    /// The upstreams whose account another attempt could lock.
    pub barred: &'a [String],
    /// The ports on which the firewall hands a direct connection to firsthop.
    pub redirected: &'a [u16],
}

impl Targets<'_> {
    pub async fn examine(&self, question: &Question, notes: &Notes) {
        let explanation = self.gateway.explain(question).await;
        notes.add(route(question, &explanation));
        match explanation.route {
            Action::Block => return notes.extend(self.bypassers(question)),
            Action::Direct => notes.extend(self.strays(question, &explanation)),
            Action::Upstream => notes.extend(self.bypassers(question)),
        }
        if let Some(barred) = self.barring(Check::TargetConnection, &explanation) {
            return notes.add(barred);
        }

        let port = question.target.port;
        let gateway = self.other_way(question, explanation.route);
        let is_futile = gateway.is_some()
            && explanation.route == Action::Upstream
            && self.redirected.contains(&port);
        let other = async {
            let gateway = gateway.filter(|_| !is_futile)?;
            Some(Attempt::make(question, &gateway).await)
        };
        let (attempt, other) = tokio::join!(Attempt::make(question, self.gateway), other);
        let (target, way) = (&question.target, attempt.way());
        notes.extend(attempt.connected.map(|took| {
            Check::TargetConnection
                .ok(format_args!("connected to {target} {way} in {}", millis(took)))
        }));
        if let Some((chain, took)) = &attempt.chain {
            let own = other.as_ref().and_then(|other| other.chain.as_ref()).map(|(it, _)| it);
            let resigned = attempt
                .trail
                .upstream
                .as_ref()
                .and_then(|it| self.resigned(question, it, chain, own));
            notes.add(resigned.unwrap_or_else(|| certificate(question, chain, *took)));
        }
        notes.extend(answer(question, &attempt));
        notes.extend(attempt.failure.as_ref().map(|failure| {
            let check = match attempt.chain {
                Some(_) => Check::TargetAnswer,
                None => Check::TargetConnection,
            };
            check.error(format_args!("{question}, {way}: {failure}"), remedy(question, failure))
        }));
        notes.extend(other.map(|other| compare(question, &attempt, &other)));
        notes.extend(is_futile.then(|| {
            Check::TargetOtherRoute.ok(format_args!(
                "{question} was not tried directly, as port {port} is redirected to firsthop"
            ))
        }));
    }

    /// What `check` has to report if the route leads to an upstream that must be left alone.
    pub fn barring(&self, check: Check, explanation: &Explanation) -> Option<Finding> {
        let Explanation { target, upstreams, .. } = explanation;
        let upstream = upstreams.iter().find(|upstream| self.barred.contains(upstream))?;
        let message =
            format!("{target} was not tried, so as not to lock the account at {upstream}");
        Some(check.warning(message, "mend upstream.credentials first"))
    }

    /// The services that would give a corporate proxy what should go direct.
    fn strays(&self, question: &Question, explanation: &Explanation) -> Vec<Finding> {
        let target = &question.target;
        let stray = |program: &Program| {
            explanation.rule.as_ref()?;
            let (name, choice) = (&program.name, program.get(variable(question))?);
            let (proxy, _) = choice.url().ok()?;
            let is_direct = program.no_proxy().covers(&target.host, Some(target.port));
            (!is_direct && !self.firsthop.serves(&proxy)).then(|| {
                Check::TargetService.warning(
                    format_args!("{target} should go direct, but {name} sends it to {proxy}"),
                    choice.exempting(&target.host.to_string()),
                )
            })
        };
        self.node.programs.iter().filter_map(stray).collect()
    }

    /// The services that use firsthop, but would dial by themselves what it does not send direct.
    fn bypassers(&self, question: &Question) -> Vec<Finding> {
        let target = &question.target;
        let covers = |list: NoProxy| list.covers(&target.host, Some(target.port));
        if covers(usual_list()) || self.redirected.contains(&target.port) {
            return Vec::new();
        }
        let programs = self.node.programs.iter().filter(|program| {
            program.get(variable(question)).is_some_and(|it| self.firsthop.is_named_by(&it))
                && covers(program.no_proxy())
        });
        let finding = |program: &Program| {
            let name = &program.name;
            let message =
                format!("{name} bypasses firsthop for {target}, by an entry of its NO_PROXY");
            Check::TargetService.warning(message, program.narrowing())
        };
        programs.map(finding).collect()
    }

    /// A gateway that sends a URL the way that the rules do not.
    fn other_way(&self, question: &Question, route: Action) -> Option<Gateway> {
        question.url.as_ref()?;
        let (target, mut config) = (&question.target, Config::clone(&self.gateway.config));
        config.rules.retain(|rule| rule.action == Action::Block);
        if route == Action::Upstream {
            (config.upstreams, config.pac) = (Vec::new(), None);
        } else {
            // At an upstream, loopback and the metadata addresses would be its own.
            let is_ours =
                self.gateway.known().table.refuse(Client::Remote, &target.host, target.port);
            config.upstreams.retain(|it| {
                it.url.as_ref().is_some_and(|url| !self.barred.contains(&url.to_string()))
            });
            if is_ours.is_some() || config.upstreams.is_empty() {
                return None;
            }
            let (pattern, origin) =
                (Hosts::from(target.host.clone()).into(), Origin::Setting("doctor".into()));
            config.rules.push(Arc::new(Rule { pattern, action: Action::Upstream, origin }));
        }
        Gateway::detached(&Arc::new(config), Learned::default()).ok()
    }

    /// `own` is what the server shows when it is asked directly, if it can be.
    fn resigned(
        &self,
        question: &Question,
        upstream: &str,
        chain: &Chain,
        own: Option<&Chain>,
    ) -> Option<Finding> {
        let (host, authority) = (&question.target.host, &chain.authority);
        let flaw = chain.flaw(host, Some(&system_roots(None)));
        let added = LazyCell::new(|| chain.leads_to(&added_authorities(&self.gateway.config)));
        let doubt = match (own, flaw) {
            (_, Some(flaw)) if flaw != Flaw::Untrusted => return None,
            (Some(own), _) if own.authority == *authority => return None,
            (Some(own), _) => format!("; the server's own CA is \"{}\"", own.authority),
            (None, _) if flaw.is_some() || *added => {
                ", unless that is the server's own private CA".into()
            }
            (None, _) => return None,
        };
        let message =
            format!("{upstream} re-signs TLS for {host} with the CA \"{authority}\"{doubt}");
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
}

fn variable(question: &Question) -> &'static str {
    if question.traffic == Traffic::Requests { "HTTP_PROXY" } else { "HTTPS_PROXY" }
}

fn route(question: &Question, explanation: &Explanation) -> Finding {
    let sentence = crate::cli::explain::sentence(explanation);
    let sentence = sentence.trim_end();
    match (explanation.route, &explanation.pac_error) {
        (Action::Block, _) => Check::TargetRoute.error(
            sentence,
            format_args!(
                "if {} should be reachable, take that rule out of `block`",
                question.target
            ),
        ),
        (_, Some(_)) => {
            Check::TargetRoute.error(sentence, "mend the PAC script, or add a rule for this host")
        }
        _ => Check::TargetRoute.ok(sentence),
    }
}

fn certificate(question: &Question, chain: &Chain, took: std::time::Duration) -> Finding {
    let host = &question.target.host;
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

fn answer(question: &Question, attempt: &Attempt) -> Option<Finding> {
    let ((reply, took), way) = (attempt.reply.as_ref()?, attempt.way());
    let message =
        |who| format!("GET {question}, {way}: {who} answered in {} with {reply}", millis(*took));
    Some(if attempt.origins_reply().is_none() {
        Check::TargetAnswer.error(message("the proxy itself"), bypass_or_ask(question))
    } else if reply.status.is_server_error() {
        Check::TargetAnswer
            .warning(message("the server"), "look at the log of the one that those fields name")
    } else {
        Check::TargetAnswer.ok(message("the server"))
    })
}

fn compare(question: &Question, attempt: &Attempt, other: &Attempt) -> Finding {
    let outcome = match (&other.reply, &other.failure) {
        (Some((reply, _)), _) => reply.to_string(),
        (_, Some(failure)) => failure.to_string(),
        _ => "a connection".into(),
    };
    let message = format!("{question}, {} instead: {outcome}", other.way());
    let key = if other.trail.upstream.is_some() { "never_bypass" } else { "bypass" };
    let switch = format!("to go that way, add {} to `{key}`", question.target.host);
    match (attempt.origins_reply(), other.origins_reply()) {
        (Some(one), Some(other)) if !one.resembles(other) => Check::TargetOtherRoute.warning(
            format_args!("{message}; so the two routes lead to different servers"),
            format_args!("decide which of them is meant; {switch}"),
        ),
        (None, Some(_)) => Check::TargetOtherRoute.advise(message, switch),
        _ => Check::TargetOtherRoute.ok(message),
    }
}

fn remedy(question: &Question, failure: &Failure) -> String {
    let host = &question.target.host;
    match (&failure.hop, failure.phase, failure.cause) {
        (Hop::Upstream(_), _, Cause::Credentials) => {
            "mend the upstream's username and password".into()
        }
        (Hop::Upstream(_), Phase::Answer, _) => bypass_or_ask(question),
        (Hop::Upstream(_), ..) => "mend the upstream first".into(),
        (Hop::Origin(_), Phase::Lookup, _)
        | (Hop::Origin(_), Phase::Dial, Cause::Timeout | Cause::NetworkUnreachable) => {
            format!("if only an upstream can reach it, add {host} to `never_bypass`")
        }
        (Hop::Origin(_), ..) => "check the scheme and the port, and that the server runs".into(),
        (Hop::Here | Hop::Client, ..) => "change the setting or the URL that this names".into(),
    }
}

fn bypass_or_ask(question: &Question) -> String {
    let host = &question.target.host;
    format!("if {host} is inside your network, add it to `bypass`; if not, ask the proxy's owners")
}

fn added_authorities(config: &Config) -> RootCertStore {
    let (mut files, mut roots) = (Files::under(&config.root), RootCertStore::empty());
    for directory in ADDED_AUTHORITIES {
        for name in files.list(directory) {
            roots.roots.extend(
                roots_in(&files.text(format!("{directory}/{name}")).unwrap_or_default()).roots,
            );
        }
    }
    roots
}
