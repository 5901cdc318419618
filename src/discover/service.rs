//! The three ways to run discovery: in the daemon, once for a command, and as `firsthop discover`.

use std::sync::Arc;
use std::{io, thread};

use tokio::sync::watch;

use super::dialer::ApiDialer;
use super::engine::{Engine, Purpose};
use super::learned::Learned;
use super::status::SourceStatus;
use crate::config::Config;

/// Follows every source until it is dropped.
///
/// It has a thread of its own, because parsing a large cluster's Nodes and making rules of them
/// would hold up traffic.
pub struct Discovery {
    learned: watch::Receiver<Arc<Learned>>,
    status: watch::Receiver<Vec<SourceStatus>>,
    config: watch::Sender<Arc<Config>>,
}

impl Discovery {
    /// Has read the host, the files and the stored state by the time it returns, so that the first
    /// request leaks nothing. Needs a runtime.
    pub fn start(config: &Arc<Config>, dialer: Arc<dyn ApiDialer>) -> Self {
        let (reloads, reloaded) = watch::channel(config.clone());
        if !config.discovery.enabled {
            let (learned, status) = (watch::channel(Arc::default()).1, watch::channel(vec![]).1);
            return Self { learned, status, config: reloads };
        }
        let engine = Engine::new(config, dialer, Purpose::Serve);
        let (learned, status) = engine.subscribe();
        if let Err(error) = follow_on_own_thread(engine, reloaded) {
            tracing::error!("discovery cannot follow changes: {error}");
        }
        Self { learned, status, config: reloads }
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
        let mut sources = self.status.borrow().clone();
        if self.status.has_changed().is_err() {
            sources.iter_mut().for_each(|it| it.abandon("discovery has failed; restart firsthop"));
        }
        sources
    }
}

/// The thread ends when the sender of `reloads` is dropped.
fn follow_on_own_thread(
    mut engine: Engine,
    mut reloads: watch::Receiver<Arc<Config>>,
) -> io::Result<()> {
    let follow = async move {
        while engine.follow(reloads.changed()).await.is_ok() {
            engine.reconfigure(&reloads.borrow_and_update());
        }
    };
    let run = || match tokio::runtime::Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => runtime.block_on(follow),
        Err(error) => tracing::error!("discovery cannot follow changes: {error}"),
    };
    thread::Builder::new().name("discovery".into()).spawn(run).map(drop)
}

/// One look at every source, which writes nothing and gives the API a few seconds.
pub async fn survey(config: &Config, dialer: Arc<dyn ApiDialer>) -> Learned {
    survey_in_full(config, dialer).await.0
}

/// As [`survey`], with what came of each source.
pub async fn survey_in_full(
    config: &Config,
    dialer: Arc<dyn ApiDialer>,
) -> (Learned, Vec<SourceStatus>) {
    if !config.discovery.enabled {
        return Default::default();
    }
    Engine::new(config, dialer, Purpose::Survey).survey().await
}

/// Keeps the published file up to date until `stop`. Calls `ready` once it is first written.
pub async fn publish<T>(
    config: &Config,
    dialer: Arc<dyn ApiDialer>,
    ready: impl FnOnce(),
    stop: impl Future<Output = T>,
) -> io::Result<T> {
    if !config.discovery.enabled {
        tracing::info!("discovery is off, so nothing is written");
        ready();
        return Ok(stop.await);
    }
    let mut engine = Engine::new(config, dialer, Purpose::Publish);
    engine.save().await?;
    ready();
    let stopped = engine.follow(stop).await;
    engine.resign().await.map(|()| stopped)
}
