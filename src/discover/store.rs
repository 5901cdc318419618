//! Everything that is known, and when it may be forgotten.
//!
//! This is a state machine: [`FactStore::on`] takes an event and the time, and says what has to
//! follow. Nothing here does I/O or reads a clock.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use tokio::time::Instant;

use super::kube::{self, ApiAccess, Kind, MAX_SIZE, Update, size_of_object};
use super::learned::Learned;
use super::scan::{Published, Scan};
use super::state::State;
use super::status::{Health, SourceStatus};
use super::{cni, guess, name_server, trust};
use crate::node::facts::{Fact, Facts, Knowledge};
use crate::node::files::Problem;
use crate::node::reading::Reading;
use crate::route::{Provenance, is_private};
use crate::target::{Host, Name, Target};

/// How long a rule outlasts the file that gave it. An installer or an editor removes a file before
/// it writes it.
const GRACE: Duration = Duration::from_secs(3);

// The sources that are neither a distribution nor a kind of API object.
const HOST: &str = "host";
const INTERFACES: &str = "interfaces";
const KUBECONFIG: &str = "kubeconfig";
const PUBLISHER: &str = "firsthop discover";

pub enum Event {
    Interfaces(io::Result<Facts>),
    /// A file has changed, and a scan will follow.
    FilesTouched,
    Scanned(Box<Scan>),
    Api(Update),
    /// A reload names another kubeconfig, so the present credentials no longer count.
    KubeconfigSettingChanged,
}

/// What an event calls for.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Effects {
    /// Whether [`FactStore::learn`] may give something new.
    pub rebuild: bool,
    /// The sources whose stored facts have changed.
    pub changed: Vec<&'static str>,
}

#[derive(Default)]
pub struct FactStore {
    /// What outlives a restart.
    stored: Knowledge,
    /// What is read afresh at every start.
    fresh: Knowledge,
    users_servers: HashMap<Target, Provenance>,
    health: BTreeMap<&'static str, Health>,
    /// When a scan may drop the facts that the files no longer give.
    forget_at: Option<Instant>,
    access: Option<ApiAccess>,
    /// Whether this process has or awaits credentials that may list Nodes.
    expects_nodes: bool,
    /// The size of each kind that these credentials have listed, as [`MAX_SIZE`] counts it.
    sizes: BTreeMap<Kind, usize>,
    published: Option<Published>,
    /// Whether the publisher has let go of its file, so that its word may be out of date.
    is_abandoned: bool,
    /// Those of the event that is being handled.
    effects: Effects,
}

impl FactStore {
    /// The first scan replaces what is `stored` of the files at once.
    pub fn new(stored: Knowledge, now: Instant) -> Self {
        Self { stored, forget_at: Some(now), ..Self::default() }
    }

    pub fn on(&mut self, event: Event, now: Instant) -> Effects {
        let flags = |it: &Self| (it.follows_nodes(), it.first_list_pending(), it.api_server());
        let before = flags(self);
        match event {
            Event::Interfaces(Ok(facts)) => self.refresh(INTERFACES, facts),
            Event::Interfaces(Err(error)) => {
                self.fail(INTERFACES, format!("cannot list this host's addresses: {error}"));
            }
            // What has gone just now gets its whole grace too.
            Event::FilesTouched => self.forget_at = None,
            Event::Scanned(scan) => self.on_scan(*scan, now),
            Event::Api(update) => self.on_update(update),
            Event::KubeconfigSettingChanged => self.change_api(None),
        }
        self.effects.rebuild |= flags(self) != before;
        mem::take(&mut self.effects)
    }

    /// When another scan is due, because facts are waiting out their grace.
    pub fn forget_at(&self) -> Option<Instant> {
        self.forget_at
    }

    /// The credentials with which to follow the API.
    pub fn access(&self) -> Option<&ApiAccess> {
        self.access.as_ref()
    }

