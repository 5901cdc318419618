//! Runs examinations side by side within one deadline, and prints what they found in a fixed order.

use std::cell::RefCell;
use std::fmt::{Display, Write as _};
use std::io::{self, Write as _};
use std::rc::Rc;
use std::time::Duration;

use anstyle::{AnsiColor, Style};
use serde::Serialize;
use tokio::time::{Instant, timeout_at};

use super::finding::{Check, Finding, Severity, printable};

/// Leaves room for starting and printing within the 15 s that the manual promises.
const TIMEOUT: Duration = Duration::from_secs(13);

/// In the order of the output.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Upstreams,
    Services,
    Cluster,
    Daemon,
    Targets,
}

pub struct Report {
    deadline: Instant,
    sections: RefCell<Vec<(Part, Notes)>>,
}

/// One examination's findings. They outlast it, so that a hang loses none of the earlier ones.
#[derive(Clone, Default)]
pub struct Notes(Rc<RefCell<Vec<Finding>>>);

#[derive(Serialize)]
pub struct Findings {
    findings: Vec<Finding>,
}

impl Report {
    pub fn begin() -> Self {
        Self { deadline: Instant::now() + TIMEOUT, sections: RefCell::default() }
    }

    /// For what is known without waiting.
    pub fn notes(&self, part: Part) -> Notes {
        let notes = Notes::default();
        self.sections.borrow_mut().push((part, notes.clone()));
        notes
    }

    /// Announces `work` on standard error, and gives its result unless the deadline came first.
    pub async fn examine<T>(
        &self,
        part: Part,
        subject: impl Display,
        work: impl AsyncFnOnce(&Notes) -> T,
    ) -> Option<T> {
        _ = writeln!(io::stderr(), "checking {}", printable(&subject));
        let notes = self.notes(part);
        let result = timeout_at(self.deadline, work(&notes)).await.ok();
        if result.is_none() {
            notes.add(Check::Deadline.error(
                format_args!("the check of {subject} was cut short, {TIMEOUT:?} after the start"),
                "mend what timed out before it, and run doctor again",
            ));
        }
        result
    }

    pub fn finish(self) -> Findings {
        let mut sections = self.sections.into_inner();
        sections.sort_by_key(|(part, _)| *part);
        Findings { findings: sections.iter().flat_map(|(_, notes)| notes.0.take()).collect() }
    }
}

impl Notes {
    pub fn add(&self, finding: Finding) {
        self.0.borrow_mut().push(finding);
    }

    pub fn extend(&self, findings: impl IntoIterator<Item = Finding>) {
        findings.into_iter().for_each(|finding| self.add(finding));
    }
}

impl Findings {
    pub fn count(&self, severity: Severity) -> usize {
        self.findings.iter().filter(|finding| finding.severity == severity).count()
    }

    /// One line for each finding and one for its fix, with ANSI styles.
    pub fn styled(&self) -> String {
        let (bold, dim) = (Style::new().bold(), Style::new().dimmed());
        let width = self.findings.iter().map(|it| it.id.id().len()).max().unwrap_or(0);
        let mut text = String::new();
        for Finding { id, severity, message, fix } in &self.findings {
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
        let counted = |severity, noun| match self.count(severity) {
            0 => format!("no {noun}s"),
            1 => format!("1 {noun}"),
            count => format!("{count} {noun}s"),
        };
        let [errors, warnings] =
            [counted(Severity::Error, "error"), counted(Severity::Warning, "warning")];
        format!("{text}\n{bold}{errors}, {warnings}{bold:#}\n")
    }
}
