//! The last few failures. One that repeats takes one place.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Instant;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::failure::{Cause, Failure, Hop};
use crate::route::Action;
use crate::target::Target;

const REMEMBERED: usize = 20;

/// The newest first.
#[derive(Default)]
pub struct Failures(Mutex<VecDeque<Noted>>);

struct Noted {
    at: Instant,
    /// Failures that agree in all of this are the same one.
    kind: (Option<Target>, Hop, Cause),
    status: FailureStatus,
}

/// The last of `count` failures of one kind for one target.
#[derive(Clone, Serialize, Deserialize)]
pub struct FailureStatus {
    pub seconds_ago: u64,
    pub count: u64,
    pub client: SocketAddr,
    pub target: Option<String>,
    pub route: Option<Action>,
    pub outcome: String,
    pub cause: String,
}

impl Failures {
    pub fn list(&self) -> Vec<FailureStatus> {
        let status = |Noted { at, status, .. }: &Noted| FailureStatus {
            seconds_ago: at.elapsed().as_secs(),
            ..status.clone()
        };
        self.0.lock().iter().map(status).collect()
    }

    pub(super) fn note(
        &self,
        client: SocketAddr,
        target: Option<&Target>,
        route: Option<Action>,
        failure: &Failure,
    ) {
        let kind = (target.cloned(), failure.hop.clone(), failure.cause);
        let target = target.map(Target::to_string);
        let (outcome, cause) = (failure.cause.word().into(), failure.to_string());
        let mut noted = self.0.lock();
        let same = noted.iter().position(|it| it.kind == kind);
        let count = 1 + same.and_then(|at| noted.remove(at)).map_or(0, |it| it.status.count);
        let status = FailureStatus { seconds_ago: 0, count, client, target, route, outcome, cause };
        noted.truncate(REMEMBERED - 1);
        noted.push_front(Noted { at: Instant::now(), kind, status });
    }
}
