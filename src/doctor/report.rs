//! Runs checks side by side within one deadline, and gives their findings in a fixed order.

use std::cell::RefCell;
use std::fmt::Display;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::finding::{Check, Finding, Severity};
use crate::text::printable;

/// This leaves room for starting and printing within the 15 s that the manual promises.
const TIMEOUT: Duration = Duration::from_secs(13);
/// The limit for any one step, such as a lookup or a handshake. It lets a step hang in each of the
/// two rounds, and still leaves time to report on it.
pub const STEP_TIMEOUT: Duration = Duration::from_secs(4);

/// Findings are given in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Upstreams,
    Services,
    Cluster,
    Daemon,
    Targets,
    Images,
}

pub struct Report<'a> {
    announce: &'a dyn Fn(&str),
    deadline: Instant,
    sections: RefCell<Vec<(Topic, Section)>>,
}

/// The findings of one check. The report shares them, so that a check which hangs loses none of
/// those that it has made so far.
#[derive(Clone, Default)]
pub struct Section(Rc<RefCell<Vec<Finding>>>);

impl<'a> Report<'a> {
    pub fn begin(announce: &'a dyn Fn(&str)) -> Self {
        Self { announce, deadline: Instant::now() + TIMEOUT, sections: RefCell::default() }
    }

    /// Opens a section, for findings that take no waiting.
    pub fn section(&self, topic: Topic) -> Section {
        let section = Section::default();
        self.sections.borrow_mut().push((topic, section.clone()));
        section
    }

    /// Runs `work` with a section of its own, and gives its result unless the deadline came first.
    pub async fn examine<T>(
        &self,
        topic: Topic,
        subject: impl Display,
        work: impl AsyncFnOnce(&Section) -> T,
    ) -> Option<T> {
        (self.announce)(&printable(&subject));
        let section = self.section(topic);
        let result = timeout_at(self.deadline, work(&section)).await.ok();
        if result.is_none() {
            section.add(Check::Deadline.error(
                format_args!("the check of {subject} was cut short, {TIMEOUT:?} after the start"),
                "mend what timed out before it, and run doctor again",
            ));
        }
        result
    }

    pub fn has_error(&self, wanted: Topic) -> bool {
        let sections = self.sections.borrow();
        let mut sections = sections.iter().filter(|(topic, _)| *topic == wanted);
        sections.any(|(_, it)| it.0.borrow().iter().any(|it| it.severity == Severity::Error))
    }

    pub fn finish(self) -> Vec<Finding> {
        let mut sections = self.sections.into_inner();
        sections.sort_by_key(|(topic, _)| *topic);
        sections.iter().flat_map(|(_, section)| section.0.take()).collect()
    }
}

impl Section {
    pub fn add(&self, finding: Finding) {
        self.0.borrow_mut().push(finding);
    }

    pub fn extend(&self, findings: impl IntoIterator<Item = Finding>) {
        findings.into_iter().for_each(|finding| self.add(finding));
    }
}
