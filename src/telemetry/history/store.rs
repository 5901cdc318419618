//! The history on disk. It tells where this host's clients go, so it is its owner's alone.
//!
//! After a hand-over two processes carry connections. So neither owns the file: each adds what it
//! has counted since it last did, under a lock.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::visits::{History, Visits, now};
use crate::config::{self, Config};
use crate::net::dns::HostDomains;
use crate::sys::{file, state};
use crate::target::Target;
use crate::text;

const FILE_NAME: &str = "report.json";
const VERSION: u64 = 1;
const MAX_SIZE: usize = 16 << 20;
/// A target is forgotten after this many seconds unused.
const MAX_AGE: u64 = 365 * 86_400;
/// Where the packaged services keep their state. A shell has no variable that says so.
const SERVICE_STATE: &str = "/var/lib/firsthop";

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    dropped_until: Option<u64>,
    targets: BTreeMap<String, Visits>,
}

/// Adds `news` to the file in `directory`, and says how many targets that now holds.
pub fn add(directory: &Path, news: &History) -> io::Result<usize> {
    fs::create_dir_all(directory)?;
    let path = directory.join(FILE_NAME);
    let lock = file::open_private(&path.with_extension("lock"))?;
    // A file system without locks still serves a single process.
    _ = lock.lock();
    let mut history = match read(&path) {
        Err(why) if why.kind() == ErrorKind::NotFound => History::default(),
        Err(why) if matches!(why.kind(), ErrorKind::InvalidData | ErrorKind::FileTooLarge) => {
            // This fails after a hand-over, when the file may be of the successor's later version.
            let aside = state::set_aside(&path)?;
            tracing::warn!("{}: {why}; set aside as {}", path.display(), aside.display());
            History::default()
        }
        history => history?,
    };
    let oldest = now().saturating_sub(MAX_AGE);
    history.targets.retain(|_, visits| visits.last_seen >= oldest);
    history.merge(news);
    history.mark_names_in(&HostDomains::read());
    history.trim();
    file::write_atomic(&path, &serialize(&history)?, 0o600)?;
    Ok(history.targets.len())
}

/// The history for a command to show: that of the configured directory, else the service's, else
/// this user's. The error names the file.
pub fn find(config: &Config) -> io::Result<Option<(PathBuf, History)>> {
    let service = config.is_state_dir_default.then(|| config::under(&config.root, SERVICE_STATE));
    let mut outcome = Ok(None);
    for path in service.iter().chain(&config.state_dir).map(|it| it.join(FILE_NAME)) {
        match read(&path) {
            Ok(history) => return Ok(Some((path, history))),
            Err(why) if matches!(why.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {}
            Err(why) => {
                let kind = why.kind();
                outcome =
                    Err(io::Error::new(kind, format!("cannot read {}: {why}", path.display())));
                // Another user's service is no reason to keep this user's own history back.
                if kind != ErrorKind::PermissionDenied {
                    break;
                }
            }
        }
    }
    outcome
}

fn read(path: &Path) -> io::Result<History> {
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    parse(&text::read_bytes(path, MAX_SIZE)?)
}

fn parse(bytes: &[u8]) -> io::Result<History> {
    let Stored { dropped_until, targets, .. } = state::parse(bytes, VERSION)?;
    let mut history = History { dropped_until, ..History::default() };
    for (target, visits) in targets {
        let target = Target::parse(&target, None);
        history.add(&target.map_err(|why| io::Error::new(ErrorKind::InvalidData, why))?, visits);
    }
    Ok(history)
}

fn serialize(history: &History) -> serde_json::Result<Vec<u8>> {
    let targets = history.targets.iter().map(|(target, &it)| (target.to_string(), it)).collect();
    serde_json::to_vec(&Stored { version: VERSION, dropped_until: history.dropped_until, targets })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_opens_whole() {
        let fixture = include_str!("../../../tests/seeds/state/report.json").trim_end();

        let history = parse(fixture.as_bytes()).unwrap();

        assert_eq!(history.targets.len(), 3);
        assert_eq!(serialize(&history).unwrap(), fixture.as_bytes());
    }
}
