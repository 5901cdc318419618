//! Sleeps until a link, a file or the API has news; then updates the fact store and tells the daemon.

use std::collections::BTreeSet;
use std::future::pending;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use tokio::sync::{mpsc, watch};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::kube::{Access, Api, Route, Update};
use super::scan::{Scan, Scanner};
use super::state::{self, State};
use super::store::FactStore;
use super::{Connect, Learned, SourceStatus, host, published_file};
use crate::config::Config;
use crate::sys::inotify::{Trail, Watcher};
use crate::sys::interfaces::Changes;
use crate::sys::memory;
use crate::target::Host;

/// Lets a burst of changes arrive, so that it costs one new table.
const PAUSE: Duration = Duration::from_millis(50);
/// How long a rule outlasts the file that gave it.
const GRACE: Duration = Duration::from_secs(3);
/// For what the kernel does not announce, such as a new mount.
const SAFETY_POLL: Duration = Duration::from_mins(1);
/// How often to look where netlink or inotify is not to be had.
const BLIND_POLL: Duration = Duration::from_secs(3);
const SURVEY_LIMIT: Duration = Duration::from_secs(5);
const MANY_RULES: usize = 2000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Serve,
    Publish,
    Survey,
}

pub struct Engine {
    purpose: Purpose,
    scanner: Scanner,
    store: FactStore,
    trail: Trail,
    route: Route,
    access: Option<Access>,
    state_file: Option<PathBuf>,
    saving: JoinSet<io::Result<()>>,
    learned: watch::Sender<Arc<Learned>>,
    status: watch::Sender<Vec<SourceStatus>>,
    refusals: Vec<String>,
    unsaved: Option<String>,
    /// A warning is logged once, and again only after it has been mended.
    warned: BTreeSet<String>,
}

impl Engine {
    /// Takes a first look at everything but the API.
    pub fn new(config: &Config, connect: Connect, purpose: Purpose) -> Self {
        let (scanner, state_file) = places(config, purpose);
        let stored =
            state_file.as_ref().map(|path| state::recall(path, purpose != Purpose::Survey));
        let learned = watch::Sender::default();
        let mut engine = Self {
            purpose,
            scanner,
            store: FactStore::new(stored.unwrap_or_default()),
            trail: Trail::new(),
            route: Route::new(config, connect, learned.subscribe()),
            access: None,
            state_file,
            saving: JoinSet::new(),
            learned,
            status: watch::Sender::default(),
            refusals: Vec::new(),
            unsaved: None,
            warned: BTreeSet::new(),
        };
        engine.store.note_interfaces(host::interfaces());
        engine.note(engine.scanner.scan(None), true);
        engine.announce();
        engine
    }

    /// Counts from the next [`Self::follow`] on.
    pub fn reconfigure(&mut self, config: &Config, connect: Connect) {
        if self.scanner.kubeconfig != config.discovery.kubeconfig {
            self.access = None;
            self.store.await_api(&[], None);
        }
        (self.scanner, self.state_file) = places(config, self.purpose);
        self.route = Route::new(config, connect, self.learned.subscribe());
        self.store.stored_changed = true;
    }

    pub fn subscribe(&self) -> (watch::Receiver<Arc<Learned>>, watch::Receiver<Vec<SourceStatus>>) {
        (self.learned.subscribe(), self.status.subscribe())
    }

    pub async fn survey(mut self) -> (Learned, Vec<SourceStatus>) {
        if let Some(access) = self.access.clone() {
            let (sender, mut updates) = mpsc::channel(1);
            let _api = Api::list_once(access, &self.route, &sender);
            drop(sender);
            let gather = async {
                while let Some(update) = updates.recv().await {
                    self.store.apply(update);
                }
            };
            if timeout(SURVEY_LIMIT, gather).await.is_err() {
                tracing::warn!("discovery: the API did not answer in full within {SURVEY_LIMIT:?}");
            }
            self.announce();
        }
        let learned = self.store.learn(&self.learned.borrow()).0;
        (Learned { first_list_pending: false, ..learned }, self.store.status())
    }

