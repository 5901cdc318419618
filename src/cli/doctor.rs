//! `firsthop doctor`.

use std::fmt::Write as _;
use std::io::{self, ErrorKind, Write as _};
use std::process::ExitCode;

use anstyle::{AnsiColor, Style};
use serde::Serialize;

use crate::command::{Error, Sources, block_on, json_line, parse_targets};
use crate::config::Needs;
use crate::doctor::{self, Finding, Severity};
use crate::gateway::Destination;
use crate::target::without_secrets;

/// Examine the node, its cluster and its upstreams; name each fault and its fix
#[derive(clap::Args)]
#[command(after_help = "Example:\n  sudo firsthop doctor https://registry.example/v2/")]
pub struct Doctor {
    /// Also try these: host, host:port, [v6]:port, or a URL, which is asked for on both routes
    #[arg(value_name = "TARGET")]
    targets: Vec<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Json<'a> {
    findings: &'a [Finding],
}

impl Doctor {
    pub fn run(self, sources: &Sources) -> Result<ExitCode, Error> {
        let config = sources.load(Needs::Settings)?;
        let mut destinations: Vec<Destination> = parse_targets(&self.targets)?;
        for destination in &mut destinations {
            destination.url = destination.url.as_deref().map(without_secrets);
        }
        let announce = |subject: &str| _ = writeln!(io::stderr(), "checking {subject}");
        let findings = &block_on(doctor::examine(config, &destinations, &announce))?;

        let text = if self.json { json_line(&Json { findings })? } else { styled(findings) };
        match anstream::stdout().write_all(text.as_bytes()) {
            Err(why) if why.kind() != ErrorKind::BrokenPipe => Err(why.into()),
            _ => Ok(u8::from(count(findings, Severity::Error) > 0).into()),
        }
    }
}

fn count(findings: &[Finding], severity: Severity) -> usize {
    findings.iter().filter(|finding| finding.severity == severity).count()
}

/// One line for each finding and one for its fix, with ANSI styles.
fn styled(findings: &[Finding]) -> String {
    let (bold, dim) = (Style::new().bold(), Style::new().dimmed());
    let width = findings.iter().map(|it| it.id.id().len()).max().unwrap_or(0);
    let mut text = String::new();
    for Finding { id, severity, message, fix } in findings {
        let (word, style) = match severity {
            Severity::Ok => ("ok", AnsiColor::Green.on_default()),
            Severity::Warning => ("warning", AnsiColor::Yellow.on_default().bold()),
            Severity::Error => ("error", AnsiColor::Red.on_default().bold()),
        };
        _ = writeln!(text, "{style}{word:7}{style:#} {dim}{:width$}{dim:#} {message}", id.id());
        if !fix.is_empty() {
            let label = if *severity == Severity::Ok { "note:" } else { "fix:" };
            _ = writeln!(text, "{:7} {bold}{label:>width$}{bold:#} {fix}", "");
        }
    }
    let counted = |severity, noun| match count(findings, severity) {
        0 => format!("no {noun}s"),
        1 => format!("1 {noun}"),
        many => format!("{many} {noun}s"),
    };
    let [errors, warnings] =
        [counted(Severity::Error, "error"), counted(Severity::Warning, "warning")];
    format!("{text}\n{bold}{errors}, {warnings}{bold:#}\n")
}
