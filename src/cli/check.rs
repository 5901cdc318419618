//! `firsthop check`: validates the configuration and prints it.

use std::io;
use std::process::ExitCode;
use std::sync::Arc;

use crate::command::{Error, Sources, block_on, json_line, print};
use crate::config::{Config, Needs};
use crate::daemon;
use crate::pac::Pac;

/// Validate the configuration and print it as understood, with secrets hidden
#[derive(clap::Args)]
#[command(after_help = "Example:\n  firsthop check --config ./config.toml")]
pub struct Check {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Check {
    pub(super) fn run(self, sources: &Sources) -> Result<ExitCode, Error> {
        let config = Arc::new(sources.load(Needs::Everything)?);
        block_on(async {
            daemon::validate(&config)?;
            Ok(Pac::check_file(&config).await?)
        })?;
        print(&if self.json { json_line(&*config)? } else { text(&config)? })
    }
}

/// The settings as TOML, and then the rules as a table.
fn text(config: &Config) -> io::Result<String> {
    let mut settings = toml::Table::try_from(config).map_err(io::Error::other)?;
    settings.retain(|key, _| !matches!(key, "rules" | "warnings"));
    let rules = config.rules.iter().map(|rule| {
        format!("# {:8}  {:30}  {}\n", rule.action.word(), rule.pattern.to_string(), rule.origin)
    });
    let heading =
        if config.rules.is_empty() { "" } else { "\n# Rules, beside the built-in ones:\n" };
    Ok(format!("{settings}{heading}{}", rules.collect::<String>()))
}
