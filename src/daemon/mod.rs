//! The running proxy: its listeners, its reloads and its end.

mod handover;
mod life;
mod listeners;
pub mod manager;
#[cfg(test)]
mod tests;
mod validate;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use tokio::runtime::{Builder, Runtime};
use tokio::task::{JoinSet, spawn_blocking};

pub use self::life::run;
use self::listeners::{BoundSocket, Listeners};
pub use self::validate::validate;
use crate::admin::Endpoint;
pub use crate::command::Error;
use crate::config::{self, Config, Listen, User};
use crate::discover::Discovery;
use crate::gateway::{Connector, Gateway};
use crate::inbound::{ClientPolicy, Inbound, Snapshot};
use crate::net::Resolver;
use crate::net::tls::Acceptor;
use crate::route::Origin;
use crate::sys;
use crate::telemetry::Tally;

/// More threads than this only add memory: one moves gigabytes a second.
const MAX_THREADS: usize = 4;

pub struct Daemon {
    pub service: Arc<Inbound>,
    endpoint: Arc<Endpoint>,
    config: Arc<Config>,
    listeners: Listeners,
    accepting: JoinSet<()>,
    resolver: Arc<Resolver>,
    connector: Connector,
    discovery: Arc<Discovery>,
}

/// The runtime for a daemon with this configuration.
pub fn runtime(config: &Config) -> std::io::Result<Runtime> {
    let cores =
        std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MAX_THREADS));
    match config.threads.unwrap_or(cores) {
        1 => Builder::new_current_thread().enable_all().build(),
        threads => Builder::new_multi_thread().worker_threads(threads).enable_all().build(),
    }
}

impl Daemon {
    /// Serves on sockets of its own.
    pub fn start(config: Config) -> Result<Self, Error> {
        Self::start_with(config, Vec::new(), false)
    }

    /// Serves on a free loopback port that only this user and root can reach.
    pub fn private(config: Config) -> Result<Self, Error> {
        let address = SocketAddr::new(Ipv4Addr::LOCALHOST.into(), 0);
        let user = rustix::process::geteuid().as_raw();
        Self::start(Config {
            listen: vec![Listen { address, allow: Vec::new(), pods: false }],
            transparent: Vec::new(),
            allow_users: vec![User { name: user.to_string(), origin: Origin::BuiltIn }],
            clients: Vec::new(),
            admin: None,
            ..config
        })
    }

    /// Serves, using `spares` where it can. A successor takes the admin socket's path over.
    fn start_with(
        config: Config,
        spares: Vec<BoundSocket>,
        is_successor: bool,
    ) -> Result<Self, Error> {
        let config = Arc::new(config);
        let descriptors = sys::process::raise_descriptor_limit();
        let resolver = Resolver::new(&config);
        validate::refuse_shared_address(&config)?;
        // Ahead of binding, as the usual reason for a taken port is a firsthop that is the upstream.
        validate::refuse_own_upstream(&config, &config.addresses(), &resolver)?;
        if is_successor {
            // To fail after taking the admin socket's path would leave the predecessor without it.
            validate(&config)?;
        }
        let listeners = Listeners::bind(&config, spares, None, is_successor)?;
        let connector = Connector::default();
        let discovery = Arc::new(Discovery::start(&config, connector.connect()));
        let snapshot = snapshot(&config, &listeners, &resolver, &discovery, None)?;
        connector.set(snapshot.gateway.clone());
        let service = Inbound::new(snapshot, descriptors)?;
        let (endpoint, accepting) = (Endpoint::new(service.clone()), JoinSet::new());
        let mut daemon = Self {
            service,
            endpoint,
            config,
            listeners,
            accepting,
            resolver,
            connector,
            discovery,
        };
        daemon.accept();
        Ok(daemon)
    }

    /// Where clients connect.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.listeners.proxies().iter().map(|listen| listen.address).collect()
    }

    /// Puts `config` in force whole, or not at all. Open connections go on as they began.
    async fn reload(&mut self, config: Config) -> Result<(), Error> {
        let config = Arc::new(config);
        validate::refuse_lost_upstream(&self.config, &config)?;
        let listeners =
            Listeners::bind(&config, self.listeners.spares(), Some(&self.listeners), false)?;
        let discovery = match config.discovery.enabled == self.config.discovery.enabled {
            true => self.discovery.clone(),
            false => Arc::new(Discovery::start(&config, self.connector.connect())),
        };
        let parts = (config.clone(), listeners.clone(), self.resolver.clone(), discovery.clone());
        let old = self.service.snapshot.load_full();
        let building = spawn_blocking(move || {
            snapshot(&parts.0, &parts.1, &parts.2, &parts.3, Some(&old.tls))
        });
        let snapshot = building.await.map_err(std::io::Error::other)??;

        self.resolver.reconfigure(&config);
        self.connector.set(snapshot.gateway.clone());
        discovery.reconfigure(&config);
        self.service.snapshot.store(Arc::new(snapshot));
        (self.config, self.listeners, self.discovery) = (config, listeners, discovery);
        self.accept();
        Ok(())
    }

    /// Stops, after a moment for the last bytes of clients that have already left.
    pub async fn finish(mut self) {
        self.stop_accepting().await;
        self.service.stop();
        _ = tokio::time::timeout(self.config.timeouts.drain, self.service.capacity.emptied()).await;
    }

    fn accept(&mut self) {
        Tally::switch(self.config.admin.is_some());
        let mut view = self.endpoint.view();
        view.listeners = self.listeners.all().map(Into::into).collect();
        view.knocked = config::client_address(&self.listeners.proxies());
        view.discovery = Arc::downgrade(&self.discovery);
        self.accepting = self.listeners.serve(&self.endpoint);
    }

    /// Closes this process's hold on its listeners. One that is shared stays open for the others.
    async fn stop_accepting(&mut self) {
        self.accepting.shutdown().await;
        self.listeners = Listeners::default();
    }
}

fn snapshot(
    config: &Arc<Config>,
    listeners: &Listeners,
    resolver: &Arc<Resolver>,
    discovery: &Discovery,
    old_tls: Option<&Acceptor>,
) -> Result<Snapshot, config::Error> {
    let own = listeners.own();
    let proxies: Vec<SocketAddr> =
        listeners.proxies().iter().map(|listen| listen.address).collect();
    validate::refuse_own_upstream(config, &own.listeners, resolver)?;
    Ok(Snapshot {
        tls: Acceptor::new(config, &proxies, old_tls).map_err(config::Error::new)?,
        policy: ClientPolicy::new(
            config,
            listeners.all().map(|(listen, _)| listen.clone()).collect(),
        )?,
        gateway: Arc::new(Gateway::new(
            config.clone(),
            resolver.clone(),
            discovery.learned(),
            own,
        )?),
    })
}
