//! Lets a fast stream pile up in the kernel, so that the relay wakes for a batch and not for each
//! packet. Wake-ups, not bytes, are most of what splicing costs.

use std::pin::Pin;
use std::task::Context;
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep};

use super::socket::Socket;
use crate::sys;

const BATCH: u32 = 256 << 10;
/// The longest that bytes wait for their batch to fill.
const TIMEOUT: Duration = Duration::from_millis(2);
/// How much unbroken bulk earns batching. A protocol that waits for answers, or a slow link, loses
/// [`TIMEOUT`] at most once in this many bytes.
const EARNED_AFTER: usize = 4 << 20;

pub enum Batching {
    Off { streak: usize },
    On { deadline: Pin<Box<Sleep>> },
}

impl Batching {
    /// Notes that `length` bytes of bulk were read from `source`.
    pub fn note(&mut self, source: &Socket, length: usize) {
        match self {
            Self::On { deadline } => deadline.as_mut().reset(Instant::now() + TIMEOUT),
            Self::Off { streak } if *streak < EARNED_AFTER => *streak += length,
            Self::Off { streak } => match sys::socket::set_low_water(source.tcp(), BATCH) {
                Ok(()) => *self = Self::On { deadline: Box::pin(sleep(TIMEOUT)) },
                Err(_) => *streak = 0,
            },
        }
    }

    /// Call this while waiting for `source`. It stops batching when a batch is overdue.
    pub fn wait(&mut self, cx: &mut Context<'_>, source: &Socket) {
        if let Self::On { deadline } = self
            && deadline.as_mut().poll(cx).is_ready()
        {
            self.stop(source);
        }
    }

    /// The kernel reports `source` as readable at once if it holds any bytes.
    pub fn stop(&mut self, source: &Socket) {
        if matches!(std::mem::take(self), Self::On { .. }) {
            // It worked before, on the same socket.
            _ = sys::socket::set_low_water(source.tcp(), 1);
        }
    }
}

impl Default for Batching {
    fn default() -> Self {
        Self::Off { streak: 0 }
    }
}
