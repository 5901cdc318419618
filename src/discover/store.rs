//! Everything that is known, and when it may be forgotten. Nothing here does I/O.

use std::collections::BTreeMap;
use std::mem;

use super::kube::{Health, Kind, Update};
use super::scan::Published;
use super::{Learned, SourceStatus, guess, trust};
use crate::node::facts::{Fact, Facts, Knowledge};
use crate::node::files::Problem;
use crate::node::reading::Reading;
use crate::target::Name;

const HOST: &str = "host";
const INTERFACES: &str = "interfaces";
const KUBECONFIG: &str = "kubeconfig";
const PUBLISHED: &str = "firsthop discover";

#[derive(Default)]
pub struct FactStore {
    /// What outlives a restart.
    stored: Knowledge,
    /// What is read afresh at every start.
    fresh: Knowledge,
    published: Option<Published>,
    health: BTreeMap<&'static str, Health>,
    expects_nodes: bool,
    api_server: Option<Name>,
    /// The kinds whose first list has neither come nor failed.
    unlisted: Vec<Kind>,
    /// Whether [`Self::learn`] may give something new.
    pub rules_changed: bool,
    /// Whether `stored` has changed since the engine last cleared this.
    pub stored_changed: bool,
}

impl FactStore {
    pub fn new(stored: Knowledge) -> Self {
        Self { stored, rules_changed: true, ..Self::default() }
    }

    pub fn stored(&self) -> &Knowledge {
        &self.stored
    }

    /// The daemon reads the others for itself.
    pub fn is_published(source: &str) -> bool {
        ![HOST, INTERFACES].contains(&source)
    }

    pub fn published_hash(&self) -> Option<u64> {
        self.published.as_ref().map(|published| published.hash)
    }

    pub fn follows_nodes(&self) -> bool {
        self.expects_nodes || self.published.as_ref().is_some_and(|it| it.state.follows_nodes)
    }

    pub fn note_interfaces(&mut self, facts: std::io::Result<Facts>) {
        match facts {
            Ok(facts) => self.refresh(INTERFACES, facts),
            Err(error) => {
                self.fail(INTERFACES, format!("cannot list this host's addresses: {error}"))
            }
        }
    }

    pub fn note_host(&mut self, facts: Facts) {
        self.refresh(HOST, facts);
    }

    pub fn note_published(&mut self, published: Result<Option<Published>, Problem>) {
        self.health.remove(PUBLISHED);
        match published {
            Ok(Some(new)) => (self.published, self.rules_changed) = (Some(new), true),
            Ok(None) => {}
            Err(problem) => self.fail(PUBLISHED, format!("{problem}; keeping what it last said")),
        }
    }

    /// New facts count at once, but old ones go only with `forget`: an installer or an editor
    /// removes a file before it writes it. Says whether forgetting would change anything.
    pub fn note_reading(&mut self, source: &'static str, reading: Reading, forget: bool) -> bool {
        let Reading { facts, defaults: mut whole, problems, .. } = reading;
        if self.is_left_to_publisher(&problems) {
            self.drop_source(source);
            return false;
        }
        whole.merge(facts.clone());
        let settled = match self.stored.get(source) {
            Some(old) if !forget || !problems.is_empty() => {
                let mut both = old.clone();
                both.merge(facts);
                both
            }
            _ => whole.clone(),
        };
        let unsettled = problems.is_empty() && settled != whole;
        self.note_problems(source, &problems, !settled.is_empty());
        self.store(source, settled);
        unsettled
    }

    /// `usable` is whether this process has credentials of its own.
    pub fn note_access(&mut self, problems: &[Problem], usable: bool, expects_nodes: bool) {
        self.rules_changed |= mem::replace(&mut self.expects_nodes, expects_nodes) != expects_nodes;
        for source in Kind::ALL.iter().map(|kind| kind.source()) {
            // Or what this process learned when it had the rights would stay for ever.
            if !usable
                && self.published.as_ref().is_some_and(|it| it.state.sources.contains_key(source))
            {
                self.drop_source(source);
            }
        }
        let excused = |problem: &&Problem| problem.denied && (usable || self.published.is_some());
        let problems: Vec<_> = problems.iter().filter(|it| !excused(it)).cloned().collect();
        self.note_problems(KUBECONFIG, &problems, usable);
    }

    /// The API server, if it is known to go direct.
    pub fn server(&self) -> Option<&Fact> {
        self.stored.get(KUBECONFIG)?.iter().next()
    }

    pub fn apply(&mut self, update: Update) {
        if let Update::Listed(kind, _) | Update::Health(kind, _) = &update
            && self.unlisted.contains(kind)
        {
            self.unlisted.retain(|other| other != kind);
            self.note_change(kind.source());
        }
        match update {
            Update::Server(facts) => self.store(KUBECONFIG, facts),
            Update::Listed(kind, facts) => self.store(kind.source(), facts),
            Update::Withheld(kind) => {
                let facts = self.stored.get(kind.source()).map(guess::unconfirmed);
                self.store(kind.source(), facts.unwrap_or_default());
            }
            Update::Health(kind, health) => _ = self.health.insert(kind.source(), health),
            Update::Changed(kind, origin, facts) => {
                let known = &mut self.stored.entry(kind.source().into()).or_default().0;
                if known.get(&origin).map_or(&[][..], Vec::as_slice) != facts {
                    _ = if facts.is_empty() {
                        known.remove(&origin)
                    } else {
                        known.insert(origin, facts)
                    };
                    self.note_change(kind.source());
                }
            }
        }
    }

