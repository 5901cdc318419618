//! The rules of firsthop that a service's `NO_PROXY` overrules.
//!
//! A service dials by itself whatever its list matches. firsthop never sees those connections, so
//! it can neither block them nor send them upstream.

use std::fmt;

use super::go_proxy::NoProxy;
use crate::config::{self, Config};
use crate::route::{Action, Hosts, Pattern};
use crate::text::listed;

/// The patterns of those rules, of which there is at least one.
pub struct Overruled(Vec<Pattern>);

impl Overruled {
    pub fn by(list: &NoProxy, config: &Config) -> Option<Self> {
        let has_proxy = config.pac.is_some() || config.upstreams.iter().any(|it| it.url.is_some());
        let ruled = config.rules.iter().filter(|rule| match rule.action {
            Action::Block => true,
            Action::Upstream => has_proxy,
            Action::Direct => false,
        });
        let (rest, built_in) = (has_proxy.then(|| Pattern::from(Hosts::All)), built_in_list());
        let patterns = rest.iter().chain(ruled.map(|rule| &rule.pattern));
        let built_in = NoProxy::parse(&built_in);
        let patterns = patterns.filter(|it| list.includes(it) && !built_in.includes(it));
        Some(Self(patterns.cloned().collect())).filter(|it| !it.0.is_empty())
    }

    /// Whether this one entry of the list overrules any of them.
    pub fn is_due_to(&self, entry: &str) -> bool {
        let entry = NoProxy::parse(entry);
        self.0.iter().any(|pattern| entry.includes(pattern))
    }
}

/// Loopback and the metadata addresses, which every service is meant to dial by itself.
pub fn built_in_list() -> String {
    let mut variables = config::client_variables("").into_iter();
    variables.find(|(name, _)| name == "NO_PROXY").unwrap_or_default().1
}

impl fmt::Display for Overruled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.contains(&Hosts::All.into()) {
            true => f.write_str("every target (`*`)"),
            false => f.write_str(&listed(&self.0)),
        }
    }
}
