//! Counts connections in memory, and has the file follow.
//!
//! The first connection after a write starts a thread, which waits until the next write is due,
//! makes it, and ends. So an idle daemon has no timer, and a crash loses only the last pause.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{mem, thread};

use parking_lot::Mutex;

use super::store;
use super::visits::{History, MAX_TARGETS, Visits, now};
use crate::target::Target;

/// The pause after a write, and what each target in the file adds to that.
const PAUSE: Duration = Duration::from_secs(5);
const PAUSE_PER_TARGET: Duration = Duration::from_millis(10);

static RECORDER: LazyLock<Mutex<Recorder>> = LazyLock::new(Mutex::default);
/// Whether the last write failed. It is held for the length of a write.
static HAS_FAILED: Mutex<bool> = Mutex::new(false);

#[derive(Default)]
struct Recorder {
    directory: Option<PathBuf>,
    /// What the file lacks.
    news: History,
    /// Whether a thread is waiting to write `news`.
    has_writer: bool,
    next_write: Option<Instant>,
}

/// Keeps the history in `directory` from now on. With `None`, nothing is counted.
pub fn keep_in(directory: Option<PathBuf>) {
    RECORDER.lock().directory = directory;
}

/// `address` is a private one that the target's name has.
pub fn note_connection(target: &Target, address: Option<IpAddr>, has_failed: bool) {
    note(target, address, 1, has_failed.into());
}

/// For a tunnel that fails after it has been counted.
pub fn note_failure(target: &Target) {
    note(target, None, 0, 1);
}

fn note(target: &Target, address: Option<IpAddr>, connections: u64, failures: u64) {
    let mut recorder = RECORDER.lock();
    if recorder.directory.is_none() {
        return;
    }
    let time = now();
    let (first_seen, last_seen, in_host_domain) = (time, time, false);
    let visits = Visits { connections, failures, first_seen, last_seen, address, in_host_domain };
    recorder.news.add(target, visits);
    // The slack keeps this rare, even under a flood of names.
    if recorder.news.targets.len() > 2 * MAX_TARGETS {
        recorder.news.trim();
    }
    if !recorder.has_writer {
        recorder.has_writer = thread::Builder::new().name("report".into()).spawn(write).is_ok();
    }
}

fn write() {
    // A write that is under way says when the next is due.
    drop(HAS_FAILED.lock());
    let due = RECORDER.lock().next_write;
    thread::sleep(due.map_or(Duration::ZERO, |due| due.saturating_duration_since(Instant::now())));
    flush();
}

/// Writes what the file lacks. It blocks. What cannot be written is tried again with the next news.
pub fn flush() {
    let mut has_failed = HAS_FAILED.lock();
    let mut recorder = RECORDER.lock();
    recorder.has_writer = false;
    let (news, directory) = (mem::take(&mut recorder.news), recorder.directory.clone());
    drop(recorder);
    let Some(directory) = directory.filter(|_| !news.targets.is_empty()) else { return };

    let stored = store::add(&directory, &news);

    if let (false, Err(why)) = (mem::replace(&mut *has_failed, stored.is_err()), &stored) {
        tracing::warn!("the history for `report` cannot be kept in {}: {why}", directory.display());
    }
    let mut recorder = RECORDER.lock();
    let size = stored.unwrap_or_else(|_| {
        let later = mem::replace(&mut recorder.news, news);
        recorder.news.merge(&later);
        recorder.news.targets.len()
    });
    recorder.next_write = Some(Instant::now() + PAUSE + PAUSE_PER_TARGET * size as u32);
}
