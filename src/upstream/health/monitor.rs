//! Tells [`Health`] what happens to an upstream, and sends the probes that it asks for.
//!
//! A probe that this host could not send, for want of a port or a descriptor, proves nothing.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use futures_util::stream::{FuturesUnordered, StreamExt as _};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::probe::{self, is_cut};
use super::state::{Action, Event, Health, ProbeTarget, State, is_late};
use crate::config::Traffic;
use crate::failure::{Cause, Failure, Hop, Phase};
use crate::net::roaming::{self, REACH_TIMEOUT};
use crate::upstream::client::ProxyClient;

const PROBE_EVERY: Duration = Duration::from_secs(5);
/// For a probe that no request waits on.
const BACKGROUND_TIMEOUT: Duration = Duration::from_secs(10);
/// For the probe that decides whose fault a failure was.
const VERDICT_TIMEOUT: Duration = Duration::from_secs(3);
/// For the probe of a request that has nowhere else to go.
const LAST_RESORT_TIMEOUT: Duration = Duration::from_millis(500);
/// How often a waiting request looks whether another has found the upstream hung.
const CHECK_EVERY: Duration = Duration::from_secs(1);
/// A VPN sets its routes before it carries traffic or has set DNS up. So after a move, an upstream
/// that is down is probed after each of these pauses too.
const PAUSES_AFTER_MOVE: [u64; 4] = [250, 500, 1000, 2000];
/// A first request that is served by then makes a probe needless.
const FIRST_PROBE_AFTER: Duration = Duration::from_millis(500);

/// The health of one upstream. It outlives a reload.
pub struct Monitor {
    /// The client of the configuration in force, which sends the probes.
    pub client: ArcSwap<ProxyClient>,
    health: Mutex<Health>,
    /// Whether `health` is [`State::Up`], so that a request to a sound upstream takes no lock.
    is_sound: AtomicBool,
    /// Whether it has served a request or been probed, so that "up" is more than a guess.
    is_tried: AtomicBool,
    /// Whether the log has been told where this outage sends requests.
    is_detour_logged: AtomicBool,
    /// When the last probe for a request ended, and what came of it. Held while one runs.
    last_probe: tokio::sync::Mutex<Option<(Instant, Probed)>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Probed {
    Answered,
    Unanswered,
    NotSent,
}

impl Monitor {
    pub fn new(client: Arc<ProxyClient>) -> Self {
        Self {
            client: client.into(),
            health: Mutex::default(),
            is_sound: true.into(),
            is_tried: false.into(),
            is_detour_logged: false.into(),
            last_probe: None.into(),
        }
    }

    pub fn is_down(&self) -> bool {
        !self.is_sound.load(Relaxed) && self.health.lock().is_down()
    }

    /// Why the upstream was last marked down.
    pub fn last_fault(&self) -> Option<Failure> {
        self.health.lock().fault.clone()
    }

    pub fn is_to_blame(&self, failure: &Failure) -> bool {
        self.health.lock().is_to_blame(failure)
    }

    /// True once for each outage.
    pub fn is_new_detour(&self) -> bool {
        !self.is_detour_logged.swap(true, Relaxed)
    }

    /// Finds out whether this host's new network reaches the upstream, so that no request has to
    /// wait out `timeouts.dial` for that. Requests that chose by the old verdict choose again.
    pub async fn follow_move(self: Arc<Self>) {
        self.is_tried.store(true, Relaxed);
        if !self.is_down() {
            let Some(failure) = self.unreachable().await else { return };
            self.on(Event::Failed(&failure));
            roaming::reroute();
        }
        for pause in [0].into_iter().chain(PAUSES_AFTER_MOVE) {
            sleep(Duration::from_millis(pause)).await;
            if self.health.lock().state != State::Down {
                return;
            }
            if timeout(REACH_TIMEOUT, self.has_recovered(Action::Probe)).await == Ok(true) {
                self.served();
                return roaming::reroute();
            }
        }
    }

    /// Treats the first request as a move, for a host that may have started on another network.
    pub fn try_out(self: &Arc<Self>) {
        if self.is_tried.load(Relaxed) {
            return;
        }
        let this = self.clone();
        tokio::spawn(async move {
            sleep(FIRST_PROBE_AFTER).await;
            if !this.is_tried.swap(true, Relaxed) && !this.is_down() {
                this.follow_move().await;
            }
        });
    }

