//! Marks a dead or hung upstream down, and probes it in the background until it is back.
//!
//! A proxy that cannot be reached is down. One that fails a request after it was reached may only
//! be passing on its target's fault, so a probe decides. One that answers the probe and nothing else
//! has [stalled](stall).

mod stall;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::time::{Instant, sleep, timeout};

use self::stall::Evidence;
use super::Upstream;
use crate::config::{ProxyScheme, Traffic};
use crate::failure::{Cause, Failure, Phase};
use crate::target::Target;

const PROBE_EVERY: Duration = Duration::from_secs(5);
/// For a probe that no request waits on.
const BACKGROUND_TIMEOUT: Duration = Duration::from_secs(10);
/// For the probe that decides whose fault a failure was.
const VERDICT_TIMEOUT: Duration = Duration::from_secs(3);
/// For the probe of a request that has nowhere else to go.
const LAST_RESORT_TIMEOUT: Duration = Duration::from_millis(500);
/// How often a waiting request looks whether another has found the upstream hung.
const GLANCE_EVERY: Duration = Duration::from_secs(1);

const UP: u8 = 0;
/// Up, but a request has timed out since the last success.
const DOUBTED: u8 = 1;
const DOWN: u8 = 2;
/// Down, though it answers the probe.
const STALLED: u8 = 3;

#[derive(Default)]
pub struct Health {
    /// One of the above, so that a success costs one load.
    state: AtomicU8,
    evidence: Mutex<Evidence>,
    is_probed: AtomicBool,
    last_fault: Mutex<Option<Failure>>,
    /// When the last probe for a request ended, and whether it was answered. Held while one runs.
    last_probe: tokio::sync::Mutex<Option<(Instant, bool)>>,
}

impl Health {
    pub fn is_down(&self) -> bool {
        self.state.load(Relaxed) >= DOWN
    }

    /// Why the upstream was last marked down.
    pub fn last_fault(&self) -> Option<Failure> {
        self.fault().clone()
    }

    /// The fault, if the upstream is down in a way that makes a request and a probe wait.
    fn silence(&self) -> Option<Failure> {
        let is_slow = |it: &Failure| matches!(it.cause, Cause::Timeout | Cause::HostUnreachable);
        (self.state.load(Relaxed) == DOWN).then(|| self.last_fault())?.filter(is_slow)
    }

    fn is_stalled(&self) -> bool {
        self.state.load(Relaxed) == STALLED
    }

    fn fault(&self) -> MutexGuard<'_, Option<Failure>> {
        self.last_fault.lock()
    }
}

impl Upstream {
    /// Whether `failure` is this upstream's own, rather than its verdict on one target.
    pub fn is_at_fault(&self, failure: &Failure) -> bool {
        failure.hop == self.hop
            && (failure.phase != Phase::Answer
                || failure.cause == Cause::WrongScheme
                || (failure.is_ambiguous() && self.health.is_down()))
    }

    pub fn mark_up(&self) {
        let state = &self.health.state;
        if state.load(Relaxed) != UP && state.swap(UP, Relaxed) >= DOWN {
            tracing::info!(upstream = %self.label, "upstream is up again");
        }
    }

    pub fn mark_down(self: &Arc<Self>, failure: &Failure) {
        let is_more_of_it = self.health.is_stalled() && is_late(failure);
        self.mark(if is_more_of_it { STALLED } else { DOWN }, failure);
    }

    fn mark(self: &Arc<Self>, state: u8, failure: &Failure) {
        let mut fault = self.health.fault();
        let was_up = self.health.state.swap(state, Relaxed) < DOWN;
        if was_up || fault.as_ref().is_none_or(|last| last.cause != failure.cause) {
            *fault = Some(failure.clone());
        }
        drop(fault);
        if was_up {
            tracing::warn!(upstream = %self.label, cause = %failure, "upstream is down");
        }
        if !self.health.is_probed.swap(true, Relaxed) {
            tokio::spawn(watch(Arc::downgrade(self)));
        }
    }

    /// Finds out what is behind a request's failure, so that [`Self::is_at_fault`] can tell.
    pub(super) async fn diagnose(
        self: &Arc<Self>,
        failure: Failure,
        target: &Target,
        traffic: Traffic,
    ) -> Failure {
        if failure.phase != Phase::Answer {
            return failure;
        }
        let failure = self.explain(failure).await;
        if failure.hop == self.hop && failure.is_ambiguous() && !self.health.is_down() {
            self.suspect(&failure, Instant::now(), target, traffic).await;
        }
        failure
    }

    /// Fails unless an upstream that is down for its silence answers a probe promptly.
    pub(super) async fn recheck(&self) -> Result<(), Failure> {
        let Some(mut fault) = self.health.silence() else { return Ok(()) };
        let probe = self.answers(Instant::now(), LAST_RESORT_TIMEOUT);
        if timeout(LAST_RESORT_TIMEOUT, probe).await == Ok(true) {
            self.mark_up();
            return Ok(());
        }
        // This request has not been sent, so any other upstream may still get it.
        fault.phase = Phase::Dial;
        Err(fault.and("it is marked down until it answers a probe"))
    }

