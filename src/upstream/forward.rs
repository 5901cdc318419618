//! A plain request toward an HTTP proxy, through whatever login that demands.
//!
//! A body that is kept goes with every leg. One that can be sent only once waits for the leg that
//! completes the login, and a scout or a stand-in takes its place in those before.

use std::time::Duration;

use http::header::{PROXY_AUTHENTICATE, PROXY_AUTHORIZATION};
use http::{HeaderValue, Response, StatusCode};
use http_body_util::{BodyExt as _, Limited};
use hyper::body::Incoming;
use tokio::time::{sleep, timeout};

use super::auth::{Handshake, Leg, Offer, Scheme};
use super::reply::LONGEST_CHALLENGE;
use super::{Answer, Lease, Request, Upstream};
use crate::failure::{Cause, Failure};

/// How long a body stays back after its scout drew no challenge, in case its own head draws one.
const HESITATION: Duration = Duration::from_millis(200);

/// How far a request's login has come.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// Legs that complete no login are a scout's.
    Scouting,
    /// The scout was let through, so the request follows without credentials.
    Unchallenged,
    /// The request draws a challenge that no scout does, so such legs are a stand-in's.
    StandingIn,
    Plain,
}

impl Upstream {
    pub(super) async fn forward(&self, request: &Request) -> Result<Answer, Failure> {
        let pool = &self.context.pool;
        let is_single_use = self.auth.may_log_in() && !request.keep_body();
        let idle = pool.take(&self.pool_key, &self.hop, request);
        let is_owned = idle.as_ref().is_some_and(|idle| idle.connection.is_owned);
        let mut stage = match is_single_use && !is_owned {
            true if self.auth.guarded.has(request.method(), request.uri()) => Stage::StandingIn,
            true => Stage::Scouting,
            false => Stage::Plain,
        };
        let mut handshake = Handshake::new(&self.auth, &request.target).single_use(is_single_use);
        // The proxy may have forgotten a connection's login, and would say so too late.
        let mut kept = idle.filter(|idle| stage == Stage::Plain || !idle.connection.logged_in);
        let mut is_whole = true;
        loop {
            let is_reused = kept.is_some();
            let mut lease = match kept.take() {
                Some(lease) => lease,
                None => Box::pin(self.open_for(request)).await?,
            };
            let authorization = match stage {
                Stage::Unchallenged => None,
                _ => handshake.next(&leg(request, &lease)).await?,
            };
            // Only now is it known that credentials are not what is missing.
            if !is_whole {
                handshake.abandon();
                let detail = "asked for a login once the request's body had gone; send it again";
                return Err(self.failure(Cause::Credentials, detail));
            }

            let is_scout =
                matches!(stage, Stage::Scouting | Stage::StandingIn) && !handshake.is_decisive();
            let mut message = match stage {
                Stage::Scouting if is_scout => request.auth_probe(),
                Stage::StandingIn if is_scout => request.bodiless_copy(),
                _ => request.for_proxy(),
            };
            message.headers_mut().extend(authorization.map(|value| (PROXY_AUTHORIZATION, value)));
            if stage == Stage::Unchallenged {
                message.body_mut().go_ahead.get_or_insert_with(|| Box::pin(sleep(HESITATION)));
                stage = Stage::StandingIn;
            }

            match pool.exchange(&mut lease, message, request).await {
                Ok(response) if response.status() == StatusCode::PROXY_AUTHENTICATION_REQUIRED => {
                    if stage == Stage::StandingIn {
                        self.auth.guarded.insert(request.method(), request.uri());
                    }
                    kept = Box::pin(self.meet_on(lease, response, request, &mut handshake)).await?;
                    is_whole = request.withdraw_body();
                }
                Ok(response) => {
                    let scheme = handshake.answered(response.status());
                    if !is_scout {
                        lease.connection.logged_in |= scheme.is_some_and(Scheme::binds_connection);
                        return Ok(Answer { response, lease });
                    }
                    if stage == Stage::StandingIn {
                        self.auth.guarded.remove(request.method(), request.uri());
                        stage = Stage::Plain;
                    } else {
                        stage = Stage::Unchallenged;
                    }
                }
                Err(lost) if is_reused && lost.is_stale(is_scout || request.is_repeatable()) => {
                    handshake.disconnected()?;
                }
                Err(lost) => return Err(lost.failure),
            }
        }
    }

    async fn open_for(&self, request: &Request) -> Result<Lease, Failure> {
        self.context.pool.adopt(self.open().await?, self.pool_key.clone(), &self.hop, request).await
    }

    /// Takes in a 407, and gives its connection back if that is to carry the next leg.
    async fn meet_on(
        &self,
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
                Limited::new(response.into_body(), LONGEST_CHALLENGE).collect().await.is_ok()
                    && lease.connection.sender.ready().await.is_ok()
            };
            if timeout(self.patience_for_body(handshake), finish).await == Ok(true) {
                return Ok(Some(lease));
            }
        }
        handshake.disconnected().map(|()| None)
    }
}

fn leg<'a>(request: &'a Request, lease: &'a Lease) -> Leg<'a> {
    Leg {
        method: request.method().as_str(),
        uri: request.uri(),
        certificate: lease.connection.certificate.as_deref(),
        logged_in: lease.connection.logged_in,
    }
}
