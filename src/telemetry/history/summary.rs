//! The history as a command shows it: each target, and whether it should have gone upstream.

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt as _;
use jiff::Timestamp;
use serde::Serialize;

use super::store;
use super::visits::{History, Sign, Visits, now, private_address};
use crate::config::Config;
use crate::net::Resolver;
use crate::net::dns::HostDomains;
use crate::route::{Client, Rule, Table};
use crate::target::{Host, Target};

/// For all lookups together. Behind a proxy, DNS often has no answer for any public name.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(4);

pub struct Summary {
    pub path: PathBuf,
    /// Those that look internal first, and then by name.
    pub entries: Vec<Entry>,
    /// Whether targets of this period have been dropped for lack of room.
    pub is_incomplete: bool,
    /// How many names might be internal, for all that DNS has said.
    pub unanswered: usize,
}

/// The counts are those since `first_seen`.
#[derive(Serialize)]
pub struct Entry {
    pub target: String,
    pub connections: u64,
    pub failures: u64,
    pub first_seen: String,
    pub last_seen: String,
    pub looks_internal: bool,
    pub why: Option<String>,
    #[serde(skip)]
    host: Host,
    /// The rule that decides the target's way by now, which somebody has then chosen.
    #[serde(skip)]
    pub rule: Option<Arc<Rule>>,
}

impl Summary {
    /// Covers the targets that were used within `period`. `None` if no history has been kept.
    ///
    /// `discovered` are the rules that count beside those of `config`.
    pub async fn read(
        config: &Config,
        discovered: &[Arc<Rule>],
        period: Duration,
    ) -> io::Result<Option<Self>> {
        let Some((path, mut history)) = store::find(config)? else { return Ok(None) };
        let start = now().saturating_sub(period.as_secs());
        history.targets.retain(|_, visits| visits.last_seen >= start);
        history.mark_names_in(&HostDomains::read());
        let unanswered = if config.resolve { look_up(&mut history, config).await } else { 0 };

        let table =
            Table::new(config.rules.iter().chain(discovered).cloned(), config.bypass_loopback);
        let entry = |(target, visits)| Entry::new(target, visits, &table);
        let mut entries: Vec<_> = history.targets.iter().map(entry).collect();
        entries.sort_by_cached_key(|entry| (!entry.looks_internal, entry.target.clone()));
        let is_incomplete = history.dropped_until >= Some(start);
        Ok(Some(Self { path, entries, is_incomplete, unanswered }))
    }

    /// The hosts that look internal, and that no rule decides yet, as `bypass` takes them.
    pub fn strays(&self) -> BTreeSet<String> {
        let strays = self.entries.iter().filter(|it| it.looks_internal && it.rule.is_none());
        let pattern = |entry: &Entry| match &entry.host {
            Host::Name(name) => name.to_string(),
            Host::Ip(address) => address.to_string(),
        };
        strays.map(pattern).collect()
    }
}

impl Entry {
    fn new(target: &Target, visits: &Visits, table: &Table) -> Self {
        let time = |seconds: u64| {
            let time = seconds.try_into().ok().and_then(|it| Timestamp::from_second(it).ok());
            time.unwrap_or_default().to_string()
        };
        let why = visits.why_internal(target).map(|sign| match sign {
            Sign::IsPrivate => "it is a private address".into(),
            Sign::ResolvesTo(address) => format!("it resolves to the private address {address}"),
            Sign::InHostDomain => "it lies in one of this host's domains".into(),
        });
        Self {
            target: target.to_string(),
            connections: visits.connections,
            failures: visits.failures,
            first_seen: time(visits.first_seen),
            last_seen: time(visits.last_seen),
            looks_internal: why.is_some(),
            why,
            host: target.host.clone(),
            rule: table.decide(Client::Local, target, visits.address.as_slice()).rule,
        }
    }
}

/// Looks up the names that show no sign yet, as the daemon does so only where a rule needs it.
/// Says how many were left without an answer.
async fn look_up(history: &mut History, config: &Config) -> usize {
    let resolver = &Resolver::new(config);
    let open = history.targets.iter_mut().filter(|(target, it)| it.why_internal(target).is_none());
    let names = open.filter_map(|(target, visits)| match &target.host {
        Host::Name(name) => Some((name, visits)),
        Host::Ip(_) => None,
    });
    let names: Vec<_> = names.collect();
    let count = names.len();
    let lookups = futures_util::stream::iter(names).map(|(name, visits)| async move {
        let lookup = resolver.lookup_within(name, config.timeouts.lookup).await;
        let is_answered = lookup.is_answered();
        visits.address = private_address(&lookup.into_addresses());
        is_answered || visits.address.is_some()
    });
    let lookups = lookups.buffer_unordered(config.limits.lookups);
    let answers: Vec<_> = lookups.take_until(tokio::time::sleep(LOOKUP_TIMEOUT)).collect().await;
    count - answers.into_iter().filter(|&is_answered| is_answered).count()
}
