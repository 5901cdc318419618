//! The threads of one script. They start when they are needed, and end with the pool.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::worker::Worker;

pub const THREADS: usize = 6;

pub struct Pool {
    pub text: Arc<str>,
    memory: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    started: usize,
    idle: Vec<Worker>,
    /// The newest is served first, so that nobody waits behind a backlog of runs that go nowhere.
    waiting: VecDeque<oneshot::Sender<Lease>>,
}

/// The sole use of a thread, until this is dropped.
pub struct Lease {
    pub worker: Worker,
    pool: Arc<Pool>,
}

impl Pool {
    pub fn new(text: Arc<str>, memory: usize) -> Arc<Self> {
        Arc::new(Self { text, memory, state: Mutex::default() })
    }

    pub async fn lease(self: &Arc<Self>) -> io::Result<Lease> {
        let (sender, receiver) = oneshot::channel();
        {
            let mut state = self.state.lock();
            if state.idle.is_empty() && state.started < THREADS {
                state.idle.push(Worker::spawn(self.text.clone(), self.memory)?);
                state.started += 1;
            }
            if let Some(worker) = state.idle.pop() {
                return Ok(Lease { worker, pool: self.clone() });
            }
            while state.waiting.pop_front_if(|waiter| waiter.is_closed()).is_some() {}
            state.waiting.push_back(sender);
        }
        receiver.await.map_err(io::Error::other)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut state = self.pool.state.lock();
        if std::thread::panicking() {
            state.started -= 1;
            return;
        }
        let newest = std::iter::from_fn(|| state.waiting.pop_back()).find(|it| !it.is_closed());
        let Some(waiter) = newest else { return state.idle.push(self.worker.clone()) };
        // If the waiter leaves just now, the new lease is dropped, which takes the lock again.
        drop(state);
        _ = waiter.send(Self { worker: self.worker.clone(), pool: self.pool.clone() });
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use futures_util::future::try_join_all;

    use super::*;

    #[tokio::test]
    async fn a_freed_thread_goes_to_the_newest_who_still_waits() {
        let pool = Pool::new("".into(), 0);
        let mut leases = try_join_all((0..THREADS).map(|_| pool.lease())).await.unwrap();
        let [mut old, mut new, mut gone] = [(); 3].map(|()| Box::pin(pool.lease()));
        for waiter in [&mut old, &mut new, &mut gone] {
            assert!(waiter.now_or_never().is_none());
        }
        drop(gone);

        leases.pop();

        assert!((&mut old).now_or_never().is_none());
        drop(new.await.unwrap());
        assert!(old.await.is_ok());
    }
}
