//! What every command is made of: where its settings come from, how it prints, and how it fails.

use std::fmt::{self, Display};
use std::io::{self, Write as _};
use std::process::ExitCode;
use std::str::FromStr;

use crate::config::{self, Config, Environment, Flags, Needs};
use crate::target::{without_login, without_secrets};

/// Where every command gets its settings.
#[derive(Clone)]
pub struct Sources {
    pub flags: Flags,
    pub environment: Environment,
}

impl Sources {
    /// The configuration for a command that keeps no log. Its warnings go to standard error.
    pub fn load(&self, needs: Needs) -> Result<Config, Error> {
        let config = Config::load(&self.flags, &self.environment, needs)?;
        config.warnings.iter().for_each(warn);
        Ok(config)
    }
}

/// Why a command failed. The variant decides the exit status.
#[derive(Debug)]
pub enum Error {
    Config(config::Error),
    /// The configuration is sound, but this host did not allow it.
    Failed(String),
}

impl From<config::Error> for Error {
    fn from(error: config::Error) -> Self {
        Self::Config(error)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Config(error) => error.fmt(f),
            Self::Failed(why) => why.fmt(f),
        }
    }
}

/// Reads TARGET arguments. An error quotes the argument without its password or query.
pub fn parse_targets<T: FromStr<Err: Display>>(texts: &[String]) -> Result<Vec<T>, config::Error> {
    let parse = |text: &String| {
        let shown = without_secrets(without_login(text));
        let shown = shown.escape_debug();
        text.parse()
            .map_err(|why| config::Error::new(format_args!("`{shown}` is not a target: {why}")))
    };
    texts.iter().map(parse).collect()
}

pub fn warn(warning: impl Display) {
    _ = writeln!(io::stderr(), "warning: {warning}");
}

/// Writes a result. A reader that has had enough, as `head` has, is no error.
pub fn print(text: &str) -> Result<ExitCode, Error> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(why) if why.kind() != io::ErrorKind::BrokenPipe => Err(why.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}

pub fn json_line(value: &impl serde::Serialize) -> io::Result<String> {
    Ok(serde_json::to_string(value)? + "\n")
}

/// Runs a short command's work, and does not wait for lookups that it has given up on.
pub fn block_on<T>(work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    result
}
