//! The count of streams by kind and by outcome.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::plan::{Kind, Outcome, Plan, Protocol};

/// How long after the upstream's return a stream through it may still fail.
const RECOVERY: Duration = Duration::from_secs(1);
/// Complaints that are printed. The rest are only counted.
const SHOWN: u64 = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Whole,
    CutOnPurpose,
    CutByOutage,
    Unexplained,
    Stuck,
    Truncated,
    Corrupt,
}

#[derive(Default)]
pub struct Tally {
    streams: RefCell<BTreeMap<Kind, BTreeMap<Verdict, u64>>>,
    bytes: Cell<u64>,
    /// When the upstream came back, or is due to.
    upstream_back: Cell<Option<Instant>>,
}

impl Tally {
    pub fn upstream_is_down_until(&self, back: Instant) {
        self.upstream_back.set(Some(back));
    }

    pub fn record(&self, kind: Kind, plan: Plan, start: Instant, outcome: Outcome, note: &str) {
        let in_outage = self.upstream_back.get().is_some_and(|back| start < back + RECOVERY);
        let verdict = match outcome {
            Outcome::Whole => Verdict::Whole,
            Outcome::Broken if plan.up.cut || plan.down.cut => Verdict::CutOnPurpose,
            Outcome::Broken if kind.upstream && in_outage => Verdict::CutByOutage,
            Outcome::Broken => Verdict::Unexplained,
            Outcome::Truncated => Verdict::Truncated,
            Outcome::Corrupt => Verdict::Corrupt,
        };
        self.add(kind, plan, verdict, note);
    }

    pub fn record_stuck(&self, kind: Kind, plan: Plan) {
        self.add(kind, plan, Verdict::Stuck, "no end");
    }

    fn add(&self, kind: Kind, plan: Plan, verdict: Verdict, note: &str) {
        if verdict == Verdict::Whole {
            self.bytes.update(|bytes| bytes + (plan.up.length + plan.down.length) as u64);
        }
        if verdict >= Verdict::Unexplained && self.count(verdict) < SHOWN {
            eprintln!("{verdict:?} ({note}): {kind:?}, {plan:?}");
        }
        *self.streams.borrow_mut().entry(kind).or_default().entry(verdict).or_default() += 1;
    }

    pub fn count(&self, verdict: Verdict) -> u64 {
        self.streams.borrow().values().filter_map(|verdicts| verdicts.get(&verdict)).sum()
    }

    pub fn kinds_never_whole(&self) -> usize {
        self.streams
            .borrow()
            .values()
            .filter(|verdicts| !verdicts.contains_key(&Verdict::Whole))
            .count()
    }

    /// In whole streams.
    pub fn bytes(&self) -> u64 {
        self.bytes.get()
    }

    pub fn print(&self) {
        println!("| Streams | Way | Whole | Cut on purpose | Cut by an outage | Wrong |");
        println!("|---|---|---|---|---|---|");
        for (kind, verdicts) in self.streams.borrow().iter() {
            let protocol = match kind.protocol {
                Protocol::Http => "Keep-alive HTTP",
                Protocol::Connect => "CONNECT",
                Protocol::Socks5 => "SOCKS5",
            };
            let tls = if kind.tls { " in TLS" } else { "" };
            let way = if kind.upstream { "upstream" } else { "direct" };
            let [whole, cut, outage] =
                [Verdict::Whole, Verdict::CutOnPurpose, Verdict::CutByOutage]
                    .map(|verdict| verdicts.get(&verdict).copied().unwrap_or(0));
            let wrong = verdicts.values().sum::<u64>() - whole - cut - outage;
            println!("| {protocol}{tls} | {way} | {whole} | {cut} | {outage} | {wrong} |");
        }
    }
}
