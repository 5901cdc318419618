//! Gathers what the table needs to know about a target, and asks it.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout;

use super::{Gateway, Requester};
use crate::config::{Config, Traffic};
use crate::discover::Learned;
use crate::pac::{Answer, Fault};
use crate::route::{Client, Decision, Table, Way};
use crate::target::{Host, Name, Target};

/// How long a request for a kubelet that nothing knows waits for its Node to be seen.
const NODE_TIMEOUT: Duration = Duration::from_secs(3);

/// The table, kept in step with discovery.
pub(super) struct Routes {
    learned: watch::Receiver<Arc<Learned>>,
    current: ArcSwap<Known>,
    rebuilding: Mutex<()>,
}

pub struct Known {
    pub table: Table,
    pub learned: Arc<Learned>,
}

/// A decision, and all that went into it.
pub struct Route<'a> {
    pub client: Client,
    pub target: &'a Target,
    pub traffic: Traffic,
    /// The address that a redirected client dialled.
    pub original: Option<IpAddr>,
    /// The name's addresses, if the rules needed them.
    pub resolved: Vec<IpAddr>,
    pub decision: Decision,
    /// What the PAC script said, if it was asked.
    pub script: Option<Result<Answer, Fault>>,
    pub(super) known: Arc<Known>,
}

impl Routes {
    pub fn new(config: &Config, learned: watch::Receiver<Arc<Learned>>) -> Self {
        let known = Known::new(config, learned.borrow().clone());
        Self { learned, current: ArcSwap::from_pointee(known), rebuilding: Mutex::new(()) }
    }
}

impl Route<'_> {
    /// The target's addresses, as far as the rules have seen them.
    pub(super) fn addresses(&self) -> &[IpAddr] {
        match &self.target.host {
            Host::Ip(address) => std::slice::from_ref(address),
            Host::Name(_) => &self.resolved,
        }
    }

    /// The script's answer, or a sentence that says why it gave none.
    pub fn script_says(&self) -> Option<Result<String, String>> {
        Some(match self.script.as_ref()? {
            Ok(answer) => Ok(answer.to_string()),
            Err(fault) => Err(fault.failure().to_string()),
        })
    }
}

impl Known {
    fn new(config: &Config, learned: Arc<Learned>) -> Self {
        let rules = config.rules.iter().chain(&learned.rules).cloned();
        Self { table: Table::new(rules, config.bypass_loopback), learned }
    }

    fn may_be_new_node(&self, name: &Name, port: u16) -> bool {
        let Learned { follows_nodes, kubelet_ports, nodes, .. } = &*self.learned;
        *follows_nodes && kubelet_ports.contains(&port) && !nodes.contains_key(name)
    }
}

impl Gateway {
    /// Decides the way to `target`. It may look a name up, but never connects to it. Only a PAC
    /// script sees `path`, a plain request's path and query.
    pub async fn route<'a>(
        &self,
        client: Client,
        target: &'a Target,
        traffic: Traffic,
        path: &str,
    ) -> Route<'a> {
        self.route_for(Requester { client, ..Requester::LOCAL }, target, traffic, path).await
    }

    /// Whether a rule sends a client that dialled `original` there directly.
    pub fn is_direct(&self, client: Client, target: &Target, original: IpAddr) -> bool {
        let decision = self.known().table.decide_redirected(client, target, original, &[]);
        matches!(decision.way, Way::Direct(_))
    }

    pub(super) async fn route_for<'a>(
        &self,
        requester: Requester<'_>,
        target: &'a Target,
        traffic: Traffic,
        path: &str,
    ) -> Route<'a> {
        let Requester { client, original, .. } = requester;
        let mut known = self.known();
        let mut resolved = Vec::new();
        if let Host::Name(name) = &target.host {
            if original.is_none() && known.may_be_new_node(name, target.port) {
                Box::pin(self.await_node(name)).await;
                known = self.known();
            }
            let needs_addresses = match original {
                None => known.table.needs_addresses(target),
                Some(_) => known.table.blocks_networks(),
            };
            if self.config.resolve && needs_addresses {
                resolved = self.dialer().resolver.glance(name).await;
            }
        }
        let decision = match original {
            None => known.table.decide(client, target, &resolved),
            Some(original) => known.table.decide_redirected(client, target, original, &resolved),
        };
        let mut route =
            Route { client, target, traffic, original, resolved, decision, script: None, known };
        if self.needs_script(&route) {
            route.script = Box::pin(self.ask_script(&route, path)).await;
        }
        route
    }

    /// The table with all that discovery has said so far.
    ///
    /// Whoever first needs it rebuilds it, so no request is ever decided by an outdated one.
    pub fn known(&self) -> Arc<Known> {
        let Routes { learned, current, rebuilding } = &self.routes;
        let up_to_date = || {
            let known = current.load_full();
            Arc::ptr_eq(&known.learned, &learned.borrow()).then_some(known)
        };
        up_to_date().unwrap_or_else(|| {
            let _alone = rebuilding.lock();
            up_to_date().unwrap_or_else(|| {
                let latest = learned.borrow().clone();
                let known = Arc::new(Known::new(&self.config, latest));
                current.store(known.clone());
                known
            })
        })
    }

    /// A Node may have joined a moment ago, ahead of our watch.
    async fn await_node(&self, name: &Name) {
        let mut learned = self.routes.learned.clone();
        let seen =
            async { drop(learned.wait_for(|learned| learned.nodes.contains_key(name)).await) };
        let resolves = async { !self.dialer().resolver.glance(name).await.is_empty() };
        tokio::select! {
            _ = timeout(NODE_TIMEOUT, seen) => {}
            true = resolves => {}
        }
    }
}
