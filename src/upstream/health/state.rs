//! When an upstream counts as down, as a pure state machine.
//!
//! A proxy that cannot be reached is down. One that fails a request after it was reached may only
//! be passing on its target's fault, so a probe decides. One that answers the probe but no client,
//! as when its login helper is stuck, has stalled; only requests like the clients' own can show
//! that, or show that it is over.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::config::Traffic;
use crate::failure::{Cause, Failure, Phase};
use crate::target::Target;

/// How many hosts must time out, with no success between them, for a stall.
const STALLED_HOSTS: usize = 3;

#[derive(Default)]
pub struct Health {
    pub state: State,
    /// Why the upstream was last marked down.
    pub fault: Option<Failure>,
    /// Counts the outages, so that each has a prober of its own.
    outage: u64,
    /// The first hosts that timed out since the last success.
    late: VecDeque<ProbeTarget>,
    /// The last target that went elsewhere in a stall, in case all of `late` are dead themselves.
    diverted: Option<ProbeTarget>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    #[default]
    Up,
    /// Up, but requests have timed out since then, and none has been served.
    Doubted(Instant),
    Down,
    /// Down, though it answers the probe.
    Stalled,
}

/// What a client has asked for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProbeTarget {
    pub target: Target,
    pub traffic: Traffic,
}

