//! How firsthop's own API client connects: by the table, like any other client.

use std::sync::Arc;

use tokio::sync::watch;

use super::dispatch::Gateway;
use crate::config::{self, Config};
use crate::discover::{Connect, Learned};
use crate::failure::{Cause, Failure};

/// Stands for the gateway in force. Discovery needs one before there can be one.
#[derive(Default)]
pub struct Connector(watch::Sender<Option<Arc<Gateway>>>);

impl Connector {
    /// Puts a daemon's gateway in force.
    pub fn set(&self, gateway: Arc<Gateway>) {
        gateway.hops.scripted.take_over(self.0.borrow().as_ref().map(|old| &old.hops.scripted));
        self.0.send_replace(Some(gateway));
    }

    pub fn connect(&self) -> Connect {
        let gateways = self.0.subscribe();
        Arc::new(move |target| {
            let mut gateways = gateways.clone();
            Box::pin(async move {
                let gateway =
                    gateways.wait_for(Option::is_some).await.ok().and_then(|set| set.clone());
                let gateway =
                    gateway.ok_or_else(|| Failure::here(Cause::Reset, "firsthop is stopping"))?;
                gateway.open_for_discovery(&target).await
            })
        })
    }
}

/// Connects by the configured rules alone, for a command that has no listener.
pub fn connector(config: &Arc<Config>) -> Result<Connect, config::Error> {
    let gateway = Arc::new(Gateway::detached(config, Learned::default())?);
    Ok(Connector(watch::Sender::new(Some(gateway))).connect())
}