    /// Whether there are Nodes to follow, and nobody has the means yet.
    pub fn awaits_credentials(&self) -> bool {
        let nodes = Kind::Nodes.source();
        !self.health.contains_key(nodes)
            && (self.expects_nodes || self.stored.contains_key(nodes))
            && !self.published_state().is_some_and(|it| it.follows_nodes)
    }

    pub fn published_hash(&self) -> Option<u64> {
        self.published.as_ref().map(|published| published.hash)
    }

    /// The rules, and a warning for each fact that is refused.
    pub fn learn(&self, before: &Learned) -> (Learned, Vec<String>) {
        let own = self.fresh.values().chain(self.stored.values()).flat_map(|facts| &facts.0);
        let published = self.published.iter().flat_map(|it| it.state.sources.iter());
        let published = published.flat_map(|(source, facts)| {
            let own = self.stored.get(source);
            facts.0.iter().filter(move |(from, _)| !own.is_some_and(|it| it.0.contains_key(*from)))
        });
        let known = own.chain(published);
        let guesses = guess::surviving(known.clone());
        let is_route = |from: &Provenance| matches!(from, Provenance::Route(_));
        let routes = known.clone().filter(|(from, _)| is_route(from));
        let known = known.filter(|(from, _)| !from.is_provisional() && !is_route(from));
        let mut known = known.chain(&guesses.0);
        let (mut learned, mut warnings) = trust::judge(known.clone(), before);
        warnings.extend(cni::learn(&mut learned, routes));
        learned.dns = name_server::find(known.clone()).map(Arc::new);
        learned.has_service_network =
            known.any(|(_, facts)| facts.iter().any(|it| matches!(it, Fact::Services(_))));
        learned.follows_nodes = self.follows_nodes();
        learned.api_server = self.api_server();
        learned.users_servers = self.users_servers.clone();
        learned.first_list_pending = self.first_list_pending();
        (learned, warnings)
    }

