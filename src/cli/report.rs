//! `firsthop report`: lists the targets that have gone upstream.

use std::fmt::Write as _;
use std::io::ErrorKind;
use std::process::ExitCode;
use std::time::Duration;

use serde::Serialize;

use crate::command::{Error, Sources, block_on, json_line, print, warn};
use crate::config::{self, Needs};
use crate::route::Action;
use crate::telemetry::history::{Entry, Summary};

/// List the hosts that the upstream must allow, and flag those that look internal
///
/// It reads what the daemon has recorded in its state directory, and so needs no running daemon.
/// A target looks internal if it is or resolves to a private address, or lies in one of this
/// host's domains.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  sudo firsthop report --since 30d")]
pub struct Report {
    /// Only targets that were used within this time, such as 12h or 30d
    #[arg(long, value_name = "TIME", value_parser = config::duration, default_value = "365d")]
    since: Duration,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Json<'a> {
    hosts: &'a [Entry],
}

impl Report {
    pub(super) fn run(self, sources: &Sources) -> Result<ExitCode, Error> {
        let config = sources.load(Needs::Settings)?;
        let summary = block_on(async {
            Summary::read(&config, &[], self.since).await.map_err(|why| match why.kind() {
                ErrorKind::PermissionDenied => Error::Failed(format!("{why}; try it as root")),
                _ => why.into(),
            })
        })?;
        if !config.report {
            warn("`report = false` is set, so nothing is being recorded");
        }
        if let Some(Summary { is_incomplete: true, .. }) = summary {
            warn("there were too many targets to keep, so some of the least used are missing");
        }
        if let Some(Summary { unanswered: count @ 1.., .. }) = summary {
            warn(format_args!(
                "DNS gave no answer for {count} of the names, which may be internal"
            ));
        }
        print(&match summary {
            _ if self.json => {
                json_line(&Json { hosts: summary.as_ref().map_or(&[], |it| &it.entries) })?
            }
            Some(summary) => text(&summary),
            None => "No target has been recorded.\n".into(),
        })
    }
}

fn text(summary: &Summary) -> String {
    let Summary { entries, path, .. } = summary;
    if entries.is_empty() {
        return format!("{} has no target of that period.\n", path.display());
    }
    let width = entries.iter().map(|entry| entry.target.len()).max().unwrap_or(0).clamp(6, 48);
    let mut text =
        format!("{:width$}  CONNECTIONS  FAILURES  {:20}  LAST SEEN\n", "TARGET", "FIRST SEEN");
    for Entry { target, connections, failures, first_seen, last_seen, .. } in entries {
        _ = writeln!(
            text,
            "{target:width$}  {connections:11}  {failures:8}  {first_seen}  {last_seen}"
        );
    }

    let internal = entries.iter().filter_map(|entry| {
        let ruling = entry.rule.as_ref().map(|rule| {
            let verb = match rule.action {
                Action::Direct => "now sends it direct",
                Action::Upstream => "sends it upstream",
                Action::Block => "now blocks it",
            };
            format!("; the rule {} ({}) {verb}", rule.pattern, rule.origin)
        });
        Some(format!("  {}: {}{}\n", entry.target, entry.why.as_ref()?, ruling.unwrap_or_default()))
    });
    match internal.collect::<String>() {
        none if none.is_empty() => text.push_str("\nNone of these looks internal.\n"),
        lines => _ = write!(text, "\nThese look internal:\n{lines}"),
    }
    let strays: Vec<_> = summary.strays().iter().map(|host| format!("\"{host}\"")).collect();
    if !strays.is_empty() {
        let list = strays.join(", ");
        _ = write!(text, "\nTo keep them at home, add to the configuration:\nbypass = [{list}]\n");
    }
    text
}
