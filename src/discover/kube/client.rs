//! One HTTP/1.1 connection to the API server, made anew when it ends or the credentials rotate.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT, AUTHORIZATION, HOST, USER_AGENT};
use http::{Request, StatusCode};
use http_body_util::{BodyExt as _, Empty};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::objects::Refusal;
use super::route::{self, Route};
use super::{Access, Update, tls};
use crate::failure::Failure;
use crate::net::Stream;
use crate::node::kubeconfig::{Credentials, Kubeconfig};
use crate::target::{Host, Target};

/// For a connection and the head of an answer, and for each piece of a list.
pub const TIMEOUT: Duration = Duration::from_secs(15);
/// A page of ordinary Nodes has 1 MiB; etcd stores no object above 1.5 MiB.
pub const LARGEST_BODY: usize = 64 << 20;

pub struct Client {
    pub access: watch::Receiver<Access>,
    route: Route,
    updates: mpsc::Sender<Update>,
    connection: Option<Connection>,
}

struct Connection {
    sender: SendRequest<Empty<Bytes>>,
    token: Option<String>,
    _driver: JoinSet<hyper::Result<()>>,
}

#[derive(Debug)]
pub enum Error {
    /// The kubeconfig cannot work as it is.
    Credentials(String),
    /// An object holds something that cannot be used.
    Content(String),
    Unreachable(Failure),
    Refused(StatusCode, String),
    /// The connection ended in the middle of an answer.
    Dropped,
    Other(String),
}

impl Client {
    pub fn new(
        access: watch::Receiver<Access>,
        route: Route,
        updates: mpsc::Sender<Update>,
    ) -> Self {
        Self { access, route, updates, connection: None }
    }

    pub fn hang_up(&mut self) {
        self.connection = None;
    }

    /// The body of a successful answer.
    pub async fn get(&mut self, path: &str) -> Result<Incoming, Error> {
        let answer = timeout(TIMEOUT, self.send(path)).await.map_err(|_| Error::silent(TIMEOUT));
        let (head, body) = answer??.into_parts();
        if head.status == StatusCode::OK {
            return Ok(body);
        }
        let body = read_all(body).await.unwrap_or_default();
        let refusal: Refusal = serde_json::from_slice(&body).unwrap_or_default();
        Err(Error::Refused(head.status, refusal.message))
    }

    async fn send(&mut self, path: &str) -> Result<http::Response<Incoming>, Error> {
        if self.access.has_changed().unwrap_or(false) {
            self.hang_up();
        }
        let kubeconfig = self.access.borrow_and_update().kubeconfig.clone();
        if let Some(open) = &mut self.connection
            && open.sender.ready().await.is_ok()
            && let Ok(answer) = open.send(&kubeconfig, path).await
        {
            return Ok(answer);
        }
        self.hang_up();
        let connection = self.connect(&kubeconfig).await?;
        self.connection.insert(connection).send(&kubeconfig, path).await
    }

    async fn connect(&self, kubeconfig: &Kubeconfig) -> Result<Connection, Error> {
        let addresses = self.route.resolve(kubeconfig).await;
        // While the resolver is down, the last verdict stands.
        if !addresses.is_empty() {
            _ = self
                .updates
                .send(Update::Server(route::server_facts(kubeconfig, &addresses)))
                .await;
        }
        let credentials = kubeconfig.credentials.as_ref();
        let credentials = credentials.map_err(|why| Error::credentials(kubeconfig, why))?;
        let stream = self.route.open(kubeconfig, &addresses).await.map_err(Error::Unreachable)?;
        Connection::over(stream, kubeconfig, credentials).await
    }
}