    pub async fn follow<T>(&mut self, stop: impl Future<Output = T>) -> T {
        let mut stop = pin!(stop);
        let (mut links, mut files) = (or_poll(Changes::subscribe()), or_poll(Watcher::new()));
        let (sender, mut updates) = mpsc::channel(256);
        let mut api = None::<Api>;
        // The first look came before the subscriptions.
        let (mut look_at, mut forget_at) = (Instant::now(), None);
        self.watch_trail(&mut files);
        loop {
            if let Some(access) = &self.access
                && !api.as_ref().is_some_and(|api| api.renew(access))
            {
                drop(api.take());
                while updates.try_recv().is_ok() {}
                api = Some(Api::follow(access.clone(), &self.route, &sender));
            }
            let mut batch = Vec::new();
            tokio::select! {
                stopped = &mut stop => return stopped,
                _ = updates.recv_many(&mut batch, 256) => {
                    batch.into_iter().for_each(|update| self.store.apply(update));
                }
                news = or_never(links.as_ref().map(Changes::next)) => {
                    links = or_poll(news).and(links);
                    sleep(PAUSE).await;
                    self.store.note_interfaces(host::interfaces());
                }
                news = or_never(files.as_ref().map(Watcher::next)) => {
                    files = or_poll(news).and(files);
                    look_at = look_at.min(Instant::now() + PAUSE);
                    // What has gone just now gets its whole grace too.
                    forget_at = None;
                }
                () = sleep_until(forget_at.map_or(look_at, |at| look_at.min(at))) => {
                    let forget = forget_at.take_if(|at| *at <= Instant::now()).is_some();
                    let unsettled = self.look(forget).await;
                    forget_at = forget_at.or(unsettled.then(|| Instant::now() + GRACE));
                    look_at = Instant::now() + match self.watch_trail(&mut files) {
                        true => PAUSE,
                        // At boot they may be on a disk that is yet to be mounted.
                        false if self.store.awaits_credentials() => BLIND_POLL,
                        false if links.is_some() && files.is_some() => SAFETY_POLL,
                        false => BLIND_POLL,
                    };
                }
                Some(Ok(saved)) = self.saving.join_next() => {
                    self.unsaved = saved.err().map(|error| error.to_string());
                    self.release_memory();
                }
            }
            let rebuilt = self.announce();
            if self.store.stored_changed && self.saving.is_empty() {
                self.start_saving();
            }
            if rebuilt {
                sleep(PAUSE).await;
            }
        }
    }

    pub async fn save(&mut self) -> io::Result<()> {
        self.saving.join_next().await;
        self.start_saving();
        self.saving.join_next().await.unwrap_or(Ok(Ok(())))?
    }

    /// Leaves word in the published file that nobody keeps it up to date.
    pub async fn resign(&mut self) -> io::Result<()> {
        self.store.await_api(&[], self.learned.borrow().api_server.clone());
        let status = self.status.borrow().clone();
        self.announce();
        self.status.send_replace(status);
        self.status.send_modify(|sources| {
            for source in sources {
                (source.in_step, source.detail) = (false, "`firsthop discover` has stopped".into());
            }
        });
        self.save().await
    }

    async fn look(&mut self, forget: bool) -> bool {
        self.store.note_interfaces(host::interfaces());
        // A write that failed gets another try.
        self.store.stored_changed |= self.unsaved.is_some();
        let (scanner, seen) = (self.scanner.clone(), self.store.published_hash());
        spawn_blocking(move || scanner.scan(seen)).await.is_ok_and(|scan| self.note(scan, forget))
    }

    /// Says whether a later look with `forget` is called for.
    fn note(&mut self, scan: Scan, forget: bool) -> bool {
        self.trail = scan.trail;
        self.store.note_host(scan.host);
        self.store.note_published(scan.published);
        let mut unsettled = false;
        for (source, reading) in scan.readings {
            unsettled |= self.store.note_reading(source, reading, forget);
        }
        // Credentials that vanish, or are caught half written, may well still be good.
        let old = self.access.as_ref();
        let is_news = |new: &Access| match old {
            Some(old) if old.continues(new) => new.is_usable() || !old.is_usable(),
            _ => new.is_usable() || !scan.access_problems.iter().any(|problem| problem.denied),
        };
        if let Some(access) = scan.access.filter(is_news) {
            if !old.is_some_and(|old| old.continues(&access)) {
                let server = self.route.server_facts_now(&access.kubeconfig, self.store.server());
                self.store.apply(Update::Server(server));
                let server = &access.kubeconfig.server;
                let name = match &server.target.host {
                    Host::Name(name) if !server.proxied => Some(name.clone()),
                    _ => None,
                };
                self.store.await_api(access.kinds, name);
            }
            self.access = Some(access);
        }
        let lists_nodes = self.access.as_ref().is_some_and(|access| access.lists_nodes);
        let expects_nodes = lists_nodes || scan.expects_nodes;
        self.store.note_access(&scan.access_problems, self.access.is_some(), expects_nodes);
        unsettled
    }

