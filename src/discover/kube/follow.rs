//! Keeps one kind of object in step. No failure takes anything out of the table.
//!
//! A watch that ends or drops once is resumed. After anything worse, such as a 410 or silence, a
//! whole new list replaces the old one. Attempts start at most 8 s apart, or 5 minutes apart for
//! what is unlikely to mend soon, such as an optional resource that the cluster lacks.

use std::hash::{BuildHasher as _, RandomState};
use std::time::Duration;

use http::StatusCode;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until, timeout};

use super::client::{self, Client, Error, TIMEOUT};
use super::objects::{Change, Event, Kind, List, Object, Refusal};
use super::update::{MAX_SIZE, Update, size_of_object};
use crate::discover::status::Health;
use crate::node::facts::{Fact, Facts};

/// About 1 MiB of Nodes.
const PAGE: usize = 100;
/// Bookmarks come only once a minute, so a watch that is quiet and one that is dead look alike for
/// longer than Nodes may be out of step. The server is asked to end it in good time instead.
const NODE_WATCH: Duration = Duration::from_secs(12);
const OTHER_WATCH: Duration = Duration::from_mins(5);
/// The API server forgets a list that is not fetched to its end in about this time.
const LIST_TIMEOUT: Duration = Duration::from_mins(5);
const FIRST_DELAY: Duration = Duration::from_millis(250);
const MAX_DELAY: Duration = Duration::from_secs(8);
/// For what is not expected to mend soon.
const MAX_REST: Duration = Duration::from_mins(5);

pub struct Follower {
    kind: Kind,
    client: Client,
    updates: mpsc::Sender<Update>,
    /// Tells the other kinds, whose watches are long, that Nodes have seen the API return.
    recovered: watch::Sender<()>,
    /// Where the next watch starts. `None` calls for a list.
    version: Option<String>,
    health: Health,
}

impl Follower {
    pub fn new(
        kind: Kind,
        client: Client,
        updates: mpsc::Sender<Update>,
        recovered: watch::Sender<()>,
    ) -> Self {
        Self { kind, client, updates, recovered, version: None, health: Health::Waiting }
    }

    pub async fn list_once(mut self) {
        let health =
            self.list().await.map_or_else(|error| self.diagnose(&error), |_| Health::InStep);
        self.report(health).await;
    }

    pub async fn follow(mut self) {
        let mut recovered = self.recovered.subscribe();
        let mut delay = FIRST_DELAY;
        loop {
            tokio::select! {
                _ = recovered.changed(), if self.kind != Kind::Nodes => {
                    self.client.hang_up();
                    (self.version, delay) = (None, FIRST_DELAY);
                }
                next = self.round(delay) => delay = next,
            }
        }
    }

    /// One watch, with a list before it if need be. Rounds start at least `delay` apart, less some
    /// jitter. Gives the next round's delay.
    async fn round(&mut self, delay: Duration) -> Duration {
        let mut started = Instant::now();
        let mut longest = MAX_DELAY;
        if let Err(error) = self.watch().await {
            self.client.hang_up();
            let routine = matches!(error, Error::Dropped | Error::Refused(StatusCode::GONE, _));
            // After anything worse than one drop, the cluster may have been restored or replaced.
            if !matches!(error, Error::Dropped) || delay > FIRST_DELAY {
                self.version = None;
            }
            if !routine && matches!(error, Error::Refused(..) | Error::TooLarge) {
                // The time that a list took before such an end is no sign of health.
                started = Instant::now();
            }
            let health = self.diagnose(&error);
            if matches!(error, Error::Credentials(_) | Error::TooLarge)
                || matches!(health, Health::Unavailable(_))
            {
                longest = MAX_REST;
            }
            if !routine || delay >= MAX_DELAY {
                self.report(health).await;
            }
        }
        // A round that lasted was a healthy watch, so the next one starts at once.
        if started.elapsed() > MAX_DELAY {
            return FIRST_DELAY;
        }
        let jitter = (RandomState::new().hash_one(()) % 256) as u32;
        let mut access = self.client.access.clone();
        tokio::select! {
            () = sleep_until(started + delay - delay * jitter / 1024) => longest.min(delay * 2),
            Ok(()) = access.changed() => FIRST_DELAY,
        }
    }

