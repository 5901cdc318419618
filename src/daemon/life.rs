//! The daemon's life, from its first line to its last connection, as signals steer it.

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use futures_util::FutureExt as _;
use futures_util::future::Fuse;
use sd_notify::NotifyState;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tracing::{error, info, warn};

use super::listeners::{BoundSocket, Source};
use super::{Daemon, Error, handover, manager};
use crate::config::{Config, Environment, Flags, Listen, Needs, PacSource, Traffic};
use crate::inbound::Mode;
use crate::net::tls::CA_FILE;
use crate::{sys, telemetry};

struct Signals {
    hangup: Signal,
    upgrade: Signal,
    terminate: Signal,
    interrupt: Signal,
}

enum Order {
    Reload,
    Upgrade,
    Stop,
}

/// Serves until it is stopped or succeeded. Dropping the runtime then resets whatever is left.
pub async fn run(config: Config, flags: &Flags, environment: &Environment) -> Result<(), Error> {
    let mut signals = Signals::new()?;
    let program = handover::program();
    let is_successor = environment.get(handover::VARIABLE).is_some();
    let spares = if is_successor { handover::receive()? } else { activated()? };
    let mut daemon = Daemon::start_with(config, spares, is_successor)?;
    daemon.announce(environment, None);
    info!(pid = std::process::id(), version = env!("CARGO_PKG_VERSION"), "ready");
    if is_successor {
        handover::confirm()?;
    } else {
        manager::tell(&[NotifyState::Ready]);
    }

    let mut successor = std::pin::pin!(Fuse::terminated());
    let mut is_upgrading = false;
    let is_succeeded = loop {
        let order = tokio::select! {
            order = signals.next() => order,
            started = &mut successor => match started {
                Ok(id) => {
                    manager::tell(&[NotifyState::MainPid(id)]);
                    info!(successor = id, "handed over");
                    break true;
                }
                Err(why) => {
                    error!("upgrade failed, so this process keeps serving: {why}");
                    is_upgrading = false;
                    continue;
                }
            },
            () = daemon.feed_watchdog(environment) => continue,
        };
        match (order, &program) {
            (Order::Stop, _) => break false,
            _ if is_upgrading => warn!("a successor is starting; send the signal to it"),
            (Order::Reload, _) => daemon.reload_from(flags, environment).await,
            (Order::Upgrade, Err(why)) => {
                error!("upgrade failed: our binary's path is unknown: {why}")
            }
            (Order::Upgrade, Ok(program)) => {
                is_upgrading = true;
                successor.set(
                    handover::start_successor(program.clone(), daemon.listeners.spares()).fuse(),
                );
            }
        }
    };
    successor.set(Fuse::terminated());
    daemon.drain(is_succeeded, &mut signals).await;
    Ok(())
}

fn activated() -> io::Result<Vec<BoundSocket>> {
    let sockets = sys::process::activated_sockets()?.into_iter();
    sockets.map(|socket| BoundSocket::adopt(socket, Source::ServiceManager)).collect()
}

/// The listener to knock at. The pods' address may not exist, and a VPN's may go: neither is a
/// reason to be killed.
fn surest(listeners: &[Listen]) -> Option<SocketAddr> {
    let may_go =
        |address: &SocketAddr| !address.ip().is_loopback() && !address.ip().is_unspecified();
    listeners.iter().filter(|listen| !listen.pods).map(|listen| listen.address).min_by_key(may_go)
}

impl Daemon {
    async fn feed_watchdog(&self, environment: &Environment) {
        match (manager::watchdog_interval(environment), surest(&self.listeners.proxies())) {
            (Some(interval), Some(listener)) => manager::feed_watchdog(listener, interval).await,
            (Some(interval), None) => {
                manager::tell(&[NotifyState::Watchdog]);
                sleep(interval).await;
            }
            (None, _) => std::future::pending().await,
        }
    }

    async fn reload_from(&mut self, flags: &Flags, environment: &Environment) {
        if let Ok(now) = NotifyState::monotonic_usec_now() {
            manager::tell(&[NotifyState::Reloading, now]);
        }
        let (old, old_addresses) = (self.config.clone(), self.listeners.own().listeners);
        let sources = (flags.clone(), environment.clone());
        let loading =
            spawn_blocking(move || Config::load(&sources.0, &sources.1, Needs::Everything));
        let reloaded = async { self.reload(loading.await.map_err(io::Error::other)??).await };
        let reloaded = reloaded.await;
        let error = reloaded.as_ref().err().map(ToString::to_string);
        self.endpoint.view().last_reload = Some((Instant::now(), error));
        match reloaded {
            Ok(()) => {
                telemetry::log::configure(self.config.log);
                if self.config.threads != old.threads {
                    warn!("a change of `threads` needs a restart, or an upgrade by SIGUSR2");
                }
                self.announce(environment, Some(&old_addresses));
                info!("reloaded");
                manager::tell(&[NotifyState::Ready, NotifyState::Status("")]);
            }
            Err(why) => {
                let why = format!("reload failed, so the old configuration stays: {why}");
                error!("{why}");
                manager::tell(&[NotifyState::Ready, NotifyState::Status(&why.replace('\n', " "))]);
            }
        }
    }

