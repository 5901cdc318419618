//! A plain request toward an HTTP proxy, through whatever login that demands.
//!
//! A body that is kept goes with every leg. One that can be sent only once waits for the leg that
//! completes the login. The legs before that carry a harmless probe in its place, or, if the proxy
//! challenges the upload but not the probe, a copy of the upload without its body.
//!
//! The probe is `GET /` for the same host with `only-if-cached`, and the copy also has an `If-Match`
//! that nothing matches. Either can reach the origin only if the proxy wants no login for it and
//! ignores the first field. If a challenge comes once more than 64 KiB of a body has gone, the client
//! is asked to send it again, and that request begins with the copy.

use std::time::Duration;

use http::header::{PROXY_AUTHENTICATE, PROXY_AUTHORIZATION};
use http::{HeaderValue, Response, StatusCode};
use http_body_util::{BodyExt as _, Limited};
use hyper::body::Incoming;
use tokio::time::{sleep, timeout};

use super::connect::body_timeout;
use crate::failure::{Cause, Failure, Hop};
use crate::net::http::{Lease, LeasedResponse, Request};
use crate::upstream::auth::{Handshake, Leg, Offer, RequestId, Scheme};
use crate::upstream::client::ProxyClient;
use crate::upstream::link::Link;
use crate::upstream::reply::MAX_CHALLENGE_BODY;

/// How long a body stays back after its probe drew no challenge, in case its own head draws one.
const BODY_DELAY: Duration = Duration::from_millis(200);

/// What goes in the legs that complete no login.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// A probe, to draw the challenge.
    Probing,
    /// The probe was let through, so the request itself follows, once, without credentials.
    Unchallenged,
    /// A bodiless copy, since the request draws a challenge that no probe does.
    Copying,
    /// The request itself.
    Plain,
}

pub async fn send(
    client: &ProxyClient,
    id: RequestId,
    request: &Request,
) -> Result<LeasedResponse, Failure> {
    let ProxyClient { link, auth, pool, pool_key, .. } = client;
    let challenged = auth.challenged_uploads();
    let is_single_use = auth.may_log_in() && !request.keep_body();
    let idle = pool.take(pool_key, &link.hop, request);
    // Only the connection that a client has logged in to an origin on will do for that client.
    let is_owned = idle.as_ref().is_some_and(|idle| idle.connection.is_owned);
    let mut stage = match is_single_use && !is_owned {
        true if challenged.has(&request.head) => Stage::Copying,
        true => Stage::Probing,
        false => Stage::Plain,
    };
    let mut handshake = Handshake::new(auth, id, &request.target);
    handshake.single_use = is_single_use;
    // The proxy may have forgotten a connection's login, and would say so too late.
    let mut kept = idle.filter(|idle| stage == Stage::Plain || !idle.connection.logged_in);
    let mut is_whole = true;
    loop {
        let is_reused = kept.is_some();
        let mut lease = match kept.take() {
            Some(lease) => lease,
            None => {
                let adopt = async {
                    pool.adopt(client.open().await?, pool_key.clone(), &link.hop, request).await
                };
                Box::pin(adopt).await?
            }
        };
        let authorization = match stage {
            Stage::Unchallenged => None,
            _ => handshake.next(&leg(request, &lease)).await?,
        };
        // This comes after `next`, so that missing credentials are reported in preference.
        if !is_whole {
            handshake.abandon();
            let detail = "asked for a login once the request's body had gone; send it again";
            return Err(link.failure(Cause::Credentials, detail));
        }

        let is_substitute =
            matches!(stage, Stage::Probing | Stage::Copying) && !handshake.is_decisive();
        let mut message = match stage {
            Stage::Probing if is_substitute => request.auth_probe(),
            Stage::Copying if is_substitute => request.bodiless_copy(),
            _ => request.for_proxy(),
        };
        link.add_headers(message.headers_mut());
        if let Some(authorization) = authorization {
            message.headers_mut().insert(PROXY_AUTHORIZATION, authorization);
        }
        if stage == Stage::Unchallenged {
            message.body_mut().go_ahead.get_or_insert_with(|| Box::pin(sleep(BODY_DELAY)));
            stage = Stage::Copying;
        }

        match pool.exchange(&mut lease, message, request).await {
            Ok(response) if response.status() == StatusCode::PROXY_AUTHENTICATION_REQUIRED => {
                if stage == Stage::Copying {
                    challenged.set(&request.head, true);
                }
                kept = Box::pin(meet(link, lease, response, request, &mut handshake)).await?;
                is_whole = request.withdraw_body();
            }
            Ok(mut response) => {
                let scheme = handshake.answered(response.status());
                if !is_substitute {
                    lease.connection.logged_in |= scheme.is_some_and(Scheme::binds_connection);
                    handshake.hide_echoes(&mut response, request.is_own);
                    return Ok(LeasedResponse { response, lease });
                }
                if stage == Stage::Copying {
                    challenged.set(&request.head, false);
                    stage = Stage::Plain;
                } else {
                    stage = Stage::Unchallenged;
                }
            }
            Err(error) if is_reused && error.is_stale(is_substitute || request.is_repeatable()) => {
                handshake.disconnected()?;
            }
            Err(error) => {
                if error.failure.hop == Hop::Client {
                    handshake.abandon();
                }
                return Err(error.failure);
            }
        }
    }
}

/// Takes in a 407, and gives its connection back if that is to carry the next leg.
async fn meet(
    link: &Link,
    mut lease: Lease,
    response: Response<Incoming>,
    request: &Request,
    handshake: &mut Handshake<'_>,
) -> Result<Option<Lease>, Failure> {
    let fields = response.headers().get_all(PROXY_AUTHENTICATE);
    handshake.challenged(Offer::parse(fields.iter().map(HeaderValue::as_bytes))).await?;
    let is_spoiled =
        std::mem::take(&mut lease.connection.logged_in) || handshake.spoiled_connection();

    // The proxy may be about to close it, which only a request that may be repeated survives.
    let may_risk = !request.has_body() && request.is_repeatable();
    if handshake.owns_connection() || (may_risk && !is_spoiled) {
        let finish = async {
            Limited::new(response.into_body(), MAX_CHALLENGE_BODY).collect().await.is_ok()
                && lease.connection.sender.ready().await.is_ok()
        };
        if timeout(body_timeout(link, handshake), finish).await == Ok(true) {
            return Ok(Some(lease));
        }
    }
    handshake.disconnected().map(|()| None)
}

fn leg<'a>(request: &'a Request, lease: &'a Lease) -> Leg<'a> {
    Leg {
        method: request.head.method.as_str(),
        uri: &request.head.uri,
        certificate: lease.connection.certificate.as_deref(),
        logged_in: lease.connection.logged_in,
    }
}
