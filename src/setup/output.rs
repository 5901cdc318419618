//! How setup tells its caller what is going on. It prints nothing itself.

use std::fmt::Display;

use serde::Serialize;

use crate::command::Error;
use crate::config;

pub enum Message {
    /// What has been done, or would be. It may have several lines, and has no final line end.
    Progress(String),
    Warning(String),
}

/// What a run has done, or what a dry run would.
#[derive(Default, Serialize)]
pub struct Summary {
    /// Whether a file has changed, or a service has been started, reloaded or restarted.
    pub changed: bool,
    /// The services that the user still has to restart, in order.
    pub restart_needed: Vec<String>,
}

/// Takes each message at the moment that it arises. Every warning has to come this way, or `--json`
/// would miss it.
#[derive(Clone, Copy)]
pub struct Output<'a>(pub &'a dyn Fn(Message));

impl Output<'_> {
    pub fn say(self, text: impl Display) {
        self.0(Message::Progress(text.to_string()));
    }

    pub fn warn(self, text: impl Display) {
        self.0(Message::Warning(text.to_string()));
    }
}

/// The error for a request that cannot be met as it stands.
pub fn usage(message: impl Display) -> Error {
    config::Error::new(message).into()
}
