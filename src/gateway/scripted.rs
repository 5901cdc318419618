//! Asks the PAC script, and turns its answer into next hops.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;

use super::{Gateway, Next, Route};
use crate::config::{self, ProxyUrl, Traffic};
use crate::failure::{Cause, Failure};
use crate::pac::{Answer, Fault, Pac, Question, Role};
use crate::route::{Client, Way};
use crate::upstream::Upstream;

/// How many of the script's own proxies keep their health and authentication between requests.
const REMEMBERED: usize = 256;

#[derive(Default)]
pub(super) struct Scripted {
    pac: OnceLock<Option<Pac>>,
    /// Proxies that no `[[upstream]]` entry names, and when the script last named each.
    proxies: Mutex<HashMap<ProxyUrl, (Instant, Arc<Upstream>)>>,
}

impl Gateway {
    /// Starts loading the script for a daemon, in place of the one that `previous` has.
    pub(super) fn take_over_script(&self, previous: Option<&Self>) {
        let previous = previous.and_then(|gateway| gateway.scripted.pac.get()?.as_ref());
        let start = || Pac::start(&self.config, self.dialer(), Role::Daemon, previous);
        self.scripted.pac.get_or_init(start);
    }

    /// Where a daemon's script comes from, and why none is in force.
    pub fn script(&self) -> Option<(String, Result<(), Fault>)> {
        Some(self.scripted.pac.get()?.as_ref()?.status())
    }

    /// The proxies that the script has named of late, and no `[[upstream]]` entry does.
    pub fn scripted_proxies(&self) -> Vec<Arc<Upstream>> {
        let proxies = self.scripted.proxies.lock();
        proxies.values().map(|(_, upstream)| upstream.clone()).collect()
    }

    /// Whether `route` is left to the script. `never_bypass` is, if no configured proxy can take it.
    pub(super) fn needs_script(&self, route: &Route<'_>) -> bool {
        self.config.pac.is_some()
            && route.decision.way == Way::Upstream
            && (route.decision.rule.is_none()
                || self.configured(route.traffic).all(|next| matches!(next, Next::Direct)))
    }

    pub(super) async fn ask_script(
        &self,
        route: &Route<'_>,
        path: &str,
    ) -> Option<Result<Answer, Fault>> {
        let start = || Pac::start(&self.config, self.dialer(), Role::Command, None);
        let question = match route.traffic {
            Traffic::Requests => Question::request(route.target, path),
            _ => Question::tunnel(route.target),
        };
        Some(self.scripted.pac.get_or_init(start).as_ref()?.ask(&question).await)
    }

    pub(super) fn scripted_hops(
        &self,
        route: &Route<'_>,
        answer: &Answer,
    ) -> Result<Vec<Next>, Failure> {
        let proxies = answer.hops().iter().flatten();
        let by_proxy = |url| self.proxy(url, route.traffic).map(Next::Proxy);
        match (&route.decision.rule, proxies.clone().next()) {
            (Some(rule), None) => {
                let why = format_args!(
                    "the PAC script names no proxy for {}, which the rule {} ({}) sends upstream",
                    route.target, rule.pattern, rule.origin
                );
                Err(Failure::here(Cause::Script, why))
            }
            // A pod is refused every direct dial, and the refusal would hide the proxy's failure.
            (rule, Some(_)) if rule.is_some() || route.client == Client::Pod => {
                proxies.map(by_proxy).collect()
            }
            _ => (answer.hops().iter())
                .map(|hop| hop.as_ref().map_or(Ok(Next::Direct), by_proxy))
                .collect(),
        }
    }

    fn proxy(&self, url: &ProxyUrl, traffic: Traffic) -> Result<Arc<Upstream>, Failure> {
        let mut entries = self.configured(traffic).chain(self.upstreams.iter().map(|it| &it.1));
        if let Some(Next::Proxy(entry)) =
            entries.find(|next| matches!(next, Next::Proxy(entry) if entry.url == *url))
        {
            return Ok(entry.clone());
        }
        let mut proxies = self.scripted.proxies.lock();
        let upstream = match proxies.get(url) {
            Some((_, upstream)) => upstream.clone(),
            None => self.unlisted_proxy(url)?,
        };
        proxies.insert(url.clone(), (Instant::now(), upstream.clone()));
        if proxies.len() > REMEMBERED {
            let oldest = proxies.values().map(|&(named, _)| named).min();
            proxies.retain(|_, &mut (named, _)| Some(named) > oldest);
        }
        Ok(upstream)
    }

    fn unlisted_proxy(&self, url: &ProxyUrl) -> Result<Arc<Upstream>, Failure> {
        let pac = self.config.pac.as_ref();
        let settings = config::Upstream {
            url: Some(url.clone()),
            origin: "the PAC script".into(),
            credentials: pac.map(|pac| pac.credentials.clone()).unwrap_or_default(),
            ca_file: pac.and_then(|pac| pac.ca_file.clone()),
            ..config::Upstream::default()
        };
        Upstream::new(url.clone(), settings, &self.context).map_err(|why| {
            Failure::here(Cause::Script, format_args!("the PAC script names {url}, but {why}"))
        })
    }
}
