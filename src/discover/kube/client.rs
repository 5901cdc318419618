//! One HTTP/1.1 connection to the API server, made anew when it ends or the credentials rotate.

use std::fmt::Display;
use std::time::Duration;

use http::header::{ACCEPT, AUTHORIZATION, HOST, USER_AGENT};
use http::{Request, Response, StatusCode};
use http_body_util::BodyExt as _;
use hyper::body::Incoming;
use hyper::client::conn::http1::SendRequest;
use tokio::sync::watch;
use tokio::time::timeout;

use super::access::ApiAccess;
use super::objects::Refusal;
use super::tls;
use super::update::too_large;
use crate::discover::dialer::DialerHandle;
use crate::failure::{Failure, Hop, Phase};
use crate::net::http::client;
use crate::node::kubeconfig::Kubeconfig;
use crate::target::{Host, Target};

/// For a connection and the head of an answer, and for each piece of a list.
pub const TIMEOUT: Duration = Duration::from_secs(15);
/// A page of ordinary Nodes has 1 MiB; etcd stores no object above 1.5 MiB.
const MAX_BODY: usize = 64 << 20;

pub struct Client {
    pub access: watch::Receiver<ApiAccess>,
    dialer: DialerHandle,
    connection: Option<Connection>,
}

struct Connection {
    sender: SendRequest<String>,
    token: Option<String>,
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
    /// A list has more in it than is kept.
    TooLarge,
    /// The server is silent, or says what no API server would.
    Misbehaved(String),
}

impl Client {
    pub fn new(access: watch::Receiver<ApiAccess>, dialer: DialerHandle) -> Self {
        Self { access, dialer, connection: None }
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

    async fn send(&mut self, path: &str) -> Result<Response<Incoming>, Error> {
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
        let unusable = |why: &String| Error::credentials(kubeconfig, why);
        let (server, credentials) =
            (&kubeconfig.server, kubeconfig.credentials.as_ref().map_err(unusable)?);
        let hop = Hop::Origin(server.target.clone());
        let mut stream = self.dialer.open(server).await?;
        if server.tls {
            let tls = tls::connector(credentials).map_err(|why| unusable(&why))?;
            stream = tls.connect(stream, &server.name, &hop, TIMEOUT).await?;
        }
        let sender = client::handshake(stream, client::MAX_HEAD).await;
        let sender = sender.map_err(|error| client::failure(&hop, Phase::Answer, &error))?;
        // A token never crosses a network in the clear.
        let is_safe = server.tls || matches!(server.target.host, Host::Ip(ip) if ip.is_loopback());
        Ok(Connection { sender, token: credentials.token.clone().filter(|_| is_safe) })
    }
}

impl Connection {
    async fn send(
        &mut self,
        kubeconfig: &Kubeconfig,
        path: &str,
    ) -> Result<Response<Incoming>, Error> {
        let mut request = Request::get(format!("{}{path}", kubeconfig.server.prefix))
            .header(HOST, kubeconfig.server.target.to_string())
            .header(ACCEPT, "application/json")
            .header(USER_AGENT, concat!("firsthop/", env!("CARGO_PKG_VERSION")));
        if let Some(token) = &self.token {
            request = request.header(AUTHORIZATION, format!("Bearer {token}"));
        }
        let unusable =
            |_| Error::credentials(kubeconfig, "its token or its path cannot be sent in HTTP");
        let request = request.body(String::new()).map_err(unusable)?;
        let answer = self.sender.send_request(request).await;
        let hop = Hop::Origin(kubeconfig.server.target.clone());
        Ok(answer.map_err(|error| client::failure(&hop, Phase::Answer, &error))?)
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
    if buffer.len() > MAX_BODY {
        return Err(Error::misbehaved(format_args!(
            "sent more than {} MiB at once",
            MAX_BODY >> 20
        )));
    }
    Ok(true)
}

pub async fn read_all(mut body: Incoming) -> Result<Vec<u8>, Error> {
    let mut buffer = Vec::new();
    while read_more(&mut body, &mut buffer, TIMEOUT).await? {}
    Ok(buffer)
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::Unreachable(failure)
    }
}

impl Error {
    pub fn misbehaved(why: impl Display) -> Self {
        Self::Misbehaved(why.to_string())
    }

    fn silent(limit: Duration) -> Self {
        Self::misbehaved(format_args!("silent for {limit:?}"))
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
            Self::TooLarge => return too_large(),
            Self::Dropped => "dropped the connection".into(),
            Self::Misbehaved(why) => why.clone(),
        };
        let text = text.chars().take(400).map(|c| if matches!(c, ' '..='~') { c } else { '?' });
        format!("the API at {server}: {}", text.collect::<String>())
    }
}
