//! Clients that know that they talk to a proxy. Their first byte tells HTTP, SOCKS and TLS apart.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::capacity::ConnectionPermit;
use super::refusal::REFUSAL_TIMEOUT;
use super::shared::{Inbound, Peer};
use super::tunnel::Tunnel;
use super::{http, socks};
use crate::failure::{Cause, Failure, Hop, Phase};
use crate::net::tls::{self, Acceptor};
use crate::net::{Socket, Stream};
use crate::telemetry::{Protocol, Record};

/// How long a stop waits for a new client that has not yet said anything.
const FIRST_BYTE_GRACE: Duration = Duration::from_secs(1);

/// A connection's task. What only the negotiation needs is on the heap, so an idle tunnel is small.
pub async fn serve(
    inbound: Arc<Inbound>,
    socket: Socket,
    address: SocketAddr,
    local: SocketAddr,
    permit: ConnectionPermit,
) {
    let Some(mut tunnel) = Box::pin(negotiate(&inbound, socket, address, local, &permit)).await
    else {
        return;
    };
    tunnel.run().await;
}

/// Serves a connection until it ends or becomes a tunnel.
async fn negotiate(
    inbound: &Inbound,
    socket: Socket,
    address: SocketAddr,
    local: SocketAddr,
    permit: &ConnectionPermit,
) -> Option<Box<Tunnel>> {
    let snapshot = inbound.snapshot.load_full();
    let admission = permit
        .check()
        .and_then(|()| snapshot.policy.admit(&socket, address, local, &snapshot.gateway));
    let patience = snapshot.gateway.config.timeouts.head;
    let patience = if admission.is_ok() { patience } else { patience.min(REFUSAL_TIMEOUT) };
    let began = Instant::now();
    let deadline = began + patience;

    let sniffed = {
        let mut sniffing = std::pin::pin!(sniff(socket.into(), &snapshot.tls));
        match timeout_at(began + patience.min(FIRST_BYTE_GRACE), &mut sniffing).await {
            Ok(sniffed) => Ok(sniffed),
            Err(_) => tokio::select! {
                biased;
                sniffed = timeout_at(deadline, sniffing) => sniffed,
                () = inbound.stopped() => return None,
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
    let peer = Peer { inbound, address, admission, original: None };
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
