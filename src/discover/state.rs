//! The last knowledge, on disk. It holds no secret.

use std::borrow::Cow;
use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use super::SourceStatus;
use crate::node::facts::Knowledge;
use crate::sys;
use crate::text;

pub const FILE_NAME: &str = "cluster.json";
const VERSION: u64 = 1;
const LARGEST: usize = 64 << 20;

#[derive(Serialize, Deserialize)]
pub struct State<'a> {
    version: u64,
    #[serde(default)]
    pub follows_nodes: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub api_server: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub first_list_pending: bool,
    /// Only `firsthop discover` fills it in, for the daemon to show.
    #[serde(default)]
    pub status: Vec<SourceStatus>,
    pub sources: Cow<'a, Knowledge>,
}

#[derive(Deserialize)]
struct Version {
    version: u64,
}

impl<'a> State<'a> {
    pub fn new(sources: &'a Knowledge, follows_nodes: bool, status: Vec<SourceStatus>) -> Self {
        let (api_server, first_list_pending) = (None, false);
        let sources = Cow::Borrowed(sources);
        Self { version: VERSION, follows_nodes, api_server, first_list_pending, status, sources }
    }

    /// An error of the kind `InvalidData` means that the bytes are to blame.
    pub fn parse(bytes: &[u8]) -> io::Result<Self> {
        let invalid = |why| io::Error::new(io::ErrorKind::InvalidData, why);
        let damaged = |error: serde_json::Error| {
            invalid(format!("damaged at line {}, column {}", error.line(), error.column()))
        };
        match serde_json::from_slice::<Version>(bytes).map_err(damaged)?.version {
            VERSION => serde_json::from_slice(bytes).map_err(damaged),
            other => Err(invalid(format!("has version {other}; this firsthop reads {VERSION}"))),
        }
    }
}

pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    text::read_bytes(path, LARGEST)
}

/// What an earlier run left. With `set_aside`, a damaged file makes way for a new one.
pub fn recall(path: &Path, set_aside: bool) -> Knowledge {
    let error = match read(path).and_then(|bytes| State::parse(&bytes)) {
        Ok(state) => return state.sources.into_owned(),
        Err(error) => error,
    };
    let shown = path.display();
    match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => {}
        // Such as another user's, which `explain` has no need of.
        io::ErrorKind::PermissionDenied if !set_aside => {}
        io::ErrorKind::InvalidData if set_aside && let Ok(aside) = sys::file::set_aside(path) => {
            tracing::warn!("{shown}: {error}; set aside as {}", aside.display());
        }
        _ => tracing::warn!("{shown}: {error}; starting without it"),
    }
    Knowledge::new()
}

pub fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
    sys::file::write_atomic(path, bytes, 0o644).map_err(|error| {
        io::Error::new(error.kind(), format!("cannot write {}: {error}", path.display()))
    })
}
