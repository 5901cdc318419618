//! Gathers what the table needs to know about a target, and asks it.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout;

use super::route::{Requester, Route, RuleSet};
use crate::config::{Config, Traffic};
use crate::discover::Learned;
use crate::failure::Hop;
use crate::net::Dialer;
use crate::route::{Client, Way};
use crate::target::{Host, Name, Target};

/// How long a request for a kubelet that nothing knows waits for its Node to be seen.
const NODE_TIMEOUT: Duration = Duration::from_secs(3);

/// Decides routes by a table that is kept in step with discovery.
pub struct Router {
    config: Arc<Config>,
    dialer: Arc<Dialer>,
    learned: watch::Receiver<Arc<Learned>>,
    current: ArcSwap<RuleSet>,
    rebuilding: Mutex<()>,
}

impl Router {
    pub fn new(
        config: Arc<Config>,
        dialer: Arc<Dialer>,
        learned: watch::Receiver<Arc<Learned>>,
    ) -> Self {
        let current = ArcSwap::from_pointee(RuleSet::new(&config, learned.borrow().clone()));
        Self { config, dialer, learned, current, rebuilding: Mutex::new(()) }
    }

    /// Decides the way to `target`. It may look a name up, but never connects to it.
    pub async fn route<'a>(
        &self,
        requester: Requester<'_>,
        target: &'a Target,
        traffic: Traffic,
    ) -> Route<'a> {
        let Requester { client, original, .. } = requester;
        let mut rules = self.rules();
        let mut resolved = Vec::new();
        if let Host::Name(name) = &target.host {
            if original.is_none() && may_be_new_node(&rules.learned, name, target.port) {
                Box::pin(self.await_node(name)).await;
                rules = self.rules();
            }
            let needs_addresses = match original {
                None => rules.table.needs_addresses(target),
                Some(_) => rules.table.blocks_networks(),
            };
            if self.config.resolve && needs_addresses {
                resolved = self.dialer.resolver.glance(name).await;
            }
        }
        let decision = match original {
            None => rules.table.decide(client, target, &resolved),
            Some(original) => rules.table.decide_redirected(client, target, original, &resolved),
        };
        let mut route =
            Route { client, target, traffic, original, resolved, decision, failure: None, rules };
        let addresses = match &target.host {
            Host::Ip(address) => std::slice::from_ref(address),
            Host::Name(_) => &route.resolved,
        };
        route.failure = match route.decision.way {
            Way::Refuse(refusal) => Some(route.refusal(refusal, &route.decision)),
            _ => {
                self.dialer.refuse_loop(addresses, target.port, &Hop::Origin(target.clone())).err()
            }
        };
        route
    }

    /// Whether a rule sends a client that dialled `original` there directly.
    pub fn is_direct(&self, client: Client, target: &Target, original: IpAddr) -> bool {
        let decision = self.rules().table.decide_redirected(client, target, original, &[]);
        matches!(decision.way, Way::Direct(_))
    }

    /// The table with all that discovery has said so far.
    ///
    /// Whoever first needs it rebuilds it, so no request is ever decided by an outdated one.
    pub fn rules(&self) -> Arc<RuleSet> {
        let up_to_date = || {
            let rules = self.current.load_full();
            Arc::ptr_eq(&rules.learned, &self.learned.borrow()).then_some(rules)
        };
        up_to_date().unwrap_or_else(|| {
            let _alone = self.rebuilding.lock();
            up_to_date().unwrap_or_else(|| {
                let latest = self.learned.borrow().clone();
                let rules = Arc::new(RuleSet::new(&self.config, latest));
                self.current.store(rules.clone());
                rules
            })
        })
    }

    /// A Node may have joined a moment ago, ahead of our watch.
    async fn await_node(&self, name: &Name) {
        let mut learned = self.learned.clone();
        let seen =
            async { drop(learned.wait_for(|learned| learned.nodes.contains_key(name)).await) };
        let resolves = async { !self.dialer.resolver.glance(name).await.is_empty() };
        tokio::select! {
            _ = timeout(NODE_TIMEOUT, seen) => {}
            true = resolves => {}
        }
    }
}

fn may_be_new_node(learned: &Learned, name: &Name, port: u16) -> bool {
    learned.follows_nodes
        && learned.kubelet_ports.contains(&port)
        && !learned.nodes.contains_key(name)
}
