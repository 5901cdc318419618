//! What the first round of checks has found out, for the checks that then make real connections.

use super::finding::{Check, Finding};
use super::own_listeners::OwnListeners;
use crate::config::ProxyUrl;
use crate::gateway::{Explanation, Gateway};
use crate::node::program::Program;
use crate::probe::Roots;

pub struct CheckContext<'a> {
    pub gateway: &'a Gateway,
    pub programs: &'a [Program],
    pub firsthop: &'a OwnListeners,
    pub roots: &'a Roots,
    /// The upstreams that have rejected a login. Another attempt could lock the account.
    pub barred: &'a [ProxyUrl],
    /// The ports on which the firewall hands a direct connection to firsthop.
    pub redirected: &'a [u16],
}

impl CheckContext<'_> {
    /// What `check` has to report if the route leads to an upstream that must be left alone.
    pub fn barring(&self, check: Check, explanation: &Explanation) -> Option<Finding> {
        let Explanation { target, proxies, .. } = explanation;
        let upstream = proxies.iter().find(|upstream| self.barred.contains(upstream))?;
        let message =
            format!("{target} was not tried, so as not to lock the account at {upstream}");
        Some(check.warning(message, "mend upstream.credentials first"))
    }
}
