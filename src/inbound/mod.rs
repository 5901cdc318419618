//! The client's side: accept, sniff, parse a target, connect, relay.

mod access;
mod capacity;
pub mod claim;
mod forward;
pub mod head;
mod http;
mod one_request;
mod refusal;
mod socks;
mod transparent;
mod tunnel;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwap;
use tokio::net::TcpListener;
use tokio::sync::SetOnce;
use tokio::time::{Instant, timeout_at};

pub use self::access::Access;
use self::capacity::{Capacity, ConnectionPermit};
use self::tunnel::Tunnel;
use crate::failure::{Cause, Failure, Hop, Phase};
use crate::gateway::Gateway;
use crate::net::tls::{self, Acceptor};
use crate::net::{Socket, Stream};
use crate::route::Client;
use crate::telemetry::{Protocol, Record};

/// How long a client that will be refused anyway gets to say what it speaks.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(2);

/// How long a new client may say nothing and still be waited for by a stop.
const FIRST_WORD: Duration = Duration::from_secs(1);

/// What all connections share, across reloads.
pub struct Service {
    pub snapshot: ArcSwap<Snapshot>,
    pub capacity: Capacity,
    /// This instance in `Via`. To see it again is a loop.
    via: String,
    via_value: ::http::HeaderValue,
    via_line: String,
    outbound: transparent::Outbound,
    /// Once set, each answer to a plain request closes its connection.
    is_retiring: AtomicBool,
    /// Once set, connections that wait before or between requests are closed.
    stopping: SetOnce<()>,
}

/// One configuration, ready to serve. A request keeps the one that it started with.
pub struct Snapshot {
    pub gateway: Arc<Gateway>,
    pub access: Access,
    pub tls: Acceptor,
}

/// A client whose protocol is known.
struct Peer<'a> {
    service: &'a Service,
    address: SocketAddr,
    /// What kind of client it is, or why it will be refused.
    admission: Result<Client, Failure>,
    /// What it dialled, if the firewall redirected it.
    original: Option<SocketAddr>,
}

/// How a listener's clients come to it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Proxy,
    Transparent,
}

impl Service {
    pub fn new(snapshot: Snapshot, descriptors: usize) -> std::io::Result<Arc<Self>> {
        let via = format!("1.1 firsthop-{:016x}", u64::from_ne_bytes(crate::sys::random()?));
        Ok(Arc::new(Self {
            snapshot: ArcSwap::from_pointee(snapshot),
            capacity: Capacity::new(descriptors),
            via_value: via.parse().map_err(std::io::Error::other)?,
            via_line: format!("Via: {via}\r\n"),
            via,
            outbound: transparent::Outbound::default(),
            is_retiring: AtomicBool::new(false),
            stopping: SetOnce::new(),
        }))
    }

    /// Serves the connections of the listener that is bound to `local`, until it is dropped.
    pub async fn accept(
        self: Arc<Self>,
        listener: Arc<TcpListener>,
        local: SocketAddr,
        mode: Mode,
    ) {
        let mut is_failing = false;
        loop {
            match listener.accept().await {
                Ok((tcp, address)) => {
                    is_failing = false;
                    let address = SocketAddr::new(address.ip().to_canonical(), address.port());
                    let Some(seat) = ConnectionPermit::take(&self, address.ip()) else { continue };
                    let socket = Socket::accepted(tcp);
                    match mode {
                        Mode::Proxy => tokio::spawn(serve(socket, address, local, seat)),
                        Mode::Transparent => {
                            tokio::spawn(transparent::serve(socket, address, local, seat))
                        }
                    };
                }
                Err(error) if error.kind() == std::io::ErrorKind::ConnectionAborted => {}
                // Out of descriptors, most likely. Clients wait in the backlog until some are free.
                Err(error) => {
                    if !std::mem::replace(&mut is_failing, true) {
                        tracing::warn!(address = %local, "cannot accept connections: {error}");
                    }
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    /// Sends clients to a successor as soon as that breaks nothing.
    pub fn retire(&self) {
        self.is_retiring.store(true, Relaxed);
    }

    /// As [`Self::retire`], and closes the connections that are between requests.
    pub fn stop(&self) {
        self.retire();
        _ = self.stopping.set(());
    }
}

/// A connection's task. It is small, because all that a tunnel no longer needs was on the heap.
async fn serve(socket: Socket, address: SocketAddr, local: SocketAddr, seat: ConnectionPermit) {
    let Some(mut tunnel) = Box::pin(negotiate(socket, address, local, &seat)).await else { return };
    tunnel.run().await;
}

/// Serves a connection until it ends or becomes a tunnel.
async fn negotiate(
    socket: Socket,
    address: SocketAddr,
    local: SocketAddr,
    seat: &ConnectionPermit,
) -> Option<Box<Tunnel>> {
    let service = seat.service();
    let snapshot = service.snapshot.load_full();
    let admission = seat
        .check()
        .and_then(|()| snapshot.access.admit(&socket, address, local, &snapshot.gateway));
    let patience = snapshot.gateway.config.timeouts.head;
    let patience = if admission.is_ok() { patience } else { patience.min(REFUSAL_TIMEOUT) };
    let began = Instant::now();
    let deadline = began + patience;

    let sniffed = {
        let mut sniffing = std::pin::pin!(sniff(socket.into(), &snapshot.tls));
        match timeout_at(began + patience.min(FIRST_WORD), &mut sniffing).await {
            Ok(sniffed) => Ok(sniffed),
            Err(_) => tokio::select! {
                biased;
                sniffed = timeout_at(deadline, sniffing) => sniffed,
                _ = service.stopping.wait() => return None,
            },
        }
    };
    let stream = match sniffed
        .unwrap_or_else(|_| Err(Failure::timeout(Hop::Client, Phase::Request, patience)))
    {
        Ok(stream) => stream?,
        Err(failure) => {
            Record::new(address, Protocol::Http).conclude(Err(admission.err().unwrap_or(failure)));
            return None;
        }
    };
    drop(snapshot);
    let peer = Peer { service, address, admission, original: None };
    match stream.ahead().first() {
        Some(4 | 5) => socks::serve(stream, &peer, deadline).await,
        _ => http::serve(stream, &peer, deadline).await,
    }
}

/// Reads the client's first bytes, from inside TLS if that is what they begin.
///
/// One that leaves without a word is a health check, and gets no log line.
async fn sniff(mut stream: Stream, tls: &Acceptor) -> Result<Option<Stream>, Failure> {
    _ = stream.fill().await;
    if stream.ahead().first() == Some(&tls::HANDSHAKE) {
        stream = tls.accept(stream).await.map_err(|why| {
            let detail = format!("failed the TLS handshake: {why}");
            Failure::new(Hop::Client, Phase::Tls, Cause::Tls, detail)
                .and("it has to trust this listener's CA, or use http://")
        })?;
        _ = stream.fill().await;
    }
    if stream.ahead().is_empty() {
        stream.close(REFUSAL_TIMEOUT).await;
        return Ok(None);
    }
    Ok(Some(stream))
}
