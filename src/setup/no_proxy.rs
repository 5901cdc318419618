//! The `NO_PROXY` that a service is given.

use std::collections::BTreeSet;

use ipnet::IpNet;

use super::firewall;
use crate::config::Config;
use crate::discover::Learned;
use crate::node::go_proxy::NoProxy;
use crate::node::overruled::{Overruled, built_in_list};
use crate::node::proxy_variables::{LISTS, ProxyVariables};
use crate::route::{Hosts, Origin, Pattern, Provenance};

/// The most entries that the cluster adds. A program cannot be started with a variable of 128 KiB,
/// and firsthop routes what is left out.
const MAX_ADDED: usize = 512;

pub struct NoProxyBuilder<'a> {
    config: &'a Config,
    /// The entries that every list gains.
    common: Vec<String>,
    /// The entries that the node's own lists have held.
    carried: BTreeSet<String>,
}

impl<'a> NoProxyBuilder<'a> {
    pub fn new(config: &'a Config, learned: &Learned, carried: BTreeSet<String>) -> Self {
        let common = [built_in_list()].into_iter().chain(cluster_entries(learned)).collect();
        Self { config, common, carried }
    }

    /// The service keeps every entry that it has `now`, and that it had `before` setup.
    pub fn for_installed(&self, now: &ProxyVariables, before: &ProxyVariables) -> String {
        let own = entries(before.lists().map(|list| list.value));
        let lists = LISTS.into_iter().flat_map(|name| [now.get(name), before.get(name)]).flatten();
        let common = self.common.iter().map(String::as_str);
        self.without_overruling(entries(lists.map(|list| list.value).chain(common)), &own)
    }

    /// A service that is yet to be installed gets what it would have taken from the node's lists.
    pub fn for_future(&self) -> String {
        let lists = self.common.iter().chain(&self.carried);
        self.without_overruling(entries(lists.map(String::as_str)), &[])
    }

    /// An entry that overrules firsthop stays only while the service's `own` list has it.
    fn without_overruling(&self, mut list: Vec<&str>, own: &[&str]) -> String {
        if let Some(overruled) = Overruled::by(&NoProxy::parse(&list.join(",")), self.config) {
            list.retain(|entry| own.contains(entry) || !overruled.is_due_to(entry));
        }
        list.join(",")
    }
}

/// The cluster's nodes, networks and domains, as `NO_PROXY` entries.
fn cluster_entries(learned: &Learned) -> Vec<String> {
    let (mut networks, mut others) = (Vec::<IpNet>::new(), BTreeSet::new());
    for rule in &learned.rules {
        // Containers' bridges come and go, and each change to the list calls for a restart.
        let is_lasting = matches!(&rule.origin, Origin::Discovered(source)
            if !matches!(&**source, Provenance::Interface(name) if firewall::is_for_containers(name)));
        match &rule.pattern {
            _ if !is_lasting => {}
            Pattern { hosts: Hosts::Net(net), port: None } => networks.push(*net),
            pattern => _ = others.insert((pattern.port, pattern.to_string())),
        }
    }
    networks.sort_unstable();
    networks.dedup_by(|later, earlier| earlier.contains(&*later));
    networks.sort_by_key(|net| net.max_prefix_len() == net.prefix_len());
    let networks = networks.into_iter().map(|net| Pattern::from(Hosts::Net(net)).to_string());
    let (domains, kubelets): (Vec<_>, Vec<_>) = others.into_iter().partition(|it| it.0.is_none());
    let [domains, kubelets] = [domains, kubelets].map(|all| all.into_iter().map(|(_, text)| text));
    let usual = [".svc", ".cluster.local"].map(String::from).into_iter();
    usual.chain(domains).chain(networks).chain(kubelets).take(MAX_ADDED).collect()
}

/// Every entry of these lists once, as Go splits them. One with an `@` is dropped, as it can match
/// no host and may hold a password.
fn entries<'a>(lists: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut seen = BTreeSet::new();
    let entries = lists.flat_map(|list| list.split([',', '\n'])).map(str::trim);
    entries.filter(|it| !it.is_empty() && !it.contains('@') && seen.insert(*it)).collect()
}
