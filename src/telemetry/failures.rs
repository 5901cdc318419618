//! The last few failures. One that repeats takes one place.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Instant;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::failure::Failure;
use crate::route::Action;
use crate::target::Target;

const REMEMBERED: usize = 20;

/// The newest first.
#[derive(Default)]
pub struct Failures(Mutex<VecDeque<Noted>>);

struct Noted {
    at: Instant,
    count: u64,
    client: SocketAddr,
    target: Option<Target>,
    route: Option<Action>,
    failure: Failure,
}

/// The last of `count` failures of one kind for one target.
#[derive(Serialize, Deserialize)]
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
        let status = |noted: &Noted| FailureStatus {
            seconds_ago: noted.at.elapsed().as_secs(),
            count: noted.count,
            client: noted.client,
            target: noted.target.as_ref().map(Target::to_string),
            route: noted.route,
            outcome: noted.failure.cause.word().into(),
            cause: noted.failure.to_string(),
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
        let (target, failure) = (target.cloned(), failure.clone());
        let mut noted = self.0.lock();
        let same = noted.iter().position(|it| {
            (&it.target, &it.failure.hop, it.failure.cause)
                == (&target, &failure.hop, failure.cause)
        });
        let count = 1 + same.and_then(|at| noted.remove(at)).map_or(0, |it| it.count);
        noted.truncate(REMEMBERED - 1);
        noted.push_front(Noted { at: Instant::now(), count, client, target, route, failure });
    }
}