    async fn watch(&mut self) -> Result<(), Error> {
        if self.version.is_none() {
            let late =
                |_| Error::misbehaved(format_args!("did not end a list in {LIST_TIMEOUT:?}"));
            self.version = Some(timeout(LIST_TIMEOUT, self.list()).await.map_err(late)??);
        }
        let (length, silence) = match self.kind {
            Kind::Nodes => (NODE_WATCH, TIMEOUT),
            _ => (OTHER_WATCH, OTHER_WATCH + TIMEOUT),
        };
        let mut path = format!(
            "{}?watch=true&allowWatchBookmarks=true&timeoutSeconds={}&resourceVersion={}",
            self.kind.path(),
            length.as_secs(),
            utf8_percent_encode(self.version.as_deref().unwrap_or_default(), NON_ALPHANUMERIC),
        );
        if self.kind == Kind::KubeadmConfig {
            path.push_str("&fieldSelector=metadata.name%3Dkubeadm-config");
        }
        let mut body = self.client.get(&path).await?;
        self.report(Health::InStep).await;

        let (mut buffer, mut searched) = (Vec::new(), 0);
        while client::read_more(&mut body, &mut buffer, silence).await? {
            let end = buffer[searched..].iter().rposition(|&byte| byte == b'\n');
            let whole = end.map_or(0, |end| searched + end + 1);
            for line in buffer[..whole].split(|&byte| byte == b'\n') {
                self.event(line).await?;
            }
            buffer.drain(..whole);
            searched = buffer.len();
        }
        self.event(&buffer).await
    }

    async fn event(&mut self, line: &[u8]) -> Result<(), Error> {
        if line.trim_ascii().is_empty() {
            return Ok(());
        }
        let Event { change, object } = match parse::<Event<Object>>(line) {
            Ok(event) if event.change != Change::Error => event,
            other => {
                let Event { change, object: Refusal { code, message } } = parse(line)?;
                return Err(match (change, other, StatusCode::from_u16(code)) {
                    (Change::Error, _, Ok(status)) => Error::Refused(status, message),
                    (_, other, _) => other.err().unwrap_or(Error::Misbehaved(message)),
                });
            }
        };
        let (version, from) =
            (object.metadata.resource_version.clone(), self.kind.provenance(&object));
        if change != Change::Bookmark {
            let facts = if change == Change::Deleted { Vec::new() } else { self.facts(object)? };
            self.send(Update::Changed(self.kind, from, facts)).await;
        }
        self.version = Some(version);
        Ok(())
    }

    /// Gives the version to watch from. Only a whole list replaces what is known.
    async fn list(&mut self) -> Result<String, Error> {
        let (mut facts, mut next_page, mut size) = (Facts::default(), String::new(), 0);
        loop {
            let page = self.page(&next_page).await;
            if self.kind != Kind::Nodes
                && page
                    .as_ref()
                    .is_err_and(|it| matches!(self.diagnose(it), Health::Unavailable(_)))
            {
                self.send(Update::Withheld(self.kind)).await;
            }
            let List { metadata, items } = page?;
            // The least that a page counts for ends a list of empty pages too.
            let least = size + PAGE;
            for object in items.into_iter().flatten() {
                let (from, found) = (self.kind.provenance(&object), self.facts(object)?);
                size += size_of_object(&found);
                facts.0.extend((!found.is_empty()).then_some((from, found)));
            }
            size = size.max(least);
            if size > MAX_SIZE {
                return Err(Error::TooLarge);
            }
            if metadata.next_page.is_empty() {
                self.send(Update::Listed(self.kind, facts)).await;
                return Ok(metadata.resource_version);
            }
            if metadata.next_page == next_page {
                return Err(Error::misbehaved("sent the same page twice"));
            }
            next_page = metadata.next_page;
        }
    }

    async fn page(&mut self, token: &str) -> Result<List, Error> {
        let path = self.kind.path();
        if self.kind == Kind::KubeadmConfig {
            // A kubelet may get this one object, but not list it.
            let object = match self.client.get(&format!("{path}/kubeadm-config")).await {
                Err(Error::Refused(StatusCode::NOT_FOUND, _)) => None,
                body => Some(parse(&client::read_all(body?).await?)?),
            };
            return Ok(List { metadata: Default::default(), items: object.map(|it| vec![it]) });
        }
        let mut path = format!("{path}?limit={PAGE}");
        if !token.is_empty() {
            path = format!("{path}&continue={}", utf8_percent_encode(token, NON_ALPHANUMERIC));
        }
        let page: List = parse(&client::read_all(self.client.get(&path).await?).await?)?;
        // Any JSON object would pass for an empty list.
        if page.items.is_none() && page.metadata.resource_version.is_empty() {
            return Err(Error::misbehaved("answered with something other than a list"));
        }
        Ok(page)
    }

    fn facts(&self, object: Object) -> Result<Vec<Fact>, Error> {
        let access = self.client.access.borrow();
        self.kind.facts(object, &access.kubeconfig.server.target.host).map_err(Error::Content)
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
            self.recovered.send_replace(());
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
    serde_json::from_slice(bytes)
        .map_err(|_| Error::misbehaved("sent something other than its objects"))
}
