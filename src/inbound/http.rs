//! HTTP clients: any number of plain requests, and then perhaps a CONNECT.

use std::sync::{Arc, OnceLock};

use tokio::time::{Instant, timeout, timeout_at};

use super::forward::{Exchange, Forwarded};
use super::head::{Head, Kind};
use super::refusal::{self, REFUSAL_TIMEOUT};
use super::shared::{Peer, Snapshot};
use super::tunnel::{self, Tunnel};
use crate::failure::{Cause, Failure, Hop, Phase};
use crate::gateway::Requester;
use crate::net::Stream;
use crate::net::http::head;
use crate::route::Client;
use crate::telemetry::{Protocol, Record};

const ESTABLISHED: &[u8] = b"HTTP/1.1 200 Connection established\r\n\r\n";

pub async fn serve(
    mut stream: Stream,
    peer: &Peer<'_>,
    mut deadline: Instant,
) -> Option<Box<Tunnel>> {
    let protocol = if peer.original.is_some() { Protocol::Transparent } else { Protocol::Http };
    let private = OnceLock::new();
    loop {
        let snapshot: Arc<Snapshot> = peer.inbound.snapshot.load_full();
        let mut record = Record::new(peer.address, protocol);
        let (head, length, client) =
            match read(&mut stream, peer, &snapshot, deadline, &mut record).await {
                Ok(request) => request,
                Err(failure) => {
                    refusal::send(stream, record, failure).await;
                    return None;
                }
            };
        let requester = Requester {
            client,
            fields: &head.fields,
            original: peer.original.map(|original| original.ip()),
        };
        let gateway = &snapshot.gateway;
        let forwarded = match head.kind {
            Kind::Connect => {
                stream.consume(length);
                match tunnel::open(gateway, head.target, requester, &mut stream, &mut record).await
                {
                    Ok(server) => return Some(Tunnel::new(stream, server, ESTABLISHED, record)),
                    Err(failure) => Forwarded::Refused(failure),
                }
            }
            Kind::Plain(plain) => {
                let (target, private) = (head.target, &private);
                let exchange =
                    Exchange { peer, gateway, requester, target, plain, length, private };
                Box::pin(exchange.run(&mut stream, &mut record)).await
            }
        };
        let is_kept = match forwarded {
            Forwarded::Done { is_kept } => is_kept,
            Forwarded::Upgraded(server) => return Some(Tunnel::new(stream, server, &[], record)),
            Forwarded::Refused(failure) => {
                refusal::send(stream, record, failure).await;
                return None;
            }
            Forwarded::Cut(failure) => {
                record.conclude(Err(failure));
                Box::pin(stream.abort()).await;
                return None;
            }
        };
        record.conclude(Ok(()));
        let timeouts = gateway.config.timeouts;
        drop((record, snapshot));

        let is_asked_again = is_kept
            && (head::has_begun(&mut stream)
                || tokio::select! {
                    biased;
                    more = timeout(timeouts.idle, begins(&mut stream)) => more == Ok(true),
                    () = peer.inbound.stopped() => false,
                });
        if !is_asked_again {
            // Between requests nothing is unread, so there is nothing to wait for.
            let patience = if is_kept { REFUSAL_TIMEOUT / 20 } else { REFUSAL_TIMEOUT };
            Box::pin(stream.close(patience)).await;
            return None;
        }
        deadline = Instant::now() + timeouts.head;
    }
}

/// Waits for another request. The empty line that some clients send after a body is not one.
async fn begins(stream: &mut Stream) -> bool {
    while let Ok(1..) = stream.fill().await {
        if head::has_begun(stream) {
            return true;
        }
    }
    false
}

/// Reads a head that may be served. It stays in the stream, and its length comes with it.
async fn read(
    stream: &mut Stream,
    peer: &Peer<'_>,
    snapshot: &Snapshot,
    deadline: Instant,
    record: &mut Record,
) -> Result<(Head, usize, Client), Failure> {
    let config = &snapshot.gateway.config;
    let parse = |bytes: &[u8]| Head::parse(bytes, &peer.inbound.via, peer.original);
    let read = match timeout_at(deadline, head::read(stream, config.limits.head_size, parse)).await
    {
        Ok(Ok(head)) => Ok(head),
        Ok(Err(head::Error::Parse(failure))) => Err(failure),
        Ok(Err(head::Error::Io(_))) => {
            Err(Failure::client(Cause::Malformed, "left in mid-request"))
        }
        Ok(Err(head::Error::TooLarge)) => {
            let why =
                format!("sent a head over {} bytes (limits.head_size)", config.limits.head_size);
            Err(Failure::client(Cause::HeadTooLarge, why))
        }
        Err(_) => Err(Failure::timeout(Hop::Client, Phase::Request, config.timeouts.head)),
    };
    if let Ok((head, _)) = &read {
        record.target = Some(head.target.clone());
        if matches!(head.kind, Kind::Connect) {
            record.protocol = Protocol::Connect;
        }
    }
    let client = peer.admission.clone()?;
    let (mut head, mut length) = read?;
    if head.has_looped {
        let why = "this request has been here before, so it would loop; check the upstreams";
        return Err(Failure::here(Cause::Loop, why));
    }
    let login = head.login.as_deref().and_then(|login| {
        let colon = login.iter().position(|&byte| byte == b':')?;
        Some((&login[..colon], &login[colon + 1..]))
    });
    // A redirected client knows of no proxy, so it cannot be asked for a password.
    if peer.original.is_none() {
        snapshot.policy.check_login(login)?;
    }
    if let Some(escaped_head) = head.escaped_head.take() {
        stream.consume(std::mem::replace(&mut length, escaped_head.len()));
        stream.unread(&escaped_head);
    }
    Ok((head, length, client))
}
