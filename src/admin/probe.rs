//! Whether the daemon is alive, and whether it is ready.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::AsyncWriteExt as _;
use tokio::time::timeout;

use super::Endpoint;
use crate::net::{Socket, Stream};

pub const KNOCK_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a new daemon is unready for want of its cluster's rules or its script. It has an end,
/// because the API server may be waiting for an image that comes through firsthop.
const START_TIMEOUT: Duration = Duration::from_secs(10);

/// Connects and leaves without a word, which the daemon neither logs nor counts. The kernel
/// accepts for a hung process too, so only the close in return shows that somebody attends.
pub async fn knock(listener: SocketAddr, patience: Duration) -> io::Result<()> {
    let knocked = timeout(patience, async {
        let mut stream = Stream::from(Socket::connect(listener).await?);
        stream.shutdown().await?;
        stream.fill().await.map(drop)
    });
    knocked.await?
}

/// Whether a knock's `error` proves the listener dead. Having no descriptor left for the knock
/// does not, and is no reason to have every tunnel cut by a restart.
pub fn is_fatal(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::ConnectionRefused | ErrorKind::TimedOut)
}

impl Endpoint {
    /// Fails only for what a restart would mend.
    pub(super) async fn liveness(&self) -> Result<(), String> {
        let Some(address) = self.view().knocked else { return Ok(()) };
        match knock(address, KNOCK_TIMEOUT).await {
            Err(why) if is_fatal(&why) => Err(format!("{address} does not answer: {why}")),
            _ => Ok(()),
        }
    }

    /// Fails while a new client would be turned away, or might be routed by half the rules.
    ///
    /// Upstreams have no say. Every instance shares them, so one outage would take all pods with
    /// a sidecar out of their Services, though traffic in the cluster needs no upstream.
    pub(super) fn readiness(&self) -> Result<(), String> {
        let gateway = self.gateway();
        let limit = self.service.capacity.limit(&gateway.config.limits);
        if self.service.capacity.open() >= limit {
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