    /// Starts the account of the API's health anew, for a client that follows `kinds`.
    pub fn await_api(&mut self, kinds: &[Kind], server: Option<Name>) {
        (self.unlisted, self.api_server) = (kinds.to_vec(), server);
        self.note_change(KUBECONFIG);
        self.health.retain(|source, _| Kind::ALL.iter().all(|kind| kind.source() != *source));
        self.health.extend(kinds.iter().map(|kind| (kind.source(), Health::Waiting)));
    }

    /// The rules, and a warning for each fact that is refused.
    pub fn learn(&self, before: &Learned) -> (Learned, Vec<String>) {
        let own = self.fresh.values().chain(self.stored.values()).flat_map(|facts| &facts.0);
        let published = self.published.iter().flat_map(|it| it.state.sources.iter());
        let published = published.flat_map(|(source, facts)| {
            let own = self.stored.get(source);
            facts
                .0
                .iter()
                .filter(move |(origin, _)| !own.is_some_and(|it| it.0.contains_key(*origin)))
        });
        let known = own.chain(published);
        let guesses = guess::surviving(known.clone());
        let known = known.filter(|(origin, _)| !origin.is_provisional());
        let (learned, warnings) = trust::judge(known.chain(&guesses.0), before);
        let published = self.published.as_ref().map(|it| &it.state);
        let learned = Learned {
            follows_nodes: self.follows_nodes(),
            api_server: self
                .api_server
                .clone()
                .or_else(|| published?.api_server.as_ref()?.parse().ok()),
            first_list_pending: !self.unlisted.is_empty()
                || published.is_some_and(|it| it.first_list_pending),
            ..learned
        };
        (learned, warnings)
    }

    /// Whether there are Nodes to follow, and nobody has the means yet.
    pub fn awaits_credentials(&self) -> bool {
        let nodes = Kind::Nodes.source();
        !self.health.contains_key(nodes)
            && (self.expects_nodes || self.stored.contains_key(nodes))
            && !self.published.as_ref().is_some_and(|it| it.state.follows_nodes)
    }

    pub fn status(&self) -> Vec<SourceStatus> {
        let (nodes, unfollowed) = (Kind::Nodes.source(), self.awaits_credentials());
        let waiting = Health::Down("no credentials for the API yet".into());
        let own = self.health.iter().chain(unfollowed.then_some((&nodes, &waiting)));
        let mut all: Vec<_> = own.map(|(source, health)| self.describe(source, health)).collect();
        if let Some(Published { path, state, .. }) = &self.published {
            all.extend(state.status.iter().map(|status| SourceStatus {
                source: format!("{} ({PUBLISHED})", status.source),
                ..status.clone()
            }));
            if !self.health.contains_key(PUBLISHED) {
                let detail = path.display().to_string();
                all.push(SourceStatus { source: PUBLISHED.into(), in_step: true, detail });
            }
        }
        all
    }

    /// What is wrong now. When the API is down, its Nodes speak for its other resources.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.health.iter().filter_map(|(source, health)| match health {
            Health::Down(_) if *source != Kind::Nodes.source() => None,
            Health::Down(why) | Health::Faulty(why) => Some(format!("discovery: {source}: {why}")),
            _ => None,
        })
    }

    fn describe(&self, source: &str, health: &Health) -> SourceStatus {
        let facts = self.stored.get(source).or_else(|| self.fresh.get(source));
        let count = facts.map_or(0, |facts| facts.0.len());
        let (in_step, detail) = match health {
            Health::InStep if source == KUBECONFIG => (true, "credentials found".into()),
            Health::InStep => (true, format!("{count} known")),
            Health::Unavailable(why) => (true, why.clone()),
            Health::Waiting => (false, "waiting for the API's first answer".into()),
            Health::Down(why) | Health::Faulty(why) => (false, why.clone()),
        };
        SourceStatus { source: source.into(), in_step, detail }
    }

    /// Half a reading would bring in defaults that the unreadable files may override.
    fn is_left_to_publisher(&self, problems: &[Problem]) -> bool {
        self.published.is_some() && problems.iter().any(|problem| problem.denied)
    }

    fn note_problems(&mut self, source: &'static str, problems: &[Problem], present: bool) {
        let listed = problems.iter().map(Problem::to_string).collect::<Vec<_>>().join("; ");
        if problems.iter().any(|problem| problem.denied) {
            self.fail(source, format!("{listed}; run `firsthop discover` as root beside this"));
        } else if !problems.is_empty() {
            self.fail(source, format!("{listed}; keeping the last good rules"));
        } else if present {
            self.health.insert(source, Health::InStep);
        } else {
            self.health.remove(source);
        }
    }

    fn fail(&mut self, source: &'static str, why: String) {
        self.health.insert(source, Health::Faulty(why));
    }

    fn drop_source(&mut self, source: &'static str) {
        self.health.remove(source);
        self.store(source, Facts::default());
    }

    fn refresh(&mut self, source: &'static str, facts: Facts) {
        self.health.insert(source, Health::InStep);
        self.rules_changed |= replace(&mut self.fresh, source, facts);
    }

    fn store(&mut self, source: &str, facts: Facts) {
        if replace(&mut self.stored, source, facts) {
            self.note_change(source);
        }
    }

    fn note_change(&mut self, source: &str) {
        tracing::debug!("discovery: {source} changed");
        (self.rules_changed, self.stored_changed) = (true, true);
    }
}

/// Says whether that made a difference.
fn replace(knowledge: &mut Knowledge, source: &str, facts: Facts) -> bool {
    let changed = knowledge.remove(source).unwrap_or_default() != facts;
    knowledge.extend((!facts.is_empty()).then(|| (source.to_owned(), facts)));
    changed
}
