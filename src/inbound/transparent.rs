//! Connections that the firewall redirects, from clients that know of no proxy.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use socket2::SockRef;
use tokio::time::{Instant, timeout};

use super::capacity::ConnectionPermit;
use super::claim::{Claim, redirected_target};
use super::tunnel::{self, Tunnel};
use super::{Peer, Service, http, refusal};
use crate::failure::{Cause, Failure};
use crate::gateway::Requester;
use crate::net::{Socket, Stream};
use crate::telemetry::{Protocol, Record};

/// After this long without a byte, the server is taken to speak first.
const SILENCE: Duration = Duration::from_millis(500);
/// For the rest of a ClientHello or a request's head.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(3);

/// Our own tunnels for redirected clients. One that arrives here was redirected in its turn, by a
/// firewall that does not spare firsthop.
#[derive(Default)]
pub(super) struct Outbound(Mutex<HashSet<Ends>>);

/// Source and destination. Connections to different destinations may have the same source.
type Ends = (SocketAddr, SocketAddr);

struct Listed<'a>(&'a Outbound, Ends);

pub(super) async fn serve(
    socket: Socket,
    address: SocketAddr,
    local: SocketAddr,
    seat: ConnectionPermit,
) {
    let Some(mut tunnel) = Box::pin(negotiate(socket, address, local, &seat)).await else { return };
    let server = tunnel.server_socket().tcp();
    let ends = server.local_addr().ok().zip(server.peer_addr().ok());
    let _listed = ends.map(|ends| seat.service().outbound.list(ends));
    tunnel.run().await;
}

async fn negotiate(
    socket: Socket,
    address: SocketAddr,
    local: SocketAddr,
    seat: &ConnectionPermit,
) -> Option<Box<Tunnel>> {
    let service = seat.service();
    let snapshot = service.snapshot.load_full();
    let gateway = &snapshot.gateway;
    let admission =
        seat.check().and_then(|()| snapshot.access.admit(&socket, address, local, gateway));
    let original = original_destination(&socket);
    let mut stream = Stream::from(socket);
    let patience = match &original {
        // Here the client speaks first, though a browser may connect long before it does.
        Ok(to) if admission.is_ok() && [80, 443].contains(&to.port()) => {
            [gateway.config.timeouts.head; 2]
        }
        _ => [SILENCE, CLAIM_TIMEOUT],
    };
    let claim = read_claim(&mut stream, service, gateway.config.limits.head_size, patience).await;

    let admitted = admission.and_then(|client| {
        let is_own =
            original.as_ref().is_ok_and(|&to| service.outbound.all().contains(&(address, to)));
        if is_own || matches!(claim, Claim::Own) {
            let why = "the firewall redirects firsthop's own connections, so they would loop";
            return Err(Failure::here(Cause::Loop, why));
        }
        Ok((client, original?))
    });
    let record = || Record::new(address, Protocol::Transparent);
    let (client, original) = match admitted {
        Ok(admitted) => admitted,
        Err(failure) => return refuse(stream, &claim, record(), failure).await,
    };
    let target = redirected_target(claim.name().cloned(), original);
    let requester =
        Requester { client, fields: service.via_line.as_bytes(), original: Some(original.ip()) };
    // Corporate proxies refuse a CONNECT to port 80, so HTTP goes to them as requests.
    if matches!(claim, Claim::Http(_)) && !gateway.is_direct(client, &target, original.ip()) {
        let deadline = Instant::now() + gateway.config.timeouts.head;
        drop(snapshot);
        let peer = Peer { service, address, admission: Ok(client), original: Some(original) };
        return Box::pin(http::serve(stream, &peer, deadline)).await;
    }
    let mut record = record();
    match tunnel::open(gateway, target, requester, &mut stream, &mut record).await {
        Ok(server) => Some(Tunnel::new(stream, server, &[], record)),
        Err(failure) => refuse(stream, &claim, record, failure).await,
    }
}

async fn refuse(
    stream: Stream,
    claim: &Claim,
    mut record: Record,
    failure: Failure,
) -> Option<Box<Tunnel>> {
    match claim {
        Claim::Http(_) | Claim::Own => refusal::send(stream, record, failure).await,
        // No other protocol has a way to say why, so the client gets a reset.
        Claim::Tls(_) | Claim::Unknown => record.conclude(Err(failure)),
    }
    None
}

pub(super) fn original_destination(socket: &Socket) -> Result<SocketAddr, Failure> {
    let canonical =
        |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
    let redirected = || {
        let (here, socket) =
            (canonical(socket.tcp().local_addr().ok()?), SockRef::from(socket.tcp()));
        let original =
            if here.is_ipv4() { socket.original_dst_v4() } else { socket.original_dst_v6() };
        original.ok()?.as_socket().map(canonical).filter(|&original| original != here)
    };
    redirected().ok_or_else(|| {
        Failure::client(
            Cause::Loop,
            "came straight to the transparent port, which is for the firewall",
        )
    })
}

/// Reads until the client has named its server, or plainly will not. The bytes stay in `stream`.
async fn read_claim(
    stream: &mut Stream,
    service: &Service,
    limit: usize,
    [for_first_byte, for_all]: [Duration; 2],
) -> Claim {
    let whole = async {
        // Each look parses from the start, so a client that drips gets a bounded number of them.
        for _ in 0..1024 {
            if let Some(claim) = Claim::parse(stream.ahead(), &service.via) {
                return Some(claim);
            }
            let patience = if stream.ahead().is_empty() { for_first_byte } else { for_all };
            if stream.ahead().len() >= limit
                || !matches!(timeout(patience, stream.fill()).await, Ok(Ok(1..)))
            {
                break;
            }
        }
        None
    };
    timeout(for_all, whole).await.ok().flatten().unwrap_or(Claim::Unknown)
}

impl Outbound {
    fn list(&self, ends: Ends) -> Listed<'_> {
        self.all().insert(ends);
        Listed(self, ends)
    }

    fn all(&self) -> MutexGuard<'_, HashSet<Ends>> {
        self.0.lock()
    }
}

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        self.0.all().remove(&self.1);
    }
}
