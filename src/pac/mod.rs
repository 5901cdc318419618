//! Proxy auto-configuration: a script that picks the next hops for whatever no rule decides.

mod answer;
mod engine;
mod fault;
pub(crate) mod fetch;
mod helpers;
mod leash;
mod pool;
mod script;
mod source;
pub mod store;
mod worker;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::JoinHandle;

pub use self::answer::{Answer, Question};
pub use self::fault::Fault;
use self::script::Script;
use self::source::Source;
use crate::config::{self, Config};
use crate::net::{Dialer, Resolver};
use crate::target::Name;

/// Doubled after each failure in a row.
const RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(30);

/// The script of one configuration.
pub struct Pac {
    source: Arc<Source>,
    state: watch::Sender<State>,
    refresher: JoinHandle<()>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Keeps the stored copy up to date, and serves from it while the URL is being asked.
    Daemon,
    /// Writes nothing, and gives the URL a chance before it answers from the stored copy.
    Command,
}

#[derive(Clone)]
struct State {
    script: Result<Arc<Script>, Fault>,
    /// Whether a request should wait for the attempt under way, rather than use `script`.
    is_pending: bool,
}

impl Pac {
    /// Loads the script in the background, and keeps it fresh. The script of `previous` stays in
    /// force until a new one loads. `None` if `config` has no script.
    pub fn start(
        config: &Config,
        dialer: &Arc<Dialer>,
        role: Role,
        previous: Option<&Self>,
    ) -> Option<Self> {
        previous.inspect(|previous| previous.stop());
        let source = Arc::new(Source::new(config, dialer.clone())?);
        let script = match previous {
            Some(previous) => previous.state.borrow().script.clone(),
            None => Err(Fault::Unavailable(format!("{source} has not answered yet"))),
        };
        let is_same =
            previous.is_some_and(|it| it.source.settings.source == source.settings.source);
        let is_pending = source.is_file() || script.is_err() || !is_same;
        let state = watch::Sender::new(State { script, is_pending });
        let refresher = tokio::spawn(refresh(source.clone(), state.clone(), role));
        Some(Self { source, state, refresher })
    }

    /// Loads the script if it is a file.
    pub async fn check_file(config: &Config) -> Result<(), config::Error> {
        let dialer = Dialer::new(config, Resolver::new(config), Vec::new());
        let Some(source) = Source::new(config, dialer).filter(Source::is_file) else {
            return Ok(());
        };
        let error =
            |fault: Fault| config::Error::new(format_args!("{source}: {}", fault.failure()));
        source.current().await.map(drop).map_err(error)
    }

    pub async fn ask(&self, question: &Question) -> Result<Answer, Fault> {
        let mut state = self.state.subscribe();
        _ = tokio::time::timeout(self.source.timeout, state.wait_for(|it| !it.is_pending)).await;
        let script = state.borrow().script.clone()?;
        let (resolver, late) = (self.source.resolver(), Mutex::new(Vec::new()));
        let resolve = async |name: Name| {
            let addresses = resolver.glance(&name).await;
            if addresses.is_empty() && resolver.is_unanswered(&name) {
                late.lock().push(name);
            }
            addresses
        };
        let answer = script.ask(question, resolve).await?;
        let late = late.into_inner();
        if late.is_empty() || !is_direct(&answer) {
            return Ok(answer);
        }
        // A slow answer must not pass for an unknown name where that lets traffic past the proxy.
        join_all(late.iter().map(|name| resolver.await_answer(name, self.source.timeout))).await;
        let answer = script.ask(question, |name| self.source.resolve(name)).await?;
        if let Some(name) = late.iter().find(|it| is_direct(&answer) && resolver.is_unanswered(it))
        {
            tracing::warn!(%name, "the PAC script says DIRECT while DNS has not answered it");
        }
        Ok(answer)
    }

    /// Where the script comes from, and why none is in force.
    pub fn status(&self) -> (String, Result<(), Fault>) {
        (self.source.to_string(), self.state.borrow().script.clone().map(drop))
    }

    /// Ends the refreshing. Open connections may hold this value long after a reload.
    fn stop(&self) {
        self.refresher.abort();
        self.state.send_modify(|state| state.is_pending = false);
    }
}

impl Drop for Pac {
    fn drop(&mut self) {
        self.stop();
    }
}

fn is_direct(answer: &Answer) -> bool {
    matches!(answer.hops(), [None, ..])
}

async fn refresh(source: Arc<Source>, state: watch::Sender<State>, role: Role) {
    let settle = |script| state.send_replace(State { script, is_pending: false });
    let in_force = || state.borrow().script.clone().ok();
    let restore = async || {
        if in_force().is_none()
            && let Some(script) = source.stored().await
        {
            state.send_replace(State {
                script: Ok(Arc::new(script)),
                is_pending: role == Role::Command,
            });
        }
    };
    // A server may hang, so its stored copy serves meanwhile. A file gets the first word.
    if !source.is_file() {
        restore().await;
    }
    let (mut retry, mut last) = (RETRY, None);
    loop {
        let loaded = source.current().await.map(Arc::new);
        let outcome = Some(loaded.clone().map(|script| script.text().clone()));
        let is_news = outcome != last;
        let pause = match loaded {
            // The same text replaces itself too: its top level may have asked which network this is.
            Ok(script) => {
                settle(Ok(script.clone()));
                if is_news && role == Role::Daemon {
                    source.store(&script).await;
                    tracing::info!(%source, "PAC script loaded");
                }
                retry = RETRY;
                source.settings.refresh
            }
            Err(fault) => {
                if last.is_none() && source.is_file() {
                    restore().await;
                }
                let kept = in_force();
                let remark = if kept.is_some() { "; using the last good copy" } else { "" };
                settle(kept.ok_or_else(|| fault.clone()));
                if is_news {
                    tracing::warn!(%source, "the PAC script {fault}{remark}");
                }
                retry = LONGEST_RETRY.min(2 * retry);
                retry
            }
        };
        last = outcome;
        tokio::time::sleep(pause.min(source.settings.refresh)).await;
    }
}

#[cfg(test)]
mod tests;
