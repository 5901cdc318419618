//! The limit on lookups under way, and the queue in front of it.

use std::sync::Arc;

use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

/// Public names that DNS ignores hold their places for long, so only urgent lookups (for a dial or
/// an internal name) may have more than half of the places.
#[derive(Clone)]
pub struct Queue {
    pub limit: usize,
    all: Arc<Semaphore>,
    ordinary: Arc<Semaphore>,
}

/// Permission for one lookup, until it is dropped.
pub struct Permit {
    _held: [Option<OwnedSemaphorePermit>; 2],
}

impl Queue {
    pub fn new(limit: usize) -> Self {
        let places = limit.clamp(2, Semaphore::MAX_PERMITS);
        let [all, ordinary] = [places, places / 2].map(|places| Arc::new(Semaphore::new(places)));
        Self { limit, all, ordinary }
    }

    /// Waits for a place. The lookup is urgent once `urge` has been notified.
    pub async fn enter(self, urge: &Notify) -> Permit {
        let ordinary = tokio::select! {
            biased;
            () = urge.notified() => None,
            permit = self.ordinary.acquire_owned() => permit.ok(),
        };
        Permit { _held: [ordinary, self.all.acquire_owned().await.ok()] }
    }
}
