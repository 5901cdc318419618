//! The command line: one file for each command.

mod check;
mod discover;
mod env;
mod exec;
pub mod explain;
mod generate;
mod health;
mod run;
mod status;
mod trust;

use std::io::{self, Write as _};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::config::{Config, Environment, Flags, Needs};
use crate::daemon::Error;
use crate::{doctor, setup, sys, telemetry};

/// A node-local forwarding proxy that keeps cluster traffic away from the corporate proxy
#[derive(Parser)]
#[command(name = "firsthop", version, max_term_width = 100)]
#[command(after_help = "Example:\n  firsthop run --upstream http://proxy.corp.example:3128")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Run),
    Explain(explain::Explain),
    Check(check::Check),
    Env(env::Env),
    Exec(exec::Exec),
    Discover(discover::Discover),
    Status(status::Status),
    Health(health::Health),
    Doctor(doctor::Doctor),
    Setup(setup::Setup),
    Trust(trust::Trust),
    Generate(generate::Generate),
}

/// Where every command gets its settings.
pub struct Sources {
    pub flags: Flags,
    pub environment: Environment,
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    sys::process::confine_lookups();
    let Cli { command, flags } = Cli::try_parse().unwrap_or_else(|error| masked(error).exit());
    let sources = Sources { flags, environment: Environment::of_process() };
    let result = match command {
        Command::Run(command) => command.run(&sources),
        Command::Explain(command) => command.run(&sources),
        Command::Check(command) => command.run(&sources),
        Command::Env(command) => command.run(&sources),
        Command::Exec(command) => command.run(sources),
        Command::Discover(command) => command.run(&sources),
        Command::Status(command) => command.run(&sources),
        Command::Health(command) => command.run(&sources),
        Command::Doctor(command) => command.run(&sources),
        Command::Setup(command) => command.run(&sources),
        Command::Generate(command) => command.run(&sources),
        Command::Trust(command) => command.run(&sources),
    };
    telemetry::log::flush();
    result.unwrap_or_else(|error| {
        let (message, status) = match error {
            Error::Config(error) => (error.render(), 2),
            Error::Failed(why) => (format!("error: {why}"), 1),
        };
        _ = writeln!(io::stderr(), "{message}");
        ExitCode::from(status)
    })
}

/// The same usage error, about arguments that have lost their passwords: clap quotes a stray one.
fn masked(error: clap::Error) -> clap::Error {
    let mask = |argument: std::ffi::OsString| {
        let argument = argument.to_string_lossy();
        let Some((before, host)) = argument.rsplit_once('@') else { return argument.into_owned() };
        let flag = before
            .split_inclusive('=')
            .next()
            .filter(|flag| flag.starts_with("--") && flag.ends_with('='));
        format!("{}<hidden>@{host}", flag.unwrap_or_default())
    };
    Cli::try_parse_from(std::env::args_os().map(mask)).err().unwrap_or(error)
}

impl Sources {
    /// The configuration for a command that keeps no log. Its warnings go to standard error.
    pub fn load(&self, needs: Needs) -> Result<Config, Error> {
        let config = Config::load(&self.flags, &self.environment, needs)?;
        config.warnings.iter().for_each(warn);
        Ok(config)
    }
}

pub fn warn(warning: impl std::fmt::Display) {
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
