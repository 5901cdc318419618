//! Turns this host and its cluster into rules.
//!
//! Each source gives facts; the [`store`] keeps the last good ones; [`trust`] judges them.
//! The [`engine`] repeats that whenever a link, a file or the API announces a change.

mod engine;
mod guess;
mod host;
pub mod kube;
mod learned;
pub mod scan;
pub mod state;
mod store;
pub mod trust;

use std::io;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::JoinSet;

use self::engine::{Engine, Purpose};
pub use self::learned::Learned;
use crate::config::{self, Config};
use crate::failure::Failure;
use crate::net;
use crate::target::Target;

/// Opens a stream to a target the way the table says.
pub type Connect = Arc<
    dyn Fn(Target) -> Pin<Box<dyn Future<Output = Result<net::Stream, Failure>> + Send>>
        + Send
        + Sync,
>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceStatus {
    pub source: String,
    pub in_step: bool,
    pub detail: String,
}

/// Follows every source until it is dropped.
pub struct Discovery {
    learned: watch::Receiver<Arc<Learned>>,
    status: watch::Receiver<Vec<SourceStatus>>,
    config: watch::Sender<Arc<Config>>,
    _task: JoinSet<()>,
}

impl Discovery {
    /// Has read the host, the files and the stored state by the time it returns, so that the first
    /// request leaks nothing. Needs a runtime.
    pub fn start(config: &Arc<Config>, connect: Connect) -> Self {
        let mut task = JoinSet::new();
        let (reloads, mut reloaded) = watch::channel(config.clone());
        if !config.discovery.enabled {
            let (learned, status) = (watch::channel(Arc::default()).1, watch::channel(vec![]).1);
            return Self { learned, status, config: reloads, _task: task };
        }
        let mut engine = Engine::new(config, connect.clone(), Purpose::Serve);
        let (learned, status) = engine.subscribe();
        task.spawn(async move {
            while engine.follow(reloaded.changed()).await.is_ok() {
                engine.reconfigure(&reloaded.borrow_and_update(), connect.clone());
            }
        });
        Self { learned, status, config: reloads, _task: task }
    }

    /// Goes on under new settings with all that it knows. It cannot be turned on or off this way.
    pub fn reconfigure(&self, new: &Arc<Config>) {
        self.config.send_if_modified(|config| {
            let old = std::mem::replace(config, new.clone());
            // The API's client starts anew, which costs a list.
            (&old.discovery, &old.state_dir, &old.rules)
                != (&new.discovery, &new.state_dir, &new.rules)
        });
    }

    /// Sends only on a real change. With discovery off it is closed from the start.
    pub fn learned(&self) -> watch::Receiver<Arc<Learned>> {
        self.learned.clone()
    }

    pub fn status(&self) -> Vec<SourceStatus> {
        self.status.borrow().clone()
    }
}

/// One look at every source, which writes nothing and gives the API a few seconds.
pub async fn survey(config: &Config, connect: Connect) -> Learned {
    survey_in_full(config, connect).await.0
}

/// As [`survey`], with what came of each source.
pub async fn survey_in_full(config: &Config, connect: Connect) -> (Learned, Vec<SourceStatus>) {
    if !config.discovery.enabled {
        return Default::default();
    }
    Engine::new(config, connect, Purpose::Survey).survey().await
}

/// Keeps [`published_file`] up to date until `stop`. Calls `ready` once it is first written.
pub async fn publish<T>(
    config: &Config,
    connect: Connect,
    ready: impl FnOnce(),
    stop: impl Future<Output = T>,
) -> io::Result<T> {
    if !config.discovery.enabled {
        tracing::info!("discovery is off, so nothing is written");
        ready();
        return Ok(stop.await);
    }
    let mut engine = Engine::new(config, connect, Purpose::Publish);
    engine.save().await?;
    ready();
    let stopped = engine.follow(stop).await;
    engine.resign().await.map(|()| stopped)
}

/// The file that `firsthop discover` writes and every other command follows.
pub fn published_file(config: &Config) -> PathBuf {
    let usual = || config::under(&config.root, "/var/lib/firsthop-discover").join(state::FILE_NAME);
    config.discovery.state_file.clone().unwrap_or_else(usual)
}