    /// Why no connection to it can be made. It asks for nothing, as a busy proxy may be slow to answer.
    async fn unreachable(&self) -> Option<Failure> {
        let client = self.client.load_full();
        let dial = async {
            loop {
                match client.link.dial().await {
                    Err(failure) if roaming::is_rerouted(&failure) => {}
                    outcome => return outcome.err().filter(|it| it.hop != Hop::Here),
                }
            }
        };
        // With nowhere else to go, requests are better off with the whole of `timeouts.dial`.
        let late = || Failure::timeout(client.link.hop.clone(), Phase::Dial, REACH_TIMEOUT);
        timeout(REACH_TIMEOUT, dial).await.unwrap_or_else(|_| client.has_fallback.then(late))
    }

    pub fn served(self: &Arc<Self>) {
        if !self.is_tried.load(Relaxed) {
            self.is_tried.store(true, Relaxed);
        }
        if !self.is_sound.load(Relaxed) {
            self.on(Event::Served);
        }
    }

    /// Finds out what is behind a failure that names this upstream, so that
    /// [`is_to_blame`](Self::is_to_blame) can tell.
    pub async fn failed(self: &Arc<Self>, failure: &Failure, asked: &ProbeTarget) {
        if self.on(Event::Failed(failure)) == Action::Probe {
            self.suspect(failure, asked, Instant::now()).await;
        }
    }

    /// Fails unless an upstream that is down for its silence answers a probe promptly.
    pub async fn recheck(self: &Arc<Self>) -> Result<(), Failure> {
        let Some(mut fault) = self.health.lock().silence() else { return Ok(()) };
        let probe = self.probe(Instant::now(), LAST_RESORT_TIMEOUT);
        if timeout(LAST_RESORT_TIMEOUT, probe).await == Ok(Probed::Answered) {
            self.served();
            return Ok(());
        }
        // This request has not been sent, so any other upstream may still get it.
        fault.phase = Phase::Dial;
        Err(fault.and("it is marked down until it answers a probe"))
    }

    /// Ends when a request that is making no `progress` should stop waiting for this upstream:
    /// either a probe has found it silent, or it has stalled and the request can go elsewhere.
    ///
    /// A plain request may be a long poll, so its own wait proves nothing. It leads to a probe only
    /// if the request has somewhere else to go.
    pub async fn found_silent(
        self: &Arc<Self>,
        asked: impl FnOnce() -> ProbeTarget,
        progress: impl Fn() -> u64,
    ) -> Failure {
        let (began, is_last_resort) = (Instant::now(), self.is_down());
        let mut before = progress();
        // Nearly every request is answered by then, and so allocates nothing here.
        sleep(CHECK_EVERY).await;
        let (client, asked) = (self.client.load_full(), asked());
        let limit = client.link.timeouts().upstream;
        let late = Failure::timeout(client.link.hop.clone(), Phase::Answer, limit);
        Box::pin(async move {
            let mut is_checked = false;
            loop {
                if progress() == before {
                    if client.has_fallback && !is_checked && began.elapsed() > limit {
                        is_checked = true;
                        self.suspect(&late, &asked, Instant::now() - CHECK_EVERY).await;
                    }
                    if is_checked && !is_last_resort && self.health.lock().state == State::Stalled {
                        return late;
                    }
                    if let Some(mut fault) = self.health.lock().silence() {
                        (fault.phase, fault.cause) = (Phase::Answer, Cause::Timeout);
                        return fault;
                    }
                }
                before = progress();
                sleep(CHECK_EVERY).await;
            }
        })
        .await
    }

    pub fn on(self: &Arc<Self>, event: Event<'_>) -> Action {
        let mut health = self.health.lock();
        let action = health.on(event, Instant::now());
        self.is_sound.store(health.state == State::Up, Relaxed);

        let upstream = || self.client.load().link.url.to_string();
        match (&action, &health.fault) {
            (&Action::WentDown(outage), Some(cause)) => {
                tracing::warn!(upstream = %upstream(), %cause, "upstream is down");
                self.is_detour_logged.store(false, Relaxed);
                tokio::spawn(watch(Arc::downgrade(self), outage));
            }
            (Action::CameUp, _) => tracing::info!(upstream = %upstream(), "upstream is up again"),
            _ => {}
        }
        action
    }

