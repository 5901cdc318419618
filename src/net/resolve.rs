//! The system resolver, behind a cache and on a short leash.
//!
//! Many corporate networks have no public DNS, or DNS that is silent about public names. So
//! failures are cached too, concurrent requests share a lookup, and once lookups go unanswered a
//! request waits only a moment for one.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

use super::hosts_file;
use crate::config::{Config, Limits, Timeouts};
use crate::failure::{Cause, Failure, Hop, Phase};
use crate::sys::lookup::{self, Resolved};
use crate::target::Name;

/// How long an answer or a failure is trusted. The system resolver tells no time to live.
const FRESH: Duration = Duration::from_secs(10);
/// How long a failure keeps a name from being dialled.
const FRESH_FAILURE: Duration = Duration::from_secs(1);
/// After this many deadlines have passed, DNS counts as silent.
const SILENT_AFTER: u32 = 2;
/// The bounds of the wait while DNS is silent. See [`State::moment`].
const SHORTEST_MOMENT: Duration = Duration::from_millis(50);
const LONGEST_MOMENT: Duration = Duration::from_millis(250);
const PROBE_EVERY: Duration = Duration::from_secs(5);

/// It outlives reloads, as its last good answers must.
pub struct Resolver(Mutex<State>);

struct State {
    timeouts: Timeouts,
    limits: Limits,
    names: HashMap<Name, Entry>,
    under_way: usize,
    /// Deadlines passed since DNS last proved itself.
    misses: u32,
    /// The longest that a good answer has taken, of those that came within the deadline.
    slowest: Duration,
    /// Whether a name has been refused its lookup since the last time that none was under way.
    is_crowded: bool,
}

#[derive(Default)]
struct Entry {
    /// The last good answer, until DNS says that the name is unknown.
    addresses: Vec<IpAddr>,
    answered: Option<Instant>,
    is_unavailable: bool,
    /// When the lookup under way began, and a channel that closes when it ends.
    lookup: Option<(Instant, watch::Receiver<()>)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Rules,
    Dial,
}

enum Progress {
    Known(Vec<IpAddr>),
    UnderWay(Instant, watch::Receiver<()>),
    TooMany,
}

