//! The counts behind `status` and `/metrics`. Without an admin endpoint nothing is counted.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use serde::{Deserialize, Serialize};

use super::failures::Failures;
use super::protocol::Protocol;
use super::targets::{Targets, Usage};
use crate::failure::{Cause, Failure, Hop};
use crate::net::relay::Carried;
use crate::route::Action;
use crate::target::Target;

/// `None` is for a client that was refused before there was a route.
const ROUTES: [Option<Action>; 4] =
    [Some(Action::Direct), Some(Action::Upstream), Some(Action::Block), None];
const OPENING_SECONDS: [f64; 10] = [0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0];

static IS_ON: AtomicBool = AtomicBool::new(false);
static TALLY: LazyLock<Tally> = LazyLock::new(Tally::new);

type Labels<const N: usize> = [(&'static str, &'static str); N];

pub struct Tally {
    pub targets: Targets,
    pub recent_failures: Failures,
    by_route: [RouteCounters; ROUTES.len()],
    connections: Family<Labels<2>, Counter>,
    failures: Family<Labels<3>, Counter>,
    bytes: Family<Labels<2>, Counter>,
    tunnels: Family<Labels<1>, Gauge>,
    opening: Family<Labels<1>, Histogram>,
}

/// One route's series, looked up ahead so that a request has none to look up.
struct RouteCounters {
    route: Option<Action>,
    connections: [Counter; Protocol::ALL.len()],
    tunnels: Gauge,
    up: Counter,
    down: Counter,
    /// Failures other than a reset by the client.
    failures: Counter,
}

/// What has gone one way since the start.
#[derive(Serialize, Deserialize)]
pub struct RouteStatus {
    pub route: String,
    pub open_tunnels: u64,
    pub connections: u64,
    pub failures: u64,
    pub bytes_up: u64,
    pub bytes_down: u64,
}

/// One connection's part in the counts, from when its way is known.
pub(super) struct Meter {
    counters: &'static RouteCounters,
    usage: Option<Arc<Usage>>,
    counted: Carried,
    is_tunnel: bool,
}

impl Tally {
    pub fn switch(is_on: bool) {
        IS_ON.store(is_on, Relaxed);
    }

    pub fn get() -> &'static Self {
        &TALLY
    }

    pub(super) fn if_on() -> Option<&'static Self> {
        IS_ON.load(Relaxed).then(Self::get)
    }

    fn new() -> Self {
        let (connections, bytes, tunnels): (Family<_, _>, Family<_, _>, Family<_, _>) =
            Default::default();
        let counters = |route| {
            let label = ("route", word(route));
            let by_protocol = |protocol: Protocol| {
                connections.get_or_create_owned(&[label, ("protocol", protocol.word())])
            };
            RouteCounters {
                route,
                connections: Protocol::ALL.map(by_protocol),
                tunnels: tunnels.get_or_create_owned(&[label]),
                up: bytes.get_or_create_owned(&[label, ("direction", "up")]),
                down: bytes.get_or_create_owned(&[label, ("direction", "down")]),
                failures: Counter::default(),
            }
        };
        Self {
            targets: Targets::default(),
            recent_failures: Failures::default(),
            by_route: ROUTES.map(counters),
            connections,
            failures: Family::default(),
            bytes,
            tunnels,
            opening: Family::new_with_constructor(|| Histogram::new(OPENING_SECONDS)),
        }
    }

    pub fn routes(&self) -> Vec<RouteStatus> {
        let status = |counters: &RouteCounters| RouteStatus {
            route: word(counters.route).into(),
            open_tunnels: counters.tunnels.get().unsigned_abs(),
            connections: counters.connections.iter().map(Counter::get).sum(),
            failures: counters.failures.get(),
            bytes_up: counters.up.get(),
            bytes_down: counters.down.get(),
        };
        self.by_route.iter().map(status).collect()
    }

    pub fn register(&self, registry: &mut Registry) {
        let help = "Tunnels and plain requests, failed ones included";
        registry.register("connections", help, self.connections.clone());
        let help = "Tunnels and plain requests that failed, by the party that failed";
        registry.register("failures", help, self.failures.clone());
        let help = "Bytes carried from clients (up) and to them (down)";
        registry.register("carried_bytes", help, self.bytes.clone());
        registry.register("open_tunnels", "Tunnels that are open", self.tunnels.clone());
        let help = "Time from a client's request until its tunnel was open";
        registry.register("tunnel_setup_seconds", help, self.opening.clone());
    }

    /// Counts a connection.
    pub(super) fn meter(
        &'static self,
        protocol: Protocol,
        target: Option<&Target>,
        route: Option<Action>,
    ) -> Meter {
        let counters = &self.by_route[ROUTES.iter().take_while(|&&other| other != route).count()];
        counters.connections[protocol as usize].inc();
        // A client without a route was not admitted, so its target stays out of `status`.
        let usage = target.zip(route).map(|(target, route)| self.targets.visit(target, route));
        Meter { counters, usage, counted: Carried::default(), is_tunnel: false }
    }
}

impl Meter {
    /// Counts as an open tunnel from now until it is dropped.
    pub fn into_tunnel(mut self, setup: Duration) -> Self {
        self.is_tunnel = true;
        self.counters.tunnels.inc();
        self.usage.iter().for_each(|usage| usage.open_tunnel());
        let label = [("route", word(self.counters.route))];
        TALLY.opening.get_or_create(&label).observe(setup.as_secs_f64());
        self
    }

    /// `carried` is the connection's total so far.
    pub fn advance(&mut self, carried: Carried) {
        let before = std::mem::replace(&mut self.counted, carried);
        if let up @ 1.. = carried.up.saturating_sub(before.up) {
            self.counters.up.inc_by(up);
            self.usage.iter().for_each(|usage| _ = usage.up.fetch_add(up, Relaxed));
        }
        if let down @ 1.. = carried.down.saturating_sub(before.down) {
            self.counters.down.inc_by(down);
            self.usage.iter().for_each(|usage| _ = usage.down.fetch_add(down, Relaxed));
        }
    }

    pub fn fail(&self, client: SocketAddr, target: Option<&Target>, failure: &Failure) {
        let hop = match failure.hop {
            Hop::Client => "client",
            Hop::Here => "firsthop",
            Hop::Origin(_) => "origin",
            Hop::Upstream(_) => "upstream",
        };
        let route = self.counters.route;
        let labels = [("route", word(route)), ("hop", hop), ("outcome", failure.cause.word())];
        TALLY.failures.get_or_create(&labels).inc();
        // Many clients leave by a reset, and would push every real failure out of sight.
        if (&failure.hop, failure.cause) != (&Hop::Client, Cause::Reset) {
            self.counters.failures.inc();
            TALLY.recent_failures.note(client, target, route, failure);
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        if self.is_tunnel {
            self.counters.tunnels.dec();
            self.usage.iter().for_each(|usage| TALLY.targets.close_tunnel(usage));
        }
    }
}

fn word(route: Option<Action>) -> &'static str {
    route.map_or("none", Action::word)
}
