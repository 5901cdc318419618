//! Which version of each file a configuration was read from.
//!
//! A stamp is made of the file's size and time. Anybody may ask the daemon for its stamps, and a
//! digest of the contents would let them test guesses at a password.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Stamps(BTreeMap<String, Option<String>>);

impl Stamps {
    /// Stamps those of `paths` that have no stamp yet.
    pub(super) fn add<'a>(&mut self, paths: impl IntoIterator<Item = &'a Path>) {
        let mut last = None;
        // A list's million rules all name one file.
        for path in paths.into_iter().filter(|&path| last.replace(path) != Some(path)) {
            let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
            self.0.entry(path.display().to_string()).or_insert_with(|| stamp(&path));
        }
    }

    /// The files that have changed or gone since, and those that only `present` has.
    pub fn outdated(&self, present: &Self) -> BTreeSet<PathBuf> {
        let changed = self.0.iter().filter(|(path, then)| stamp(Path::new(path)) != **then);
        let new = present.0.iter().filter(|(path, _)| !self.0.contains_key(*path));
        changed.chain(new).map(|(path, _)| path.into()).collect()
    }
}

fn stamp(path: &Path) -> Option<String> {
    let found = path.metadata().ok()?;
    let modified = found.modified().ok()?.duration_since(UNIX_EPOCH).ok()?;
    Some(format!("{} bytes at {}.{:09}", found.len(), modified.as_secs(), modified.subsec_nanos()))
}
