//! The routing decision. The data path, `explain` and `doctor` all ask here, so they cannot disagree.

use std::net::IpAddr;
use std::sync::Arc;

use super::index::{Index, precedence};
use super::list::{self, Meaning};
use super::rule::{Action, Hosts, Origin, Rule};
use crate::target::{Host, Target};

/// The clouds' metadata services.
pub const METADATA: &str = "169.254.169.254,fd00:ec2::254,168.63.129.16,100.100.100.200";
const LOOPBACK: &str = "localhost,127.0.0.0/8,::1,0.0.0.0,::";
const LINK_LOCAL: &str = "169.254.0.0/16,fe80::/10";
/// The kubelet and etcd are dialled before anything can be discovered.
const CLUSTER: &str = "<local>,.svc,.cluster.local,*:10250,*:2379,*:2380";

#[derive(Debug, Default)]
pub struct Table {
    /// What only this host may ask for.
    guarded: Index,
    blocked: Index,
    routes: Index,
    /// Whether `routes` holds a network that is not built in, which makes names worth a lookup.
    has_own_nets: bool,
    has_own_ipv6_nets: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Client {
    /// A program on this host.
    Local,
    Remote,
    /// A client of a listener for pods. A direct dial on its behalf would step around NetworkPolicy.
    Pod,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decision {
    pub way: Way,
    /// `None` when no rule matched, which leaves the choice to a PAC script if there is one.
    pub rule: Option<Arc<Rule>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Way {
    /// To the very addresses that matched or, if there are none, to wherever the host leads.
    Direct(Vec<IpAddr>),
    Upstream,
    Refuse(Refusal),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Blocked,
    LocalOnly,
    DirectForPod,
}

impl Table {
    /// `loopback` is false when a list held `<-loopback>`.
    pub fn new(rules: impl IntoIterator<Item = Arc<Rule>>, loopback: bool) -> Self {
        let mut table = Self::default();
        for rule in rules {
            if rule.action == Action::Block {
                table.blocked.insert(rule);
            } else {
                table.routes.insert(rule);
            }
        }
        table.has_own_nets = table.routes.has_nets();
        table.has_own_ipv6_nets = table.routes.has_ipv6_nets();
        let direct = [if loopback { LOOPBACK } else { "" }, LINK_LOCAL, METADATA, CLUSTER];
        built_in(&direct, Action::Direct).for_each(|rule| table.routes.insert(rule));
        let guarded = [LOOPBACK, LINK_LOCAL, METADATA];
        built_in(&guarded, Action::Block).for_each(|rule| table.guarded.insert(rule));
        table
    }

    /// Whether the addresses of `target`'s name could change the decision.
    pub fn needs_addresses(&self, target: &Target) -> bool {
        let Host::Name(name) = &target.host else { return false };
        self.blocked.name(name, target.port).is_none()
            && (self.blocked.has_nets()
                || (self.has_own_nets && self.routes.name(name, target.port).is_none()))
    }

    /// Whether a name's IPv6 addresses could change a decision that its IPv4 addresses leave open.
    pub fn needs_ipv6(&self) -> bool {
        self.has_own_ipv6_nets || self.blocked.has_ipv6_nets()
    }

    /// Whether a rule for its name, rather than for its addresses or any host, routes `target`.
    pub fn has_name_rule(&self, target: &Target) -> bool {
        matches!(&target.host, Host::Name(name) if self.routes.name(name, target.port).is_some())
    }

    /// Whether `address` lies in a network that is direct on some port. Loopback and the other
    /// built-in networks do not count: filtering resolvers send public names there.
    pub fn is_direct_network(&self, address: IpAddr) -> bool {
        let is_direct = |rule: &Arc<Rule>| {
            let best = || self.by_address(address, rule.pattern.port.unwrap_or(0));
            rule.origin != Origin::BuiltIn && best().is_some_and(|it| it.action == Action::Direct)
        };
        !address.is_loopback()
            && !address.is_unspecified()
            && self.routes.network(address).is_some_and(|rules| rules.iter().any(is_direct))
    }

    /// Decides for `target`, whose name is known to have the `resolved` addresses.
    pub fn decide(&self, client: Client, target: &Target, resolved: &[IpAddr]) -> Decision {
        let port = target.port;
        let refused = self.refuse(client, &target.host, port);
        if let Some(refused) = refused.or_else(|| self.block_any(resolved, port)) {
            return refused;
        }
        let (rule, addresses) = match &target.host {
            Host::Ip(address) => (self.by_address(*address, port), Vec::new()),
            Host::Name(name) => match self.routes.name(name, port) {
                Some(rule) => (Some(rule), Vec::new()),
                None => self.by_resolved(resolved, port),
            },
        };
        let rule = rule.or_else(|| self.routes.any_host(port).next()).cloned();
        let way = match rule.as_ref().map(|rule| rule.action) {
            Some(Action::Direct) if client == Client::Pod => Way::Refuse(Refusal::DirectForPod),
            Some(Action::Direct) => Way::Direct(addresses),
            _ => Way::Upstream,
        };
        Decision { way, rule }
    }

    /// Decides for a client that dialled `original` and claims that this is `target`.
    ///
    /// The claim cannot undo a rule that refuses the address or sends it direct, and a direct
    /// connection goes to the address whatever the name has.
    pub fn decide_redirected(
        &self,
        client: Client,
        target: &Target,
        original: IpAddr,
        resolved: &[IpAddr],
    ) -> Decision {
        let by_address =
            self.decide(client, &Target { host: Host::Ip(original), port: target.port }, &[]);
        let by_claim = self.decide(client, target, &[original]);
        let is_named = |rule: &Arc<Rule>| rule.pattern != Hosts::All.into();
        let mut decision = match (&by_address.way, &by_claim.way) {
            (Way::Refuse(_), _) => by_address,
            (_, Way::Refuse(_)) => by_claim,
            (Way::Direct(_), _) if by_address.rule.as_ref().is_some_and(is_named) => by_address,
            // An upstream is given the name, and so reaches the name's addresses.
            (_, Way::Upstream) => self.block_any(resolved, target.port).unwrap_or(by_claim),
            _ => by_claim,
        };
        if let Way::Direct(addresses) = &mut decision.way {
            *addresses = vec![original];
        }
        decision
    }

    pub fn blocks_networks(&self) -> bool {
        self.blocked.has_nets()
    }

    fn block_any(&self, addresses: &[IpAddr], port: u16) -> Option<Decision> {
        let rule =
            addresses.iter().find_map(|&address| self.blocked.address(address, port).next())?;
        Some(Decision::refused(Refusal::Blocked, rule))
    }

    /// The guards and `block`. They also judge every address that is about to be dialled.
    pub fn refuse(&self, client: Client, host: &Host, port: u16) -> Option<Decision> {
        let by = |index: &Index, refusal| {
            let rule = match host {
                Host::Name(name) => index.name(name, port),
                Host::Ip(address) => index.address(*address, port).next(),
            };
            Some(Decision::refused(refusal, rule.or_else(|| index.any_host(port).next())?))
        };
        let guard = (client != Client::Local).then(|| by(&self.guarded, Refusal::LocalOnly));
        guard.flatten().or_else(|| by(&self.blocked, Refusal::Blocked))
    }

    fn by_address(&self, address: IpAddr, port: u16) -> Option<&Arc<Rule>> {
        let matches = || self.routes.address(address, port);
        let is_guess = |rule: &Rule| matches!(rule.origin, Origin::Attached(_));
        let best = matches().next()?;
        let overruled = is_guess(best)
            && matches().chain(self.routes.any_host(port)).any(|r| r.action == Action::Upstream);
        if overruled { matches().find(|rule| !is_guess(rule)) } else { Some(best) }
    }

    /// The best rule for any of a name's addresses, and those of them that go direct.
    fn by_resolved(&self, resolved: &[IpAddr], port: u16) -> (Option<&Arc<Rule>>, Vec<IpAddr>) {
        // Filtering resolvers answer 0.0.0.0 for a name that they will not resolve.
        let real = resolved.iter().copied().filter(|address| !address.is_unspecified());
        let matches = real.filter_map(|address| Some((address, self.by_address(address, port)?)));
        let best = matches.clone().map(|(_, rule)| rule).min_by_key(|rule| precedence(rule));
        let direct = matches.filter(|(_, rule)| rule.action == Action::Direct);
        (best, direct.map(|(address, _)| address).collect())
    }
}

impl Decision {
    fn refused(refusal: Refusal, rule: &Arc<Rule>) -> Self {
        Self { way: Way::Refuse(refusal), rule: Some(rule.clone()) }
    }
}

impl Way {
    pub fn action(&self) -> Action {
        match self {
            Self::Direct(_) => Action::Direct,
            Self::Upstream => Action::Upstream,
            Self::Refuse(_) => Action::Block,
        }
    }
}

/// Whether no host on the internet has `address`. 100.64.0.0/10 counts, as overlay networks use it.
pub fn is_private(address: &IpAddr) -> bool {
    address.is_loopback()
        || match address {
            IpAddr::V4(ip) => {
                ip.is_private() || ip.is_link_local() || matches!(ip.octets(), [100, 64..128, ..])
            }
            IpAddr::V6(ip) => ip.is_unique_local() || ip.is_unicast_link_local(),
        }
}

fn built_in(lists: &[&'static str], action: Action) -> impl Iterator<Item = Arc<Rule>> {
    lists.iter().flat_map(|text| list::parse(text)).filter_map(move |entry| match entry.meaning {
        Ok(Meaning::Pattern(pattern)) => {
            Some(Arc::new(Rule { pattern, action, origin: Origin::BuiltIn }))
        }
        _ => None,
    })
}
