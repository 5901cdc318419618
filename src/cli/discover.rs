use std::process::ExitCode;
use std::sync::{Arc, LazyLock};

use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};

use crate::command::{Error, Sources, block_on};
use crate::config::{Config, Needs};
use crate::daemon::manager;
use crate::discover::{self, Connect};
use crate::failure::{Cause, Failure};
use crate::{gateway, telemetry};

/// Follow the cluster with root's credentials, and write the file that an unprivileged `run` follows
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  sudo firsthop discover --kubeconfig /etc/kubernetes/admin.conf"
)]
pub struct Discover {}

impl Discover {
    pub(super) fn run(self, Sources { flags, environment }: &Sources) -> Result<ExitCode, Error> {
        // The daemon's secrets may be for its own user alone, and few API servers call for them.
        let load = || Config::load(flags, environment, Needs::Settings).map(Arc::new);
        let mut config = load()?;
        block_on(async {
            let mut hangup = signal(SignalKind::hangup())?;
            let mut terminate = signal(SignalKind::terminate())?;
            let mut interrupt = signal(SignalKind::interrupt())?;
            let mut next_config = async || loop {
                tokio::select! {
                    _ = terminate.recv() => break None,
                    _ = interrupt.recv() => break None,
                    _ = hangup.recv() => match load() {
                        Ok(config) => break Some(config),
                        Err(why) => tracing::error!("reload failed: {why}"),
                    },
                }
            };
            let mut news = "ready";
            loop {
                telemetry::log::configure(config.log);
                let ready = || {
                    manager::tell(&[NotifyState::Ready]);
                    let file = discover::published_file(&config);
                    tracing::info!(file = %file.display(), "{news}");
                };
                match discover::publish(&config, connect(&config), ready, next_config()).await? {
                    Some(next) => (config, news) = (next, "reloaded"),
                    None => return Ok(ExitCode::SUCCESS),
                }
            }
        })
    }
}

/// Only a public API server needs a gateway. Until then, root runs no PAC script.
fn connect(config: &Arc<Config>) -> Connect {
    let config = config.clone();
    let connector = LazyLock::new(move || {
        gateway::connector(&config).map_err(|why| Failure::here(Cause::Unconfigured, why))
    });
    Arc::new(move |target| match &*connector {
        Ok(connect) => connect(target),
        Err(failure) => Box::pin(std::future::ready(Err(failure.clone()))),
    })
}
