//! The link between a run of the script, on its thread, and the task that wants the answer.
//!
//! The run asks the task for each lookup, and for permission once it turns out to be slow. The task
//! stops the run by dropping a request or the whole channel.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use tokio::sync::{mpsc, oneshot};

use crate::target::Name;

/// The engine ticks once in 10,000 calls, branches or steps of a regular expression. A script of
/// 20,000 rules needs fewer ticks than this, however busy the machine is.
const QUICK_TICKS: u32 = 30;
/// A loop around a costly built-in function ticks seldom, so time can make a run slow too.
const QUICK_TIME: Duration = Duration::from_millis(100);

/// The names that have been looked up for one call.
pub type Lookups = HashMap<Name, Vec<IpAddr>>;

/// What a run waits for. Dropping the request stops the run.
pub enum Request {
    Lookup(Name, oneshot::Sender<Vec<IpAddr>>),
    /// Permission to go on, now that the run has turned out to be slow.
    MoreTime(oneshot::Sender<()>),
}

/// The run's end of the link.
pub struct RunControl {
    requests: mpsc::UnboundedSender<Request>,
    known: Lookups,
    started: Instant,
    ticks: u32,
    has_more_time: bool,
    /// Whether the script was cut short, so that its variables may be half updated.
    pub stopped: bool,
}

impl RunControl {
    pub fn new(known: Lookups) -> (Self, mpsc::UnboundedReceiver<Request>) {
        let (requests, receiver) = mpsc::unbounded_channel();
        let (started, ticks) = (Instant::now(), 0);
        (Self { requests, known, started, ticks, has_more_time: false, stopped: false }, receiver)
    }

    /// Counts a tick of the engine, and says whether it must stop.
    pub fn tick(&mut self) -> bool {
        self.ticks = self.ticks.saturating_add(1);
        // The first ticks may come at any moment of a quick run that the kernel has preempted.
        let slow =
            self.ticks > QUICK_TICKS || (self.ticks > 3 && self.started.elapsed() > QUICK_TIME);
        if slow && !self.has_more_time {
            self.has_more_time = self.ask(Request::MoreTime).is_some();
        }
        self.stopped |= self.requests.is_closed();
        self.stopped
    }

    pub fn resolve(&mut self, name: Name) -> Option<Vec<IpAddr>> {
        if let Some(addresses) = self.known.get(&name) {
            return Some(addresses.clone());
        }
        let addresses = self.ask(|reply| Request::Lookup(name.clone(), reply))?;
        self.known.insert(name, addresses.clone());
        Some(addresses)
    }

    fn ask<T>(&mut self, request: impl FnOnce(oneshot::Sender<T>) -> Request) -> Option<T> {
        let (reply, replied) = oneshot::channel();
        let sent = !self.stopped && self.requests.send(request(reply)).is_ok();
        let answer = sent.then(|| replied.blocking_recv().ok()).flatten();
        self.stopped = answer.is_none();
        answer
    }
}
