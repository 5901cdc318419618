//! Finds the running daemon, for the commands that ask it something.

use std::io::{self, ErrorKind};

use crate::command::{Sources, warn};
use crate::config::{self, Admin, Config, Flags, Needs};

const PACKAGED_SOCKET: &str = "/run/firsthop/admin.sock";

/// The settings that say where the daemon is.
///
/// A daemon keeps running after a bad edit of its file, and that is when people ask it most. So a
/// broken file is only a warning, if the endpoint is known without it.
pub(super) fn locate(sources: &Sources) -> Result<Config, config::Error> {
    let load = |flags| Config::load(flags, &sources.environment, Needs::Settings);
    let without_file = Flags { config: Some("/dev/null".into()), ..sources.flags.clone() };
    load(&sources.flags).or_else(|error| {
        let mut config = load(&without_file)?;
        let packaged = config::under(&config.root, PACKAGED_SOCKET);
        let is_packaged = sources.flags.config.is_none() && packaged.exists();
        config.admin = config.admin.or(is_packaged.then_some(Admin::Unix(packaged)));
        if config.admin.is_none() {
            return Err(error);
        }
        warn(error);
        Ok(config)
    })
}

/// Why the daemon could not be asked, and what to do about it.
pub(super) fn no_answer(admin: &Admin, why: &io::Error) -> String {
    let hint = match why.kind() {
        ErrorKind::PermissionDenied => "; try it as root",
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => "; is firsthop running?",
        _ => "",
    };
    format!("no daemon answers at {admin}: {why}{hint}")
}
