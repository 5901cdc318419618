//! What is kept of each target, and which targets are kept when there are too many.
//!
//! Any client can make up names without end. So targets compete only with their own kind, and each
//! kind keeps both its most used, where the older wins a tie, and its most recent. A flood of names
//! that are used once can then push out neither what was there before it nor what comes after it.

use std::cmp::Reverse;
use std::net::IpAddr;

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use crate::net::dns::HostDomains;
use crate::route::is_private;
use crate::target::{Host, Target};

/// How many targets each kind keeps by use, and how many more by recency.
const KEPT: usize = 1024;
/// Internal or not, and ever served or not.
const KINDS: usize = 4;
pub const MAX_TARGETS: usize = KINDS * 2 * KEPT;

#[derive(Default)]
pub struct History {
    pub targets: HashMap<Target, Visits>,
    /// When a target that was dropped for lack of room was last seen, at the latest.
    pub dropped_until: Option<u64>,
}

/// Times are in seconds since 1970.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Visits {
    pub connections: u64,
    pub failures: u64,
    pub first_seen: u64,
    pub last_seen: u64,
    /// A private address that the name has had.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    /// Whether the name has lain in one of the host's domains, which change with its network.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub in_host_domain: bool,
}

impl History {
    pub fn add(&mut self, target: &Target, visits: Visits) {
        match self.targets.get_mut(target) {
            Some(known) => known.add(visits),
            None => _ = self.targets.insert(target.clone(), visits),
        }
    }

    pub fn merge(&mut self, other: &Self) {
        other.targets.iter().for_each(|(target, &visits)| self.add(target, visits));
        self.dropped_until = self.dropped_until.max(other.dropped_until);
    }

    pub fn mark_names_in(&mut self, domains: &HostDomains) {
        for (target, visits) in &mut self.targets {
            visits.in_host_domain |= matches!(&target.host, Host::Name(it) if domains.contain(it));
        }
    }

    /// Leaves at most [`MAX_TARGETS`].
    pub fn trim(&mut self) {
        if self.targets.len() <= MAX_TARGETS {
            return;
        }
        let mut kinds: [Vec<(&Target, &Visits)>; KINDS] = Default::default();
        for (target, visits) in &self.targets {
            let is_internal = visits.why_internal(target).is_some();
            let was_served = visits.connections > visits.failures;
            kinds[usize::from(is_internal) * 2 + usize::from(was_served)].push((target, visits));
        }
        let mut dropped = HashSet::default();
        for kind in kinds.iter_mut().filter(|kind| kind.len() > 2 * KEPT) {
            kind.select_nth_unstable_by_key(KEPT, |(_, it)| {
                (Reverse(it.connections), it.first_seen)
            });
            let less_used = &mut kind[KEPT..];
            less_used.select_nth_unstable_by_key(KEPT, |(_, it)| Reverse(it.last_seen));
            self.dropped_until = self.dropped_until.max(Some(less_used[KEPT].1.last_seen));
            dropped.extend(less_used[KEPT..].iter().map(|&(target, _)| target.clone()));
        }
        self.targets.retain(|target, _| !dropped.contains(target));
    }
}

/// Why a target looks internal.
pub enum Sign {
    IsPrivate,
    ResolvesTo(IpAddr),
    InHostDomain,
}

impl Visits {
    pub fn why_internal(&self, target: &Target) -> Option<Sign> {
        match (&target.host, self.address) {
            (Host::Ip(address), _) => is_private(address).then_some(Sign::IsPrivate),
            (_, Some(address)) => Some(Sign::ResolvesTo(address)),
            _ => self.in_host_domain.then_some(Sign::InHostDomain),
        }
    }

    fn add(&mut self, later: Self) {
        self.connections = self.connections.saturating_add(later.connections);
        self.failures = self.failures.saturating_add(later.failures);
        self.first_seen = self.first_seen.min(later.first_seen);
        self.last_seen = self.last_seen.max(later.last_seen);
        self.address = later.address.or(self.address);
        self.in_host_domain |= later.in_host_domain;
    }
}

/// The first of a name's `addresses` that is a sign of an internal name. Loopback is none, as
/// filtering resolvers send public names there.
pub fn private_address(addresses: &[IpAddr]) -> Option<IpAddr> {
    addresses.iter().copied().find(|address| is_private(address) && !address.is_loopback())
}

pub fn now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn target(host: &str) -> Target {
        Target::parse(host, Some(443)).unwrap()
    }

    fn visit(history: &mut History, host: &str, failures: u64, time: u64) {
        let (first_seen, last_seen, address, in_host_domain) = (time, time, None, false);
        let visits =
            Visits { connections: 1, failures, first_seen, last_seen, address, in_host_domain };
        history.add(&target(host), visits);
    }

    #[test]
    fn flood_of_every_kind_pushes_out_neither_earlier_nor_later_targets() {
        let mut history = History::default();
        let earlier = [("registry.example", 0), ("denied.example", 1), ("10.0.0.1", 1)];
        earlier.iter().for_each(|&(host, failures)| visit(&mut history, host, failures, 1));

        for round in 2..6 {
            for number in 0..MAX_TARGETS as u64 {
                let (name, address) =
                    (format!("n{number}.r{round}"), format!("10.{round}.{number}"));
                visit(&mut history, &name, number % 2, round);
                visit(&mut history, &address, number % 2, round);
            }
            history.trim();
            assert_eq!(history.targets.len(), MAX_TARGETS);
        }
        visit(&mut history, "later.example", 0, 6);
        history.trim();

        for host in earlier.map(|(host, _)| host).into_iter().chain(["later.example"]) {
            assert!(history.targets.contains_key(&target(host)), "{host}");
        }
        assert_eq!(history.dropped_until, Some(5));
    }
}
