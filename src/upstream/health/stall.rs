//! An upstream that answers the probe but no client, as when its login helper is stuck.
//!
//! Only requests like the clients' own, login included, can show that, or show that it is over.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::stream::{FuturesUnordered, StreamExt as _};
use http::StatusCode;
use http::header::{CACHE_CONTROL, HOST};
use parking_lot::MutexGuard;
use tokio::time::{Instant, timeout};

use super::{DOUBTED, UP, VERDICT_TIMEOUT};
use crate::config::{ProxyScheme, Traffic};
use crate::target::Target;
use crate::upstream::{Request, Upstream};

/// How many hosts must time out, with no success between them.
const HOSTS: usize = 3;

#[derive(Default)]
pub struct Evidence {
    /// When the first of `late` timed out.
    since: Option<Instant>,
    late: VecDeque<ProbeTarget>,
    /// The last that went elsewhere, in case all of `late` are dead themselves.
    diverted: Option<ProbeTarget>,
}

/// What a client has asked for.
#[derive(Clone)]
struct ProbeTarget {
    target: Target,
    traffic: Traffic,
}

enum Outcome {
    Served,
    /// Which a proxy may do before it looks at a login.
    Refused,
    Unanswered,
}

impl Upstream {
    /// Notes a request that would have come here, were the upstream not down.
    pub fn passed_over(&self, target: &Target, traffic: Traffic) {
        if self.health.is_stalled() {
            self.evidence().diverted = Some(ProbeTarget { target: target.clone(), traffic });
        }
    }

    /// Takes in a timeout, and says whether that is one too many.
    pub(super) async fn has_stalled(&self, target: &Target, traffic: Traffic) -> bool {
        let errand = ProbeTarget { target: target.clone(), traffic };
        if !self.context.has_fallback || self.health.is_down() || !self.count(&errand) {
            return false;
        }
        // A plain request may be a long poll.
        if traffic == Traffic::Requests
            && self.auth.spare_logins() > 0
            && let Ok(Outcome::Served | Outcome::Refused) =
                timeout(VERDICT_TIMEOUT, Box::pin(self.run(&errand))).await
        {
            _ = self.health.state.compare_exchange(DOUBTED, UP, Relaxed, Relaxed);
        }
        self.health.state.load(Relaxed) == DOUBTED
    }

    /// Whether it answers for a target that timed out, or serves one that clients now ask for.
    pub(super) async fn serves_again(&self) -> bool {
        let errands = {
            let Evidence { late, diverted, .. } = &mut *self.evidence();
            late.rotate_left(late.len().min(1));
            [(diverted.take(), false), (late.front().cloned(), true)]
        };
        let errands =
            errands.into_iter().filter_map(|(errand, was_late)| Some((errand?, was_late)));
        let run = |(errand, was_late)| async move {
            match self.run(&errand).await {
                Outcome::Served => true,
                Outcome::Refused => was_late,
                Outcome::Unanswered => false,
            }
        };
        let runs: FuturesUnordered<_> = errands.take(self.auth.spare_logins()).map(run).collect();
        runs.any(std::future::ready).await
    }

    fn count(&self, errand: &ProbeTarget) -> bool {
        let mut evidence = self.evidence();
        if self.health.state.compare_exchange(UP, DOUBTED, Relaxed, Relaxed).is_ok() {
            *evidence = Evidence { since: Some(Instant::now()), ..Evidence::default() };
        }
        let Evidence { since, late, .. } = &mut *evidence;
        if late.len() < HOSTS && late.iter().all(|it| it.target.host != errand.target.host) {
            late.push_back(errand.clone());
        }
        // Requests that time out together may have had any number of successes beside them.
        let limit = self.context.dialer.timeouts.upstream;
        late.len() == HOSTS && since.is_some_and(|since| since.elapsed() >= limit)
    }

    /// Asks as a client would, and sends the origin nothing of a client's.
    async fn run(&self, ProbeTarget { target, traffic }: &ProbeTarget) -> Outcome {
        let is_served = match (self.url.scheme, traffic) {
            (ProxyScheme::Socks5, _) => self.socks(target).await.map(|_| true),
            (_, Traffic::Requests) => {
                let Some(request) = cached_root(target) else { return Outcome::Unanswered };
                self.forward(&request).await.map(|it| it.response.status() != StatusCode::FORBIDDEN)
            }
            _ => self.connect(target, &[]).await.map(|_| true),
        };
        match is_served {
            Ok(true) => Outcome::Served,
            Err(failure) if !failure.is_verdict() => Outcome::Unanswered,
            _ => Outcome::Refused,
        }
    }

    fn evidence(&self) -> MutexGuard<'_, Evidence> {
        self.health.evidence.lock()
    }
}

fn cached_root(target: &Target) -> Option<Request> {
    let request = http::Request::get(format!("http://{target}/"))
        .header(HOST, target.to_string())
        .header(CACHE_CONTROL, "only-if-cached");
    Some(Request::bodiless(target.clone(), false, request.body(()).ok()?.into_parts().0))
}
