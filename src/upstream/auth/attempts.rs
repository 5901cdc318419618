//! The rules that keep wrong credentials from locking their account, as a pure state machine.
//!
//! Until an upstream has accepted the credentials, each login is a trial. Trials go one at a time,
//! at most three a minute may fail, and a rejection starts a pause.
//!
//! If a next password is staged, the rejection of the present one starts its trial instead. Once
//! accepted it stays in use. If it is rejected too, the pause starts and the present one is back,
//! since the 407 may have been about the site.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::target::Target;

const MAX_TRIALS: usize = 3;
/// A minute, and a little for the time that a login takes to arrive.
const WINDOW: Duration = Duration::from_secs(62);
/// How long others wait for one trial's verdict, which a long poll or an upload may withhold.
const VERDICT_TIMEOUT: Duration = Duration::from_secs(5);
/// Lets other targets go first after a pause, in case the rejected one is merely forbidden.
const EXTRA_PAUSE: Duration = Duration::from_secs(15);

/// The pause after some earlier rejections in a row.
pub fn pause(earlier: usize) -> Duration {
    Duration::from_secs([15, 60, 300, 600][earlier.min(3)])
}

/// The recent logins of one account, to whichever upstream.
pub struct Attempts {
    /// Rises whenever the credentials fall into doubt. An acceptance holds for one generation.
    generation: u64,
    /// The first generation of the present secret.
    since: u64,
    /// The first generation of the password in use. Verdicts on earlier logins are about another.
    in_use_since: u64,
    next_password: NextPassword,
    /// The logins of the last minute that are not known to have worked, oldest first.
    trials: Vec<Trial>,
    serial: u64,
    /// Rejections since the last success.
    rejections: usize,
    last: Option<Rejection>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum NextPassword {
    Absent,
    Staged,
    OnTrial,
    Accepted,
}

/// Names a request that its client may cancel. The default is for one that nobody will.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RequestId(u64);

/// One login, as the events about it name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attempt {
    pub upstream: usize,
    pub request: RequestId,
    pub generation: u64,
    /// Its number among the trials, unless the credentials were known to work.
    pub trial: Option<u64>,
}

pub enum Event<'a> {
    /// A request wants a trial.
    Wanted {
        upstream: usize,
        request: RequestId,
        target: &'a Target,
    },
    /// The secret, or something made from it, is about to be sent.
    Sent(Attempt),
    /// The connection closed on the login, and its request wants to send it once more.
    Interrupted(Attempt),
    /// The upstream answered without judging the credentials.
    Refunded(Attempt),
    /// The login is over. If it was sent and has had no verdict, it may have failed.
    Ended(Attempt),
    Accepted(Attempt),
    /// The upstream said no, but perhaps not to the password.
    Doubted(Attempt),
    /// `accepted_at` is the generation in which this upstream last accepted the credentials.
    Rejected {
        attempt: Attempt,
        accepted_at: u64,
        target: &'a Target,
        what: String,
    },
    /// The request's client has gone.
    Cancelled(RequestId),
    SecretChanged {
        has_next: bool,
    },
    Reloaded,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    Nothing,
    Permit(Attempt),
    /// Ask again then, or when another login ends.
    Wait(Instant),
    Refuse(Backoff),
    /// The upstream's logins need no trial while this generation lasts.
    Trust(u64),
    /// Keep the cancelled request alive, as its verdict is all that can tell of a wrong password.
    AwaitVerdict,
}

/// Why no login may go now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Backoff {
    /// Continues a sentence about the upstream.
    pub what: String,
    pub left: Duration,
}

struct Trial {
    attempt: Attempt,
    began: Instant,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Reserved,
    Sent,
    /// Sent for a client that has gone. It counts only if it is rejected.
    Cancelled,
    Failed,
}

struct Rejection {
    what: String,
    target: Target,
    /// The end of the pause for every target, and for this one.
    all_until: Instant,
    target_until: Instant,
}

