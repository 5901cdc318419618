//! The PAC script of one configuration, and the proxies that only it names.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::route::Route;
use crate::config::{Config, ProxyUrl, Traffic};
use crate::pac::{Arguments, Fault, Mode, Pac, ProxyList};
use crate::target::{Host, UrlParts};
use crate::upstream::{self, Upstream};

/// How many of the script's own proxies keep their health and authentication between requests.
const MAX_PROXIES: usize = 256;
/// A reload forgets a proxy that the script has not named for so long, which ends any probing of it.
const RETIRED_AFTER: Duration = Duration::from_hours(1);

pub struct Scripted {
    config: Arc<Config>,
    context: Arc<upstream::Context>,
    pac: OnceLock<Option<Pac>>,
    /// Proxies that no `[[upstream]]` entry names, and when the script last named each.
    proxies: Mutex<HashMap<ProxyUrl, (Instant, Arc<Upstream>)>>,
}

impl Scripted {
    pub fn new(config: Arc<Config>, context: Arc<upstream::Context>) -> Self {
        Self { config, context, pac: OnceLock::new(), proxies: Mutex::default() }
    }

    /// Starts loading the script for a daemon, in place of the one that `previous` has, and keeps what
    /// is known of the proxies that that one has named.
    pub fn take_over(&self, previous: Option<&Self>) {
        if let Some(previous) = previous.filter(|_| self.is_configured()) {
            let is_listed =
                |url| self.config.upstreams.iter().any(|it| it.url.as_ref() == Some(url));
            let known = previous.proxies.lock();
            let kept = known
                .iter()
                .filter(|&(url, (named, _))| named.elapsed() < RETIRED_AFTER && !is_listed(url))
                .map(|(url, (named, _))| (url.clone(), (*named, self.unlisted_proxy(url))));
            self.proxies.lock().extend(kept);
        }
        let previous = previous.and_then(|scripted| scripted.pac.get()?.as_ref());
        let start = || Pac::start(&self.config, &self.context.dialer, Mode::Daemon, previous);
        self.pac.get_or_init(start);
    }

    pub fn is_configured(&self) -> bool {
        self.config.pac.is_some()
    }

    /// Where a daemon's script comes from, and why none is in force.
    pub fn status(&self) -> Option<(String, Result<(), Fault>)> {
        Some(self.pac.get()?.as_ref()?.status())
    }

    /// The proxies that the script has named of late, and no `[[upstream]]` entry does.
    pub fn proxies(&self) -> Vec<Arc<Upstream>> {
        self.proxies.lock().values().map(|(_, upstream)| upstream.clone()).collect()
    }

    /// Asks the script about `route`, as [`Pac::ask_about`]. `url` is a plain request's.
    pub async fn ask(
        &self,
        route: &Route<'_>,
        url: UrlParts<'_>,
    ) -> Option<Result<(ProxyList, bool), Fault>> {
        let start = || Pac::start(&self.config, &self.context.dialer, Mode::Command, None);
        let arguments = match route.traffic {
            Traffic::Requests => Arguments::request(route.target, url),
            _ => Arguments::tunnel(route.target),
        };
        let unruled = match &route.target.host {
            Host::Name(name) if !route.rules.table.has_name_rule(route.target) => Some(name),
            _ => None,
        };
        Some(self.pac.get_or_init(start).as_ref()?.ask_about(&arguments, unruled).await)
    }

    /// The upstream for a proxy that only the script names.
    pub fn proxy(&self, url: &ProxyUrl) -> Arc<Upstream> {
        let mut proxies = self.proxies.lock();
        let upstream = match proxies.get(url) {
            Some((_, upstream)) => upstream.clone(),
            None => self.unlisted_proxy(url),
        };
        proxies.insert(url.clone(), (Instant::now(), upstream.clone()));
        if proxies.len() > MAX_PROXIES {
            let oldest = proxies.values().map(|&(named, _)| named).min();
            proxies.retain(|_, &mut (named, _)| Some(named) > oldest);
        }
        upstream
    }

    fn unlisted_proxy(&self, url: &ProxyUrl) -> Arc<Upstream> {
        let settings = self.config.pac.as_ref().map(|pac| pac.upstream(url)).unwrap_or_default();
        let upstream = Upstream::scripted(url.clone(), settings, &self.context);
        upstream.take_over();
        upstream
    }
}
