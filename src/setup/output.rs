//! How setup tells its caller what is going on. It prints nothing itself.

use std::fmt::Display;

use crate::command::Error;
use crate::config;

pub enum Message {
    /// What has been done, or would be. It may have several lines, and has no final line end.
    Progress(String),
    Warning(String),
}

/// Takes each message at the moment that it arises.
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
