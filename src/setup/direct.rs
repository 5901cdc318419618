//! The `NO_PROXY` entries that setup adds, cut so that none overrules a rule of firsthop.
//!
//! They come from firsthop's rules and from the distributions' files, never from Nodes or from this
//! host's addresses. So they are the same on every server, and no Node that joins changes them.

use std::collections::BTreeSet;

use ipnet::IpNet;

use crate::config::Config;
use crate::discover::{Learned, trust};
use crate::node::distribution::Distribution;
use crate::node::facts::{Fact, Facts};
use crate::node::files::Files;
use crate::node::go_proxy::NoProxy;
use crate::node::overruled::Overruled;
use crate::node::rancher::DEFAULT_NETWORKS;
use crate::route::{Action, Hosts, Pattern};
use crate::target::Host;

/// Where Nodes have their addresses, those that are yet to join included.
const PRIVATE: [&str; 5] =
    ["10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7"];

pub struct DirectEntries<'a> {
    config: &'a Config,
    /// The cluster's domains and networks, as far as this node's files name them.
    cluster: BTreeSet<Pattern>,
    /// The servers that this node's agent is meant to reach by the proxy.
    proxied: Vec<Pattern>,
}

impl<'a> DirectEntries<'a> {
    pub fn new(config: &'a Config, files: &mut Files) -> Self {
        let mut facts = Facts::default();
        for distribution in Distribution::ALL {
            // A worker's guess may be a corporate range, so it is left to firsthop.
            let reading = distribution.read(files);
            facts.merge(reading.facts);
            facts.merge(reading.defaults);
        }
        let proxied = facts.iter().filter_map(|fact| match fact {
            Fact::ProxiedServer(host) => Some(Hosts::from(host.clone()).into()),
            _ => None,
        });
        let proxied = proxied.collect();
        let is_shared =
            |it: &Fact| matches!(it, Fact::Domain(_) | Fact::Pods(_) | Fact::Services(_));
        for facts in facts.0.values_mut() {
            facts.retain(|fact| config.discovery.enabled && is_shared(fact));
        }
        let (learned, _) = trust::judge(facts.0.iter(), &Learned::default());
        let mut cluster: BTreeSet<_> = learned.rules.iter().map(|it| it.pattern.clone()).collect();
        cluster.retain(|it| it.to_string() != "cluster.local");
        cluster.extend("cluster.local".parse().map(|it| Hosts::Subdomains(it).into()));
        Self { config, cluster, proxied }
    }

    pub fn cluster(&self) -> Vec<String> {
        self.cluster.iter().filter_map(|pattern| self.entries(pattern)).flatten().collect()
    }

    /// The networks that a k3s or RKE2 will have by default, if no file names any yet. The private
    /// ranges cover them, but with them a server's list is the same before and after it is installed.
    pub fn future_networks(&self) -> Vec<String> {
        let is_known = self.cluster.iter().any(|it| matches!(it.hosts, Hosts::Net(_)));
        if is_known || !self.config.discovery.enabled {
            return Vec::new();
        }
        let ranges = NoProxy::parse(&self.private_ranges().join(","));
        let is_covered = |it: &&str| it.parse().is_ok_and(|net| ranges.covers_network(net));
        DEFAULT_NETWORKS.into_iter().filter(is_covered).map(String::from).collect()
    }

    /// The private ranges, less all that `never_bypass` and `block` name, and less the servers that
    /// are reached by the proxy.
    pub fn private_ranges(&self) -> Vec<String> {
        let holes: Vec<_> = self.ruled(Action::Upstream).chain(self.ruled(Action::Block)).collect();
        PRIVATE.iter().flat_map(|it| it.parse()).flat_map(|range| without(range, &holes)).collect()
    }

    /// The entry for an API server, unless a rule keeps it from going direct.
    pub fn server(&self, host: Host) -> Vec<String> {
        let is_ruled = |it: &Pattern| {
            let on_any_port = Pattern::from(it.hosts.clone());
            NoProxy::parse(&on_any_port.to_string()).covers(&host, None) && it.hosts != Hosts::All
        };
        match self.ruled(Action::Upstream).any(is_ruled) {
            true => Vec::new(),
            false => self.entries(&Hosts::from(host).into()).unwrap_or_default(),
        }
    }

    /// The `bypass` rules as entries, and then those rules that a list cannot hold.
    pub fn bypass(&self) -> (Vec<String>, Vec<&Pattern>) {
        let (mut entries, mut left_out) = (Vec::new(), Vec::new());
        for pattern in self.ruled(Action::Direct).collect::<BTreeSet<_>>() {
            match self.entries(pattern) {
                Some(more) => entries.extend(more),
                None => left_out.push(pattern),
            }
        }
        (entries, left_out)
    }

    /// What firsthop sends direct of `pattern`, if Go's dialect can say that. As in the routing
    /// table, any `block` rule wins, and so does a `never_bypass` rule that is at least as narrow.
    pub fn entries(&self, pattern: &Pattern) -> Option<Vec<String>> {
        if let (Hosts::Net(net), None) = (&pattern.hosts, pattern.port) {
            let is_within = |it: &&Pattern| matches!(&it.hosts, Hosts::Net(it) if net.contains(it));
            let holes = self.ruled(Action::Upstream).filter(is_within);
            return Some(without(
                *net,
                &holes.chain(self.ruled(Action::Block)).collect::<Vec<_>>(),
            ));
        }
        let entry = pattern.to_string();
        let list = NoProxy::parse(&entry);
        if !list.dead.is_empty() || Overruled::by(&list, self.config).is_some() {
            return None;
        }
        let mut blocks = self.ruled(Action::Block).map(|it| NoProxy::parse(&it.to_string()));
        Some(if blocks.any(|it| it.includes(pattern)) { Vec::new() } else { vec![entry] })
    }

    fn ruled(&self, action: Action) -> impl Iterator<Item = &Pattern> {
        let rules = self.config.rules.iter().filter(move |rule| rule.action == action);
        let proxied = self.proxied.iter().filter(move |_| action == Action::Upstream);
        rules.map(|rule| &rule.pattern).chain(proxied)
    }
}

/// The fewest networks that make up `range` without the `holes`. A list cannot leave out one port,
/// so a network with a port is left out whole, and firsthop routes it.
fn without(range: IpNet, holes: &[&Pattern]) -> Vec<String> {
    let touches = |hole: &&Pattern| match &hole.hosts {
        Hosts::Net(hole) => hole.contains(&range) || range.contains(hole),
        hosts => *hosts == Hosts::All && hole.port.is_none(),
    };
    let holes: Vec<_> = holes.iter().copied().filter(touches).collect();
    let is_smaller = |it: &&Pattern| matches!(&it.hosts, Hosts::Net(it) if !it.contains(&range));
    if holes.is_empty() {
        vec![Pattern::from(Hosts::Net(range)).to_string()]
    } else if holes.iter().all(is_smaller) {
        let halves = range.subnets(range.prefix_len() + 1).into_iter().flatten();
        halves.flat_map(|half| without(half, &holes)).collect()
    } else {
        Vec::new()
    }
}
