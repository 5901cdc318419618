//! Who asks for a target, and what was decided for them.

use std::net::IpAddr;
use std::sync::Arc;

use crate::config::Traffic;
use crate::discover::Learned;
use crate::failure::{Cause, Failure};
use crate::route::{Client, Decision, Refusal, Table};
use crate::target::{Host, Target};

/// Who is asking.
#[derive(Clone, Copy)]
pub struct Requester<'a> {
    pub client: Client,
    /// Whole header lines, such as `Via`, for any CONNECT that is sent on its behalf.
    pub fields: &'a [u8],
    /// The address that it dialled, if the firewall redirected it.
    pub original: Option<IpAddr>,
}

impl Requester<'_> {
    /// firsthop itself.
    pub const LOCAL: Self = Self { client: Client::Local, fields: &[], original: None };
}

/// The configured and the discovered rules as one table, with what discovery knew at the time.
#[derive(Clone)]
pub struct RuleSet {
    pub table: Arc<Table>,
    pub learned: Arc<Learned>,
}

/// A decision, and all that went into it.
pub struct Route<'a> {
    pub client: Client,
    pub target: &'a Target,
    pub traffic: Traffic,
    /// The address that a redirected client dialled.
    pub original: Option<IpAddr>,
    /// The name's addresses, if the rules needed them.
    pub resolved: Vec<IpAddr>,
    /// Whether DNS gave no answer, so that `resolved` is at best the last good one.
    pub is_unanswered: bool,
    pub decision: Decision,
    /// Why the request must go nowhere: a rule refuses it, it would loop, or its name is presumed
    /// internal and has no answer.
    pub failure: Option<Failure>,
    pub rules: RuleSet,
}

impl Route<'_> {
    /// The target's addresses, as far as the rules have seen them.
    pub fn addresses(&self) -> &[IpAddr] {
        match &self.target.host {
            Host::Ip(address) => std::slice::from_ref(address),
            Host::Name(_) => &self.resolved,
        }
    }

    /// What the client is told when `decision` refuses the target.
    pub fn refusal(&self, refusal: Refusal, decision: &Decision) -> Failure {
        let target = self.target;
        let why = match (refusal, &decision.rule) {
            (Refusal::Blocked, Some(rule)) => {
                format!("{target} is blocked by the rule {} ({})", rule.pattern, rule.origin)
            }
            (Refusal::Blocked, None) => format!("{target} is blocked"),
            (Refusal::LocalOnly, _) => format!("{target} is only for clients on this host"),
            (Refusal::DirectForPod, _) => {
                format!(
                    "{target} does not go upstream, so a pod dials it itself; add it to NO_PROXY"
                )
            }
        };
        Failure::here(Cause::Blocked, why)
    }
}
