//! A loaded script, and the sharing of a few threads among all who ask it.
//!
//! Only some of the threads may be held by runs that are slow or wait for a name. When those are
//! taken, one more such run is stopped, waits here without a thread, and then starts over. So a
//! thread is always about to be free for a run that is quick.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit, oneshot};

use super::leash::{Known, Request, RunControl};
use super::pool::{Pool, THREADS};
use super::worker::{Job, Outcome};
use super::{Answer, Fault, Question};
use crate::target::Name;

const SLOW_THREADS: usize = THREADS / 2;
const LOOKUPS: usize = 100;

pub struct Script {
    pool: Arc<Pool>,
    timeout: Duration,
    slow_threads: Semaphore,
    /// Runs for one URL take turns, so a client that keeps retrying holds one thread at most.
    turns: Mutex<HashMap<u64, Weak<Semaphore>>>,
}

impl Script {
    /// Succeeds if the top level of `text` runs and defines an entry point.
    pub async fn load<F: Future<Output = Vec<IpAddr>>>(
        text: Arc<str>,
        timeout: Duration,
        memory: usize,
        resolve: impl Fn(Name) -> F,
    ) -> Result<Self, Fault> {
        let script = Self {
            pool: Pool::new(text, memory),
            timeout,
            slow_threads: Semaphore::new(SLOW_THREADS),
            turns: Mutex::default(),
        };
        script.evaluate(None, resolve).await?;
        Ok(script)
    }

    pub fn text(&self) -> &Arc<str> {
        &self.pool.text
    }

    pub async fn ask<F: Future<Output = Vec<IpAddr>>>(
        &self,
        question: &Question,
        resolve: impl Fn(Name) -> F,
    ) -> Result<Answer, Fault> {
        Answer::parse(&self.evaluate(Some(question), resolve).await?)
    }

    async fn evaluate<F: Future<Output = Vec<IpAddr>>>(
        &self,
        question: Option<&Question>,
        resolve: impl Fn(Name) -> F,
    ) -> Result<String, Fault> {
        let runs = async {
            let turn = Arc::new(self.turn(question).acquire_owned().await.ok());
            let (mut known, mut slow) = (Known::new(), None);
            loop {
                let run = self.run(question, &turn, &mut known, &mut slow, &resolve);
                if let Some(result) = run.await {
                    return result;
                }
            }
        };
        let answer = tokio::time::timeout(self.timeout, runs).await;
        answer.unwrap_or(Err(Fault::Timeout(self.timeout)))
    }

    /// One run from the start. If it had to be stopped, this waits for what it lacked, and leaves
    /// that in `known` or `slow` for the next.
    async fn run<'a, F: Future<Output = Vec<IpAddr>>>(
        &'a self,
        question: Option<&Question>,
        turn: &Arc<Option<OwnedSemaphorePermit>>,
        known: &mut Known,
        slow: &mut Option<SemaphorePermit<'a>>,
        resolve: impl Fn(Name) -> F,
    ) -> Outcome {
        let lease = match self.pool.lease().await {
            Ok(lease) => lease,
            Err(error) => return Some(Err(Fault::Thread(error.to_string()))),
        };
        let (leash, mut requests) = RunControl::new(known.clone());
        let (sender, mut outcome) = oneshot::channel();
        // These are held until the thread is free, which may be after the requester has given up.
        let (worker, held) = (lease.worker.clone(), (lease, turn.clone()));
        let finish = Box::new(move |outcome| {
            drop(held);
            _ = sender.send(outcome);
        });
        worker.start(Job { question: question.cloned(), leash, finish });
        loop {
            let request = tokio::select! {
                Some(request) = requests.recv() => request,
                outcome = &mut outcome => {
                    return outcome.unwrap_or_else(|_| Some(Err(Fault::Thread("it died".into()))));
                }
            };
            match request {
                Request::Lookup(..) if known.len() >= LOOKUPS => {
                    return Some(Err(Fault::TooManyLookups(LOOKUPS)));
                }
                Request::Lookup(name, reply) => {
                    let mut lookup = pin!(resolve(name.clone()));
                    let cached = lookup.as_mut().now_or_never();
                    let reply = (cached.is_some() || self.may_be_slow(slow)).then_some(reply);
                    let addresses = if let Some(cached) = cached { cached } else { lookup.await };
                    known.insert(name, addresses.clone());
                    _ = reply?.send(addresses);
                }
                Request::MoreTime(reply) if self.may_be_slow(slow) => _ = reply.send(()),
                Request::MoreTime(reply) => {
                    drop(reply);
                    *slow = self.slow_threads.acquire().await.ok();
                    return None;
                }
            }
        }
    }

    fn may_be_slow<'a>(&'a self, slow: &mut Option<SemaphorePermit<'a>>) -> bool {
        *slow = slow.take().or_else(|| self.slow_threads.try_acquire().ok());
        slow.is_some()
    }

    fn turn(&self, question: Option<&Question>) -> Arc<Semaphore> {
        let mut turns = self.turns.lock();
        if turns.len() == turns.capacity() {
            turns.retain(|_, turn| turn.strong_count() > 0);
            let in_use = turns.len();
            turns.reserve(in_use);
        }
        let key = turns.hasher().hash_one(question.map(|question| &question.url));
        let entry = turns.entry(key).or_default();
        entry.upgrade().unwrap_or_else(|| {
            let turn = Arc::new(Semaphore::new(1));
            *entry = Arc::downgrade(&turn);
            turn
        })
    }
}
