//! HTTP clients: any number of plain requests, and then perhaps a CONNECT.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::io::AsyncWriteExt as _;
use tokio::time::{Instant, timeout, timeout_at};

use super::forward::{Exchange, Outcome, client_cut};
use super::head::Head;
use super::head_budget;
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
        let gateway = &snapshot.gateway;
        let original = peer.original.map(|it| it.ip()).filter(|it| !gateway.is_stand_in(it));
        let requester = Requester { client, fields: &head.fields, original };
        let outcome = match head.plain {
            None => {
                stream.consume(length);
                let opened =
                    tunnel::open(gateway, head.target, requester, &mut stream, &mut record);
                opened.await.map_or_else(Outcome::Refused, |it| Outcome::Tunnel(it, ESTABLISHED))
            }
            Some(plain) => match gateway.by_name(&head.target) {
                Ok(target) => {
                    let (is_renamed, private) = (target != head.target, &private);
                    record.target = Some(target.clone());
                    let exchange = Exchange {
                        peer,
                        gateway,
                        requester,
                        target,
                        is_renamed,
                        plain,
                        length,
                        private,
                    };
                    Box::pin(exchange.run(&mut stream, &mut record)).await
                }
                Err(failure) => Outcome::Refused(failure),
            },
        };
        let timeouts = gateway.config.timeouts;
        let is_kept = match outcome {
            Outcome::Done { is_kept } => is_kept,
            Outcome::Tunnel(server, answer) => {
                return Some(Tunnel::new(stream, server, answer, record, gateway));
            }
            Outcome::Refused(failure) => {
                refusal::send(stream, record, failure).await;
                return None;
            }
            Outcome::Cut(failure) => {
                drop(snapshot);
                record.conclude(Err(failure));
                Box::pin(abort(stream, record, timeouts.idle)).await;
                return None;
            }
        };
        drop(snapshot);
        if stream.socket().unsent() > 0
            && !Box::pin(send_rest(&mut stream, &mut record, peer, timeouts.idle)).await
        {
            return None;
        }
        record.conclude(Ok(()));
        drop(record);

        let is_asked_again = is_kept
            && (head::has_begun(&mut stream)
                || tokio::select! {
                    biased;
                    more = timeout(timeouts.idle, begins(&mut stream)) => more == Ok(true),
                    () = peer.inbound.stopped() => false,
                });
        if !is_asked_again {
            // Between requests nothing is unread, so there is nothing to wait for.
            let limit = if is_kept { REFUSAL_TIMEOUT / 20 } else { REFUSAL_TIMEOUT };
            Box::pin(stream.close(limit)).await;
            return None;
        }
        deadline = Instant::now() + timeouts.head;
    }
}

/// Waits until the end of a whole response has left the kernel, and says whether it has. Neither
/// its record nor the wait for another request may begin while the client is still reading.
async fn send_rest(
    stream: &mut Stream,
    record: &mut Record,
    peer: &Peer<'_>,
    max_stall: Duration,
) -> bool {
    let socket = stream.socket().clone();
    let sent = || socket.poll_until(|socket| socket.unsent() == 0);
    let waiting = async {
        // The next request is usually the first sign that the client has it all.
        tokio::select! {
            () = sent() => {}
            _ = stream.fill(), if stream.ahead().is_empty() => sent().await,
        }
    };
    let is_stopped = tokio::select! {
        () = waiting => false,
        () = socket.stalled(max_stall, false) => false,
        () = peer.inbound.stopped() => true,
    };
    if socket.unsent() == 0 {
        return true;
    }
    record.carried.down = record.carried.down.saturating_sub(stream.undelivered() as u64);
    if is_stopped {
        // The kernel goes on delivering after an orderly close, though not after a reset.
        _ = stream.shutdown().await;
    } else {
        record.conclude(Err(client_cut("did not take the whole response")));
    }
    false
}

/// Resets the connection, once the client has had the part of the response that there is.
async fn abort(mut stream: Stream, mut record: Record, max_stall: Duration) {
    let socket = stream.socket().clone();
    // In case of a stop during the wait, bytes count only once it is known that they arrived.
    let written = record.carried.down;
    record.carried.down = written.saturating_sub(stream.undelivered() as u64);
    tokio::select! {
        biased;
        () = stream.delivered() => {}
        () = socket.stalled(max_stall, true) => {}
    }
    record.carried.down = written.saturating_sub(stream.undelivered() as u64);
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
    let read = timeout_at(deadline, read_head(stream, peer, config.limits.head_size)).await;
    let late = |_| Err(Failure::timeout(Hop::Client, Phase::Request, config.timeouts.head));
    let read = read.unwrap_or_else(late);
    if let Ok((head, _)) = &read {
        record.target = Some(head.target.clone());
        if head.plain.is_none() {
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

/// Reads a head of up to `max` bytes, in steps that each double its share of the budget.
async fn read_head(
    stream: &mut Stream,
    peer: &Peer<'_>,
    max: usize,
) -> Result<(Head, usize), Failure> {
    let parse = |bytes: &[u8]| Head::parse(bytes, &peer.inbound.via, peer.original);
    let (mut share, mut room) = (peer.inbound.heads.share(), head_budget::FREE);
    loop {
        // Bytes that are here already need no room: if they hold the whole head, nothing waits.
        let limit = room.max(stream.ahead().len()).min(max);
        match head::read(stream, limit, parse).await {
            Ok(head) => return Ok(head),
            Err(head::Error::Parse(failure)) => return Err(failure),
            Err(head::Error::Io(_)) => {
                return Err(Failure::client(Cause::Malformed, "left in mid-request"));
            }
            Err(head::Error::TooLarge) if limit == max => {
                let why = format!("sent a head over {max} bytes (limits.head_size)");
                return Err(Failure::client(Cause::HeadTooLarge, why));
            }
            Err(head::Error::TooLarge) if stream.ahead().len() > limit => {}
            Err(head::Error::TooLarge) => {
                room = max.min(2 * limit);
                share.cover(room)?;
            }
        }
    }
}
