//! A target in, and a connected stream or a failure out.

mod connector;
mod direct;
mod explain;
mod failover;
mod route;
mod scripted;

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};

use tokio::sync::watch;

pub use self::connector::{Connector, connector};
pub use self::explain::{Explanation, Question};
pub use self::failover::Next;
pub use self::route::Route;
use self::route::Routes;
use self::scripted::Scripted;
use crate::config::{self, Config, Traffic};
use crate::discover::Learned;
use crate::failure::{Failure, Hop, Phase};
use crate::net::tls::{self, Trust};
use crate::net::{Dialer, Resolver, Stream};
use crate::route::Client;
use crate::target::Target;
use crate::telemetry::Trail;
use crate::upstream::{self, Answer, Key, Request, Upstream};

/// One configuration's way out. A reload makes a new one.
pub struct Gateway {
    pub config: Arc<Config>,
    /// The configured upstreams, in failover order.
    pub upstreams: Vec<(Traffic, Next)>,
    routes: Routes,
    scripted: Scripted,
    context: Arc<upstream::Context>,
    admin: Option<SocketAddr>,
    /// For requests with an `https://` URI, which are rare enough to load the roots on demand.
    web: OnceLock<Result<tls::Connector, String>>,
}

/// Where this instance listens.
#[derive(Clone, Debug, Default)]
pub struct Own {
    pub listeners: Vec<SocketAddr>,
    pub admin: Option<SocketAddr>,
}

/// Who is asking.
#[derive(Clone, Copy)]
pub struct Requester<'a> {
    pub client: Client,
    /// Whole header lines, such as `Via`, for any CONNECT that is sent on its behalf.
    pub fields: &'a [u8],
    /// The address that it dialled, if the firewall redirected it.
    pub original: Option<IpAddr>,
}

impl Requester<'_> {
    /// firsthop itself.
    pub const LOCAL: Self = Self { client: Client::Local, fields: &[], original: None };
}

impl Gateway {
    pub fn new(
        config: Arc<Config>,
        resolver: Arc<Resolver>,
        learned: watch::Receiver<Arc<Learned>>,
        own: Own,
    ) -> Result<Self, config::Error> {
        let context =
            upstream::Context::new(&config, Dialer::new(&config, resolver, own.listeners));
        let next = |settings: &config::Upstream| {
            let Some(url) = settings.url.clone() else {
                return Ok((settings.use_for, Next::Direct));
            };
            let upstream = Upstream::new(url, settings.clone(), &context)
                .map_err(|why| config::Error::new(format_args!("{}: {why}", settings.origin)))?;
            Ok((settings.use_for, Next::Proxy(upstream)))
        };
        Ok(Self {
            upstreams: config.upstreams.iter().map(next).collect::<Result<_, config::Error>>()?,
            routes: Routes::new(&config, learned),
            scripted: Scripted::default(),
            admin: own.admin,
            web: OnceLock::new(),
            context,
            config,
        })
    }

    /// Opens a stream to `target` the way the rules say. Never tries the other way.
    pub async fn open(
        &self,
        target: &Target,
        requester: Requester<'_>,
        trail: &mut Trail,
    ) -> Result<Stream, Failure> {
        let route = self.route_for(requester, target, Traffic::Tunnels, "").await;
        let mut attempts = self.attempts(&route, trail)?;
        loop {
            let opened = self.open_by(attempts.current(), &route, requester).await;
            if let Some(outcome) = attempts.settle(opened, |_| true) {
                return outcome;
            }
        }
    }

    /// Sends a plain request the way the rules say, and gives the head of its answer.
    pub async fn send(
        &self,
        request: &Request,
        requester: Requester<'_>,
        trail: &mut Trail,
    ) -> Result<Answer, Failure> {
        let traffic = if request.is_secure { Traffic::Tunnels } else { Traffic::Requests };
        let path = request.uri().path_and_query().map_or("", |path| path.as_str());
        let route = self.route_for(requester, &request.target, traffic, path).await;
        let mut attempts = self.attempts(&route, trail)?;
        loop {
            let answer = self.send_by(attempts.current(), &route, request, requester).await;
            let is_intact = |failure: &Failure| match failure.phase {
                Phase::Answer => request.is_repeatable(),
                _ => request.progress() == 0,
            };
            if let Some(outcome) = attempts.settle(answer, is_intact) {
                return outcome;
            }
        }
    }

    async fn open_by(
        &self,
        next: &Next,
        route: &Route<'_>,
        requester: Requester<'_>,
    ) -> Result<Stream, Failure> {
        match next {
            Next::Direct => self.direct(route).await,
            Next::Proxy(upstream) => upstream.tunnel(route.target, requester.fields).await,
        }
    }

    async fn send_by(
        &self,
        next: &Next,
        route: &Route<'_>,
        request: &Request,
        requester: Requester<'_>,
    ) -> Result<Answer, Failure> {
        let (target, is_secure) = (request.target.clone(), request.is_secure);
        let origin = Hop::Origin(target.clone());
        let key = match next {
            Next::Proxy(upstream) if upstream.forwards(request) => {
                return upstream.request(request).await;
            }
            Next::Proxy(upstream) => {
                Key::Tunnel { target, is_secure, upstream: upstream.label.clone() }
            }
            Next::Direct => Key::Direct {
                target,
                is_secure,
                client: requester.client,
                original: requester.original,
            },
        };
        let open = || async {
            let stream = self.open_by(next, route, requester).await?;
            if is_secure { self.secure(stream, &request.target, &origin).await } else { Ok(stream) }
        };
        self.context.pool.send(key, &origin, request, || request.for_origin(), open).await
    }

    async fn secure(&self, stream: Stream, target: &Target, hop: &Hop) -> Result<Stream, Failure> {
        let web = self.web.get_or_init(|| tls::Connector::new(Trust::system(None)?, None));
        let web =
            web.as_ref().map_err(|why| Failure::here(crate::failure::Cause::Certificate, why))?;
        web.connect(stream, &target.host, hop, self.config.timeouts.tls).await
    }

    pub fn dialer(&self) -> &Arc<Dialer> {
        &self.context.dialer
    }
}
