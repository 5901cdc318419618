//! What discovery knows, on disk. It holds no secret.
//!
//! The daemon keeps one such file for its next start, and `firsthop discover` publishes another
//! for the daemon to follow. The publisher holds a lock on its file for as long as the file is up
//! to date. The kernel releases the lock when the publisher dies, and announces that as a change
//! of the file, so the daemon finds out at once and neither side needs a heartbeat.

use std::borrow::Cow;
use std::path::{Path, PathBuf};
use std::{fs, io, mem};

use serde::{Deserialize, Serialize};

use super::lock::Lock;
use super::status::SourceStatus;
use crate::config::{self, Config};
use crate::node::facts::{Fact, Knowledge};
use crate::sys;
use crate::text;

pub const FILE_NAME: &str = "cluster.json";
const VERSION: u64 = 1;
const MAX_FILE: usize = 64 << 20;

#[derive(Serialize, Deserialize)]
pub struct State<'a> {
    version: u64,
    #[serde(default)]
    pub follows_nodes: bool,
    // From here to `status`, only `firsthop discover` fills anything in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub api_server: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub first_list_pending: bool,
    /// Whether its publisher locks it. The first release did not.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub locked: bool,
    /// For the daemon to show.
    #[serde(default)]
    pub status: Vec<SourceStatus>,
    pub sources: Cow<'a, Knowledge>,
    /// The [`Fact::ProxiedServer`]s, while they are on disk. The first release passes over a field
    /// that it does not know, but would take such a fact among the `sources` for damage.
    #[serde(default, skip_serializing_if = "Knowledge::is_empty")]
    proxied: Knowledge,
}

impl<'a> State<'a> {
    pub fn new(sources: &'a Knowledge, follows_nodes: bool, status: Vec<SourceStatus>) -> Self {
        let (api_server, first_list_pending, locked) = (None, false, false);
        let (sources, proxied) = split_off_proxied(sources);
        Self {
            version: VERSION,
            follows_nodes,
            api_server,
            first_list_pending,
            locked,
            status,
            sources,
            proxied,
        }
    }

    /// An error of the kind `InvalidData` means that the bytes are to blame.
    pub fn parse(bytes: &[u8]) -> io::Result<Self> {
        let mut state: Self = sys::state::parse(bytes, VERSION)?;
        for (source, facts) in mem::take(&mut state.proxied) {
            state.sources.to_mut().entry(source).or_default().merge(facts);
        }
        Ok(state)
    }
}

/// Copies nothing unless there is such a fact, which is rare.
fn split_off_proxied(sources: &Knowledge) -> (Cow<'_, Knowledge>, Knowledge) {
    let is_proxied = |fact: &Fact| matches!(fact, Fact::ProxiedServer(_));
    let (mut rest, mut proxied) = (Cow::Borrowed(sources), Knowledge::new());
    if sources.values().any(|facts| facts.iter().any(is_proxied)) {
        for (source, facts) in rest.to_mut() {
            for (from, facts) in &mut facts.0 {
                for fact in facts.extract_if(.., |fact| is_proxied(fact)) {
                    proxied.entry(source.clone()).or_default().add(from, [fact]);
                }
            }
        }
    }
    (rest, proxied)
}

pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    text::read_bytes(path, MAX_FILE)
}

/// What an earlier run left. With `set_aside`, a damaged file makes way for a new one.
pub fn recall(path: &Path, set_aside: bool) -> Knowledge {
    let error = match read(path).and_then(|bytes| State::parse(&bytes)) {
        Ok(state) => return state.sources.into_owned(),
        Err(error) => error,
    };

    match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => {}
        // Such as another user's, which `explain` has no need of.
        io::ErrorKind::PermissionDenied if !set_aside => {}
        _ => sys::state::pass_over(path, &error, set_aside),
    }
    Knowledge::new()
}

pub fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
    sys::state::write(path, bytes, 0o644).map_err(|error| unwritable(path, &error))
}

pub fn publish(path: &Path, bytes: &[u8]) -> io::Result<Lock> {
    Lock::write(path, bytes, 0o644).map_err(|error| unwritable(path, &error))
}

/// The file that `firsthop discover` writes and every other command follows.
pub fn published_file(config: &Config) -> PathBuf {
    let usual = || config::under(&config.root, "/var/lib/firsthop-discover").join(FILE_NAME);
    config.discovery.state_file.clone().unwrap_or_else(usual)
}

fn unwritable(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot write {}: {error}", path.display()))
}
