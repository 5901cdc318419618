//! Writes to the daemon's state directory, which has one writer at a time.
//!
//! Other commands build the same parts as the daemon does, and so does a process that has handed
//! over to a successor. They read the state like the daemon, and here their writes come to nothing.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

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
