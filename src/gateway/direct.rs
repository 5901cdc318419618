//! Dials a target itself, at addresses that the guards have judged.

use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;

use super::route::Route;
use crate::failure::{Failure, Hop};
use crate::net::{self, Dialer, Stream, roaming};
use crate::route::{Client, Refusal, Way};
use crate::target::{Host, Name};

pub struct DirectDialer {
    pub dialer: Arc<Dialer>,
    /// The admin endpoint, which only clients on this host may reach.
    pub admin: Option<SocketAddr>,
}

impl DirectDialer {
    pub async fn open(&self, route: &Route<'_>) -> Result<Stream, Failure> {
        roaming::unless_rerouted(pin!(self.dial(route))).await
    }

    async fn dial(&self, route: &Route<'_>) -> Result<Stream, Failure> {
        if route.client == Client::Pod {
            return Err(route.refusal(Refusal::DirectForPod, &route.decision));
        }
        let hop = Hop::Origin(route.target.clone());
        let resolved;
        let addresses = match (&route.target.host, &route.decision.way) {
            _ if route.original.is_some() => route.original.as_slice(),
            (Host::Ip(address), _) => std::slice::from_ref(address),
            (_, Way::Direct(matched)) if !matched.is_empty() => matched,
            (Host::Name(name), _) => {
                resolved = self.addresses(name, route, &hop).await?;
                &resolved
            }
        };
        addresses.iter().try_for_each(|&address| self.judge(address, route))?;
        self.dialer.connect(addresses, route.target.port, &hop).await
    }

    async fn addresses(
        &self,
        name: &Name,
        route: &Route<'_>,
        hop: &Hop,
    ) -> Result<Vec<IpAddr>, Failure> {
        let (learned, resolver) = (&route.rules.learned, &self.dialer.resolver);
        // A Node's owner chooses its name, so that name alone must not capture other traffic.
        let is_trusted = matches!(route.decision.way, Way::Direct(_))
            && learned.kubelet_ports.contains(&route.target.port);
        if let Some(in_status) =
            learned.nodes.get(name).filter(|known| is_trusted && !known.is_empty())
        {
            let resolved = resolver.lookup(name).await.into_addresses();
            return Ok(if resolved.is_empty() { in_status.clone() } else { resolved });
        }
        let (resolved, table) = (resolver.resolve(name, hop).await, &route.rules.table);
        resolver.learn(name, table);
        resolved.map_err(|failure| match (&route.decision.way, &route.decision.rule) {
            (Way::Direct(_), Some(rule)) => failure
                .and(format_args!("it goes direct by the rule {} ({})", rule.pattern, rule.origin)),
            _ if table.has_name_rule(route.target) => failure,
            // In a list such as `DIRECT; PROXY p`, the origin's failure would lead on to the proxy.
            _ => resolver.unanswered(name).map_or(failure, |unanswered| unanswered.failure()),
        })
    }

    fn judge(&self, address: IpAddr, route: &Route<'_>) -> Result<(), Failure> {
        let port = route.target.port;
        if let Some(decision) = route.rules.table.refuse(route.client, &Host::Ip(address), port)
            && let Way::Refuse(refusal) = decision.way
        {
            return Err(route.refusal(refusal, &decision));
        }
        let is_admin = |admin| net::reaches((address, port).into(), admin);
        if route.client != Client::Local && self.admin.is_some_and(is_admin) {
            return Err(route.refusal(Refusal::LocalOnly, &route.decision));
        }
        Ok(())
    }
}