    /// Says where it listens and where traffic goes. After a reload, `known` listeners are left out.
    fn announce(&self, environment: &Environment, known: Option<&[SocketAddr]>) {
        let config = &self.config;
        config.warnings.iter().for_each(|warning| warn!("{warning}"));
        for (listen, mode) in self.listeners.all() {
            let address = listen.address;
            if known.is_none_or(|known| !known.contains(&address)) {
                info!(%address, transparent = (mode == Mode::Transparent).then_some(true), "listening");
                if !address.ip().is_loopback() && listen.allow.is_empty() && !listen.pods {
                    warn!(%address, "only this host may use this listener until `allow` names others");
                }
            }
        }
        for upstream in &config.upstreams {
            let url = upstream.url.as_ref().map_or("direct".to_owned(), ToString::to_string);
            let only = match upstream.use_for {
                Traffic::All => None,
                Traffic::Tunnels => Some("tunnels"),
                Traffic::Requests => Some("requests"),
            };
            info!(url, use_for = only, from = upstream.origin, "upstream");
        }
        match config.pac.as_ref().map(|pac| &pac.source) {
            Some(PacSource::File(path)) => info!(pac = %path.display(), "a script picks the way"),
            // A query may hold a token.
            Some(PacSource::Url(url)) => {
                info!(pac = url.split('?').next(), "a script picks the way")
            }
            None if config.upstreams.is_empty() => {
                info!("no upstream is set, so everything goes direct")
            }
            None => {}
        }
        self.publish_local_ca(environment);
        if known.is_none() {
            if let Some(address) = self.listeners.admin() {
                info!(%address, "admin endpoint");
            }
            if let Some(url) = crate::config::client_url(&self.listeners.proxies()) {
                info!(
                    "to use it: export HTTPS_PROXY={url} HTTP_PROXY={url}, or see `firsthop env`"
                );
            }
        }
    }

    /// A unit's state directory may be root's alone, so users get a copy in its runtime directory.
    fn publish_local_ca(&self, environment: &Environment) {
        let pem = self.service.snapshot.load().tls.prepare_local_ca();
        if let Some((pem, directory)) = pem.zip(environment.get("RUNTIME_DIRECTORY")) {
            let path = Path::new(directory).join(CA_FILE);
            if let Err(why) = sys::file::write_atomic(&path, pem.as_bytes(), 0o644) {
                warn!("cannot write {}: {why}", path.display());
            }
        }
    }

    /// Waits for open connections: for long after a hand-over, and briefly after a stop.
    async fn drain(mut self, is_succeeded: bool, signals: &mut Signals) {
        if !is_succeeded {
            manager::tell(&[NotifyState::Stopping]);
        }
        self.stop_accepting().await;
        let Self { service, config, discovery, .. } = self;
        // The state file has one writer, which is now the successor.
        drop(discovery);
        let mut is_stopped = async |limit: Duration| {
            tokio::select! {
                () = service.capacity.emptied() => false,
                () = sleep(limit) => false,
                () = signals.stop() => true,
            }
        };
        service.retire();
        if !is_succeeded || is_stopped(config.timeouts.upgrade).await {
            info!(open = service.capacity.open(), "stopping");
            service.stop();
            is_stopped(config.timeouts.drain).await;
        }
        if let open @ 1.. = service.capacity.open() {
            warn!(open, "resetting the connections that are still open");
        }
    }
}

impl Signals {
    fn new() -> io::Result<Self> {
        // Log rotation sends this to many daemons, and by default it kills. The handler stays.
        drop(signal(SignalKind::user_defined1())?);
        Ok(Self {
            hangup: signal(SignalKind::hangup())?,
            upgrade: signal(SignalKind::user_defined2())?,
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    async fn next(&mut self) -> Order {
        tokio::select! {
            biased;
            _ = self.terminate.recv() => Order::Stop,
            _ = self.interrupt.recv() => Order::Stop,
            _ = self.hangup.recv() => Order::Reload,
            _ = self.upgrade.recv() => Order::Upgrade,
        }
    }

    async fn stop(&mut self) {
        while !matches!(self.next().await, Order::Stop) {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_watchdog_depends_on_no_address_that_may_be_missing() {
        let all = [("169.254.20.20:1", true), ("10.8.0.2:1", false), ("127.0.0.1:1", false)].map(
            |(address, pods)| Listen { address: address.parse().unwrap(), allow: Vec::new(), pods },
        );

        assert_eq!(surest(&all), Some(all[2].address));
        assert_eq!(surest(&all[..2]), Some(all[1].address));
        assert_eq!(surest(&all[..1]), None);
    }
}