impl Resolver {
    pub fn new(config: &Config) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State::new(config.timeouts, config.limits))))
    }

    /// Takes on the timeouts and limits of a reloaded configuration.
    pub fn reconfigure(&self, config: &Config) {
        let mut state = self.state();
        (state.timeouts, state.limits) = (config.timeouts, config.limits);
    }

    /// The addresses of `name` as far as they can be had quickly, to match against rules.
    pub async fn glance(self: &Arc<Self>, name: &Name) -> Vec<IpAddr> {
        match self.start(name, Purpose::Rules) {
            Progress::Known(addresses) => return addresses,
            Progress::TooMany => {
                if !std::mem::replace(&mut self.state().is_crowded, true) {
                    let why = "too many lookups are under way (limits.lookups)";
                    tracing::warn!(%name, "{why}; new names are matched without their addresses");
                }
            }
            Progress::UnderWay(began, mut ended) => {
                let (is_silent, moment, deadline) = {
                    let state = self.state();
                    (state.misses >= SILENT_AFTER, state.moment(), state.timeouts.lookup)
                };
                let patience = if is_silent { moment.min(deadline) } else { deadline };
                let is_late = began.elapsed() >= patience;
                if timeout_at(began + patience, ended.changed()).await.is_ok() {
                    return self.cached(name);
                }
                if !is_silent && !is_late {
                    self.note_miss(name);
                }
            }
        }
        self.fallback(name)
    }

    /// The addresses of `name`, the host of `hop`, to dial. There is at least one.
    pub async fn resolve(self: &Arc<Self>, name: &Name, hop: &Hop) -> Result<Vec<IpAddr>, Failure> {
        let Timeouts { lookup, dial, .. } = self.state().timeouts;
        let addresses = match self.start(name, Purpose::Dial) {
            Progress::Known(addresses) => addresses,
            Progress::TooMany => {
                let why = "too many lookups are under way (limits.lookups)";
                return some(self.fallback(name)).ok_or_else(|| Failure::here(Cause::Limit, why));
            }
            Progress::UnderWay(began, mut ended) => {
                if timeout_at(began + lookup.min(dial), ended.changed()).await.is_err() {
                    if let Some(addresses) = some(self.fallback(name)) {
                        return Ok(addresses);
                    }
                    let late = |_| Failure::timeout(hop.clone(), Phase::Lookup, dial);
                    _ = timeout_at(began + dial, ended.changed()).await.map_err(late)?;
                }
                self.cached(name)
            }
        };
        some(addresses).ok_or_else(|| {
            let why = match self.state().names.get(name).is_some_and(|e| e.is_unavailable) {
                true => "cannot be resolved: this host's DNS is not answering",
                false => "cannot be resolved: this host's DNS does not know the name",
            };
            Failure::new(hop.clone(), Phase::Lookup, Cause::Dns, why)
        })
    }

    /// Waits for an answer as a dial would, but only until its lookup is `patience` old.
    pub async fn await_answer(self: &Arc<Self>, name: &Name, patience: Duration) {
        if let Progress::UnderWay(began, mut ended) = self.start(name, Purpose::Dial) {
            _ = timeout_at(began + patience, ended.changed()).await;
        }
    }

    /// Whether the lookup of `name` is still under way, or found no room.
    pub fn is_unanswered(&self, name: &Name) -> bool {
        let answered = self.state().names.get(name).and_then(|entry| entry.answered);
        answered.is_none_or(|at| at.elapsed() >= FRESH)
    }

    /// The addresses of `name` that are known without asking DNS.
    pub fn fallback(&self, name: &Name) -> Vec<IpAddr> {
        (loopback(name).or_else(|| some(hosts_file::addresses(name))))
            .unwrap_or_else(|| self.cached(name))
    }

    fn cached(&self, name: &Name) -> Vec<IpAddr> {
        self.state().names.get(name).map(|entry| entry.addresses.clone()).unwrap_or_default()
    }

    /// Answers from the cache, or joins a lookup, or starts one if there is room.
    fn start(self: &Arc<Self>, name: &Name, purpose: Purpose) -> Progress {
        if let Some(addresses) = loopback(name) {
            return Progress::Known(addresses);
        }
        let mut state = self.state();
        if let Some(entry) = state.names.get(name) {
            let blocks_dial = purpose == Purpose::Dial && entry.addresses.is_empty();
            let lasts = if blocks_dial { FRESH_FAILURE } else { FRESH };
            if entry.answered.is_some_and(|at| at.elapsed() < lasts) {
                return Progress::Known(entry.addresses.clone());
            }
            if let Some((began, ended)) = &entry.lookup {
                return Progress::UnderWay(*began, ended.clone());
            }
        }
        if !state.may_look_up(name, purpose) {
            return Progress::TooMany;
        }
        state.make_room();
        let (began, (sender, ended)) = (Instant::now(), watch::channel(()));
        state.under_way += 1;
        state.names.entry(name.clone()).or_default().lookup = Some((began, ended.clone()));
        drop(state);

        let (resolver, name) = (self.clone(), name.clone());
        tokio::task::spawn_blocking(move || {
            let resolved = lookup::host(name.as_str());
            resolver.state().record(name, resolved, began.elapsed());
            drop(sender);
        });
        Progress::UnderWay(began, ended)
    }

    fn note_miss(self: &Arc<Self>, name: &Name) {
        let mut state = self.state();
        state.misses += 1;
        if state.misses == SILENT_AFTER {
            tracing::warn!(%name, "DNS is not answering; names are matched without waiting for it");
            tokio::spawn(probe(Arc::downgrade(self), name.clone(), state.timeouts.lookup));
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }
}

/// Asks for a name that went unanswered until an answer comes in time.
async fn probe(resolver: Weak<Resolver>, name: Name, deadline: Duration) {
    while let Some(resolver) = resolver.upgrade() {
        let name = name.clone();
        let mut lookup = tokio::task::spawn_blocking(move || lookup::host(name.as_str()));
        match timeout(deadline, &mut lookup).await {
            Ok(Ok(Resolved::Addresses(_) | Resolved::Unknown)) => {
                resolver.state().misses = 0;
                return tracing::info!("DNS is answering again");
            }
            Ok(_) => {}
            Err(_) => _ = timeout(2 * PROBE_EVERY, lookup).await,
        }
        tokio::time::sleep(PROBE_EVERY).await;
    }
}

impl State {
    fn new(timeouts: Timeouts, limits: Limits) -> Self {
        let (names, slowest) = (HashMap::new(), Duration::ZERO);
        Self { timeouts, limits, names, under_way: 0, misses: 0, slowest, is_crowded: false }
    }

    /// Public names that DNS ignores must crowd out neither dials nor internal names, so a quarter
    /// of the lookups is kept for dials, and another for the domains that have answered.
    fn may_look_up(&self, name: &Name, purpose: Purpose) -> bool {
        let has_answered = || {
            let mut answered = self.names.iter().filter(|(_, entry)| !entry.addresses.is_empty());
            answered.any(|(other, _)| domain(other) == domain(name))
        };
        let is_below =
            |quarters: usize| self.under_way.saturating_mul(4) / quarters < self.limits.lookups;
        match purpose {
            Purpose::Dial => is_below(4),
            Purpose::Rules => is_below(2) || (is_below(3) && has_answered()),
        }
    }

