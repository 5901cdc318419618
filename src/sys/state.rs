//! Reads and writes the daemon's state directory, which has one writer at a time.
//!
//! Other commands build the same parts as the daemon does, and so does a process that has handed
//! over to a successor. They read the state like the daemon, and here their writes come to nothing.
//! Only the history for `firsthop report` has two writers, and so takes a lock of its own.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::file;

static IS_WRITABLE: AtomicBool = AtomicBool::new(true);

/// Leaves the state to another process, for the rest of this one's life.
pub fn make_read_only() {
    IS_WRITABLE.store(false, Relaxed);
}

pub fn is_writable() -> bool {
    IS_WRITABLE.load(Relaxed)
}

/// As [`file::write_atomic`], if the state is this process's to write.
pub fn write(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    if is_writable() { file::write_atomic(path, contents, mode) } else { Ok(()) }
}

/// As [`file::set_aside`]. It fails if the state is not this process's to write.
pub fn set_aside(path: &Path) -> io::Result<PathBuf> {
    if is_writable() { file::set_aside(path) } else { Err(io::ErrorKind::PermissionDenied.into()) }
}

/// Reads stored JSON of this version. An error is of the kind `InvalidData`, and quotes nothing.
pub fn parse<T: DeserializeOwned>(bytes: &[u8], version: u64) -> io::Result<T> {
    #[derive(Deserialize)]
    struct Header {
        version: u64,
    }
    let invalid = |why| io::Error::new(io::ErrorKind::InvalidData, why);
    let damaged = |error: serde_json::Error| {
        invalid(format!("damaged at line {}, column {}", error.line(), error.column()))
    };
    match serde_json::from_slice::<Header>(bytes).map_err(damaged)?.version {
        found if found == version => serde_json::from_slice(bytes).map_err(damaged),
        found => Err(invalid(format!("has version {found}; this firsthop reads {version}"))),
    }
}

/// Warns that a stored file is not used. Its owner sets a damaged one aside, to write a new one.
pub fn pass_over(path: &Path, error: &io::Error, is_owner: bool) {
    let is_damaged = error.kind() == io::ErrorKind::InvalidData;
    match (is_owner && is_damaged).then(|| set_aside(path)) {
        Some(Ok(aside)) => {
            tracing::warn!("{}: {error}; set aside as {}", path.display(), aside.display());
        }
        _ => tracing::warn!("{}: {error}; starting without it", path.display()),
    }
}
