//! One real request to a target, as far as it gets, with the time that each step took.

use std::fmt;
use std::time::{Duration, Instant};

use http::header::{HOST, USER_AGENT};
use http::{HeaderMap, Request, Response, StatusCode, Uri};
use tokio::time::timeout;

use super::certificate::Chain;
use super::finding::excerpt;
use crate::config::Traffic;
use crate::failure::{Cause, Failure, Hop, Phase};
use crate::gateway::{Destination, Gateway, Requester};
use crate::net;
use crate::net::http::client;
use crate::target::{UrlParts, without_secrets};
use crate::telemetry::RouteRecord;

#[derive(Default)]
pub struct Attempt {
    pub trail: RouteRecord,
    /// How long the tunnel took to open. A plain request has no such step.
    pub connected: Option<Duration>,
    pub chain: Option<(Chain, Duration)>,
    pub reply: Option<(Reply, Duration)>,
    pub failure: Option<Failure>,
}

/// The head of an answer. The body is never read: it may hold anything.
pub struct Reply {
    pub status: StatusCode,
    fields: HeaderMap,
}

impl Attempt {
    pub async fn make(destination: &Destination, gateway: &Gateway) -> Self {
        let mut attempt = Self::default();
        attempt.failure = attempt.steps(destination, gateway).await.err();
        attempt
    }

    async fn steps(&mut self, destination: &Destination, gateway: &Gateway) -> Result<(), Failure> {
        let (target, limits) = (&destination.target, gateway.config.timeouts);
        let hop = Hop::Origin(target.clone());
        let mut start = Instant::now();
        let mut lap = || std::mem::replace(&mut start, Instant::now()).elapsed();
        if destination.traffic == Traffic::Requests {
            let (head, _) = request(destination, true)?.into_parts();
            let request = net::http::Request::bodiless(target.clone(), false, head);
            let answer = gateway.send(&request, Requester::LOCAL, &mut self.trail).await?;
            self.reply = Some((answer.response.into(), lap()));
            return Ok(());
        }
        let stream = gateway.open(target, Requester::LOCAL, &mut self.trail).await?;
        self.connected = Some(lap());
        if !speaks_tls(destination) {
            return Ok(());
        }
        let (chain, stream) = Chain::fetch(stream, &target.host, &hop, limits.tls).await?;
        self.chain = Some((chain, lap()));
        if destination.url.is_some() {
            let reply =
                timeout(limits.response, client::send(stream, request(destination, false)?)).await;
            let reply =
                reply.map_err(|_| Failure::timeout(hop.clone(), Phase::Answer, limits.response))?;
            let garbled = |why| {
                Failure::new(
                    hop,
                    Phase::Answer,
                    Cause::Protocol,
                    format_args!("gave no HTTP answer: {why}"),
                )
            };
            self.reply = Some((reply.map_err(garbled)?.into(), lap()));
        }
        Ok(())
    }

    pub fn way(&self) -> String {
        way(&self.trail)
    }

    /// The answer, unless a proxy made it up.
    pub fn reply_of_origin(&self) -> Option<&Reply> {
        let reply = self.reply.as_ref().map(|(reply, _)| reply);
        reply.filter(|reply| self.trail.upstream.is_none() || !reply.is_proxys_error())
    }
}

impl Reply {
    fn field(&self, name: &str) -> Option<String> {
        Some(String::from_utf8_lossy(self.fields.get(name)?.as_bytes()).into_owned())
    }

    fn is_proxys_error(&self) -> bool {
        self.fields.contains_key("x-squid-error")
            || self.field("proxy-status").is_some_and(|status| status.contains("error="))
    }

    /// Whether the same server seems to have given both.
    pub fn resembles(&self, other: &Self) -> bool {
        // A proxy may add a `Server` of its own to an answer that has none.
        let servers = self.field("server").zip(other.field("server"));
        self.status == other.status && servers.is_none_or(|(one, other)| one == other)
    }
}

impl<B> From<Response<B>> for Reply {
    fn from(response: Response<B>) -> Self {
        let (head, _) = response.into_parts();
        Self { status: head.status, fields: head.headers }
    }
}

/// The status, and the fields that tell who gave it.
impl fmt::Display for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = [
            "Server",
            "Via",
            "Proxy-Status",
            "X-Squid-Error",
            "Location",
            "Content-Type",
            "Content-Length",
        ];
        let fields = names.into_iter().filter_map(|name| {
            let value = self.field(name)?;
            let value = if name == "Location" { without_secrets(&value) } else { value };
            Some(format!("{name}: {}", excerpt(&value)))
        });
        let fields: Vec<_> = fields.collect();
        self.status.fmt(f)?;
        if fields.is_empty() { Ok(()) } else { write!(f, " ({})", fields.join("; ")) }
    }
}

/// The word `directly`, or `through` and the upstream that was used.
pub fn way(trail: &RouteRecord) -> String {
    trail.upstream.as_ref().map_or("directly".into(), |it| format!("through {it}"))
}

fn speaks_tls(destination: &Destination) -> bool {
    match &destination.url {
        Some(url) => UrlParts::of(url).is(&["https", "wss"]),
        None => destination.target.port == 443,
    }
}

fn request(destination: &Destination, is_absolute: bool) -> Result<Request<String>, Failure> {
    let Destination { target, url, .. } = destination;
    let path = url.as_deref().map(|url| UrlParts::of(url).rest).filter(|path| !path.is_empty());
    let is_usual_port = target.port == if is_absolute { 80 } else { 443 };
    let host = if is_usual_port { target.host.to_string() } else { target.to_string() };
    let uri = Uri::builder().path_and_query(path.unwrap_or("/"));
    let uri = if is_absolute { uri.scheme("http").authority(&*host) } else { uri };
    let agent = concat!("firsthop-doctor/", env!("CARGO_PKG_VERSION"));
    let request =
        |uri| Request::get(uri).header(HOST, &host).header(USER_AGENT, agent).body(String::new());
    let unfit =
        |why| Failure::here(Cause::Malformed, format_args!("the URL cannot be sent: {why}"));
    uri.build().and_then(request).map_err(unfit)
}
