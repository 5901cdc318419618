//! Last good answers and learned domains on disk, for a start while DNS is down.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::{sys, text};

pub const FILE_NAME: &str = "dns.json";
const VERSION: u64 = 1;
const MAX_SIZE: usize = 64 << 20;
/// With these two the file stays well below [`MAX_SIZE`], whatever DNS answers.
pub const MAX_NAMES: usize = 16_384;
const MAX_ADDRESSES: usize = 32;

#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stored {
    version: u64,
    /// The least recently seen first.
    pub domains: Vec<String>,
    pub names: BTreeMap<String, StoredName>,
}

/// A family is missing if DNS has never answered for it, and empty if it has no address.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredName {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ipv4: Option<Vec<IpAddr>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ipv6: Option<Vec<IpAddr>>,
    #[serde(default)]
    pub direct: bool,
}

impl StoredName {
    pub fn new(mut answers: [Option<Vec<IpAddr>>; 2], direct: bool) -> Self {
        answers.iter_mut().flatten().for_each(|addresses| addresses.truncate(MAX_ADDRESSES));
        let [ipv4, ipv6] = answers;
        Self { ipv4, ipv6, direct }
    }
}

impl Stored {
    pub fn new(domains: Vec<String>, names: BTreeMap<String, StoredName>) -> Self {
        Self { version: VERSION, domains, names }
    }

    /// An error of the kind `InvalidData` means that the bytes are to blame.
    pub fn parse(bytes: &[u8]) -> io::Result<Self> {
        sys::state::parse(bytes, VERSION)
    }

    /// What an earlier run left, or nothing. The file's `owner` warns of faults, and sets a
    /// damaged file aside; to another command it is often unreadable, and of no concern.
    pub fn read(path: &Path, is_owner: bool) -> Self {
        if !path.is_file() {
            return Self::default();
        }

        match text::read_bytes(path, MAX_SIZE).and_then(|bytes| Self::parse(&bytes)) {
            Ok(stored) => return stored,
            Err(_) if !is_owner => {}
            Err(error) => sys::state::pass_over(path, &error, true),
        }
        Self::default()
    }

    /// The names tell where this host's clients go, so the file is its owner's alone.
    pub fn write(&self, path: &Path) -> io::Result<()> {
        sys::state::write(path, &serde_json::to_vec(self)?, 0o600)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_opens_whole() {
        let fixture = include_str!("../../../tests/seeds/state/dns.json");
        let stored = Stored::parse(fixture.as_bytes()).unwrap();

        assert_eq!(stored.domains, ["lab.example"]);
        assert_eq!(stored.names["db.lab.example"].ipv4, Some(vec![[10, 2, 0, 5].into()]));
        assert_eq!(serde_json::to_string(&stored).unwrap(), fixture.trim_end());
    }
}
