//! Keeps one kind of object in step. No failure takes anything out of the table.
//!
//! A watch or a list that fails is resumed where it stopped, and a new list is asked for only when
//! the API can no longer go on from there. Attempts back off to about 8 s apart, or 5 minutes for
//! what is unlikely to mend soon, such as an optional resource that the cluster lacks.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use http::StatusCode;
use hyper::body::Incoming;
use percent_encoding::{NON_ALPHANUMERIC, PercentEncode, utf8_percent_encode};
use serde::de::DeserializeOwned;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::client::{self, Client, Error, TIMEOUT};
use super::list::Page;
use super::objects::{Change, Event, Kind, Object, Refusal};
use super::pace::{self, FIRST_DELAY, MAX_DELAY, MAX_REST};
use super::update::{MAX_SIZE, Update};
use crate::discover::status::Health;
use crate::target::Host;

/// About 1 MiB of Nodes. It counts only while the server has no watch cache to answer from.
const PAGE: usize = 100;
/// The least time that a watch is asked to last.
const WATCH: Duration = Duration::from_mins(5);
/// A cluster in which anything happens sends a bookmark every minute.
const QUIET: Duration = Duration::from_secs(90);
/// The API server forgets a list that is not fetched to its end in about this time.
const LIST_TIMEOUT: Duration = Duration::from_mins(5);

pub struct Follower {
    kind: Kind,
    client: Client,
    updates: mpsc::Sender<Update>,
    shared: Arc<Shared>,
    /// Where the next watch starts. `None` calls for a list.
    version: Option<String>,
    /// The pages so far of a list that is not yet whole.
    listed: Page,
    /// Whether something has failed since the server last showed that it has our version.
    is_in_doubt: bool,
    /// Nothing is asked before this time, whatever else happens.
    not_before: Instant,
    health: Health,
}

/// What the follower of Nodes tells those of the other kinds.
#[derive(Default)]
pub struct Shared {
    /// The API has returned from an outage.
    recovered: watch::Sender<()>,
    /// How many were last listed, which is about how many instances ask this API.
    nodes: AtomicUsize,
}

impl Follower {
    pub fn new(
        kind: Kind,
        client: Client,
        updates: mpsc::Sender<Update>,
        shared: Arc<Shared>,
    ) -> Self {
        Self {
            kind,
            client,
            updates,
            shared,
            version: None,
            listed: Page::default(),
            is_in_doubt: false,
            not_before: Instant::now(),
            health: Health::Waiting,
        }
    }

    pub async fn list_once(mut self) {
        let health =
            self.list().await.map_or_else(|error| self.diagnose(&error), |_| Health::InStep);
        self.report(health).await;
    }

    pub async fn follow(mut self) {
        let mut recovered = self.shared.recovered.subscribe();
        let mut delay = FIRST_DELAY;
        loop {
            tokio::select! {
                _ = recovered.changed(), if self.kind != Kind::Nodes => {
                    self.client.hang_up();
                    // Their lists are as cheap as a check of the version would be.
                    (self.version, delay) = (None, FIRST_DELAY);
                }
                next = self.round(delay) => delay = next,
            }
        }
    }

    /// One watch, with a list before it if need be, and then a pause of at least `delay` unless all
    /// went well. Gives the next round's delay.
    async fn round(&mut self, mut delay: Duration) -> Duration {
        sleep_until(self.not_before).await;
        let (began, outcome) = match self.open_watch().await {
            Ok(body) => (Instant::now(), self.read_watch(body).await),
            Err(error) => (Instant::now(), Err(error)),
        };
        if outcome.is_ok() && began.elapsed() >= WATCH {
            return FIRST_DELAY;
        } else if began.elapsed() > MAX_DELAY {
            delay = FIRST_DELAY;
        }
        let turn = pace::turn(self.shared.nodes.load(Ordering::Relaxed));
        let longest = match outcome {
            Ok(()) => MAX_DELAY,
            Err(error) => {
                if let Some(asked) = error.retry_after() {
                    self.not_before = Instant::now() + pace::jittered(asked.min(MAX_REST)) + turn;
                }
                self.note_failure(&error, delay).await
            }
        };
        let mut access = self.client.access.clone();
        tokio::select! {
            () = sleep(pace::jittered(delay) + turn) => longest.min(delay * 2),
            Ok(()) = access.changed() => FIRST_DELAY,
        }
    }