impl Default for Attempts {
    fn default() -> Self {
        Self {
            generation: 1,
            since: 1,
            in_use_since: 1,
            next_password: NextPassword::Absent,
            trials: Vec::new(),
            serial: 0,
            rejections: 0,
            last: None,
        }
    }
}

impl Attempts {
    pub fn on(&mut self, event: Event<'_>, now: Instant) -> Action {
        self.trials.retain(|trial| now < trial.began + WINDOW);
        match event {
            Event::Wanted { upstream, request, target } => {
                let attempt =
                    Attempt { upstream, request, generation: self.generation, trial: None };
                let obstacle = self.obstacle(target, now);
                return obstacle.unwrap_or_else(|| Action::Permit(self.reserve(attempt, now)));
            }
            Event::Sent(attempt) => self.advance(attempt, Stage::Reserved, Stage::Sent),
            Event::Interrupted(attempt) if self.counted(now).count() < MAX_TRIALS => {
                self.advance(attempt, Stage::Sent, Stage::Failed);
                return Action::Permit(self.reserve(attempt, now));
            }
            Event::Refunded(attempt) => self.trials.retain(|it| it.attempt != attempt),
            Event::Ended(attempt) | Event::Interrupted(attempt) => {
                self.advance(attempt, Stage::Sent, Stage::Failed);
                self.trials.retain(|it| it.attempt != attempt || it.stage == Stage::Failed);
            }
            Event::Accepted(attempt) if attempt.generation >= self.in_use_since => {
                if self.next_password == NextPassword::OnTrial {
                    self.next_password = NextPassword::Accepted;
                }
                self.trials.clear();
                self.rejections = 0;
                return Action::Trust(self.generation);
            }
            Event::Doubted(attempt) if attempt.generation == self.generation => {
                self.generation += 1;
                self.fail(attempt, now);
            }
            Event::Rejected { attempt, accepted_at, target, what }
                if attempt.generation >= self.in_use_since =>
            {
                match self.next_password {
                    NextPassword::Staged => {
                        self.switch(NextPassword::OnTrial);
                        self.fail(attempt, now);
                        return Action::Nothing;
                    }
                    NextPassword::OnTrial => self.switch(NextPassword::Staged),
                    NextPassword::Absent | NextPassword::Accepted => {}
                }
                self.reject(attempt, accepted_at >= self.since, target, what, now);
                return self.backoff(target, now).map_or(Action::Nothing, Action::Refuse);
            }
            // A verdict that has been overtaken, as by a new secret, says nothing.
            Event::Accepted(_) | Event::Doubted(_) | Event::Rejected { .. } => {}
            Event::Cancelled(request) => {
                let mut sent = self.trials.iter_mut().filter(|it| it.stage == Stage::Sent);
                if let Some(trial) = sent.find(|it| it.attempt.request == request) {
                    trial.stage = Stage::Cancelled;
                    return Action::AwaitVerdict;
                }
            }
            Event::SecretChanged { has_next } => {
                *self =
                    Self { generation: self.generation, serial: self.serial, ..Self::default() };
                self.switch(if has_next { NextPassword::Staged } else { NextPassword::Absent });
                self.since = self.generation;
            }
            Event::Reloaded => {
                self.trials.retain(|it| it.stage != Stage::Failed);
                (self.rejections, self.last) = (0, None);
            }
        }
        Action::Nothing
    }

    pub fn generation(&self) -> u64 {
        self.generation
    }

    pub fn uses_next_password(&self) -> bool {
        matches!(self.next_password, NextPassword::OnTrial | NextPassword::Accepted)
    }

    /// Whether the present secret has been rejected since the last reload.
    pub fn has_rejection(&self) -> bool {
        self.last.is_some()
    }

    /// How many trials may go unanswered now, and still leave one for a client.
    pub fn spare(&self, now: Instant) -> usize {
        (MAX_TRIALS - 1).saturating_sub(self.counted(now).count())
    }

