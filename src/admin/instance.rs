//! The running daemon as the admin endpoint sees it, and whether it is alive and ready.

use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::{Mutex, MutexGuard};

use super::probe::{CHECK_TIMEOUT, check_listener, proves_dead};
use crate::config::Listen;
use crate::discover::{Discovery, SourceStatus};
use crate::gateway::Gateway;
use crate::inbound::{Inbound, Mode};

/// How long a new daemon is unready for want of its cluster's rules or its script. The wait has to
/// end, because the API server may itself be waiting for an image that comes through firsthop.
const START_TIMEOUT: Duration = Duration::from_secs(10);

/// It lasts across reloads.
pub struct Instance {
    pub inbound: Arc<Inbound>,
    pub(super) started: Instant,
    pub(super) start_time: SystemTime,
    view: Mutex<View>,
}

/// What the daemon keeps up to date for the endpoint.
#[derive(Clone, Default)]
pub struct View {
    pub listeners: Vec<(Listen, Mode)>,
    /// The listener that shows whether the daemon is alive.
    pub checked_listener: Option<SocketAddr>,
    /// It is weak, so that a lingering admin connection does not keep discovery running.
    pub discovery: Weak<Discovery>,
    /// When it was, and why it failed.
    pub last_reload: Option<(Instant, Option<String>)>,
    pub reloads: u64,
}

impl Instance {
    pub fn new(inbound: Arc<Inbound>) -> Arc<Self> {
        let (started, start_time) = (Instant::now(), SystemTime::now());
        Arc::new(Self { inbound, started, start_time, view: Mutex::default() })
    }

    pub fn view(&self) -> MutexGuard<'_, View> {
        self.view.lock()
    }

    pub(super) fn gateway(&self) -> Arc<Gateway> {
        self.inbound.snapshot.load().gateway.clone()
    }

    pub(super) fn sources(&self) -> Vec<SourceStatus> {
        let discovery = self.view().discovery.upgrade();
        discovery.map(|discovery| discovery.status()).unwrap_or_default()
    }

    /// Fails only for what a restart would mend.
    pub(super) async fn liveness(&self) -> Result<(), String> {
        let Some(address) = self.view().checked_listener else { return Ok(()) };
        match check_listener(address, CHECK_TIMEOUT).await {
            Err(why) if proves_dead(&why) => Err(format!("{address} does not answer: {why}")),
            _ => Ok(()),
        }
    }

    /// Fails while a new client would be turned away, or might be routed by half the rules.
    ///
    /// Upstreams have no say. Every instance shares them, so one outage would take all pods with
    /// a sidecar out of their Services, though traffic in the cluster needs no upstream.
    pub(super) fn readiness(&self) -> Result<(), String> {
        let gateway = self.gateway();
        let limit = self.inbound.capacity.limit(&gateway.config.limits);
        if self.inbound.capacity.open() >= limit {
            return Err(format!("at its limit of {limit} connections"));
        }
        if self.started.elapsed() < START_TIMEOUT {
            if let Some(source) = self.sources().iter().find(|source| !source.in_step) {
                return Err(format!("starting: {}: {}", source.source, source.detail));
            }
            if let Some((_, Err(fault))) = gateway.script() {
                return Err(format!("starting: {}", fault.failure()));
            }
        }
        Ok(())
    }
}
