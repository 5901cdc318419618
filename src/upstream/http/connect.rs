//! CONNECT toward an HTTP proxy.

use std::pin::pin;
use std::time::Duration;

use http::{HeaderValue, StatusCode};
use tokio::time::timeout;

use crate::failure::{Cause, Failure};
use crate::net::Stream;
use crate::net::tls::peer_certificate;
use crate::target::Target;
use crate::upstream::auth::{Handshake, Leg, Offer, RequestId, Scheme};
use crate::upstream::client::ProxyClient;
use crate::upstream::link::Link;
use crate::upstream::reply::{self, Challenge, Reply};

/// Asks for a tunnel, and logs in if it must. Whatever follows the answer's head stays in the stream.
pub async fn tunnel(
    client: &ProxyClient,
    id: RequestId,
    target: &Target,
    fields: &[u8],
) -> Result<(Stream, Option<Scheme>), Failure> {
    let link = &client.link;
    let mut handshake = Handshake::new(&client.auth, id, target);
    let mut kept = None;
    loop {
        let is_reused = kept.is_some();
        let mut stream = match kept.take() {
            Some(stream) => stream,
            None => client.open().await?,
        };
        let leg = Leg {
            method: "CONNECT",
            uri: target,
            certificate: peer_certificate(&stream),
            logged_in: false,
        };
        let authorization = handshake.next(&leg).await?;
        match ask(link, &mut stream, target, fields, authorization).await {
            Ok(Reply { challenge: Some(challenge), .. }) => {
                kept = Box::pin(meet(link, *challenge, stream, &mut handshake)).await?;
            }
            Ok(reply) => {
                // No origin has a word in this answer, so it is a challenge that names no scheme.
                // tinyproxy rejects a password so.
                if reply.status == StatusCode::UNAUTHORIZED {
                    if !handshake.is_decisive() {
                        return Err(handshake.unnamed_scheme());
                    }
                    Box::pin(handshake.challenged(Offer::default())).await?;
                }
                let scheme = handshake.answered(reply.status);
                return verdict(link, reply, target, &handshake).map(|()| (stream, scheme));
            }
            Err(failure) if is_reused && failure.cause == Cause::Reset => {
                handshake.disconnected()?
            }
            Err(failure) => return Err(failure),
        }
    }
}

/// Sends one CONNECT, and reads the head of its answer.
pub async fn ask(
    link: &Link,
    stream: &mut Stream,
    target: &Target,
    fields: &[u8],
    authorization: Option<HeaderValue>,
) -> Result<Reply, Failure> {
    let request = link.head(
        format_args!("CONNECT {target} HTTP/1.1\r\nHost: {target}"),
        fields,
        authorization,
    );
    link.in_time(pin!(link.exchange(stream, &request))).await
}

/// Takes in a 407, and gives its connection back if that can carry the next leg.
async fn meet(
    link: &Link,
    Challenge { offer, body }: Challenge,
    mut stream: Stream,
    handshake: &mut Handshake<'_>,
) -> Result<Option<Stream>, Failure> {
    handshake.challenged(offer).await?;
    if let Some(body) = body.filter(|_| !handshake.spoiled_connection())
        && timeout(body_timeout(link, handshake), reply::skip(&mut stream, body)).await == Ok(true)
    {
        return Ok(Some(stream));
    }
    handshake.disconnected().map(|()| None)
}

/// How long the body of a 407 may take before a new connection is the better choice.
pub fn body_timeout(link: &Link, handshake: &Handshake) -> Duration {
    match handshake.owns_connection() {
        true => link.timeouts().upstream,
        false => Duration::from_secs(1),
    }
}

fn verdict(
    link: &Link,
    Reply { status, reason, location, .. }: Reply,
    target: &Target,
    handshake: &Handshake,
) -> Result<(), Failure> {
    match status.as_u16() {
        // A 2xx answer to CONNECT has no body, whatever its fields claim (RFC 9110, 9.3.6).
        200..300 => Ok(()),
        300..400 => {
            let to = location.as_deref().map_or("nowhere", |it| handshake.quote(it));
            let detail = format!("answered with a {} redirect to {to}", status.as_str());
            Err(link.failure(Cause::Protocol, detail).and("it may want a login in a browser"))
        }
        400..600 => {
            let reason = handshake.quote(&reason);
            let detail = format!("refused {target} with {} {reason}", status.as_str());
            Err(link.failure(Cause::Denied(status), detail.trim_end()))
        }
        other => Err(link.failure(Cause::Protocol, format_args!("answered with status {other}"))),
    }
}