pub enum Event<'a> {
    /// It served a request, or passed a probe.
    Served,
    /// A request failed on the way to it, or by its answer.
    Failed(&'a Failure),
    /// It did not answer the probe that followed this failure.
    ProbeFailed(&'a Failure),
    /// A request for this target timed out after this long, though the probe was answered.
    TimedOut(&'a ProbeTarget, Duration),
    StallConfirmed(&'a Failure),
    /// A request would have come here, were the upstream not down.
    PassedOver(ProbeTarget),
    /// It is time for the next probe of this outage.
    ProbeDue(u64),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    Nothing,
    Probe,
    /// Ask as a client would, to tell a stall from long polls.
    ConfirmStall,
    /// Ask as a client would. Any answer for `late` ends the stall, and so does serving `diverted`.
    ProbeTargets {
        late: Option<ProbeTarget>,
        diverted: Option<ProbeTarget>,
    },
    /// This outage has begun.
    WentDown(u64),
    CameUp,
}

impl Health {
    pub fn on(&mut self, event: Event<'_>, now: Instant) -> Action {
        match (event, self.state) {
            (Event::Served, _) => {
                let action = if self.is_down() { Action::CameUp } else { Action::Nothing };
                self.state = State::Up;
                action
            }
            (Event::Failed(failure), State::Stalled) if is_late(failure) => Action::Nothing,
            (Event::Failed(failure), _) if self.is_to_blame(failure) => {
                self.mark(State::Down, failure)
            }
            (Event::Failed(failure), _) if failure.is_ambiguous() => Action::Probe,
            (Event::ProbeFailed(failure), _) => self.mark(State::Down, failure),
            (Event::TimedOut(asked, _), State::Up) => {
                self.state = State::Doubted(now);
                (self.late, self.diverted) = ([asked.clone()].into(), None);
                Action::Nothing
            }
            (Event::TimedOut(asked, limit), State::Doubted(since)) => {
                let is_new = self.late.iter().all(|it| it.target.host != asked.target.host);
                if is_new && self.late.len() < STALLED_HOSTS {
                    self.late.push_back(asked.clone());
                }
                // Requests that time out together may have had any number of successes beside them.
                match self.late.len() == STALLED_HOSTS && now >= since + limit {
                    true => Action::ConfirmStall,
                    false => Action::Nothing,
                }
            }
            (Event::StallConfirmed(failure), State::Doubted(_)) => {
                self.mark(State::Stalled, failure)
            }
            (Event::PassedOver(asked), State::Stalled) => {
                self.diverted = Some(asked);
                Action::Nothing
            }
            (Event::ProbeDue(outage), State::Down) if outage == self.outage => Action::Probe,
            (Event::ProbeDue(outage), State::Stalled) if outage == self.outage => {
                self.late.rotate_left(self.late.len().min(1));
                let (late, diverted) = (self.late.front().cloned(), self.diverted.take());
                Action::ProbeTargets { late, diverted }
            }
            _ => Action::Nothing,
        }
    }

    pub fn is_down(&self) -> bool {
        matches!(self.state, State::Down | State::Stalled)
    }

    /// The fault, if the upstream is down in a way that makes a request and a probe wait.
    pub fn silence(&self) -> Option<Failure> {
        let is_slow = |it: &&Failure| matches!(it.cause, Cause::Timeout | Cause::HostUnreachable);
        self.fault.as_ref().filter(|it| self.state == State::Down && is_slow(it)).cloned()
    }

    /// Whether `failure`, which names this upstream, is its own, and not its verdict on one target.
    pub fn is_to_blame(&self, failure: &Failure) -> bool {
        failure.phase != Phase::Answer
            || failure.cause == Cause::WrongScheme
            || (failure.is_ambiguous() && self.is_down())
    }

    fn mark(&mut self, state: State, failure: &Failure) -> Action {
        let was_up = !self.is_down();
        self.state = state;
        if was_up || self.fault.as_ref().is_none_or(|last| last.cause != failure.cause) {
            self.fault = Some(failure.clone());
        }
        self.outage += u64::from(was_up);
        if was_up { Action::WentDown(self.outage) } else { Action::Nothing }
    }
}

/// Whether the upstream took the request, and said nothing in time.
pub fn is_late(failure: &Failure) -> bool {
    failure.phase == Phase::Answer && failure.cause == Cause::Timeout
}

#[cfg(test)]
mod tests {
    use http::StatusCode;

    use super::*;
    use crate::failure::Hop;

    const LIMIT: Duration = Duration::from_secs(20);

    fn site(host: &str) -> ProbeTarget {
        ProbeTarget { target: Target::parse(host, Some(443)).unwrap(), traffic: Traffic::Tunnels }
    }

    /// Plays steps, and gives the last action and whether the upstream is then down.
    fn play(script: &str) -> (Action, bool) {
        let failure =
            |phase, cause| Failure::new(Hop::Upstream(site("p").target), phase, cause, "");
        let (refused, late) =
            (failure(Phase::Dial, Cause::Refused), failure(Phase::Answer, Cause::Timeout));
        let denied = failure(Phase::Answer, Cause::Denied(StatusCode::FORBIDDEN));
        let (mut health, mut now, mut action) =
            (Health::default(), Instant::now(), Action::Nothing);
        for step in script.split(", ") {
            let (verb, object) = step.split_once(' ').unwrap_or((step, "x"));
            let event = match verb {
                "later" => {
                    now += LIMIT;
                    continue;
                }
                "served" => Event::Served,
                "refused" => Event::Failed(&refused),
                "denied" => Event::Failed(&denied),
                "silent" => Event::Failed(&late),
                "unanswered" => Event::ProbeFailed(&late),
                "late" => Event::TimedOut(&site(object), LIMIT),
                "confirmed" => Event::StallConfirmed(&late),
                "passed" => Event::PassedOver(site(object)),
                "due" => Event::ProbeDue(object.parse().unwrap()),
                other => panic!("{other}"),
            };
            action = health.on(event, now);
        }
        (action, health.is_down())
    }

    #[test]
    fn last_event_gives_the_action_and_the_state() {
        use Action::*;
        let stall = "late a, late b, later, late c, confirmed";
        let targets = |diverted| ProbeTargets { late: Some(site("b")), diverted };
        for (script, action, is_down) in [
            ("denied", Nothing, false),
            ("refused", WentDown(1), true),
            ("refused, refused", Nothing, true),
            ("refused, due 1", Probe, true),
            ("refused, served", CameUp, false),
            ("refused, served, due 1", Nothing, false),
            ("refused, served, refused, due 1", Nothing, true),
            ("silent", Probe, false),
            ("silent, unanswered", WentDown(1), true),
            ("late a, late b, later, late c", ConfirmStall, false),
            ("late a, late b, late c", Nothing, false),
            ("late a, late a, later, late a", Nothing, false),
            ("late a, late b, served, later, late c", Nothing, false),
            ("late a, late b, later, late c, served, confirmed", Nothing, false),
            (stall, WentDown(1), true),
            (&format!("{stall}, silent, due 1"), targets(None), true),
            (&format!("{stall}, passed d, due 1"), targets(Some(site("d"))), true),
            (&format!("{stall}, refused, due 1"), Probe, true),
            (&format!("{stall}, served"), CameUp, false),
        ] {
            assert_eq!(play(script), (action, is_down), "{script}");
        }
    }
}