    /// Whether another recent login to the same upstream is not known to have worked.
    pub fn has_other_than(&self, attempt: Attempt, now: Instant) -> bool {
        self.counted(now).any(|it| it.attempt.upstream == attempt.upstream && it.attempt != attempt)
    }

    /// The pause that is in force for `target`.
    pub fn backoff(&self, target: &Target, now: Instant) -> Option<Backoff> {
        let last = self.last.as_ref()?;
        let until = if last.target == *target { last.target_until } else { last.all_until };
        (until > now).then(|| Backoff { what: last.what.clone(), left: until - now })
    }

    fn counted(&self, now: Instant) -> impl DoubleEndedIterator<Item = &Trial> {
        self.trials.iter().filter(move |it| it.stage != Stage::Cancelled && now < it.began + WINDOW)
    }

    /// What keeps a trial from going now.
    fn obstacle(&self, target: &Target, now: Instant) -> Option<Action> {
        if let Some(backoff) = self.backoff(target, now) {
            return Some(Action::Refuse(backoff));
        }
        let pending = self.trials.iter().rfind(|it| it.stage != Stage::Failed);
        let busy = pending.map(|it| it.began + VERDICT_TIMEOUT);
        let full = self.counted(now).nth_back(MAX_TRIALS - 1).map(|it| it.began + WINDOW);
        match (busy, full) {
            (None, Some(full)) => Some(Action::Refuse(Backoff::unanswered(full - now))),
            _ => busy.max(full).filter(|&until| until > now).map(Action::Wait),
        }
    }

    /// Puts another password in use, which no upstream has accepted yet.
    fn switch(&mut self, next_password: NextPassword) {
        self.generation += 1;
        (self.in_use_since, self.next_password) = (self.generation, next_password);
    }

    fn reserve(&mut self, attempt: Attempt, now: Instant) -> Attempt {
        self.serial += 1;
        let attempt = Attempt { trial: Some(self.serial), ..attempt };
        self.trials.push(Trial { attempt, began: now, stage: Stage::Reserved });
        attempt
    }

    fn advance(&mut self, attempt: Attempt, from: Stage, to: Stage) {
        let trials = self.trials.iter_mut().filter(|it| it.attempt == attempt && it.stage == from);
        trials.for_each(|trial| trial.stage = to);
    }

    fn fail(&mut self, attempt: Attempt, now: Instant) {
        let attempt = if attempt.trial.is_some() { attempt } else { self.reserve(attempt, now) };
        let trials = self.trials.iter_mut().filter(|it| it.attempt == attempt);
        trials.for_each(|trial| trial.stage = Stage::Failed);
    }

    fn reject(
        &mut self,
        attempt: Attempt,
        has_worked: bool,
        target: &Target,
        what: String,
        now: Instant,
    ) {
        // An upstream that never took the credentials casts no doubt on those that do.
        self.generation += u64::from(has_worked);
        // Logins that were under way together are one rejection.
        if self.backoff(target, now).is_some() {
            return;
        }
        self.fail(attempt, now);

        // Some proxies answer 407 for a site that a valid account may not visit. So credentials
        // that have worked stay in use for other targets, until one of those rejects them too.
        let same_target = self.last.as_ref().is_some_and(|last| last.target == *target);
        let spares_others = has_worked && (self.rejections == 0 || same_target);
        let until = now + pause(self.rejections);
        self.rejections += 1;
        self.last = Some(Rejection {
            what,
            target: target.clone(),
            all_until: if spares_others { now } else { until },
            target_until: until + EXTRA_PAUSE,
        });
    }
}

impl RequestId {
    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

impl Backoff {
    /// Too many logins got no verdict, and may have failed.
    pub fn unanswered(left: Duration) -> Self {
        Self { what: "has not said whether it accepts our credentials".into(), left }
    }

    pub fn next_try(&self) -> String {
        let seconds = self.left.as_secs_f32().ceil();
        format!("backing off so that the account is not locked: next try in {seconds}s")
    }
}

impl fmt::Display for Backoff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.what, self.next_try())
    }
}

#[cfg(test)]
mod tests;
