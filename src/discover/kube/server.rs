//! The rule for the API server itself, which goes direct if its addresses are private.

use std::time::Duration;

use tokio::sync::mpsc;

use super::access::ApiAccess;
use super::update::Update;
use crate::discover::dialer::{DialerHandle, all_private};
use crate::node::facts::{Fact, Facts};
use crate::node::kubeconfig::Kubeconfig;
use crate::route::Provenance;

const FIRST_DELAY: Duration = Duration::from_secs(1);
const MAX_DELAY: Duration = Duration::from_mins(1);

/// Looks the server's name up. It does so apart from the connections to the server, which may last
/// for days, so that one missed answer decides nothing.
pub struct Locator {
    pub access: ApiAccess,
    pub dialer: DialerHandle,
    pub updates: mpsc::Sender<Update>,
}

impl Locator {
    pub async fn follow(self) {
        let mut delay = FIRST_DELAY;
        while self.access.server_name().is_some() {
            if self.look_up().await {
                delay = MAX_DELAY;
            }
            tokio::time::sleep(delay).await;
            delay = MAX_DELAY.min(delay * 2);
        }
    }

    /// Says whether the name has addresses. While it has none, the last verdict stands.
    pub async fn look_up(&self) -> bool {
        let Some(name) = self.access.server_name() else { return false };
        let addresses = self.dialer.resolve(name).await;
        if !addresses.is_empty() {
            let facts = server_facts(&self.access.kubeconfig, all_private(&addresses));
            _ = self.updates.send(Update::Server(facts)).await;
        }
        !addresses.is_empty()
    }
}

pub fn server_facts(Kubeconfig { file, server, .. }: &Kubeconfig, is_private: bool) -> Facts {
    let mut facts = Facts::default();
    let host = (is_private && !server.proxied).then(|| Fact::Host(server.target.host.clone()));
    facts.add(&Provenance::setting("server", file), host);
    facts
}
