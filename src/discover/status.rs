//! How each source of facts is doing.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Health {
    /// The API has been asked, and is not being watched yet.
    Waiting,
    InStep,
    /// The cluster lacks the resource or withholds it, and can be served without.
    Unavailable(String),
    /// The API cannot be reached, or refuses.
    Down(String),
    /// What the source holds cannot be used.
    Faulty(String),
}

/// One line of `firsthop status`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceStatus {
    pub source: String,
    pub in_step: bool,
    pub detail: String,
}

impl SourceStatus {
    /// For a source that nobody follows any more.
    pub(super) fn abandon(&mut self, why: &str) {
        (self.in_step, self.detail) = (false, why.into());
    }
}
