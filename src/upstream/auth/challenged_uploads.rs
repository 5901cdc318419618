//! The uploads that an upstream has lately challenged, though it let their probes through.

use std::time::Duration;

use http::request::Parts;
use parking_lot::Mutex;
use tokio::time::Instant;

/// Long enough for a client to try again, and too short for the upstream's rules to change much.
const MEMORY: Duration = Duration::from_secs(60);
const MAX_LINES: usize = 64;

/// Request lines, oldest first.
#[derive(Default)]
pub struct ChallengedUploads(Mutex<Vec<(String, Instant)>>);

impl ChallengedUploads {
    pub fn has(&self, head: &Parts) -> bool {
        let (wanted, lines) = (line(head), self.0.lock());
        lines.iter().any(|(known, since)| *known == wanted && since.elapsed() < MEMORY)
    }

    pub fn set(&self, head: &Parts, is_challenged: bool) {
        let (line, mut lines) = (line(head), self.0.lock());
        lines.retain(|(known, _)| *known != line);
        lines.extend(is_challenged.then(|| (line, Instant::now())));
        if lines.len() > MAX_LINES {
            lines.remove(0);
        }
    }
}

fn line(head: &Parts) -> String {
    format!("{} {}", head.method, head.uri)
}
