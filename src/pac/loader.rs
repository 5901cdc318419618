//! Loads a script from its file or URL, or else from the stored copy.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::fault::Fault;
use super::fetch::{Fetcher, decode};
use super::script::Script;
use super::store::Store;
use crate::config::{self, Config, Limits, PacSource};
use crate::net::{Dialer, Resolver};
use crate::target::Name;
use crate::text;

pub struct Loader {
    pub settings: config::Pac,
    limits: Limits,
    pub timeout: Duration,
    store: Option<Store>,
    dialer: Arc<Dialer>,
}

impl Loader {
    pub fn new(config: &Config, dialer: Arc<Dialer>) -> Option<Self> {
        let settings = config.pac.clone()?;
        let store = config.state_dir.as_deref().map(|dir| Store::new(dir, &settings.source));
        Some(Self { settings, limits: config.limits, timeout: config.timeouts.pac, store, dialer })
    }

    pub fn is_file(&self) -> bool {
        matches!(self.settings.source, PacSource::File(_))
    }

    /// The script as the file or URL has it now.
    pub async fn current(&self) -> Result<Script, Fault> {
        let max_size = self.limits.pac_size;
        let text = match self.settings.source.clone() {
            PacSource::File(path) => {
                blocking(move || Ok(decode(&text::read_bytes(&path, max_size)?, None)))
                    .await
                    .map_err(|why| format!("its file cannot be read: {why}"))
            }
            PacSource::Url(url) => {
                let ca_file = self.settings.ca_file.as_deref();
                let fetcher = Fetcher { dialer: &self.dialer, ca_file, max_size };
                fetcher.fetch(&url).await.map_err(|why| why.to_string())
            }
        };
        self.load(text.map_err(Fault::Unavailable)?.into()).await
    }

    pub async fn stored(&self) -> Option<Script> {
        let store = self.store.clone()?;
        let path = store.path.clone();
        let why = match blocking(move || store.read()).await {
            Ok(text) => match self.load(text?.into()).await {
                Ok(script) => return Some(script),
                Err(fault) => format!("it {fault}"),
            },
            Err(error) => error.to_string(),
        };
        tracing::warn!("the stored PAC script in {} is not used: {why}", path.display());
        None
    }

    pub async fn store(&self, script: &Script) {
        let Some(store) = self.store.clone() else { return };
        let (path, text) = (store.path.clone(), script.text().clone());
        if let Err(error) = blocking(move || store.write(&text)).await {
            tracing::warn!("the PAC script cannot be stored in {}: {error}", path.display());
        }
    }

    /// The script's lookups share the cache and the short deadline of those made for rules.
    pub async fn resolve(&self, name: Name) -> Vec<IpAddr> {
        self.resolver().lookup(&name).await.into_addresses()
    }

    pub fn resolver(&self) -> &Arc<Resolver> {
        &self.dialer.resolver
    }

    pub async fn load(&self, text: Arc<str>) -> Result<Script, Fault> {
        Script::load(text, self.timeout, self.limits.pac_memory, |name| self.resolve(name)).await
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
