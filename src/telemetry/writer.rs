//! Writes log lines from a thread of its own, so that a stalled reader stalls nothing else.

use std::io::{self, Write as _};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::sys::journal::ATOMIC_WRITE;

/// Lines beyond this many waiting bytes are counted and dropped.
const BACKLOG: usize = 1 << 20;
/// Under load, lines gather for this long, so that they share one wake-up and one write.
const GATHER: Duration = Duration::from_millis(5);

#[derive(Default)]
pub struct Writer {
    queue: Mutex<Queue>,
    filled: Condvar,
    emptied: Condvar,
    /// How many lines have been dropped since the start.
    pub dropped: AtomicU64,
}

#[derive(Default)]
struct Queue {
    text: String,
    is_awake: bool,
}

impl Writer {
    pub fn push(&self, line: &str) {
        let mut queue = self.queue.lock();
        if queue.text.len() > BACKLOG {
            self.dropped.fetch_add(1, Relaxed);
            return;
        }
        queue.text.push_str(line);
        if !std::mem::replace(&mut queue.is_awake, true) {
            self.filled.notify_one();
        }
    }

    /// Waits, for at most `limit`, until every line is written.
    pub fn flush(&self, limit: Duration) {
        self.emptied.wait_while_for(&mut self.queue.lock(), |queue| queue.is_awake, limit);
    }

    /// The body of the writing thread. It never returns.
    pub fn run(&self, write: impl Fn(&str)) {
        let mut reported = 0;
        loop {
            let mut queue = self.queue.lock();
            while queue.text.is_empty() {
                queue.is_awake = false;
                self.emptied.notify_all();
                self.filled.wait(&mut queue);
            }
            let text = std::mem::take(&mut queue.text);
            let total = self.dropped.load(Relaxed);
            drop(queue);
            write(&text);
            if let dropped @ 1.. = total - std::mem::replace(&mut reported, total) {
                tracing::warn!(dropped, "log lines were dropped because their reader is too slow");
            }
            std::thread::sleep(GATHER);
        }
    }
}

/// Writes whole lines in pieces that a pipe keeps whole, as a successor shares our standard error.
pub fn write_lines(lines: &str) {
    let mut bytes = lines.as_bytes();
    while !bytes.is_empty() {
        let fitting = &bytes[..bytes.len().min(ATOMIC_WRITE)];
        let end =
            fitting.iter().rposition(|&byte| byte == b'\n').map_or(fitting.len(), |at| at + 1);
        let (piece, rest) = bytes.split_at(end);
        // There is nowhere left to report a log that cannot be written.
        _ = io::stderr().write_all(piece);
        bytes = rest;
    }
}
