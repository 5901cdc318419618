//! What a service's `NO_PROXY` keeps from firsthop, which would not have sent it direct.

use std::fmt;

use super::finding::listed;
use crate::config::{self, Config};
use crate::node::go_proxy::NoProxy;
use crate::route::{Action, Hosts, Pattern};

/// Never empty.
pub struct Overruled(Vec<Pattern>);

impl Overruled {
    pub fn by(list: &NoProxy, config: &Config) -> Option<Self> {
        let has_proxy = config.pac.is_some() || config.upstreams.iter().any(|it| it.url.is_some());
        let ruled = config.rules.iter().filter(|rule| match rule.action {
            Action::Block => true,
            Action::Upstream => has_proxy,
            Action::Direct => false,
        });
        let (rest, usual) = (has_proxy.then(|| Pattern::from(Hosts::All)), usual_list());
        let patterns = rest.iter().chain(ruled.map(|rule| &rule.pattern));
        let patterns = patterns.filter(|it| list.includes(it) && !usual.includes(it));
        Some(Self(patterns.cloned().collect())).filter(|it| !it.0.is_empty())
    }

    /// Whether this entry of the list has a part in it.
    pub fn is_due_to(&self, entry: &str) -> bool {
        let entry = NoProxy::parse(entry);
        self.0.iter().any(|pattern| entry.includes(pattern))
    }
}

/// Loopback and the metadata addresses, which every service is meant to dial by itself.
pub fn usual_list() -> NoProxy {
    let mut variables = config::client_variables("").into_iter();
    NoProxy::parse(&variables.find(|(name, _)| name == "NO_PROXY").unwrap_or_default().1)
}

impl fmt::Display for Overruled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.contains(&Hosts::All.into()) {
            true => f.write_str("every target (`*`)"),
            false => f.write_str(&listed(&self.0)),
        }
    }
}
