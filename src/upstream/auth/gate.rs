//! Keeps wrong credentials from locking their account.
//!
//! Until an upstream has accepted them, logins go one at a time and at most three a minute, and a
//! rejection starts a pause. Once it has, a login costs two atomic loads.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

#[cfg(test)]
use self::tests::now;
use crate::target::Target;

const MAX_LOGINS: usize = 3;
/// A minute, and a little for the time that a login takes to arrive.
const WINDOW: Duration = Duration::from_secs(62);
/// How long others wait for one login's verdict, which a long poll or an upload may withhold.
const LEASE: Duration = Duration::from_secs(5);
/// Lets other targets go first after a pause, in case the rejected one is merely forbidden.
const HANDICAP: Duration = Duration::from_secs(15);

#[cfg(not(test))]
fn now() -> Instant {
    Instant::now()
}

/// The pause after some earlier rejections in a row.
pub fn pause(earlier: usize) -> Duration {
    Duration::from_secs([15, 60, 300, 600][earlier.min(3)])
}

/// The logins of one account, to whichever upstream.
pub struct Gate {
    /// Rises whenever the credentials fall into doubt, which voids every [`Proof`].
    generation: AtomicU64,
    ledger: Mutex<Ledger>,
    changed: Notify,
}

/// The generation in which one upstream last accepted the account.
#[derive(Default)]
pub struct Proof(AtomicU64);

/// Why no login may go now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Closed {
    /// What was rejected, and for how much longer that counts.
    Rejected(String, Duration),
    /// Too many logins got no verdict, and may have failed.
    Unanswered(Duration),
}

/// Leave to send one login. Dropped after [`spend`](Self::spend), it counts as one that failed.
pub struct Turn<'a> {
    gate: &'a Gate,
    proof: &'a Proof,
    generation: u64,
    /// Its number in the ledger, unless the credentials were proven.
    trial: Option<u64>,
    spent: bool,
}

#[derive(Default)]
struct Ledger {
    /// The first generation of the present secret.
    since: u64,
    serial: u64,
    /// The logins of the last minute that are not known to have worked, oldest first.
    trials: Vec<Trial>,
    /// Rejections since the last success.
    rejections: usize,
    last: Option<Rejection>,
}

struct Trial {
    number: u64,
    upstream: usize,
    began: Instant,
    open: bool,
}

struct Rejection {
    what: String,
    target: Target,
    /// The end of the pause for every target, and for this one.
    all_until: Instant,
    target_until: Instant,
}

impl Default for Gate {
    fn default() -> Self {
        let ledger = Ledger { since: 1, ..Ledger::default() };
        Self { generation: 1.into(), ledger: ledger.into(), changed: Notify::new() }
    }
}

impl Gate {
    pub fn is_proven(&self, proof: &Proof) -> bool {
        proof.0.load(Relaxed) == self.generation.load(Relaxed)
    }

    /// Whether the present secret was ever rejected.
    pub fn has_rejection(&self) -> bool {
        self.ledger().last.is_some()
    }

    /// A turn at once, for credentials that have worked.
    pub fn pass<'a>(&'a self, proof: &'a Proof) -> Option<Turn<'a>> {
        let generation = self.generation.load(Relaxed);
        let turn = Turn { gate: self, proof, generation, trial: None, spent: false };
        (proof.0.load(Relaxed) == generation).then_some(turn)
    }

    /// How many logins may go unanswered now, and still leave one for a client.
    pub fn spare(&self, proof: &Proof) -> usize {
        match self.is_proven(proof) {
            true => usize::MAX,
            false => (MAX_LOGINS - 1).saturating_sub(self.ledger().trials.len()),
        }
    }

    /// Fails during a pause.
    pub fn check(&self, target: &Target) -> Result<(), Closed> {
        self.ledger().paused(target).map_or(Ok(()), Err)
    }

    /// Waits for a turn, for at most `patience`.
    pub async fn enter<'a>(
        &'a self,
        proof: &'a Proof,
        target: &Target,
        patience: Duration,
    ) -> Result<Turn<'a>, Closed> {
        let mut give_up = None;
        loop {
            if let Some(turn) = self.pass(proof) {
                return Ok(turn);
            }
            let changed = self.changed.notified();
            let now = now();
            let again = {
                let mut ledger = self.ledger();
                if self.is_proven(proof) {
                    continue;
                }
                match ledger.next_turn(target)? {
                    Some(again) => again,
                    None => {
                        let (generation, trial) =
                            (self.generation.load(Relaxed), Some(ledger.open(proof)));
                        return Ok(Turn { gate: self, proof, generation, trial, spent: false });
                    }
                }
            };
            let give_up = *give_up.get_or_insert(now + patience);
            if now >= give_up {
                return Err(Closed::Unanswered(again - now));
            }
            _ = timeout_at(again.min(give_up), changed).await;
        }
    }

    /// Forgets everything, because the secret has changed.
    pub fn reset(&self) {
        let mut ledger = self.ledger();
        let since = self.generation.fetch_add(1, Relaxed) + 1;
        *ledger = Ledger { since, serial: ledger.serial, ..Ledger::default() };
        self.changed.notify_waiters();
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        let mut ledger = self.ledger.lock();
        ledger.trials.retain(|trial| now() < trial.began + WINDOW);
        ledger
    }
}