    /// Says whether a change may have been missed.
    fn watch_trail(&mut self, watcher: &mut Option<Watcher>) -> bool {
        let trail = mem::take(&mut self.trail);
        let grew = watcher.as_mut().and_then(|watcher| or_poll(watcher.follow(trail)));
        watcher.take_if(|_| grew.is_none());
        grew == Some(true)
    }

    /// Says whether the rules were made anew.
    fn announce(&mut self) -> bool {
        let rebuild = mem::take(&mut self.store.rules_changed);
        if rebuild {
            self.release_memory();
            let learned;
            (learned, self.refusals) = self.store.learn(&self.learned.borrow());
            if learned != **self.learned.borrow() {
                let rules = learned.rules.len();
                self.learned.send_replace(Arc::new(learned));
                tracing::debug!(rules, "discovered rules changed");
            }
        }

        let status = self.store.status();
        for source in status.iter().filter(|source| source.in_step) {
            if self.status.borrow().iter().any(|old| old.source == source.source && !old.in_step)
                && self.purpose != Purpose::Survey
            {
                tracing::info!(source = source.source, detail = source.detail, "discovery in step");
            }
        }
        if status != *self.status.borrow() {
            self.store.stored_changed |= self.purpose == Purpose::Publish;
            self.status.send_replace(status);
        }

        let warnings =
            self.store.warnings().chain(self.refusals.iter().chain(&self.unsaved).cloned());
        let old = mem::replace(&mut self.warned, warnings.collect());
        self.warned.difference(&old).for_each(|warning| tracing::warn!("{warning}"));
        rebuild
    }

    /// A large cluster's old table, list and state file each leave megabytes behind.
    fn release_memory(&self) {
        if self.learned.borrow().rules.len() > MANY_RULES {
            memory::release();
        }
    }

    fn start_saving(&mut self) {
        self.store.stored_changed = false;
        let Some(path) = self.state_file.clone() else { return };
        let mut status = self.status.borrow().clone();
        status.retain(|it| self.purpose == Purpose::Publish && FactStore::is_published(&it.source));
        let mut state = State::new(self.store.stored(), self.store.follows_nodes(), status);
        state.api_server = self.learned.borrow().api_server.as_ref().map(ToString::to_string);
        state.first_list_pending = self.learned.borrow().first_list_pending;
        let bytes = serde_json::to_vec(&state);
        self.saving.spawn_blocking(move || state::write(&path, &bytes?));
    }
}

/// Where to look, and where to store.
fn places(config: &Config, purpose: Purpose) -> (Scanner, Option<PathBuf>) {
    let (state_file, published) = match (purpose, Some(published_file(config))) {
        (Purpose::Publish, published) => (published, None),
        (_, published) => {
            (config.state_dir.as_ref().map(|it| it.join(state::FILE_NAME)), published)
        }
    };
    // One file has one writer.
    let state_file = state_file.filter(|own| Some(own) != published.as_ref());
    let scanner = Scanner {
        root: config.root.clone(),
        kubeconfig: config.discovery.kubeconfig.clone(),
        published,
        hasher: Default::default(),
    };
    (scanner, state_file)
}

fn or_poll<T>(subscription: io::Result<T>) -> Option<T> {
    let warn = |error| {
        tracing::warn!("discovery cannot wait for changes: {error}; looking every {BLIND_POLL:?}");
    };
    subscription.map_err(warn).ok()
}

async fn or_never<T>(future: Option<impl Future<Output = T>>) -> T {
    match future {
        Some(future) => future.await,
        None => pending().await,
    }
}
