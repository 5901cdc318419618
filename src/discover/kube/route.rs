//! The way to the API server.

use std::net::IpAddr;
use std::sync::Arc;

use tokio::sync::watch;

use crate::config::Config;
use crate::discover::{Connect, Learned};
use crate::failure::{Failure, Hop};
use crate::net::{Dialer, Resolver, Stream};
use crate::node::facts::{Fact, Facts};
use crate::node::kubeconfig::Kubeconfig;
use crate::route::{Action, Client, Hosts, Origin, Rule, Table, Way};
use crate::target::Host;

#[derive(Clone)]
pub struct Route {
    connect: Connect,
    dialer: Arc<Dialer>,
    configured: Arc<[Arc<Rule>]>,
    learned: watch::Receiver<Arc<Learned>>,
}

impl Route {
    pub fn new(config: &Config, connect: Connect, learned: watch::Receiver<Arc<Learned>>) -> Self {
        let dialer = Dialer::new(config, Resolver::new(config), Vec::new());
        Self { connect, dialer, configured: config.rules.clone().into(), learned }
    }

    /// The server's addresses, if this host knows any.
    pub async fn resolve(&self, kubeconfig: &Kubeconfig) -> Vec<IpAddr> {
        match &kubeconfig.server.target.host {
            Host::Ip(address) => vec![*address],
            Host::Name(name) => self.dialer.resolver.lookup(name).await.into_addresses(),
        }
    }

    pub async fn open(
        &self,
        kubeconfig: &Kubeconfig,
        addresses: &[IpAddr],
    ) -> Result<Stream, Failure> {
        let target = &kubeconfig.server.target;
        let hop = Hop::Origin(target.clone());
        match self.decide(kubeconfig, addresses) {
            Way::Direct(matched) if matched.is_empty() => self.dialer.dial(target, &hop).await,
            Way::Direct(matched) => self.dialer.connect(&matched, target.port, &hop).await,
            _ => (self.connect)(target.clone()).await,
        }
    }

    /// The best that can be said without waiting for DNS. `known` is the last verdict.
    pub fn server_facts_now(&self, kubeconfig: &Kubeconfig, known: Option<&Fact>) -> Facts {
        match &kubeconfig.server.target.host {
            Host::Ip(address) => server_facts(kubeconfig, &[*address]),
            host if known == Some(&Fact::Host(host.clone())) => {
                facts(kubeconfig, !kubeconfig.server.proxied)
            }
            Host::Name(name) => server_facts(kubeconfig, &self.dialer.resolver.fallback(name)),
        }
    }

    /// `connect` may know only the configured rules, and would then send this dial upstream.
    fn decide(&self, kubeconfig: &Kubeconfig, addresses: &[IpAddr]) -> Way {
        let target = &kubeconfig.server.target;
        let own = goes_direct(kubeconfig, addresses).then(|| {
            let (pattern, action) = (Hosts::from(target.host.clone()).into(), Action::Direct);
            Arc::new(Rule {
                pattern,
                action,
                origin: Origin::Discovered(Arc::new("kubeconfig".into())),
            })
        });
        // A large cluster's table is not worth building for one decision.
        let learned = self.learned.borrow().clone();
        let relevant = learned.rules.iter().filter(|rule| match &rule.pattern.hosts {
            Hosts::Net(net) => addresses.iter().any(|address| net.contains(address)),
            _ => rule.pattern.port.is_none(),
        });
        let table = Table::new(self.configured.iter().chain(relevant).cloned().chain(own), true);
        table.decide(Client::Local, target, addresses).way
    }
}

pub fn server_facts(kubeconfig: &Kubeconfig, addresses: &[IpAddr]) -> Facts {
    facts(kubeconfig, goes_direct(kubeconfig, addresses))
}

fn facts(kubeconfig: &Kubeconfig, direct: bool) -> Facts {
    let mut facts = Facts::default();
    let host = direct.then(|| Fact::Host(kubeconfig.server.target.host.clone()));
    facts.add(&crate::route::Provenance::setting("server", &kubeconfig.file), host);
    facts
}

fn goes_direct(kubeconfig: &Kubeconfig, addresses: &[IpAddr]) -> bool {
    !kubeconfig.server.proxied && !addresses.is_empty() && addresses.iter().all(is_private)
}

fn is_private(address: &IpAddr) -> bool {
    address.is_loopback()
        || match address {
            // The last is RFC 6598's shared space, which overlay networks use.
            IpAddr::V4(ip) => {
                ip.is_private() || ip.is_link_local() || matches!(ip.octets(), [100, 64..128, ..])
            }
            IpAddr::V6(ip) => ip.is_unique_local() || ip.is_unicast_link_local(),
        }
}