    /// Judges a failure that may be the target's, by a probe that ended after `since`.
    async fn suspect(self: &Arc<Self>, failure: &Failure, asked: &ProbeTarget, since: Instant) {
        let client = self.client.load_full();
        match self.probe(since, VERDICT_TIMEOUT).await {
            Probed::Unanswered => _ = self.on(Event::ProbeFailed(failure)),
            // With nowhere else to go, it would change nothing to know of a stall.
            Probed::Answered if is_late(failure) && client.has_fallback => {
                let limit = client.link.timeouts().upstream;
                if self.on(Event::TimedOut(asked, limit)) == Action::ConfirmStall {
                    self.confirm_stall(&client, failure, asked).await;
                }
            }
            Probed::Answered | Probed::NotSent => {}
        }
    }

    async fn confirm_stall(
        self: &Arc<Self>,
        client: &ProxyClient,
        late: &Failure,
        asked: &ProbeTarget,
    ) {
        // No proxy takes so long over a tunnel, but a plain request may be a long poll.
        let probed = match asked.traffic == Traffic::Requests && client.auth.spare_logins() > 0 {
            true => within(VERDICT_TIMEOUT, probe::like_a_client(client, asked)).await,
            false => Probed::Unanswered,
        };
        let fault = late.clone().and("nor did it for other hosts");
        match probed {
            Probed::Answered => self.served(),
            Probed::Unanswered => _ = self.on(Event::StallConfirmed(&fault)),
            Probed::NotSent => {}
        }
    }

    /// What came of a probe that ended after `since`, which many requests may share.
    async fn probe(&self, since: Instant, limit: Duration) -> Probed {
        let mut last = self.last_probe.lock().await;
        if let Some((_, probed)) = last.filter(|&(ended, _)| ended >= since) {
            return probed;
        }
        let probed = within(limit, probe::nowhere(&self.client.load_full())).await;
        *last = Some((Instant::now(), probed));
        probed
    }

    /// Carries out what [`Event::ProbeDue`] asks for.
    async fn has_recovered(&self, action: Action) -> bool {
        let client = &*self.client.load_full();
        if let Action::ProbeTargets { late, diverted } = action {
            let targets =
                diverted.map(|it| (it, false)).into_iter().chain(late.map(|it| (it, true)));
            let probes = FuturesUnordered::new();
            for (asked, was_late) in targets.take(client.auth.spare_logins()) {
                probes.push(async move {
                    let answer = probe::like_a_client(client, &asked).await;
                    answer.is_ok_and(|is_served| is_served || was_late)
                });
            }
            return probes.any(std::future::ready).await;
        }
        match probe::nowhere(client).await {
            Ok(()) => true,
            // Some proxies close on so odd a request. That shows that it is no longer dead or
            // hung, but not that it has stopped cutting requests off.
            Err(failure) if is_cut(&failure) && !client.is_socks() => {
                !self.last_fault().is_some_and(|it| is_cut(&it))
            }
            Err(_) => false,
        }
    }
}

async fn within<T>(limit: Duration, probe: impl Future<Output = Result<T, Failure>>) -> Probed {
    match timeout(limit, Box::pin(probe)).await {
        Ok(Ok(_)) => Probed::Answered,
        Ok(Err(failure)) if failure.hop == Hop::Here => Probed::NotSent,
        _ => Probed::Unanswered,
    }
}

/// Probes until the outage is over, or no configuration has the upstream any more.
async fn watch(monitor: Weak<Monitor>, outage: u64) {
    loop {
        sleep(PROBE_EVERY).await;
        let Some(monitor) = monitor.upgrade() else { return };
        let action = monitor.on(Event::ProbeDue(outage));
        if action == Action::Nothing {
            return;
        }
        if timeout(BACKGROUND_TIMEOUT, monitor.has_recovered(action)).await == Ok(true) {
            return monitor.served();
        }
    }
}
