//! The uploads that an upstream has lately challenged, though it let their probes through.

use std::time::Duration;

use http::{Method, Uri};
use parking_lot::Mutex;
use tokio::time::Instant;

/// Long enough for a client to try again, and too short for the upstream's rules to change much.
const MEMORY: Duration = Duration::from_secs(60);
const MAX_LINES: usize = 64;

/// Request lines, oldest first.
#[derive(Default)]
pub struct ChallengedUploads(Mutex<Vec<(String, Instant)>>);

impl ChallengedUploads {
    pub fn has(&self, method: &Method, uri: &Uri) -> bool {
        let mut lines = self.0.lock();
        lines.retain(|(_, since)| since.elapsed() < MEMORY);
        !lines.is_empty() && {
            let wanted = line(method, uri);
            lines.iter().any(|(known, _)| *known == wanted)
        }
    }

    pub fn insert(&self, method: &Method, uri: &Uri) {
        self.remove(method, uri);
        let mut lines = self.0.lock();
        if lines.len() == MAX_LINES {
            lines.remove(0);
        }
        lines.push((line(method, uri), Instant::now()));
    }

    pub fn remove(&self, method: &Method, uri: &Uri) {
        let unwanted = line(method, uri);
        self.0.lock().retain(|(known, _)| *known != unwanted);
    }
}

fn line(method: &Method, uri: &Uri) -> String {
    format!("{method} {uri}")
}
