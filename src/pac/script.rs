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
use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard, Semaphore, SemaphorePermit, oneshot};

use super::arguments::Arguments;
use super::control::{Lookups, Request, RunControl};
use super::fault::Fault;
use super::pool::{Pool, THREADS};
use super::proxy_list::ProxyList;
use super::worker::{Job, Outcome};
use crate::target::Name;

const SLOW_THREADS: usize = THREADS / 2;
const MAX_LOOKUPS: usize = 100;

pub struct Script {
    pool: Arc<Pool>,
    timeout: Duration,
    slow_threads: Semaphore,
    /// Runs for one URL take turns, so a client that keeps retrying holds one thread at most.
    turns: Mutex<HashMap<u64, Weak<AsyncMutex<()>>>>,
}

/// One call of the script, with what it keeps when a run is stopped and starts over.
struct Call<'a, T> {
    /// `None` runs only the top level.
    arguments: Option<&'a Arguments>,
    /// Reads what the script returns. That may be huge, so the script's thread does it.
    read: fn(&str) -> Result<T, Fault>,
    turn: Arc<OwnedMutexGuard<()>>,
    lookups: Lookups,
    slow_permit: Option<SemaphorePermit<'a>>,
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
        script.call(None, resolve, |_| Ok(())).await?;
        Ok(script)
    }

    pub fn text(&self) -> &Arc<str> {
        &self.pool.text
    }

    pub async fn ask<F: Future<Output = Vec<IpAddr>>>(
        &self,
        arguments: &Arguments,
        resolve: impl Fn(Name) -> F,
    ) -> Result<ProxyList, Fault> {
        self.call(Some(arguments), resolve, ProxyList::parse).await
    }

    async fn call<T: Send + 'static, F: Future<Output = Vec<IpAddr>>>(
        &self,
        arguments: Option<&Arguments>,
        resolve: impl Fn(Name) -> F,
        read: fn(&str) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let runs = async {
            let turn = Arc::new(self.turn(arguments).lock_owned().await);
            let mut call =
                Call { arguments, read, turn, lookups: Lookups::new(), slow_permit: None };
            loop {
                if let Some(result) = self.run(&mut call, &resolve).await {
                    return result;
                }
            }
        };
        let answer = tokio::time::timeout(self.timeout, runs).await;
        answer.unwrap_or(Err(Fault::Timeout(self.timeout)))
    }

    /// Runs `call` from the start. If the run has to be stopped, this waits for what it lacked,
    /// leaves that in `call` for the next run, and gives `None`.
    async fn run<'a, T: Send + 'static, F: Future<Output = Vec<IpAddr>>>(
        &'a self,
        call: &mut Call<'a, T>,
        resolve: impl Fn(Name) -> F,
    ) -> Option<Result<T, Fault>> {
        let Call { arguments, read, ref turn, ref mut lookups, slow_permit: ref mut slow } = *call;
        let lease = match self.pool.lease().await {
            Ok(lease) => lease,
            Err(error) => return Some(Err(Fault::Thread(error.to_string()))),
        };
        let (control, mut requests) = RunControl::new(lookups.clone());
        let (sender, mut outcome) = oneshot::channel();
        // These are held until the thread is free, which may be after the requester has given up.
        let (worker, held) = (lease.worker.clone(), (lease, turn.clone()));
        let finish = Box::new(move |outcome: Outcome| {
            let outcome = outcome.map(|result| read(&result?));
            drop(held);
            _ = sender.send(outcome);
        });
        worker.start(Job { arguments: arguments.cloned(), control, finish });
        loop {
            let request = tokio::select! {
                Some(request) = requests.recv() => request,
                outcome = &mut outcome => {
                    return outcome.unwrap_or_else(|_| Some(Err(Fault::Thread("it died".into()))));
                }
            };
            match request {
                Request::Lookup(..) if lookups.len() >= MAX_LOOKUPS => {
                    return Some(Err(Fault::TooManyLookups(MAX_LOOKUPS)));
                }
                Request::Lookup(name, reply) => {
                    let mut lookup = pin!(resolve(name.clone()));
                    let cached = lookup.as_mut().now_or_never();
                    let reply = (cached.is_some() || self.may_be_slow(slow)).then_some(reply);
                    let addresses = if let Some(cached) = cached { cached } else { lookup.await };
                    lookups.insert(name, addresses.clone());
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

    /// Whether the call has, or can now take, one of the threads that slow runs may hold.
    fn may_be_slow<'a>(&'a self, slow: &mut Option<SemaphorePermit<'a>>) -> bool {
        *slow = slow.take().or_else(|| self.slow_threads.try_acquire().ok());
        slow.is_some()
    }

    fn turn(&self, arguments: Option<&Arguments>) -> Arc<AsyncMutex<()>> {
        let mut turns = self.turns.lock();
        // Dead entries are swept only when the map would grow, which keeps the cost for each constant.
        if turns.len() == turns.capacity() {
            turns.retain(|_, turn| turn.strong_count() > 0);
            let in_use = turns.len();
            turns.reserve(in_use);
        }
        let key = turns.hasher().hash_one(arguments.map(|arguments| &arguments.url));
        let entry = turns.entry(key).or_default();
        entry.upgrade().unwrap_or_else(|| {
            let turn = Arc::default();
            *entry = Arc::downgrade(&turn);
            turn
        })
    }
}
