//! `firsthop generate`: makes the manual pages, the completions and the pods' policy.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{fs, io};

use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};

use super::pods::PodPolicy;
use crate::command::{Error, Sources, print};

/// Sections that only `firsthop(1)` has, each a list of terms and their meanings.
const REFERENCE: [(&str, &[(&str, &str)]); 4] = [
    (
        "ENVIRONMENT",
        &[
            ("FIRSTHOP_*", "Any setting: FIRSTHOP_LOG_LEVEL=warn is --log-level warn."),
            ("HTTPS_PROXY, HTTP_PROXY, ALL_PROXY", "The upstream, if none is configured."),
            ("NO_PROXY, no_proxy", "More that goes direct."),
        ],
    ),
    (
        "FILES",
        &[
            ("/etc/firsthop/config.toml", "The configuration, then config.d/*.toml beside it."),
            ("$XDG_CONFIG_HOME/firsthop/config.toml", "A user's own, read in their place."),
            ("/usr/share/doc/firsthop", "The manual."),
        ],
    ),
    (
        "SIGNALS",
        &[
            ("SIGHUP", "Reload the configuration."),
            ("SIGUSR2", "Hand over to a new binary. Open connections go on."),
            ("SIGTERM, SIGINT", "Drain for a few seconds, then stop. A second one stops at once."),
        ],
    ),
    (
        "EXIT STATUS",
        &[
            ("0", "Success."),
            ("1", "A failure at run time, or an error that doctor found."),
            ("2", "Bad usage or configuration."),
        ],
    ),
];

/// Make the manual pages, a shell's completions, or an admission policy for pods
#[derive(clap::Args)]
#[command(after_help = "Example:\n  source <(firsthop generate completions bash)")]
pub struct Generate {
    #[command(subcommand)]
    product: Product,
}

#[derive(clap::Subcommand)]
enum Product {
    /// Write a manual page for each command
    #[command(after_help = "Example:\n  firsthop generate man ~/.local/share/man/man1")]
    Man {
        /// Where to write them; it is made if it is missing
        #[arg(value_name = "DIR")]
        directory: PathBuf,
    },
    /// Print a shell's completions
    #[command(after_help = "Example:\n  firsthop generate completions fish | source")]
    Completions {
        /// Whose syntax to use
        shell: Shell,
    },
    PodPolicy(PodPolicy),
}

impl Generate {
    pub(super) fn run(self, command: clap::Command, sources: &Sources) -> Result<ExitCode, Error> {
        let mut command = command.disable_help_subcommand(true);
        match self.product {
            Product::Man { directory } => {
                command.build();
                fs::create_dir_all(&directory)
                    .and_then(|()| write_pages(&command, &directory))
                    .map_err(|why| {
                        Error::Failed(format!("cannot write in {}: {why}", directory.display()))
                    })?;
                Ok(ExitCode::SUCCESS)
            }
            Product::PodPolicy(policy) => policy.run(sources),
            Product::Completions { shell } => {
                // It would panic if it wrote to a closed pipe itself.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut command, "firsthop", &mut script);
                print(&String::from_utf8_lossy(&script))
            }
        }
    }
}

fn write_pages(command: &clap::Command, directory: &Path) -> io::Result<()> {
    let is_top = command.get_display_name().is_none_or(|name| name == command.get_name());
    // The title line loses an empty field, and a real date would make builds differ.
    let man = Man::new(command.clone().after_help(None))
        .date("\\&")
        .source(concat!("firsthop ", env!("CARGO_PKG_VERSION")));
    let mut page = Vec::new();
    man.render(&mut page)?;
    page.extend(closing_sections(command, is_top).render().bytes());
    fs::write(directory.join(man.get_filename()), page)?;
    command.get_subcommands().try_for_each(|command| write_pages(command, directory))
}

fn closing_sections(command: &clap::Command, is_top: bool) -> Roff {
    let mut roff = Roff::new();
    if let Some(examples) = command.get_after_help() {
        // Unfilled, as its lines are commands. The first is the heading that `--help` shows.
        roff.control("SH", ["EXAMPLES"]).control("nf", []);
        for line in examples.to_string().lines().skip(1) {
            roff.text([roman(line.strip_prefix("  ").unwrap_or(line))]);
        }
        roff.control("fi", []);
    }
    if is_top {
        for (heading, entries) in REFERENCE {
            roff.control("SH", [heading]);
            for &(term, meaning) in entries {
                roff.control("TP", []).text([bold(term)]).text([roman(meaning)]);
            }
        }
    } else {
        roff.control("SH", ["SEE ALSO"]).text([bold("firsthop"), roman("(1)")]);
    }
    roff
}
