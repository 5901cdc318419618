//! The busiest targets of late, in bounded memory.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::route::Action;
use crate::target::Target;

/// A target without a tunnel is forgotten after this many seconds unused.
const MAX_IDLE: u64 = Duration::from_mins(15).as_secs();
/// How many targets may be new before the quiet ones are forgotten.
const MAX_NEWCOMERS: usize = 256;
/// How many of the busiest by each measure are kept when that happens.
const KEPT: usize = 64;
/// How many of the busiest by each measure `status` shows.
const SHOWN: usize = 6;
/// By bytes alone, a watch that is open for days, or a storm of small requests, would never show.
const MEASURES: [fn(&Usage) -> u64; 3] = [
    |usage| usage.up.load(Relaxed) + usage.down.load(Relaxed),
    |usage| usage.tunnels.load(Relaxed),
    |usage| usage.connections.load(Relaxed),
];

/// A target and its route.
type Key = (Target, &'static str);

pub struct Targets {
    epoch: Instant,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    usages: HashMap<Key, Arc<Usage>>,
    newcomers: usize,
}

/// Shared with the target's tunnels, which add their bytes without a lock.
#[derive(Default)]
pub(super) struct Usage {
    pub up: AtomicU64,
    pub down: AtomicU64,
    tunnels: AtomicU64,
    connections: AtomicU64,
    /// In seconds since the epoch of [`Targets`].
    last_used: AtomicU64,
}

/// What a target has had since it was last forgotten.
#[derive(Serialize, Deserialize)]
pub struct TargetStatus {
    pub target: String,
    pub route: String,
    pub open_tunnels: u64,
    pub connections: u64,
    pub bytes_up: u64,
    pub bytes_down: u64,
}

impl Targets {
    /// The most bytes first.
    pub fn busiest(&self) -> Vec<TargetStatus> {
        let status = |((target, route), usage): (Key, Arc<Usage>)| TargetStatus {
            target: target.to_string(),
            route: route.into(),
            open_tunnels: usage.tunnels.load(Relaxed),
            connections: usage.connections.load(Relaxed),
            bytes_up: usage.up.load(Relaxed),
            bytes_down: usage.down.load(Relaxed),
        };
        let leaders = self.table.lock().leaders(SHOWN, self.now());
        let mut busiest: Vec<_> = leaders.into_iter().map(status).collect();
        busiest.sort_by_key(|it| (Reverse(it.bytes_up + it.bytes_down), it.target.clone()));
        busiest
    }

    /// Counts a connection.
    pub(super) fn visit(&self, target: &Target, route: Action) -> Arc<Usage> {
        let (key, now) = ((target.clone(), route.word()), self.now());
        let mut table = self.table.lock();
        let known = table.usages.get(&key).filter(|usage| usage.is_recent(now)).cloned();
        let usage = known.unwrap_or_else(|| table.admit(key, now));
        usage.connections.fetch_add(1, Relaxed);
        usage.last_used.store(now, Relaxed);
        usage
    }

    pub(super) fn close_tunnel(&self, usage: &Usage) {
        usage.last_used.store(self.now(), Relaxed);
        usage.tunnels.fetch_sub(1, Relaxed);
    }

    fn now(&self) -> u64 {
        self.epoch.elapsed().as_secs()
    }
}

impl Default for Targets {
    fn default() -> Self {
        Self { epoch: Instant::now(), table: Mutex::default() }
    }
}

impl Table {
    fn admit(&mut self, key: Key, now: u64) -> Arc<Usage> {
        self.newcomers += 1;
        // With many tunnels open the sweep is long, and so it is rare.
        if self.newcomers > MAX_NEWCOMERS.max(self.usages.len() / 2) {
            let mut kept = self.leaders(KEPT, now);
            kept.extend(self.usages.drain().filter(|(_, usage)| Arc::strong_count(usage) > 1));
            *self = Self { usages: kept, newcomers: 0 };
        }
        self.usages.entry(key).insert_entry(Arc::default()).get().clone()
    }

    /// The first `count` by each measure.
    fn leaders(&self, count: usize, now: u64) -> HashMap<Key, Arc<Usage>> {
        let mut leaders = HashMap::new();
        for measure in MEASURES {
            let recent = self.usages.iter().filter(|(_, usage)| usage.is_recent(now));
            // Each is read once, as the values move meanwhile.
            let scores = recent.map(|(key, usage)| (measure(usage), key, usage));
            let mut scores: Vec<_> = scores.filter(|&(score, ..)| score > 0).collect();
            if scores.len() > count {
                scores.select_nth_unstable_by_key(count, |&(score, ..)| Reverse(score));
            }
            let first = scores.into_iter().take(count);
            leaders.extend(first.map(|(_, key, usage)| (key.clone(), usage.clone())));
        }
        leaders
    }
}

impl Usage {
    pub fn open_tunnel(&self) {
        self.tunnels.fetch_add(1, Relaxed);
    }

    fn is_recent(&self, now: u64) -> bool {
        self.tunnels.load(Relaxed) > 0 || now < self.last_used.load(Relaxed) + MAX_IDLE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn visit(targets: &Targets, host: &str) -> Arc<Usage> {
        targets.visit(&Target::parse(host, Some(443)).unwrap(), Action::Direct)
    }

    fn names(targets: &Targets) -> Vec<String> {
        targets.busiest().into_iter().map(|status| status.target).collect()
    }

    #[test]
    fn flood_of_names_is_bounded_and_hides_neither_the_busy_nor_the_open() {
        let targets = Targets::default();
        visit(&targets, "registry").down.store(1 << 30, Relaxed);
        let watch = visit(&targets, "api");
        watch.open_tunnel();

        for number in 0..5_000 {
            visit(&targets, &format!("host-{number}")).down.store(1_000, Relaxed);
            assert!(targets.table.lock().usages.len() <= MAX_NEWCOMERS + 3 * KEPT + 2);
        }

        let names = names(&targets);
        assert_eq!(names[0], "registry:443");
        assert!(names.contains(&"api:443".into()), "{names:?}");
    }

    #[test]
    fn only_a_target_with_a_tunnel_outlasts_disuse() {
        let mut targets = Targets::default();
        visit(&targets, "registry").down.store(1 << 30, Relaxed);
        let watch = visit(&targets, "api");
        watch.open_tunnel();

        targets.epoch -= Duration::from_secs(MAX_IDLE);

        assert_eq!(names(&targets), ["api:443"]);
        assert_eq!(visit(&targets, "registry").down.load(Relaxed), 0);
    }
}