    /// What to keep for the next start.
    pub fn state(&self) -> State<'_> {
        State::new(&self.stored, self.follows_nodes(), Vec::new())
    }

    /// What `firsthop discover` tells the daemon, which reads the host for itself.
    pub fn publication(&self, status: &[SourceStatus]) -> State<'_> {
        let status = status.iter().filter(|it| ![HOST, INTERFACES].contains(&&*it.source));
        let mut state = State::new(&self.stored, self.follows_nodes(), status.cloned().collect());
        state.api_server = self.api_server().map(|name| name.to_string());
        state.first_list_pending = self.first_list_pending();
        state.locked = true;
        state
    }

    pub fn status(&self) -> Vec<SourceStatus> {
        let (nodes, unfollowed) = (Kind::Nodes.source(), self.awaits_credentials());
        let waiting = Health::Down("no credentials for the API yet".into());
        let own = self.health.iter().chain(unfollowed.then_some((&nodes, &waiting)));
        let mut all: Vec<_> = own.map(|(source, health)| self.describe(source, health)).collect();
        if let Some(Published { path, state, .. }) = &self.published {
            for mut status in state.status.iter().cloned() {
                status.source += &format!(" ({PUBLISHER})");
                if self.is_abandoned && status.in_step {
                    status.abandon("`firsthop discover` has stopped, or cannot write");
                }
                all.push(status);
            }
            if !self.health.contains_key(PUBLISHER) {
                let detail = path.display().to_string();
                all.push(SourceStatus { source: PUBLISHER.into(), in_step: true, detail });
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

    fn on_scan(&mut self, scan: Scan, now: Instant) {
        self.refresh(HOST, scan.host);
        self.effects.rebuild |= self.users_servers != scan.users_servers;
        self.users_servers = scan.users_servers;
        self.note_published(scan.published, scan.is_published_locked);
        let may_forget = self.forget_at.take_if(|at| *at <= now).is_some();
        for (source, reading) in scan.readings {
            if self.note_reading(source, reading, may_forget) {
                self.forget_at.get_or_insert(now + GRACE);
            }
        }
        self.note_access(scan.access, &scan.access_problems);
        self.expects_nodes = scan.expects_nodes || self.access().is_some_and(|it| it.lists_nodes);
    }

    fn on_update(&mut self, update: Update) {
        match update {
            Update::Server(facts) => self.store(KUBECONFIG, facts),
            Update::Listed(kind, facts) => {
                self.sizes.insert(kind, facts.0.values().map(|it| size_of_object(it)).sum());
                self.store(kind.source(), facts);
            }
            Update::Withheld(kind) => {
                let facts = self.stored.get(kind.source()).map(guess::unconfirmed);
                self.store(kind.source(), facts.unwrap_or_default());
            }
            Update::Changed(kind, object, facts) => self.note_object(kind, object, facts),
            Update::Health(kind, health) => _ = self.health.insert(kind.source(), health),
        }
    }

    fn note_published(&mut self, published: Result<Option<Published>, Problem>, is_locked: bool) {
        self.health.remove(PUBLISHER);
        match published {
            Ok(Some(new)) => (self.published, self.effects.rebuild) = (Some(new), true),
            Ok(None) => {}
            Err(problem) => self.fail(PUBLISHER, format!("{problem}; keeping what it last said")),
        }
        let abandoned = self.published.as_ref().filter(|it| it.state.locked && !is_locked);
        self.is_abandoned = abandoned.is_some();
        if let Some(Published { path, .. }) = abandoned {
            let path = path.display();
            let why = format!("has stopped, or cannot write {path}; keeping what it last said");
            self.health.entry(PUBLISHER).or_insert(Health::Faulty(why));
        }
    }

    /// New facts count at once, but old ones go only if it `may_forget` and every file was read.
    /// Says whether forgetting would change anything.
    fn note_reading(&mut self, source: &'static str, reading: Reading, may_forget: bool) -> bool {
        let Reading { facts, defaults: mut whole, problems, .. } = reading;
        // Half a reading would bring in defaults that the unreadable files may override.
        if self.published.is_some() && problems.iter().any(|problem| problem.denied) {
            self.drop_source(source);
            return false;
        }
        whole.merge(facts.clone());
        let kept = match self.stored.get(source) {
            Some(old) if !may_forget || !problems.is_empty() => {
                let mut both = old.clone();
                both.merge(facts);
                both
            }
            _ => whole.clone(),
        };
        let has_leftovers = problems.is_empty() && kept != whole;
        self.note_problems(source, &problems, !kept.is_empty());
        self.store(source, kept);
        has_leftovers
    }

    fn note_access(&mut self, found: Option<ApiAccess>, problems: &[Problem]) {
        match (found, &mut self.access) {
            // Credentials that vanish, or are caught half written, may well still be good.
            (None, _) => {}
            (Some(new), Some(old)) if old.continues(&new) => {
                if new.is_usable() || !old.is_usable() {
                    *old = new;
                }
            }
            (Some(new), _) => {
                if new.is_usable() || !problems.iter().any(|problem| problem.denied) {
                    self.change_api(Some(new));
                }
            }
        }
        let has_access = self.access.is_some();
        for source in Kind::ALL.iter().map(|kind| kind.source()) {
            // Otherwise what this process learned while it had the rights would stay for ever.
            if !has_access
                && self.published_state().is_some_and(|it| it.sources.contains_key(source))
            {
                self.drop_source(source);
            }
        }
        let excused = |it: &&Problem| it.denied && (has_access || self.published.is_some());
        let problems: Vec<_> = problems.iter().filter(|it| !excused(it)).cloned().collect();
        self.note_problems(KUBECONFIG, &problems, has_access);
    }

    /// Starts the account of the API's health anew. Its facts stay until a list replaces them.
    fn change_api(&mut self, access: Option<ApiAccess>) {
        self.sizes.clear();
        Kind::ALL.iter().for_each(|kind| _ = self.health.remove(kind.source()));
        if let Some(ApiAccess { kubeconfig, kinds, .. }) = &access {
            self.health.extend(kinds.iter().map(|kind| (kind.source(), Health::Waiting)));
            let was_private = |host| {
                let mut known = self.stored.get(KUBECONFIG).into_iter().flat_map(Facts::iter);
                known.any(|fact| matches!(fact, Fact::Host(known) if known == host))
            };
            // A name keeps its last verdict until DNS has answered.
            let goes_direct = match &kubeconfig.server.target.host {
                Host::Ip(address) => is_private(address),
                name => was_private(name),
            };
            self.store(KUBECONFIG, kube::server_facts(kubeconfig, goes_direct));
        }
        self.access = access;
    }

    /// A deleted object has no facts.
    fn note_object(&mut self, kind: Kind, object: Provenance, facts: Vec<Fact>) {
        let known = &mut self.stored.entry(kind.source().into()).or_default().0;
        let old = known.get(&object).map_or(&[][..], Vec::as_slice);
        if old == facts {
            return;
        }
        let size = self.sizes.entry(kind).or_default();
        let new_size = (*size + size_of_object(&facts)).saturating_sub(size_of_object(old));
        if new_size > MAX_SIZE {
            return self.fail(kind.source(), kube::too_large());
        }
        *size = new_size;
        _ = if facts.is_empty() { known.remove(&object) } else { known.insert(object, facts) };
        self.note_change(kind.source());
    }

    fn note_problems(&mut self, source: &'static str, problems: &[Problem], is_present: bool) {
        let listed = problems.iter().map(Problem::to_string).collect::<Vec<_>>().join("; ");
        if problems.iter().any(|problem| problem.denied) {
            self.fail(source, format!("{listed}; run `firsthop discover` as root beside this"));
        } else if !problems.is_empty() {
            self.fail(source, format!("{listed}; keeping the last good rules"));
        } else if is_present {
            self.health.insert(source, Health::InStep);
        } else {
            self.health.remove(source);
        }
    }

    fn published_state(&self) -> Option<&State<'static>> {
        self.published.as_ref().map(|published| &published.state)
    }

    fn follows_nodes(&self) -> bool {
        self.expects_nodes || self.published_state().is_some_and(|it| it.follows_nodes)
    }

    fn api_server(&self) -> Option<Name> {
        match self.access() {
            Some(access) => access.server_name().cloned(),
            None => self.published_state()?.api_server.as_ref()?.parse().ok(),
        }
    }

    fn first_list_pending(&self) -> bool {
        let is_pending = |kind: &Kind| {
            self.health.get(kind.source()) == Some(&Health::Waiting)
                && !self.sizes.contains_key(kind)
        };
        (self.access().is_some_and(ApiAccess::is_usable) && Kind::ALL.iter().any(is_pending))
            || self.published_state().is_some_and(|it| it.first_list_pending && !self.is_abandoned)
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

    fn fail(&mut self, source: &'static str, why: String) {
        self.health.insert(source, Health::Faulty(why));
    }

    fn drop_source(&mut self, source: &'static str) {
        self.health.remove(source);
        self.store(source, Facts::default());
    }

    fn refresh(&mut self, source: &'static str, facts: Facts) {
        self.health.insert(source, Health::InStep);
        self.effects.rebuild |= replace(&mut self.fresh, source, facts);
    }

    fn store(&mut self, source: &'static str, facts: Facts) {
        if replace(&mut self.stored, source, facts) {
            self.note_change(source);
        }
    }

    fn note_change(&mut self, source: &'static str) {
        self.effects.rebuild = true;
        self.effects.changed.push(source);
    }
}

/// Says whether that made a difference.
fn replace(knowledge: &mut Knowledge, source: &str, facts: Facts) -> bool {
    let changed = knowledge.remove(source).unwrap_or_default() != facts;
    knowledge.extend((!facts.is_empty()).then(|| (source.to_owned(), facts)));
    changed
}
