//! `firsthop env`: prints the variables that point a client at firsthop.

use std::process::ExitCode;

use crate::command::{Error, Sources, print};
use crate::config::{self, Config, Needs};
use crate::node::files::Files;
use crate::node::trust_store;

/// Print the variables that point a client at firsthop
#[derive(clap::Args)]
#[command(after_help = "Example:\n  eval \"$(firsthop env)\"")]
pub struct Env {
    /// Whose syntax to use; systemd's is that of an EnvironmentFile=
    #[arg(long, value_enum, default_value_t = Shell::Sh)]
    shell: Shell,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Shell {
    #[value(aliases = ["bash", "zsh"])]
    Sh,
    Fish,
    Powershell,
    Systemd,
}

impl Env {
    pub(super) fn run(self, sources: &Sources) -> Result<ExitCode, Error> {
        // No warnings: this runs in every login shell.
        // The variables that this replaces may be of a kind that firsthop cannot use.
        let environment = sources.environment.clone().without_proxies();
        let config = Config::load(&sources.flags, &environment, Needs::Settings)?;
        let url = config::client_url(&config.listen).ok_or_else(|| {
            config::Error::new("no listener has a fixed port to point clients at")
        })?;
        let line = |(name, value): (String, String)| match self.shell {
            Shell::Sh => format!("export {name}='{value}'\n"),
            Shell::Fish => format!("set -gx {name} '{value}';\n"),
            Shell::Powershell => format!("$env:{name} = '{value}'\n"),
            Shell::Systemd => format!("{name}={value}\n"),
        };
        let mut variables = config::client_variables(&url);
        variables.extend(trust_store::variables(&mut Files::under(&config.root), &environment));
        print(&variables.into_iter().map(line).collect::<String>())
    }
}
