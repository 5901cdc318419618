//! Sends plain requests on connections that are kept open for each next hop.
//!
//! If a kept connection turns out to be closed, the request is sent again only if none of it had
//! gone, or if it is idempotent and its body is still at hand. Once a client logs in to an origin
//! by NTLM or Negotiate, the connections that it uses serve it alone and end with it.

use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use http::Response;
use hyper::body::Incoming;
use tokio::time::timeout;

use super::body::Upload;
use super::client;
use super::idle::{Connection, IDLE_TIMEOUT, IdlePool, PoolKey};
use super::request::Request;
use crate::config::Config;
use crate::failure::{Failure, Hop, Phase};
use crate::net::stream::Stream;
use crate::net::tls;

pub struct Pool {
    max_head: usize,
    response_timeout: Duration,
    shared: Arc<IdlePool>,
}

/// The head of a response, and the connection on which its body is arriving.
pub struct LeasedResponse {
    pub response: Response<Incoming>,
    pub lease: Lease,
}

/// A connection in use. It is closed unless it is released.
pub struct Lease {
    pub hop: Hop,
    pub connection: Connection,
    key: PoolKey,
    home: Weak<IdlePool>,
    is_private: bool,
}

/// Why a message got no response.
pub struct SendError {
    pub failure: Failure,
    was_sent: bool,
    was_closed: bool,
}

impl Pool {
    pub fn new(config: &Config) -> Self {
        Self {
            max_head: config.limits.head_size,
            response_timeout: config.timeouts.response,
            shared: IdlePool::new(config.limits.idle_connections),
        }
    }

    /// Sends `request` to its origin, on an idle connection or else on one from `open`.
    pub async fn send<F: Future<Output = Result<Stream, Failure>>>(
        &self,
        key: PoolKey,
        hop: &Hop,
        request: &Request,

        open: impl FnOnce() -> F,
    ) -> Result<LeasedResponse, Failure> {
        if let Some(mut lease) = self.take(&key, hop, request) {
            match self.exchange(&mut lease, request.for_origin(), request).await {
                Ok(response) => return Ok(LeasedResponse { response, lease }),
                Err(error) if error.is_stale(request.is_repeatable()) => {}
                Err(error) => return Err(error.failure),
            }
        }
        let mut lease =
            Box::pin(async { self.adopt(open().await?, key, hop, request).await }).await?;
        let response = self.exchange(&mut lease, request.for_origin(), request).await;
        Ok(LeasedResponse { response: response.map_err(|error| error.failure)?, lease })
    }

    /// An idle connection for `request`, its client's own before a shared one.
    pub fn take(&self, key: &PoolKey, hop: &Hop, request: &Request) -> Option<Lease> {
        let private = request.private.as_ref().and_then(|it| it.take(key));
        let connection = private.or_else(|| self.shared.take(key))?;
        Some(self.lease(key.clone(), hop, connection, request))
    }

    /// Starts to speak HTTP on a new stream.
    pub async fn adopt(
        &self,
        stream: Stream,
        key: PoolKey,
        hop: &Hop,
        request: &Request,
    ) -> Result<Lease, Failure> {
        let certificate = tls::peer_certificate(&stream).map(Box::from);
        let source = stream.socket().tcp().local_addr().ok().map(|it| it.ip().to_canonical());
        let sender = client::handshake(stream, self.max_head).await;
        let sender = sender.map_err(|error| client::failure(hop, Phase::Answer, &error))?;
        let connection =
            Connection { sender, source, certificate, logged_in: false, is_owned: false };
        Ok(self.lease(key, hop, connection, request))
    }

    /// Sends one message on behalf of `request`, and gives the head of its response. It waits for
    /// as long as the request's body keeps moving, and then for `timeouts.response`.
    pub async fn exchange(
        &self,
        lease: &mut Lease,
        message: http::Request<Upload>,
        request: &Request,
    ) -> Result<Response<Incoming>, SendError> {
        let Lease { hop, connection, .. } = lease;
        let mut response = pin!(connection.sender.try_send_request(message));
        loop {
            let progress = request.progress();
            match timeout(self.response_timeout, &mut response).await {
                Ok(response) => {
                    return response.map_err(|error| SendError {
                        failure: client::failure(hop, Phase::Answer, error.error()),
                        was_sent: error.message().is_none(),
                        was_closed: !error.error().is_parse() && !error.error().is_user(),
                    });
                }
                Err(_) if request.progress() > progress => {}
                Err(_) => {
                    let failure =
                        Failure::timeout(hop.clone(), Phase::Answer, self.response_timeout);
                    return Err(SendError { failure, was_sent: true, was_closed: false });
                }
            }
        }
    }

    fn lease(&self, key: PoolKey, hop: &Hop, connection: Connection, request: &Request) -> Lease {
        let home = Arc::downgrade(request.private.as_ref().unwrap_or(&self.shared));
        Lease { hop: hop.clone(), key, connection, home, is_private: request.private.is_some() }
    }
}

impl SendError {
    /// Whether a connection that has served before was merely closed, and a new one may be tried.
    pub fn is_stale(&self, is_repeatable: bool) -> bool {
        !self.was_sent || (self.was_closed && is_repeatable)
    }
}

impl Lease {
    /// Offers the connection to later requests, once both bodies have gone through whole.
    pub async fn release(self) {
        if self.connection.sender.is_ready() {
            self.keep();
        } else if self.is_private {
            // The next leg of the client's login must find it.
            Box::pin(self.keep_when_ready()).await;
        } else {
            tokio::spawn(self.keep_when_ready());
        }
    }

    /// Names the fault behind an error in the response's body.
    pub fn failure(&self, error: &hyper::Error) -> Failure {
        client::failure(&self.hop, Phase::Relay, error)
    }

    async fn keep_when_ready(mut self) {
        if matches!(timeout(IDLE_TIMEOUT, self.connection.sender.ready()).await, Ok(Ok(()))) {
            self.keep();
        }
    }

    fn keep(mut self) {
        self.connection.is_owned = self.is_private;
        if let Some(home) = self.home.upgrade() {
            home.put(self.key, self.connection);
        }
    }
}
