//! A file that shows whether the process that wrote it still stands by it.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use crate::sys::file::write_atomic;

/// A lock on a file, which any user who may read the file can test.
///
/// It ends when it is dropped or its process dies. The file is open for writing until then, so
/// that inotify announces the end as it would a change.
pub struct Lock {
    _file: File,
}

impl Lock {
    /// Replaces `path` in one step with a file that is locked from the start.
    pub fn write(path: &Path, contents: &[u8], mode: u32) -> io::Result<Self> {
        let draft = path.with_added_extension("new");
        write_atomic(&draft, contents, mode)?;
        let file = File::options().write(true).open(&draft)?;
        // Where a file system has no locks, `is_held` cannot test them either, and says yes.
        _ = file.try_lock();
        fs::rename(draft, path)?;
        Ok(Self { _file: file })
    }

    pub fn is_held(path: &Path) -> bool {
        let is_locked = || File::open(path).is_ok_and(|file| file.try_lock_shared().is_err());
        // The first test may have met a file just as its holder replaced it and let go.
        is_locked() || is_locked()
    }
}
