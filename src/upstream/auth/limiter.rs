//! Hands out permits to log in, by the rules of [`Attempts`]. Once an upstream has accepted the
//! credentials, a permit costs two atomic loads and no lock.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout_at;

use super::attempts::{Action, Attempt, Attempts, Backoff, Event, RequestId};
use crate::target::Target;

/// The logins of one account, to whichever upstream.
pub struct LoginLimiter {
    attempts: Mutex<Attempts>,
    /// A copy of [`Attempts::generation`].
    generation: AtomicU64,
    /// A copy of [`Attempts::uses_next_password`].
    uses_next_password: AtomicBool,
    changed: Notify,
}

/// The generation of the credentials in which one upstream last accepted them.
#[derive(Default)]
pub struct AcceptedAt(AtomicU64);

/// Permission for one login. If it is dropped after [`sent`](Self::sent) with no verdict, the login
/// counts as failed.
pub struct LoginPermit<'a> {
    limiter: &'a LoginLimiter,
    accepted_at: &'a AcceptedAt,
    attempt: Attempt,
}

impl Default for LoginLimiter {
    fn default() -> Self {
        let attempts = Attempts::default();
        let generation = attempts.generation().into();
        Self {
            attempts: attempts.into(),
            generation,
            uses_next_password: false.into(),
            changed: Notify::new(),
        }
    }
}

impl LoginLimiter {
    pub fn on(&self, event: Event<'_>) -> Action {
        let may_unblock = !matches!(event, Event::Wanted { .. } | Event::Sent(_));
        let mut attempts = self.attempts.lock();
        let action = attempts.on(event, Instant::now());
        self.uses_next_password.store(attempts.uses_next_password(), Relaxed);
        self.generation.store(attempts.generation(), Relaxed);
        if may_unblock {
            self.changed.notify_waiters();
        }
        action
    }

    pub fn is_trusted(&self, accepted_at: &AcceptedAt) -> bool {
        accepted_at.0.load(Relaxed) == self.generation.load(Relaxed)
    }

    pub fn uses_next_password(&self) -> bool {
        self.uses_next_password.load(Relaxed)
    }

    pub fn has_rejection(&self) -> bool {
        self.attempts.lock().has_rejection()
    }

    /// How many logins may go unanswered now, and still leave one for a client.
    pub fn spare(&self, accepted_at: &AcceptedAt) -> usize {
        match self.is_trusted(accepted_at) {
            true => usize::MAX,
            false => self.attempts.lock().spare(Instant::now()),
        }
    }

    /// The pause that is in force for `target`.
    pub fn backoff(&self, target: &Target) -> Option<Backoff> {
        self.attempts.lock().backoff(target, Instant::now())
    }

    /// A permit at once, for credentials that have worked.
    pub fn trusted<'a>(&'a self, accepted_at: &'a AcceptedAt) -> Option<LoginPermit<'a>> {
        let (upstream, generation) = (accepted_at.id(), accepted_at.0.load(Relaxed));
        let attempt = Attempt { upstream, request: RequestId::default(), generation, trial: None };
        let permit = || LoginPermit { limiter: self, accepted_at, attempt };
        (generation == self.generation.load(Relaxed)).then(permit)
    }

    /// Waits for a permit, for at most `limit`.
    pub async fn acquire<'a>(
        &'a self,
        accepted_at: &'a AcceptedAt,
        request: RequestId,
        target: &Target,
        limit: Duration,
    ) -> Result<LoginPermit<'a>, Backoff> {
        let deadline = Instant::now() + limit;
        loop {
            let changed = self.changed.notified();
            if let Some(permit) = self.trusted(accepted_at) {
                return Ok(permit);
            }
            let until = match self.on(Event::Wanted { upstream: accepted_at.id(), request, target })
            {
                Action::Permit(attempt) => {
                    return Ok(LoginPermit { limiter: self, accepted_at, attempt });
                }
                Action::Refuse(backoff) => return Err(backoff),
                Action::Wait(until) => until,
                other => unreachable!("{other:?} does not answer a wish for a trial"),
            };
            let now = Instant::now();
            if now >= deadline {
                return Err(Backoff::unanswered(until - now));
            }
            _ = timeout_at(until.min(deadline).into(), changed).await;
        }
    }
}

impl AcceptedAt {
    /// Tells its upstream from the others that share the account.
    fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

impl LoginPermit<'_> {
    pub fn is_trial(&self) -> bool {
        self.attempt.trial.is_some()
    }

    /// Whether a recent login to the same upstream is not known to have worked.
    pub fn follows_another(&self) -> bool {
        self.is_trial() && self.limiter.attempts.lock().has_other_than(self.attempt, Instant::now())
    }

    pub fn sent(&self) {
        self.on_trial(Event::Sent);
    }

    /// Counts the login that was sent, and keeps the permit for one more if there is room for it.
    pub fn renew(mut self) -> Option<Self> {
        match self.on_trial(Event::Interrupted) {
            Action::Permit(attempt) => self.attempt = attempt,
            _ if self.is_trial() => return None,
            _ => {}
        }
        Some(self)
    }

    pub fn refund(self) {
        self.on_trial(Event::Refunded);
    }

    pub fn accepted(self) {
        if let Action::Trust(generation) = self.on_trial(Event::Accepted) {
            self.accepted_at.0.store(generation, Relaxed);
        }
    }

    pub fn doubted(self) {
        self.limiter.on(Event::Doubted(self.attempt));
    }

    /// Starts a pause, unless the secret has changed since this permit was given.
    pub fn rejected(self, target: &Target, what: String) -> Option<Backoff> {
        let (attempt, accepted_at) = (self.attempt, self.accepted_at.0.load(Relaxed));
        match self.limiter.on(Event::Rejected { attempt, accepted_at, target, what }) {
            Action::Refuse(backoff) => Some(backoff),
            _ => None,
        }
    }

    fn on_trial(&self, event: fn(Attempt) -> Event<'static>) -> Action {
        if self.is_trial() { self.limiter.on(event(self.attempt)) } else { Action::Nothing }
    }
}

impl Drop for LoginPermit<'_> {
    fn drop(&mut self) {
        self.on_trial(Event::Ended);
    }
}
