//! Where firsthop listens on this host, or is meant to.

use crate::config::{Config, Listen, ProxyUrl};
use crate::net;
use crate::node::proxy_variables::ProxyVariable;

#[derive(Default)]
pub struct OwnListeners(pub Vec<Listen>);

impl OwnListeners {
    /// The listeners that the configuration sets. The default port alone is no sign of firsthop,
    /// because squid and cntlm use it too.
    pub fn configured(config: &Config) -> Self {
        let is_set_up = !config.files.is_empty() || !config.is_listen_default;
        let listeners = config.listen.iter().filter(|it| is_set_up && it.address.port() != 0);
        Self(listeners.cloned().collect())
    }

    pub fn at(&self, url: &ProxyUrl) -> Option<&Listen> {
        self.0.iter().find(|listener| leads_to(url, listener))
    }

    pub fn serves(&self, url: &ProxyUrl) -> bool {
        self.at(url).is_some()
    }

    pub fn is_named_by(&self, variable: &ProxyVariable<'_>) -> bool {
        variable.url().is_some_and(|url| self.serves(&url))
    }
}

pub fn leads_to(url: &ProxyUrl, listener: &Listen) -> bool {
    url.known_address().is_some_and(|address| net::reaches(address, listener.address))
}