    /// Gives the longest delay that suits `error`.
    async fn note_failure(&mut self, error: &Error, delay: Duration) -> Duration {
        let health = self.diagnose(error);
        let is_unavailable = matches!(health, Health::Unavailable(_));
        self.client.hang_up();
        self.is_in_doubt = true;
        if error.needs_new_list() || is_unavailable {
            (self.version, self.listed) = (None, Page::default());
        }
        let is_routine = matches!(error, Error::Dropped | Error::Refused(StatusCode::GONE, _));
        if !is_routine || delay >= MAX_DELAY {
            self.report(health).await;
        }
        let will_last = is_unavailable || matches!(error, Error::Credentials(_) | Error::TooLarge);
        if will_last { MAX_REST } else { MAX_DELAY }
    }

    async fn open_watch(&mut self) -> Result<Incoming, Error> {
        if self.version.is_none() {
            let late =
                |_| Error::misbehaved(format_args!("did not end a list in {LIST_TIMEOUT:?}"));
            self.version = Some(timeout(LIST_TIMEOUT, self.list()).await.map_err(late)??);
            self.is_in_doubt = false;
        }
        let mut path = format!(
            "{}?watch=true&allowWatchBookmarks=true&timeoutSeconds={}&resourceVersion={}",
            self.kind.path(),
            pace::jittered(WATCH).as_secs() + 1,
            escaped(self.version.as_deref().unwrap_or_default()),
        );
        if self.kind == Kind::KubeadmConfig {
            path.push_str("&fieldSelector=metadata.name%3Dkubeadm-config");
        }
        let body = self.client.get(&path).await?;
        self.report(Health::InStep).await;
        Ok(body)
    }

    async fn read_watch(&mut self, mut body: Incoming) -> Result<(), Error> {
        let (began, mut buffer, mut searched) = (Instant::now(), Vec::new(), 0);
        loop {
            let patience = match self.kind {
                Kind::Nodes if self.is_in_doubt => TIMEOUT,
                Kind::Nodes => QUIET,
                _ => 2 * WATCH,
            };
            match client::read_more(&mut body, &mut buffer, patience).await {
                Ok(true) => {}
                Ok(false) => return self.event(&buffer).await,
                Err(Error::Silent(_)) if began.elapsed() < 2 * WATCH => {
                    self.check_version().await?
                }
                Err(error) => return Err(error),
            }
            let end = buffer[searched..].iter().rposition(|&byte| byte == b'\n');
            let whole = end.map_or(0, |end| searched + end + 1);
            for line in buffer[..whole].split(|&byte| byte == b'\n') {
                self.event(line).await?;
            }
            buffer.drain(..whole);
            searched = buffer.len();
        }
    }

    /// A watch is just as quiet on a server that hangs, and on a cluster that has been restored to
    /// a time before our version. An empty list from the watch cache fails on both.
    async fn check_version(&mut self) -> Result<(), Error> {
        let path = format!(
            "{}?fieldSelector=metadata.name%3D-&resourceVersionMatch=NotOlderThan&resourceVersion={}",
            self.kind.path(),
            escaped(self.version.as_deref().unwrap_or_default()),
        );
        client::read_all(self.client.another().get(&path).await?).await?;
        self.is_in_doubt = false;
        Ok(())
    }

    async fn event(&mut self, line: &[u8]) -> Result<(), Error> {
        if line.trim_ascii().is_empty() {
            return Ok(());
        }
        let Event { change, object } = match parse::<Event<Object>>(line) {
            Ok(event) if event.change != Change::Error => event,
            other => {
                let Event::<Refusal> { change, object: refusal } = parse(line)?;
                return Err(match (change, other, StatusCode::from_u16(refusal.code)) {
                    (Change::Error, _, Ok(status)) => Error::Refused(status, refusal),
                    (_, other, _) => other.err().unwrap_or(Error::Misbehaved(refusal.message)),
                });
            }
        };
        let (version, from) =
            (object.metadata.resource_version.clone(), self.kind.provenance(&object));
        if change != Change::Bookmark {
            let facts = match change {
                Change::Deleted => Vec::new(),
                _ => self.kind.facts(object, &self.server()).map_err(Error::Content)?,
            };
            self.send(Update::Changed(self.kind, from, facts)).await;
        }
        (self.version, self.is_in_doubt) = (Some(version), false);
        Ok(())
    }

