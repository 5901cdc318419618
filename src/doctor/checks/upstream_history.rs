//! `upstream.internal-targets`: whether anything that looks internal has gone upstream of late.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use crate::config::Config;
use crate::doctor::finding::{Check, Finding};
use crate::route::Rule;
use crate::telemetry::history::Summary;
use crate::text::listed;

const DAYS: u64 = 30;

/// A target that a rule has decided since is settled, whichever way the rule sends it.
pub async fn internal_targets(config: &Config, discovered: &[Arc<Rule>]) -> Option<Finding> {
    let check = Check::UpstreamInternalTargets;
    let period = Duration::from_hours(24 * DAYS);
    let summary = match Summary::read(config, discovered, period).await {
        Ok(summary) => summary?,
        // The finding about the node's files already warns a user who is not root.
        Err(why) if why.kind() == ErrorKind::PermissionDenied => {
            return Some(check.advise(why, "run doctor as root, to see what has gone upstream"));
        }
        Err(why) => return Some(check.warning(why, "remove the file, to start a new history")),
    };
    let (strays, count) = (summary.strays(), summary.entries.len());
    Some(match summary.unanswered {
        _ if !strays.is_empty() => check.warning(
            format_args!("these look internal, and went upstream: {}", listed(strays)),
            "add them to `bypass` with the line that `firsthop report` ends with, or to \
             `never_bypass` if they belong there",
        ),
        0 => check.ok(format_args!(
            "of the {count} targets that went upstream in {DAYS} days, none needs a `bypass`"
        )),
        unanswered => check.advise(
            format_args!(
                "of the {count} targets that went upstream in {DAYS} days, none is known to need a \
                 `bypass`, but DNS gave no answer for {unanswered}"
            ),
            "look through `firsthop report`",
        ),
    })
}
