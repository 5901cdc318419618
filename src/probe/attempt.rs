//! One real request to a target, as far as it gets, with the time that each step took.

use std::time::{Duration, Instant};

use http::header::{CONNECTION, HOST, USER_AGENT};
use http::{HeaderMap, Request, Uri};
use tokio::time::timeout;

use super::certificate::{Chain, Roots};
use super::reply::{Author, Reply};
use crate::config::{Timeouts, Traffic};
use crate::failure::{Cause, Failure, Hop, Phase};
use crate::gateway::{Destination, Gateway, Requester};
use crate::net::http::client;
use crate::net::http::marks::has_proxys_mark;
use crate::net::{self, Stream};
use crate::target::UrlParts;
use crate::telemetry::RouteRecord;

#[derive(Default)]
pub struct Attempt {
    pub trail: RouteRecord,
    /// How long the tunnel took to open. A plain request has no such step.
    pub connected: Option<Duration>,
    pub chain: Option<(Chain, Duration)>,
    pub reply: Option<(Reply, Duration)>,
    pub failure: Option<Failure>,
    /// Whether it is known that no proxy was on the way.
    is_direct: bool,
}

/// What a GET has besides its URL.
#[derive(Default)]
pub struct Get {
    pub fields: HeaderMap,
    /// The longest body to read. With 0 the answer ends at its head.
    pub max_body: usize,
}

impl Attempt {
    /// Goes the way that `gateway` chooses.
    pub async fn make(destination: &Destination, get: &Get, gateway: &Gateway) -> Self {
        let mut attempt = Self::default();
        attempt.failure = attempt.by_gateway(destination, get, gateway).await.err();
        attempt.is_direct = attempt.trail.upstream.is_none();
        attempt
    }

    /// Goes on in a tunnel that the caller has opened, by whatever route.
    pub async fn inside(
        tunnel: Stream,
        destination: &Destination,
        get: &Get,
        limits: Timeouts,
    ) -> Self {
        let mut attempt = Self::default();
        attempt.failure = attempt.by_tunnel(tunnel, destination, get, limits).await.err();
        attempt
    }

    async fn by_gateway(
        &mut self,
        destination: &Destination,
        get: &Get,
        gateway: &Gateway,
    ) -> Result<(), Failure> {
        let (target, limits, start) =
            (&destination.target, gateway.config.timeouts, Instant::now());
        if destination.traffic == Traffic::Requests {
            let (head, _) = request(destination, get, true)?.into_parts();
            let request = net::http::Request::bodiless(target.clone(), false, head);
            let answer = gateway.send(&request, Requester::LOCAL, &mut self.trail).await?;
            let reply = Reply::read(answer.response, get.max_body, limits.response).await;
            self.reply = Some((reply, start.elapsed()));
            return Ok(());
        }
        let tunnel = gateway.open(target, Requester::LOCAL, &mut self.trail).await?;
        self.connected = Some(start.elapsed());
        self.is_direct = self.trail.upstream.is_none();
        self.by_tunnel(tunnel, destination, get, limits).await
    }

    async fn by_tunnel(
        &mut self,
        tunnel: Stream,
        destination: &Destination,
        get: &Get,
        limits: Timeouts,
    ) -> Result<(), Failure> {
        match &destination.url {
            Some(url) if !UrlParts::of(url).is(&["https", "wss"]) => Ok(()),
            // Nothing says what this port speaks, so it need not be HTTPS. That is tried all the
            // same where a proxy may have kept its refusal for then.
            None if destination.target.port != 443 => {
                if !self.is_direct {
                    _ = self.by_https(tunnel, destination, get, limits).await;
                }
                Ok(())
            }
            _ => self.by_https(tunnel, destination, get, limits).await,
        }
    }

    async fn by_https(
        &mut self,
        tunnel: Stream,
        destination: &Destination,
        get: &Get,
        limits: Timeouts,
    ) -> Result<(), Failure> {
        let (target, start) = (&destination.target, Instant::now());
        let hop = Hop::Origin(target.clone());
        let (chain, stream) = Chain::fetch(tunnel, &target.host, &hop, limits.tls).await?;
        self.chain = Some((chain, start.elapsed()));

        let (start, limit) = (Instant::now(), limits.response);
        let response =
            timeout(limit, client::send(stream, request(destination, get, false)?)).await;
        let response = response.map_err(|_| Failure::timeout(hop.clone(), Phase::Answer, limit))?;
        let response = response.map_err(|why| {
            let detail = format_args!("gave no HTTP answer: {why}");
            Failure::new(hop, Phase::Answer, Cause::Protocol, detail)
        })?;
        self.reply = Some((Reply::read(response, get.max_body, limit).await, start.elapsed()));
        Ok(())
    }

    pub fn way(&self) -> String {
        way(&self.trail)
    }

    /// The answer, and who wrote it.
    pub fn answer(&self, roots: &Roots) -> Option<(&Reply, Author)> {
        let (reply, _) = self.reply.as_ref()?;
        let is_open = || self.chain.as_ref().is_none_or(|(chain, _)| roots.may_be_proxys(chain));
        let author = match self.is_direct {
            false if has_proxys_mark(reply.status, &reply.fields) => Author::Proxy,
            false if reply.may_be_block_page() && is_open() => Author::Unknown,
            _ => Author::Server,
        };
        Some((reply, author))
    }
}

/// The word `directly`, or `through` and the upstream that was used.
pub fn way(trail: &RouteRecord) -> String {
    trail.upstream.as_ref().map_or("directly".into(), |it| format!("through {it}"))
}

fn request(
    destination: &Destination,
    get: &Get,
    is_absolute: bool,
) -> Result<Request<String>, Failure> {
    let Destination { target, url, .. } = destination;
    let path = url.as_deref().map_or("", |url| UrlParts::of(url).path_and_query());
    let path = format!("/{}", path.strip_prefix('/').unwrap_or(path));
    let is_usual_port = target.port == if is_absolute { 80 } else { 443 };
    let host = if is_usual_port { target.host.to_string() } else { target.to_string() };
    let uri = Uri::builder().path_and_query(path);
    let uri = if is_absolute { uri.scheme("http").authority(&*host) } else { uri };
    let agent = concat!("firsthop-doctor/", env!("CARGO_PKG_VERSION"));
    let request = |uri| {
        let request = Request::get(uri).header(HOST, &host).header(USER_AGENT, agent);
        let request = if is_absolute { request } else { request.header(CONNECTION, "close") };
        let fields = get.fields.iter();
        fields
            .fold(request, |request, (name, value)| request.header(name, value))
            .body(String::new())
    };
    let unfit =
        |why| Failure::here(Cause::Malformed, format_args!("the URL cannot be sent: {why}"));
    uri.build().and_then(request).map_err(unfit)
}