    /// Ends when a request that is making no `progress` should stop waiting for this upstream,
    /// and go to another. A plain request may be a long poll, so its own wait proves nothing.
    pub(super) async fn found_silent(
        self: &Arc<Self>,
        target: &Target,
        traffic: Traffic,
        progress: impl Fn() -> u64,
    ) -> Failure {
        if !self.context.has_fallback {
            return std::future::pending().await;
        }
        Box::pin(async {
            let (began, limit) = (Instant::now(), self.context.dialer.timeouts.upstream);
            let (mut is_checked, is_last_resort) = (false, self.health.is_down());
            let late = || Failure::timeout(self.hop.clone(), Phase::Answer, limit);
            loop {
                let before = progress();
                sleep(GLANCE_EVERY).await;
                if progress() > before {
                    continue;
                }
                if !is_checked && began.elapsed() > limit {
                    is_checked = true;
                    self.suspect(&late(), Instant::now() - GLANCE_EVERY, target, traffic).await;
                }
                if is_checked && !is_last_resort && self.health.is_stalled() {
                    return late();
                }
                if let Some(mut fault) = self.health.silence() {
                    fault.phase = Phase::Answer;
                    fault.cause = Cause::Timeout;
                    return fault;
                }
            }
        })
        .await
    }

    async fn suspect(
        self: &Arc<Self>,
        failure: &Failure,
        since: Instant,
        target: &Target,
        traffic: Traffic,
    ) {
        if !self.answers(since, VERDICT_TIMEOUT).await {
            self.mark(DOWN, failure);
        } else if is_late(failure) && self.has_stalled(target, traffic).await {
            self.mark(STALLED, &failure.clone().and("nor did it for other hosts"));
        }
    }

    /// The result of a probe that ended after `since`, which many requests may share.
    async fn answers(&self, since: Instant, patience: Duration) -> bool {
        let mut last = self.health.last_probe.lock().await;
        if last.is_none_or(|(ended, _)| ended < since) {
            let is_answered = matches!(timeout(patience, self.probe()).await, Ok(Ok(())));
            *last = Some((Instant::now(), is_answered));
        }
        last.is_some_and(|(_, is_answered)| is_answered)
    }

    /// Asks for a tunnel to where nothing can listen. That takes the path of a client's request
    /// through the proxy, and depends on no other host. Any answer will do.
    async fn probe(&self) -> Result<(), Failure> {
        let nowhere = SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into();
        let mut stream = self.open().await?;
        if self.url.scheme != ProxyScheme::Socks5 {
            return match self.ask(&mut stream, &nowhere, &[], None).await {
                // Some proxies refuse a target by closing, and would refuse this one so.
                Err(cut) if is_cut(&cut) => {
                    async { self.ping(&mut self.open().await?).await }.await.map_err(|_| cut)
                }
                reply => reply.map(drop),
            };
        }
        if !self.wants_socks_login(&mut stream).await? {
            // Some servers refuse by closing, so only silence counts against one.
            _ = self.socks_connect(&mut stream, &nowhere).await;
        }
        Ok(())
    }

    async fn has_recovered(&self) -> bool {
        if self.health.is_stalled() {
            return self.serves_again().await;
        }
        match self.probe().await {
            Ok(()) => true,
            // It may simply have no words for so odd a request. That is enough to show that it is
            // no longer dead or hung, but not that it has stopped cutting requests off.
            Err(failure) if is_cut(&failure) && self.url.scheme != ProxyScheme::Socks5 => {
                !self.health.last_fault().is_some_and(|it| is_cut(&it))
            }
            Err(_) => false,
        }
    }
}

fn is_late(failure: &Failure) -> bool {
    failure.phase == Phase::Answer && failure.cause == Cause::Timeout
}

fn is_cut(failure: &Failure) -> bool {
    failure.phase == Phase::Answer
        && matches!(failure.cause, Cause::Reset | Cause::Protocol | Cause::WrongScheme)
}

/// Ends when the upstream is back, or a reload has replaced it.
async fn watch(upstream: Weak<Upstream>) {
    loop {
        sleep(PROBE_EVERY).await;
        let Some(upstream) = upstream.upgrade() else { return };
        if !upstream.health.is_down()
            || timeout(BACKGROUND_TIMEOUT, upstream.has_recovered()).await == Ok(true)
        {
            upstream.mark_up();
            upstream.health.is_probed.store(false, Relaxed);
            // A request may have marked it down again, and counted on this task.
            if !upstream.health.is_down() || upstream.health.is_probed.swap(true, Relaxed) {
                return;
            }
        }
    }
}
