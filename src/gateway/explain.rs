//! A route in words, for `explain` and `doctor`.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::failover::{Next, Plan};
use super::route::Route;
use crate::config::{ProxyUrl, Traffic};
use crate::failure::Cause;
use crate::net::dns::NO_ANSWER;
use crate::route::{Action, Origin};
use crate::target::{Target, UrlParts};

/// A TARGET as the command line takes it.
#[derive(Clone, Debug)]
pub struct Destination {
    pub target: Target,
    pub traffic: Traffic,
    /// The URL without any credentials, if it was one.
    pub url: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Explanation {
    pub target: String,
    pub route: Action,
    pub rule: Option<String>,
    /// Where the rule came from, or else `pac`, `dns` or `default`.
    pub origin: String,
    pub resolved: Vec<IpAddr>,
    /// The next hops in the order in which they would be tried, when the route is `upstream`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub upstreams: Vec<String>,
    /// The proxies among `upstreams`, for a caller in this process.
    #[serde(skip)]
    pub proxies: Vec<ProxyUrl>,
    /// The PAC script's answer, if it was asked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pac: Option<String>,
    /// Why it gave none that can be used.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pac_error: Option<String>,
    /// `no answer`, if DNS gave none. `resolved` is then the last good answer, if there is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lookup: Option<String>,
    /// What a client is told when that keeps the name from going anywhere. The route is `block`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dns_error: Option<String>,
}

impl std::str::FromStr for Destination {
    type Err = crate::target::Invalid;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = UrlParts::of(text);
        let traffic =
            if parts.is(&["http", "ws", "ftp"]) { Traffic::Requests } else { Traffic::Tunnels };
        let UrlParts { scheme, authority, rest } = parts;
        let url = scheme.map(|it| format!("{}://{authority}{rest}", it.to_ascii_lowercase()));
        Ok(Self { target: parts.target("https")?, traffic, url })
    }
}

impl std::fmt::Display for Destination {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.url {
            Some(url) => url.fmt(f),
            None => self.target.fmt(f),
        }
    }
}

impl Explanation {
    pub(super) fn new(route: Route<'_>, plan: Plan) -> Self {
        let is_undecided = plan.is_undecided();
        let Plan { hops, pac, is_unanswered } = plan;
        let dns_error = hops.as_ref().err().filter(|_| is_undecided).map(ToString::to_string);
        let is_loop = route.failure.as_ref().is_some_and(|failure| failure.cause == Cause::Loop);
        let (pac, pac_error) = match pac {
            _ if is_undecided => (None, None),
            Some(Ok(answer)) => (Some(answer), hops.as_ref().err().map(ToString::to_string)),
            other => (None, other.and_then(Result::err)),
        };
        let hops = hops.unwrap_or_default();
        let action = match hops.first() {
            _ if is_loop || is_undecided => Action::Block,
            Some(Next::Direct) => Action::Direct,
            _ => route.decision.way.action(),
        };
        let label = |next: &Next| next.proxy().map_or("direct", |it| &it.label).to_owned();
        let upstreams = hops.iter().filter(|_| action == Action::Upstream);
        let (rule, origin) = match &route.decision.rule {
            _ if is_loop => (Some("the guard against loops".into()), Origin::BuiltIn.to_string()),
            _ if is_undecided => (None, "dns".into()),
            Some(rule) => (Some(rule.pattern.to_string()), rule.origin.to_string()),
            None => (None, if pac.is_some() { "pac" } else { "default" }.into()),
        };
        Self {
            target: route.target.to_string(),
            route: action,
            rule,
            origin,
            upstreams: upstreams.clone().map(label).collect(),
            proxies: upstreams.filter_map(|next| Some(next.proxy()?.url.clone())).collect(),
            resolved: route.resolved,
            pac,
            pac_error,
            lookup: (is_unanswered || is_undecided).then(|| NO_ANSWER.into()),
            dns_error,
        }
    }
}
