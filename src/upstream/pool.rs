//! Connections for plain requests, kept open for each next hop.

use std::error::Error as _;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use foldhash::HashMap;
use http::Response;
use hyper::body::Incoming;
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use parking_lot::{Mutex, MutexGuard};
use tokio::time::{Instant, sleep, timeout};

use super::{Request, Upload, certificate};
use crate::config::Config;
use crate::failure::{Cause, Failure, Hop, Phase};
use crate::net::Stream;
use crate::net::http::MAX_FIELDS;
use crate::net::tls::Connector;
use crate::route::Client;
use crate::sys::netlink;
use crate::target::Target;

/// An idle connection is closed after between one and two of these.
const IDLE: Duration = Duration::from_secs(20);
/// How many origins one client's connection can stay logged in to.
const PRIVATE_ROOM: usize = 16;
/// A connection that has been idle for less is taken without a question to the kernel.
const JUST_USED: Duration = Duration::from_millis(10);

/// Connections with the same key can stand in for each other.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Key {
    /// The guards judged its address for one kind of client, so it serves no other.
    Direct {
        target: Target,
        is_secure: bool,
        client: Client,
        original: Option<IpAddr>,
    },
    Tunnel {
        target: Target,
        is_secure: bool,
        upstream: Arc<str>,
    },
    Proxy(u64),
}

pub struct Pool {
    builder: Builder,
    patience: Duration,
    shared: IdlePool,
}

/// Where idle connections wait. They are closed with it.
#[derive(Clone)]
pub struct IdlePool(Arc<Mutex<Idle>>);

/// The head of a response, and the connection on which its body is arriving.
pub struct Answer {
    pub response: Response<Incoming>,
    pub lease: Lease,
}

/// A connection in use. It is closed unless it is released.
pub struct Lease {
    pub hop: Hop,
    key: Key,
    pub(super) connection: Connection,
    idle: Weak<Mutex<Idle>>,
    is_private: bool,
}

pub(super) struct Connection {
    pub sender: SendRequest<Upload>,
    source: Option<IpAddr>,
    /// The next hop's, if the connection is TLS.
    pub certificate: Option<Box<[u8]>>,
    /// NTLM and Negotiate log in a connection, not a request.
    pub logged_in: bool,
    /// Whether it has served a client that logs in to origins, and so cannot be replaced.
    pub is_owned: bool,
}

/// A message that got no answer.
pub(super) struct Lost {
    pub failure: Failure,
    was_sent: bool,
    was_closed: bool,
}

struct Idle {
    connections: HashMap<Key, Vec<(Instant, Connection)>>,
    room: usize,
    is_swept: bool,
}

impl Pool {
    pub fn new(config: &Config) -> Self {
        let mut builder = Builder::new();
        builder
            .preserve_header_case(true)
            .title_case_headers(true)
            .allow_spaces_after_header_name_in_responses(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .max_headers(MAX_FIELDS)
            .max_header_size(config.limits.head_size)
            .max_buf_size(config.limits.head_size.max(128 << 10));
        let shared = IdlePool::new(config.limits.idle_connections);
        Self { builder, patience: config.timeouts.response, shared }
    }

    /// Sends `request`, as `message` words it, on an idle connection or else on one from `open`.
    pub async fn send<F: Future<Output = Result<Stream, Failure>>>(
        &self,
        key: Key,
        hop: &Hop,
        request: &Request,
        message: impl Fn() -> http::Request<Upload>,
        open: impl FnOnce() -> F,
    ) -> Result<Answer, Failure> {
        if let Some(mut lease) = self.take(&key, hop, request) {
            match self.exchange(&mut lease, message(), request).await {
                Ok(response) => return Ok(Answer { response, lease }),
                Err(lost) if lost.is_stale(request.is_repeatable()) => {}
                Err(lost) => return Err(lost.failure),
            }
        }
        let connection = Box::pin(async { self.adopt(open().await?, hop).await }).await?;
        let mut lease = self.lease(key, hop, connection, request);
        let response =
            self.exchange(&mut lease, message(), request).await.map_err(|lost| lost.failure)?;
        Ok(Answer { response, lease })
    }

    pub(super) fn take(&self, key: &Key, hop: &Hop, request: &Request) -> Option<Lease> {
        let private = request.private.as_ref().and_then(|it| it.take(key));
        let connection = private.or_else(|| self.shared.take(key))?;
        Some(self.lease(key.clone(), hop, connection, request))
    }

    /// Starts to speak HTTP on a new stream.
    pub(super) async fn adopt(&self, stream: Stream, hop: &Hop) -> Result<Connection, Failure> {
        let certificate = certificate(&stream).map(Box::from);
        let source = stream.socket().tcp().local_addr().ok().map(|it| it.ip().to_canonical());
        let handshake = self.builder.handshake(TokioIo::new(stream)).await;
        let (sender, driver) = handshake.map_err(|error| failure(hop, Phase::Answer, &error))?;
        tokio::spawn(driver.with_upgrades());
        Ok(Connection { sender, source, certificate, logged_in: false, is_owned: false })
    }

    pub(super) fn lease(
        &self,
        key: Key,
        hop: &Hop,
        connection: Connection,
        request: &Request,
    ) -> Lease {
        let IdlePool(idle) = request.private.as_ref().unwrap_or(&self.shared);
        let is_private = request.private.is_some();
        Lease { hop: hop.clone(), key, connection, idle: Arc::downgrade(idle), is_private }
    }

    /// Sends one message on behalf of `request`, and gives the head of its answer.
    pub(super) async fn exchange(
        &self,
        lease: &mut Lease,
        message: http::Request<Upload>,
        request: &Request,
    ) -> Result<Response<Incoming>, Lost> {
        let answer = lease.connection.sender.try_send_request(message);
        match self.wait(answer, &lease.hop, request).await {
            Ok(Ok(response)) => Ok(response),
            Ok(Err(error)) => Err(Lost {
                failure: failure(&lease.hop, Phase::Answer, error.error()),
                was_sent: error.message().is_none(),
                was_closed: !error.error().is_parse() && !error.error().is_user(),
            }),
            Err(failure) => Err(Lost { failure, was_sent: true, was_closed: false }),
        }
    }

    /// Waits for an answer, for as long as the request's body keeps moving and then some.
    async fn wait<T>(
        &self,
        answer: impl Future<Output = T>,
        hop: &Hop,
        request: &Request,
    ) -> Result<T, Failure> {
        let mut answer = pin!(answer);
        loop {
            let progress = request.progress();
            match timeout(self.patience, &mut answer).await {
                Ok(answer) => return Ok(answer),
                Err(_) if request.progress() > progress => {}
                Err(_) => return Err(Failure::timeout(hop.clone(), Phase::Answer, self.patience)),
            }
        }
    }
}

impl IdlePool {
    /// For the connections that serve one client alone.
    pub fn private() -> Self {
        Self::new(PRIVATE_ROOM)
    }

