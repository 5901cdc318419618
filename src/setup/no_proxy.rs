//! The `NO_PROXY` that a service is given: the user's entries, and then setup's.
//!
//! | Who | Gains, beyond loopback, the metadata addresses and the cluster's names and networks |
//! |---|---|
//! | A runtime, also the containerd of k3s | Nothing, so that pulls follow firsthop's rules |
//! | A service that may run the API server | The private ranges |
//! | A kubelet or an agent | Its API server, unless it has been reaching that by a proxy |
//! | A service whose variables reach pods | The `bypass` rules, as firsthop dials none for a pod |
//!
//! An API server has to dial its Nodes by itself, because k3s picks an agent's reverse tunnel by
//! the address that is dialled. setup's entries are worked out afresh each time, and the user's are
//! kept for good.

use std::collections::BTreeSet;

use super::direct::DirectEntries;
use super::output::Output;
use crate::config::Config;
use crate::node::go_proxy::NoProxy;
use crate::node::overruled::{Overruled, built_in_list};
use crate::node::proxy_variables::ProxyVariables;
use crate::route::Hosts;
use crate::route::list::{self, Meaning};
use crate::target::Host;
use crate::text::listed;

/// The most bytes that setup adds. A program cannot be started with a variable of 128 KiB.
const MAX_ADDED: usize = 32 << 10;

pub struct NoProxyBuilder<'a> {
    config: &'a Config,
    direct: &'a DirectEntries<'a>,
    /// The entries that the node's own lists have held, as `bypass` spells them.
    carried: BTreeSet<String>,
}

/// What a list has to hold, beyond what every list does.
#[derive(Default)]
pub struct Extras {
    pub private_ranges: bool,
    pub servers: Vec<Host>,
    pub bypass: bool,
}

/// The variables of a service as they are, and as they would be without setup's.
pub struct Installed {
    pub now: ProxyVariables,
    pub before: ProxyVariables,
}

impl<'a> NoProxyBuilder<'a> {
    pub fn new(
        config: &'a Config,
        direct: &'a DirectEntries<'a>,
        carried: BTreeSet<String>,
    ) -> Self {
        Self { config, direct, carried }
    }

    pub fn list(&self, installed: Option<&Installed>, extras: Extras) -> String {
        let added = self.added(extras, installed.is_some()).0;
        let added: Vec<_> = added.iter().map(String::as_str).collect();
        let mut users = match installed {
            Some(installed) => self.users_entries(installed),
            // It gets what it would have taken from the node's lists.
            None => self.without_overruling(self.carried.iter().map(String::as_str).collect(), &[]),
        };
        // The order must not depend on the node's history, or servers would differ.
        users.retain(|entry| !added.contains(entry));
        users.sort_by_cached_key(|entry| (rule_for(entry).is_none(), *entry));
        [users, added].concat().join(",")
    }

    /// Names what the fullest list cannot hold.
    pub fn warn(&self, reaches_pods: bool, output: Output<'_>) {
        let (_, cut) = self
            .added(Extras { private_ranges: true, bypass: reaches_pods, servers: vec![] }, true);
        if !cut.is_empty() {
            output
                .warn(format_args!("NO_PROXY of k3s and its like has no room for {}", listed(cut)));
        }
        let (_, left_out) = self.direct.bypass();
        if reaches_pods && !left_out.is_empty() {
            output.warn(format_args!(
                "helm jobs are refused what these `bypass` rules name, as NO_PROXY cannot say the \
                 same: {}; add a rule for each host that they need",
                listed(left_out)
            ));
        }
    }

    /// setup's entries, and those for which there is no room.
    fn added(
        &self,
        Extras { private_ranges, servers, bypass }: Extras,
        is_installed: bool,
    ) -> (Vec<String>, Vec<String>) {
        let mut all: Vec<_> = built_in_list().split(',').map(String::from).collect();
        all.extend(self.direct.cluster());
        if private_ranges && !is_installed {
            all.extend(self.direct.future_networks());
        }
        all.extend(servers.into_iter().flat_map(|host| self.direct.server(host)));
        if private_ranges {
            all.extend(self.direct.private_ranges());
        }
        if bypass {
            all.extend(self.direct.bypass().0);
        }
        let mut seen = BTreeSet::new();
        all.retain(|entry| seen.insert(entry.clone()));
        within_limit(all)
    }

    /// The service's own entries, and those that it once had. Any other entry that it has now was
    /// an earlier setup's, such as a Node's address.
    fn users_entries<'v>(&self, Installed { now, before }: &'v Installed) -> Vec<&'v str> {
        let own = entries(before.lists().map(|list| list.value));
        let mut kept = entries(now.lists().map(|list| list.value));
        kept.retain(|entry| rule_for(entry).is_none_or(|rule| self.carried.contains(&rule)));
        self.without_overruling(entries(own.iter().copied().chain(kept)), &own)
    }

    /// An entry that overrules firsthop stays only while the service's `own` list has it.
    fn without_overruling<'v>(&self, mut list: Vec<&'v str>, own: &[&str]) -> Vec<&'v str> {
        if let Some(overruled) = Overruled::by(&NoProxy::parse(&list.join(",")), self.config) {
            list.retain(|entry| own.contains(entry) || !overruled.is_due_to(entry));
        }
        list
    }
}

/// The entries that fit in a variable, and the rest.
pub fn within_limit(entries: Vec<String>) -> (Vec<String>, Vec<String>) {
    let mut size = 0;
    entries.into_iter().partition(|entry| {
        size += entry.len() + 1;
        size <= MAX_ADDED
    })
}

/// The `bypass` rule that the entry is carried over as. setup adds no entry that has none.
fn rule_for(entry: &str) -> Option<String> {
    match list::parse(entry).find(|it| !it.is_catch_all)?.meaning.ok()? {
        Meaning::Pattern(it) | Meaning::Url(it) if it != Hosts::All.into() => Some(it.to_string()),
        _ => None,
    }
}

/// Every entry of these lists once, as Go splits them. One with an `@` is dropped, as it can match
/// no host and may hold a password.
fn entries<'a>(lists: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut seen = BTreeSet::new();
    let entries = lists.flat_map(|list| list.split([',', '\n'])).map(str::trim);
    entries.filter(|it| !it.is_empty() && !it.contains('@') && seen.insert(*it)).collect()
}