    /// Gives the version to watch from. Only a whole list replaces what is known.
    async fn list(&mut self) -> Result<String, Error> {
        loop {
            let page = self.next_page().await;
            if self.kind != Kind::Nodes
                && page
                    .as_ref()
                    .is_err_and(|it| matches!(self.diagnose(it), Health::Unavailable(_)))
            {
                self.send(Update::Withheld(self.kind)).await;
            }
            let Page { metadata, facts, size } = page?;
            let previous = mem::replace(&mut self.listed.metadata, metadata);
            // The least that a page counts for ends a list of empty pages too.
            self.listed.size += size.max(PAGE);
            self.listed.facts.0.extend(facts.0);
            if self.listed.size > MAX_SIZE {
                return Err(Error::TooLarge);
            } else if self.listed.metadata.next_page.is_empty() {
                break;
            } else if self.listed.metadata.next_page == previous.next_page {
                return Err(Error::misbehaved("sent the same page twice"));
            }
        }
        let Page { metadata, facts, .. } = mem::take(&mut self.listed);
        if self.kind == Kind::Nodes {
            self.shared.nodes.store(facts.0.len(), Ordering::Relaxed);
        }
        self.send(Update::Listed(self.kind, facts)).await;
        Ok(metadata.resource_version)
    }

    async fn next_page(&mut self) -> Result<Page, Error> {
        let (path, server) = (self.kind.path(), self.server());
        if self.kind == Kind::KubeadmConfig {
            // A kubelet may get this one object, but not list it.
            let mut page = Page::default();
            match self.client.get(&format!("{path}/kubeadm-config")).await {
                Err(Error::Refused(StatusCode::NOT_FOUND, _)) => {}
                body => page.add(parse(&client::read_all(body?).await?)?, self.kind, &server)?,
            }
            return Ok(page);
        }
        let path = match self.listed.metadata.next_page.as_str() {
            // The watch cache answers for version 0, which spares etcd. If it lags, the watch that
            // follows brings what it lacked.
            "" => format!("{path}?limit={PAGE}&resourceVersion=0"),
            token => format!("{path}?limit={PAGE}&continue={}", escaped(token)),
        };
        Page::read(self.client.get_encoded(&path, "gzip").await?, self.kind, server).await
    }

    fn server(&self) -> Host {
        self.client.access.borrow().kubeconfig.server.target.host.clone()
    }

    fn diagnose(&self, error: &Error) -> Health {
        let access = self.client.access.borrow();
        let optional = self.kind != Kind::Nodes || !access.lists_nodes;
        match error {
            Error::Refused(StatusCode::FORBIDDEN, _) if optional => {
                Health::Unavailable("these credentials may not watch it".into())
            }
            Error::Refused(StatusCode::NOT_FOUND, _) if optional => {
                Health::Unavailable("this cluster does not have it".into())
            }
            Error::Content(why) => Health::Faulty(format!("{why}; keeping the last good rules")),
            _ => Health::Down(error.describe(&access.kubeconfig.server.target)),
        }
    }

    async fn report(&mut self, health: Health) {
        if health == self.health {
            return;
        }
        let was_down = matches!(self.health, Health::Down(_));
        if self.kind == Kind::Nodes && was_down && health == Health::InStep {
            self.shared.recovered.send_replace(());
        }
        self.health = health.clone();
        self.send(Update::Health(self.kind, health)).await;
    }

    async fn send(&self, update: Update) {
        // Without a receiver, this task is about to be dropped too.
        _ = self.updates.send(update).await;
    }
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(bytes).map_err(|_| Error::garbled())
}

fn escaped(text: &str) -> PercentEncode<'_> {
    utf8_percent_encode(text, NON_ALPHANUMERIC)
}
