//! A route in words, for `explain` and `doctor`.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::failover::{Next, Plan};
use super::route::Route;
use crate::config::Traffic;
use crate::failure::Cause;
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
    /// Where the rule came from, or else `pac` or `default`.
    pub origin: String,
    pub resolved: Vec<IpAddr>,
    /// The next hops in the order in which they would be tried, when the route is `upstream`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub upstreams: Vec<String>,
    /// The PAC script's answer, if it was asked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pac: Option<String>,
    /// Why it gave none that can be used.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pac_error: Option<String>,
}

impl std::str::FromStr for Destination {
    type Err = crate::target::Invalid;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let UrlParts { scheme, authority, rest } = UrlParts::of(text);
        let scheme = scheme.map(str::to_ascii_lowercase);
        let (traffic, port) = match scheme.as_deref() {
            Some("http" | "ws") => (Traffic::Requests, 80),
            Some("ssh") => (Traffic::Tunnels, 22),
            Some("ftp") => (Traffic::Tunnels, 21),
            _ => (Traffic::Tunnels, 443),
        };
        let url = scheme.map(|scheme| format!("{scheme}://{authority}{rest}"));
        Ok(Self { target: Target::parse(authority, Some(port))?, traffic, url })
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

impl Destination {
    /// The path and query, as a PAC script would see them.
    pub(super) fn path(&self) -> &str {
        let rest = self.url.as_deref().map_or("", |url| UrlParts::of(url).rest);
        rest.split('#').next().unwrap_or(rest)
    }
}

impl Explanation {
    pub(super) fn new(route: Route<'_>, Plan { hops, pac }: Plan) -> Self {
        let is_loop = route.failure.as_ref().is_some_and(|failure| failure.cause == Cause::Loop);
        let (pac, pac_error) = match pac {
            Some(Ok(answer)) => (Some(answer), hops.as_ref().err().map(ToString::to_string)),
            other => (None, other.and_then(Result::err)),
        };
        let hops = hops.unwrap_or_default();
        let action = match hops.first() {
            _ if is_loop => Action::Block,
            Some(Next::Direct) => Action::Direct,
            _ => route.decision.way.action(),
        };
        let label = |next: &Next| match next {
            Next::Direct => "direct".to_owned(),
            Next::Proxy(upstream) => upstream.label.to_string(),
        };
        let (rule, origin) = match &route.decision.rule {
            _ if is_loop => (Some("the guard against loops".into()), Origin::BuiltIn.to_string()),
            Some(rule) => (Some(rule.pattern.to_string()), rule.origin.to_string()),
            None => (None, if pac.is_some() { "pac" } else { "default" }.into()),
        };
        Self {
            target: route.target.to_string(),
            route: action,
            rule,
            origin,
            upstreams: hops.iter().filter(|_| action == Action::Upstream).map(label).collect(),
            resolved: route.resolved,
            pac,
            pac_error,
        }
    }
}