impl Proof {
    fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

impl Ledger {
    fn paused(&self, target: &Target) -> Option<Closed> {
        let last = self.last.as_ref()?;
        let until = if last.target == *target { last.target_until } else { last.all_until };
        let left = until.saturating_duration_since(now());
        (!left.is_zero()).then(|| Closed::Rejected(last.what.clone(), left))
    }

    /// When to ask again, or `None` if a login may go now.
    fn next_turn(&self, target: &Target) -> Result<Option<Instant>, Closed> {
        self.paused(target).map_or(Ok(()), Err)?;
        let now = now();
        let leased = self.trials.iter().rfind(|trial| trial.open).map(|trial| trial.began + LEASE);
        let full = self.trials.iter().nth_back(MAX_LOGINS - 1).map(|trial| trial.began + WINDOW);
        match (leased, full) {
            (None, Some(full)) => Err(Closed::Unanswered(full - now)),
            _ => Ok(leased.max(full).filter(|&until| until > now)),
        }
    }

    fn open(&mut self, proof: &Proof) -> u64 {
        self.serial += 1;
        self.trials.push(Trial {
            number: self.serial,
            upstream: proof.id(),
            began: now(),
            open: true,
        });
        self.serial
    }
}

impl Turn<'_> {
    pub fn is_trial(&self) -> bool {
        self.trial.is_some()
    }

    /// Whether a recent login to the same upstream is not known to have worked.
    pub fn follows_another(&self) -> bool {
        let is_other = |it: &Trial| it.upstream == self.proof.id() && Some(it.number) != self.trial;
        self.is_trial() && self.gate.ledger().trials.iter().any(is_other)
    }

    /// Counts the login that was sent, and keeps the turn for one more if there is room for it.
    pub fn extend(mut self) -> Option<Self> {
        let Some(number) = self.trial else { return Some(self) };
        let mut ledger = self.gate.ledger();
        if ledger.trials.len() >= MAX_LOGINS {
            return None;
        }
        ledger.trials.iter_mut().for_each(|trial| trial.open &= trial.number != number);
        (self.trial, self.spent) = (Some(ledger.open(self.proof)), false);
        Some(self)
    }

    /// The secret, or something made from it, is about to be sent.
    pub fn spend(&mut self) {
        self.spent = true;
    }

    /// The upstream answered without judging the credentials.
    pub fn refund(mut self) {
        self.spent = false;
    }

    pub fn accepted(self) {
        if self.is_trial() {
            let mut ledger = self.gate.ledger();
            if self.generation >= ledger.since {
                ledger.trials.clear();
                ledger.rejections = 0;
                self.proof.0.store(self.gate.generation.load(Relaxed), Relaxed);
            }
        }
    }

    /// The upstream said no, but perhaps not to the password: the next login is a trial.
    pub fn doubted(mut self) {
        let mut ledger = self.gate.ledger();
        if self.gate.generation.load(Relaxed) == self.generation {
            self.gate.generation.fetch_add(1, Relaxed);
            self.trial = self.trial.or_else(|| Some(ledger.open(self.proof)));
        }
    }

    /// Starts a pause, unless the secret has changed since this turn began.
    pub fn rejected(mut self, target: &Target, what: String) -> Option<Closed> {
        let mut ledger = self.gate.ledger();
        if self.generation < ledger.since {
            return None;
        }
        // An upstream that never took the credentials casts no doubt on those that do.
        let has_worked = self.proof.0.load(Relaxed) >= ledger.since;
        if has_worked {
            self.gate.generation.fetch_add(1, Relaxed);
        }
        // Logins that were under way together are one rejection.
        if let Some(closed) = ledger.paused(target) {
            return Some(closed);
        }
        self.trial = self.trial.or_else(|| Some(ledger.open(self.proof)));

        // Some proxies answer 407 for a site that a valid account may not visit. So credentials
        // that have worked stay in use for other targets, until one of those rejects them too.
        let same_target = ledger.last.as_ref().is_some_and(|last| last.target == *target);
        let spares_others = has_worked && (ledger.rejections == 0 || same_target);
        let (now, pause) = (now(), pause(ledger.rejections));
        ledger.rejections += 1;
        ledger.last = Some(Rejection {
            what,
            target: target.clone(),
            all_until: if spares_others { now } else { now + pause },
            target_until: now + pause + HANDICAP,
        });
        ledger.paused(target)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let Some(number) = self.trial else { return };
        self.gate.ledger().trials.retain_mut(|trial| {
            trial.open &= trial.number != number;
            trial.number != number || self.spent
        });
        self.gate.changed.notify_waiters();
    }
}

/// Continues a sentence about the upstream.
impl fmt::Display for Closed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (what, left) = match self {
            Self::Rejected(what, left) => (what.as_str(), left),
            Self::Unanswered(left) => ("has not said whether it accepts our credentials", left),
        };
        let seconds = left.as_secs_f32().ceil();
        write!(f, "{what}; backing off so that the account is not locked: next try in {seconds}s")
    }
}

#[cfg(test)]
mod tests;
