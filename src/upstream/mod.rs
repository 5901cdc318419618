//! Talks to parent proxies, and carries plain requests to any next hop.

pub mod auth;
mod connect;
mod examine;
mod forward;
mod health;
mod identify;
pub mod reply;
mod socks;

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use self::auth::{Accounts, Authenticator};
use self::health::Health;
use self::identify::Identified;
use crate::config::{self, Config, Limits, ProxyScheme, ProxyUrl, Traffic};
use crate::failure::{Cause, Failure, Hop, Phase};
pub use crate::net::http::{
    IdlePool, Lease, LeasedResponse as Answer, Pool, PoolKey as Key, Request,
};
use crate::net::tls::peer_certificate as certificate;
use crate::net::tls::{Connector, Trust, files};
use crate::net::{Dialer, Stream};
use crate::target::Target;

/// What all upstreams of one configuration share.
pub struct Context {
    pub dialer: Arc<Dialer>,
    pub pool: Pool,
    limits: Limits,
    accounts: Accounts,
    /// Whether a request may have somewhere else to go when its upstream is down.
    has_fallback: bool,
}

pub struct Upstream {
    pub url: ProxyUrl,
    /// The URL, as logs show it.
    pub label: Arc<str>,
    pub health: Health,
    hop: Hop,
    /// Two entries for one URL may log in as different users, so they share no connection.
    pool_key: Key,
    auth: Authenticator,
    settings: config::Upstream,
    tls: Option<Connector>,
    /// Set once an `https://` upstream with `allow_plaintext` has turned out to speak plain HTTP.
    is_downgraded: AtomicBool,
    identified: Identified,
    context: Arc<Context>,
}

impl Context {
    pub fn new(config: &Config, dialer: Arc<Dialer>) -> Arc<Self> {
        let serving =
            |traffic| config.upstreams.iter().filter(|it| it.use_for.covers(traffic)).count();
        let has_fallback =
            config.pac.is_some() || serving(Traffic::Tunnels).max(serving(Traffic::Requests)) > 1;
        let (pool, accounts) = (Pool::new(config), Accounts::default());
        Arc::new(Self { dialer, pool, limits: config.limits, accounts, has_fallback })
    }
}

impl Upstream {
    /// Reads the certificates that `settings` name. Their own `url` is not looked at.
    pub fn new(
        url: ProxyUrl,
        settings: config::Upstream,
        context: &Arc<Context>,
    ) -> Result<Arc<Self>, String> {
        let connector = || {
            let trust = match &settings.pin_sha256 {
                Some(pin) => Trust::Pin(pin.clone()),
                None => Trust::system(settings.ca_file.as_deref())?,
            };
            Connector::new(trust, settings.client.as_ref().map(files::identity).transpose()?)
        };
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let credentials =
            Some(&settings.credentials).filter(|it| settings.is_configured || it.are_given());
        let patience = context.dialer.timeouts.upstream;
        Ok(Arc::new(Self {
            auth: Authenticator::new(url.address.clone(), credentials, &context.accounts, patience),
            pool_key: Key::Proxy(SERIAL.fetch_add(1, Relaxed)),
            tls: (url.scheme == ProxyScheme::Https).then(connector).transpose()?,
            label: url.to_string().into(),
            hop: Hop::Upstream(url.address.clone()),
            health: Health::default(),
            is_downgraded: AtomicBool::new(false),
            identified: Identified::default(),
            context: context.clone(),
            settings,
            url,
        }))
    }

    /// Opens a tunnel to `target`. `fields` are whole header lines for a CONNECT.
    pub async fn tunnel(
        self: &Arc<Self>,
        target: &Target,
        fields: &[u8],
    ) -> Result<Stream, Failure> {
        self.admit(target).await?;
        let handshake = async {
            match self.url.scheme {
                ProxyScheme::Socks5 => Box::pin(self.socks(target)).await,
                _ => self.connect(target, fields).await.map(|(stream, _)| stream),
            }
        };
        tokio::select! {
            biased;
            opened = handshake => match opened {
                Ok(stream) => Ok(stream),
                Err(failure) => Err(Box::pin(self.diagnose(failure, target, Traffic::Tunnels)).await),
            },
            failure = self.found_silent(target, Traffic::Tunnels, || 0) => Err(failure),
        }
    }

    /// Whether it takes `request` as it is. Otherwise the request needs a tunnel.
    pub fn forwards(&self, request: &Request) -> bool {
        self.url.scheme != ProxyScheme::Socks5 && !request.is_secure
    }

    /// Forwards a plain request.
    pub async fn request(self: &Arc<Self>, request: &Request) -> Result<Answer, Failure> {
        let target = &request.target;
        self.admit(target).await?;
        tokio::select! {
            biased;
            answer = self.forward(request) => match answer {
                Ok(answer) => Ok(answer),
                Err(failure) => Err(Box::pin(self.diagnose(failure, target, Traffic::Requests)).await),
            },
            failure = self.found_silent(target, Traffic::Requests, || request.progress()) => Err(failure),
        }
    }

    /// Fails a request that could only wait in vain, or be rejected again.
    async fn admit(&self, target: &Target) -> Result<(), Failure> {
        if self.health.is_down() {
            Box::pin(self.recheck()).await?;
        }
        self.auth.check(target).await
    }

    /// Connects to the proxy itself, by TLS where its URL says so.
    async fn open(&self) -> Result<Stream, Failure> {
        let stream = self.dial().await?;
        match &self.tls {
            Some(tls) if !self.is_downgraded.load(Relaxed) => {
                Box::pin(self.secure(tls, stream)).await
            }
            _ => Ok(stream),
        }
    }

    async fn secure(&self, tls: &Connector, stream: Stream) -> Result<Stream, Failure> {
        let name = self.settings.server_name.as_ref().unwrap_or(&self.url.address.host);
        let failure =
            match tls.connect(stream, name, &self.hop, self.context.dialer.timeouts.tls).await {
                Ok(stream) => return Ok(stream),
                Err(failure) => failure,
            };
        match self.other_scheme(&failure).await {
            Some(ProxyScheme::Http) if self.settings.allow_plaintext => {
                if !self.is_downgraded.swap(true, Relaxed) {
                    tracing::warn!(upstream = %self.label, "speaking plain HTTP, as allow_plaintext permits");
                }
                self.dial().await
            }
            Some(scheme) => Err(self.mismatch(scheme)),
            None => Err(failure),
        }
    }

    async fn dial(&self) -> Result<Stream, Failure> {
        self.context.dialer.dial(&self.url.address, &self.hop).await
    }

    /// Gives the proxy `timeouts.upstream` for one exchange.
    async fn in_time<T>(
        &self,
        exchange: Pin<&mut impl Future<Output = Result<T, Failure>>>,
    ) -> Result<T, Failure> {
        let limit = self.context.dialer.timeouts.upstream;
        let late = |_| Err(Failure::timeout(self.hop.clone(), Phase::Answer, limit));
        tokio::time::timeout(limit, exchange).await.unwrap_or_else(late)
    }

    fn failure(&self, cause: Cause, detail: impl std::fmt::Display) -> Failure {
        Failure::new(self.hop.clone(), Phase::Answer, cause, detail)
    }

    fn broken(&self, error: &std::io::Error) -> Failure {
        Connector::failure(&self.hop, Phase::Answer, error)
    }
}