    /// Long enough for a server that still answers for internal names, though it is across a VPN.
    fn moment(&self) -> Duration {
        (2 * self.slowest).clamp(SHORTEST_MOMENT, LONGEST_MOMENT)
    }

    fn record(&mut self, name: Name, resolved: Resolved, took: Duration) {
        self.under_way -= 1;
        self.is_crowded &= self.under_way > 0;
        if matches!(resolved, Resolved::Addresses(_)) && took < self.timeouts.lookup {
            self.slowest = self.slowest.max(took);
        }
        let entry = self.names.entry(name).or_default();
        entry.lookup = None;
        entry.answered = Some(Instant::now());
        entry.is_unavailable = matches!(resolved, Resolved::Unavailable);
        match resolved {
            Resolved::Addresses(addresses) => entry.addresses = addresses,
            Resolved::Unknown => entry.addresses.clear(),
            Resolved::Unavailable => {}
        }
    }

    /// Halves a full cache: failures go first, and then the oldest answers.
    fn make_room(&mut self) {
        if self.names.len() < self.limits.names {
            return;
        }
        let worth = |e: &Entry| (e.lookup.is_some(), !e.addresses.is_empty(), e.answered);
        let mut worths: Vec<_> = self.names.values().map(worth).collect();
        let middle = worths.len() / 2;
        let least = *worths.select_nth_unstable(middle).1;
        self.names.retain(|_, entry| entry.lookup.is_some() || worth(entry) > least);
    }
}

/// The last two labels.
fn domain(name: &Name) -> &str {
    let name = name.as_str();
    name.rmatch_indices('.').nth(1).map_or(name, |(dot, _)| &name[dot + 1..])
}

fn loopback(name: &Name) -> Option<Vec<IpAddr>> {
    name.is_localhost().then(|| vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()])
}

fn some(addresses: Vec<IpAddr>) -> Option<Vec<IpAddr>> {
    (!addresses.is_empty()).then_some(addresses)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 3, 0, 7));

    fn state() -> State {
        State { under_way: 100, ..State::new(Timeouts::default(), Limits::default()) }
    }

    #[test]
    fn ignored_public_names_leave_room_for_dials_and_for_domains_that_answer() {
        let (mut state, name) = (state(), |text: &str| text.parse::<Name>().unwrap());
        state.record(name("db.lab.corp.example"), Resolved::Addresses(vec![ADDRESS]), FRESH);
        state.record(name("a.web.example"), Resolved::Unavailable, FRESH);
        let asks = [
            ("b.web.example", Purpose::Rules),
            ("b.web.example", Purpose::Dial),
            ("git.corp.example", Purpose::Rules),
        ];

        for (under_way, may) in [
            (63, [true; 3]),
            (64, [false, true, true]),
            (96, [false, true, false]),
            (128, [false; 3]),
        ] {
            state.under_way = under_way;
            assert_eq!(asks.map(|(text, purpose)| state.may_look_up(&name(text), purpose)), may);
        }
    }

    #[tokio::test]
    async fn the_last_good_answer_outlives_its_entry_until_dns_denies_the_name() {
        let name: Name = "db.lab.example".parse().unwrap();
        let (_never_ends, ended) = watch::channel(());
        let mut state = state();
        state.timeouts.lookup = Duration::from_millis(1);
        let expired = Entry {
            addresses: vec![ADDRESS],
            answered: Some(Instant::now() - FRESH),
            lookup: Some((Instant::now() - FRESH, ended)),
            is_unavailable: false,
        };
        state.names.insert(name.clone(), expired);
        let resolver = Arc::new(Resolver(Mutex::new(state)));

        assert_eq!(resolver.glance(&name).await, [ADDRESS]);
        assert_eq!(resolver.resolve(&name, &Hop::Here).await.unwrap(), [ADDRESS]);
        resolver.state().record(name.clone(), Resolved::Unavailable, FRESH);
        assert_eq!(resolver.cached(&name), [ADDRESS]);
        resolver.state().record(name.clone(), Resolved::Unknown, Duration::ZERO);
        assert!(resolver.cached(&name).is_empty());
    }

    #[test]
    fn silent_dns_is_given_the_time_that_its_good_answers_take() {
        let (mut state, name) = (state(), "db.lab.example".parse::<Name>().unwrap());
        let good = || Resolved::Addresses(vec![ADDRESS]);
        for (resolved, took, moment) in [
            (good(), 1, 50),
            (Resolved::Unavailable, 900, 50),
            (good(), 5000, 50),
            (good(), 80, 160),
            (good(), 1, 160),
            (good(), 900, 250),
        ] {
            state.record(name.clone(), resolved, Duration::from_millis(took));
            assert_eq!(state.moment(), Duration::from_millis(moment));
        }
    }
}
