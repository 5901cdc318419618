//! Brings the running firsthop into line with its files, by a reload wherever that is enough.
//!
//! A reload cuts no tunnel. The service manager only sends a signal for it, so setup asks the
//! daemon itself what came of it.

use std::io;
use std::path::Path;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::install;
use super::manager::RunningManager;
use super::plan::Plan;
use super::record::Stage;
use crate::admin::{self, Status, client};
use crate::config::Config;
use crate::node::service::Manager;

const RELOAD_TIMEOUT: Duration = Duration::from_mins(1);

/// What has to be done to the daemon, the gentlest first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Update {
    Reload,
    /// While systemd keeps the socket, clients wait there for the new daemon.
    Restart,
    /// It is not running, or its socket has to be made anew.
    StopAndStart,
}

impl Update {
    /// What `plan` calls for. `config` is the configuration before the plan is carried out.
    pub async fn needed(
        running: RunningManager,
        plan: &Plan<'_>,
        config: Option<&Config>,
    ) -> Option<Self> {
        let paths = || plan.changes_of(Stage::Firsthop).map(|change| change.path.as_path());
        if running.instance("firsthop").is_none()
            || paths().any(|path| path == Path::new(install::SOCKET_DROP_IN))
        {
            return Some(Self::StopAndStart);
        }
        let asked = match config {
            Some(config) => status(config).await.map(|status| (status, config)),
            None => None,
        };
        let is_behind = asked.as_ref().is_some_and(|(status, config)| {
            failure(status).is_some() || !admin::unread_files(status, config).is_empty()
        });
        if paths().next().is_none() && !is_behind {
            return None;
        }
        // A daemon that does not say what it has read could not confirm a reload.
        let can_confirm = asked.is_some_and(|(status, _)| status.files.is_some());
        let is_enough = can_confirm && !paths().any(install::is_program);
        Some(if is_enough { Self::Reload } else { Self::restart(running) })
    }

    pub fn restart(running: RunningManager) -> Self {
        match running.0 {
            Manager::Systemd => Self::Restart,
            Manager::OpenRc => Self::StopAndStart,
        }
    }

    pub fn participle(self) -> &'static str {
        match self {
            Self::Reload => "reloaded",
            Self::Restart | Self::StopAndStart => "restarted",
        }
    }

    /// Gives the order. Only [`reload`] waits for the outcome of a reload.
    pub fn order(self, running: RunningManager) -> io::Result<()> {
        running.reread()?;
        match self {
            Self::Reload => running.reload_firsthop(),
            Self::Restart => running.tell("restart", "firsthop"),
            Self::StopAndStart => {
                running.stop_firsthop().and_then(|()| running.tell("start", "firsthop"))
            }
        }
    }
}

/// Reloads, and says whether the daemon now goes by `config`. If not, only a restart will do.
pub async fn reload(running: RunningManager, config: &Config) -> io::Result<bool> {
    // If the admin endpoint is moving, any answer from the new place comes after the reload.
    let before = status(config).await.map_or(0, |status| status.reloads);
    Update::Reload.order(running)?;
    let deadline = Instant::now() + RELOAD_TIMEOUT;
    while Instant::now() < deadline {
        let Some(status) = status(config).await.filter(|status| status.reloads > before) else {
            sleep(Duration::from_millis(50)).await;
            continue;
        };
        // A port cannot move to an overlapping address while it is held.
        let is_held = |address| status.listeners.iter().any(|it| it.address == address);
        return match failure(&status) {
            None => Ok(admin::unread_files(&status, config).is_empty()),
            Some(_) if !config.addresses().into_iter().all(is_held) => Ok(false),
            Some(why) => Err(io::Error::other(format!("firsthop refused to reload: {why}"))),
        };
    }
    Err(io::Error::other("firsthop has not confirmed its reload"))
}

async fn status(config: &Config) -> Option<Status> {
    client::json(config.admin.as_ref()?, "/status").await.ok()
}

fn failure(status: &Status) -> Option<&str> {
    status.last_reload.as_ref()?.error.as_deref()
}