impl Connection {
    async fn over(
        stream: Stream,
        kubeconfig: &Kubeconfig,
        credentials: &Credentials,
    ) -> Result<Self, Error> {
        let server = &kubeconfig.server;
        if !server.tls {
            let stays_here = matches!(server.target.host, Host::Ip(ip) if ip.is_loopback());
            return Self::handshake(stream, credentials.token.clone().filter(|_| stays_here)).await;
        }
        let config = tls::config(credentials).map_err(|why| Error::credentials(kubeconfig, why))?;
        let name = match &server.name {
            Host::Ip(address) => ServerName::from(*address),
            Host::Name(name) => name.to_string().try_into().map_err(Error::other)?,
        };
        let stream = TlsConnector::from(Arc::new(config)).connect(name, stream).await;
        let stream =
            stream.map_err(|error| Error::other(format_args!("failed at TLS: {error}")))?;
        Self::handshake(stream, credentials.token.clone()).await
    }

    async fn handshake(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        token: Option<String>,
    ) -> Result<Self, Error> {
        let handshake =
            http1::Builder::new().max_buf_size(64 << 10).handshake(TokioIo::new(stream));
        let (sender, driver) = handshake.await.map_err(Error::other)?;
        Ok(Self { sender, token, _driver: JoinSet::from_iter([driver]) })
    }

    async fn send(
        &mut self,
        kubeconfig: &Kubeconfig,
        path: &str,
    ) -> Result<http::Response<Incoming>, Error> {
        let mut request = Request::get(format!("{}{path}", kubeconfig.server.prefix))
            .header(HOST, kubeconfig.server.target.to_string())
            .header(ACCEPT, "application/json")
            .header(USER_AGENT, concat!("firsthop/", env!("CARGO_PKG_VERSION")));
        if let Some(token) = &self.token {
            request = request.header(AUTHORIZATION, format!("Bearer {token}"));
        }
        let unusable =
            |_| Error::credentials(kubeconfig, "its token or its path cannot be sent in HTTP");
        let request = request.body(Empty::new()).map_err(unusable)?;
        self.sender.send_request(request).await.map_err(|error| {
            match std::error::Error::source(&error) {
                Some(cause) => Error::other(format_args!("{error}: {cause}")),
                None => Error::other(error),
            }
        })
    }
}

/// Appends the body's next piece to `buffer`. Says whether there was one.
pub async fn read_more(
    body: &mut Incoming,
    buffer: &mut Vec<u8>,
    limit: Duration,
) -> Result<bool, Error> {
    let frame = timeout(limit, body.frame()).await.map_err(|_| Error::silent(limit))?;
    let Some(frame) = frame.transpose().map_err(|_| Error::Dropped)? else { return Ok(false) };
    buffer.extend_from_slice(frame.data_ref().map_or(&[], |data| data));
    if buffer.len() > LARGEST_BODY {
        return Err(Error::other(format_args!(
            "sent more than {} MiB at once",
            LARGEST_BODY >> 20
        )));
    }
    Ok(true)
}

pub async fn read_all(mut body: Incoming) -> Result<Vec<u8>, Error> {
    let mut buffer = Vec::new();
    while read_more(&mut body, &mut buffer, TIMEOUT).await? {}
    Ok(buffer)
}

impl Error {
    pub fn other(why: impl Display) -> Self {
        Self::Other(why.to_string())
    }

    fn silent(limit: Duration) -> Self {
        Self::other(format_args!("silent for {limit:?}"))
    }

    fn credentials(kubeconfig: &Kubeconfig, why: impl Display) -> Self {
        Self::Credentials(format!("{}: {why}", kubeconfig.file.display()))
    }

    /// One line of printable text, whatever `server` said.
    pub fn describe(&self, server: &Target) -> String {
        let text = match self {
            Self::Credentials(why) | Self::Content(why) => return why.clone(),
            Self::Unreachable(failure) => return format!("cannot reach the API: {failure}"),
            Self::Refused(status, message) if message.is_empty() => format!("answered {status}"),
            Self::Refused(status, message) => format!("answered {status}: {message}"),
            Self::Dropped => "dropped the connection".into(),
            Self::Other(why) => why.clone(),
        };
        let text = text.chars().take(400).map(|c| if matches!(c, ' '..='~') { c } else { '?' });
        format!("the API at {server}: {}", text.collect::<String>())
    }
}