    fn new(room: usize) -> Self {
        Self(Arc::new(Mutex::new(Idle { connections: HashMap::default(), room, is_swept: false })))
    }

    fn take(&self, key: &Key) -> Option<Connection> {
        loop {
            let (since, connection) = lock(&self.0).take(key)?;
            // The kernel says nothing to a connection whose own address has left the host, as when a
            // VPN reconnects; a request on it would wait out its deadline.
            if since.elapsed() < JUST_USED || connection.source.is_none_or(netlink::is_local) {
                return Some(connection);
            }
        }
    }
}

impl Lost {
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
        failure(&self.hop, Phase::Relay, error)
    }

    async fn keep_when_ready(mut self) {
        if matches!(timeout(IDLE, self.connection.sender.ready()).await, Ok(Ok(()))) {
            self.keep();
        }
    }

    fn keep(mut self) {
        self.connection.is_owned = self.is_private;
        let Some(shared) = self.idle.upgrade() else { return };
        let mut idle = lock(&shared);
        let Some(room) = idle.room.checked_sub(1) else { return };
        idle.room = room;
        idle.connections.entry(self.key).or_default().push((Instant::now(), self.connection));
        if !std::mem::replace(&mut idle.is_swept, true) {
            tokio::spawn(sweep(self.idle));
        }
    }
}

impl Idle {
    fn take(&mut self, key: &Key) -> Option<(Instant, Connection)> {
        let connections = self.connections.get_mut(key)?;
        std::iter::from_fn(|| connections.pop())
            .inspect(|_| self.room += 1)
            .find(|(_, connection)| connection.sender.is_ready())
    }
}

/// Runs only while there are idle connections, so that an idle daemon does not wake.
async fn sweep(idle: Weak<Mutex<Idle>>) {
    loop {
        sleep(IDLE).await;
        let Some(shared) = idle.upgrade() else { return };
        let Idle { connections, room, is_swept } = &mut *lock(&shared);
        connections.retain(|_, kept| {
            *room += kept.extract_if(.., |(since, _)| since.elapsed() >= IDLE).count();
            !kept.is_empty()
        });
        if connections.is_empty() {
            *is_swept = false;
            return;
        }
    }
}

fn failure(hop: &Hop, phase: Phase, error: &hyper::Error) -> Failure {
    let io = std::iter::successors(error.source(), |&error| error.source())
        .find_map(|error| error.downcast_ref::<std::io::Error>());
    let new = |cause, detail: &str| Failure::new(hop.clone(), phase, cause, detail);
    match io {
        Some(io) if error.is_user() && io.kind() == std::io::ErrorKind::InvalidData => {
            Failure::client(Cause::Malformed, format_args!("sent {io}"))
        }
        _ if error.is_user() => Failure::client(Cause::Reset, "did not finish its request's body"),
        Some(io) => Connector::failure(hop, phase, io),
        None if error.is_parse_too_large() => {
            new(Cause::Protocol, "answered with a head over limits.head_size")
        }
        None if error.is_parse() => {
            new(Cause::Protocol, &format!("answered with something that is not HTTP: {error}"))
        }
        None => new(Cause::Reset, "closed the connection early"),
    }
}

fn lock(idle: &Mutex<Idle>) -> MutexGuard<'_, Idle> {
    idle.lock()
}
