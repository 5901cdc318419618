//! A password or hash, and where it is kept.

use std::path::PathBuf;

use secrecy::SecretString;
use serde::{Serialize, Serializer};

use crate::text;

const LONGEST: usize = 64 << 10;

#[derive(Clone, Debug)]
pub enum Secret {
    Inline(SecretString),
    /// Read on use, so that a changed file counts and a command that needs no secret needs no access.
    File(PathBuf),
}

impl Secret {
    /// The secret itself. A file's is its one line that is not blank, without the line ending.
    pub fn read(&self) -> Result<SecretString, String> {
        let path = match self {
            Self::Inline(secret) => return Ok(secret.clone()),
            Self::File(path) => path,
        };
        let text = text::read(path, LONGEST)
            .map_err(|why| format!("cannot read {}: {why}", path.display()))?;
        let mut lines = text.lines().filter(|line| !line.trim().is_empty());
        match (lines.next(), lines.next()) {
            (None, _) => Err(format!("{} is empty", path.display())),
            (Some(_), Some(_)) => {
                Err(format!("{} has more than one line; it holds only the secret", path.display()))
            }
            (Some(line), None) => Ok(line.into()),
        }
    }
}

impl Serialize for Secret {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Inline(_) => to.serialize_str("<hidden>"),
            Self::File(path) => to.collect_str(&format_args!("<in {}>", path.display())),
        }
    }
}
