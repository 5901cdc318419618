//! One request through firsthop, before anything depends on it.
//!
//! setup asks for a tunnel twice: first through a daemon of its own, so that a wrong password never
//! reaches the running one, and then through the service. It sends nothing into the tunnel.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use http::header::HOST;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::ext::ReasonPhrase;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

use crate::command::Error;
use crate::config::{Config, Discovery};
use crate::daemon::Daemon;
use crate::net::http::client;
use crate::target::Target;

/// This name is reserved for examples, and is served on every network that has a way out.
const DEFAULT_TARGET: &str = "example.com:443";

/// How long to try connecting, since OpenRC does not wait until the daemon listens.
const START_TIMEOUT: Duration = Duration::from_secs(20);
/// This is longer than the daemon's own timeouts, whose messages say more.
const ANSWER_TIMEOUT: Duration = Duration::from_mins(3);

pub struct Trial {
    pub target: Target,
    /// Whether the user has named the target, which then has to be reached.
    is_chosen: bool,
}

pub enum Passed {
    Connected,
    /// The upstream took the request and its credentials, but failed further on.
    UpToUpstream(String),
}

impl Trial {
    pub fn of(chosen: Option<Target>) -> Option<Self> {
        let is_chosen = chosen.is_some();
        Some(Self {
            target: chosen.or_else(|| Target::parse(DEFAULT_TARGET, None).ok())?,
            is_chosen,
        })
    }

    /// Goes through a daemon inside this process, so that a running one is not disturbed.
    pub async fn privately(&self, config: Config) -> Result<Passed, Error> {
        let discovery = Discovery { enabled: false, ..config.discovery.clone() };
        let daemon = Daemon::private(Config { state_dir: None, discovery, ..config })?;
        let passed = self.through(daemon.addresses()[0]).await;
        daemon.finish().await;
        passed
    }

    pub async fn through(&self, proxy: SocketAddr) -> Result<Passed, Error> {
        let target = &self.target;
        let answer = timeout(ANSWER_TIMEOUT, self.ask(proxy)).await;
        let answer = answer.unwrap_or_else(|late| Err(late.into()));
        let answer = answer.map_err(|why| Error::Failed(format!("firsthop at {proxy}: {why}")))?;
        let (status, reason) = (answer.status(), reason(&answer));
        let hint = match is_upstreams(&answer) {
            _ if status.is_success() => return Ok(Passed::Connected),
            true if status.is_server_error() && !self.is_chosen => {
                return Ok(Passed::UpToUpstream(reason));
            }
            true => "; if that is its policy, name a host that it allows with --probe",
            false => "",
        };
        Err(Error::Failed(format!("a request for {target} did not get through: {reason}{hint}")))
    }

    async fn ask(&self, proxy: SocketAddr) -> io::Result<Response<Incoming>> {
        let deadline = Instant::now() + START_TIMEOUT;
        let stream = loop {
            match TcpStream::connect(proxy).await {
                Err(_) if Instant::now() < deadline => sleep(Duration::from_millis(50)).await,
                connected => break connected?,
            }
        };
        let target = self.target.to_string();
        let request = Request::connect(&target).header(HOST, &target).body(String::new());
        client::send(stream, request.map_err(io::Error::other)?).await.map_err(io::Error::other)
    }
}

/// Whether the status came from the upstream, by the `received-status` of RFC 9209.
fn is_upstreams(answer: &Response<Incoming>) -> bool {
    let field = answer.headers().get("proxy-status").and_then(|value| value.to_str().ok());
    // `details` is free text, in which a peer may have written anything.
    let parameters = field.unwrap_or_default().split(';').map(str::trim);
    parameters
        .take_while(|it| !it.starts_with("details="))
        .any(|it| it.starts_with("received-status="))
}

/// The reason phrase, in which firsthop gives the cause. It is only shown, and decides nothing.
fn reason(answer: &Response<Incoming>) -> String {
    let usual = answer.status().canonical_reason().unwrap_or_default().as_bytes();
    let phrase = answer.extensions().get::<ReasonPhrase>().map_or(usual, ReasonPhrase::as_bytes);
    String::from_utf8_lossy(phrase).trim_start_matches("firsthop: ").replace(char::is_control, "")
}
