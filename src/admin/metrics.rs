//! What `/metrics` answers. No label takes a value that a client or a PAC script chose.

use std::fmt;
use std::time::UNIX_EPOCH;

use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use super::instance::Instance;
use super::status;
use crate::telemetry::{Tally, log};

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// A registry for one scrape, so that a series ends with the upstream or source that it is about.
struct Scrape(Registry);

pub fn render(instance: &Instance) -> Result<String, fmt::Error> {
    let gateway = instance.gateway();
    let mut scrape = Scrape(Registry::with_prefix("firsthop"));
    Tally::get().register(&mut scrape.0);

    let version = [(env!("CARGO_PKG_VERSION").into(), 1)];
    scrape.gauges("build_info", "The running version", "version", version);
    let started = instance.start_time.duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs());
    scrape.gauge("start_time_seconds", "When this process started", started);
    scrape.gauge("ready", "Whether a new client would be served", instance.readiness().is_ok());
    let is_reloaded = !matches!(instance.view().last_reload, Some((_, Some(_))));
    scrape.gauge("last_reload_successful", "0 after a reload that failed", is_reloaded);
    let (open, limit) =
        (instance.inbound.capacity.open(), instance.inbound.capacity.limit(&gateway.config.limits));
    scrape.gauge("open_connections", "Connections from clients", open);
    scrape.gauge("connection_limit", "How many connections may be open", limit);
    let help = "Log lines that were dropped because their reader was too slow";
    scrape.0.register("log_lines_dropped", help, ConstCounter::new(log::dropped()));

    let upstreams = status::upstreams(&gateway);
    let proxies = upstreams.iter().filter(|it| !it.from_pac && it.url != "direct");
    // Two entries may have one URL, and then have one series.
    let is_up = |url| !upstreams.iter().any(|it| it.url == url && it.down);
    let health = proxies.map(|it| (it.url.clone(), is_up(it.url.as_str()).into()));
    scrape.gauges("upstream_up", "0 while an upstream is marked down", "upstream", health);
    if let Some((_, script)) = gateway.script() {
        scrape.gauge("pac_loaded", "Whether a PAC script is in force", script.is_ok());
        let count = |down| upstreams.iter().filter(|it| it.from_pac && it.down == down).count();
        let states = [("up".into(), count(false)), ("down".into(), count(true))];
        scrape.gauges("pac_proxies", "Proxies that only the PAC script names", "state", states);
    }

    let (configured, learned) = (&gateway.config.rules, &gateway.learned());
    let rules =
        [("configured".into(), configured.len()), ("discovered".into(), learned.rules.len())];
    scrape.gauges("rules", "Rules beside the built-in ones", "origin", rules);
    let sources = instance.sources().into_iter().map(|it| (it.source, it.in_step.into()));
    scrape.gauges("discovery_in_step", "Whether a source is followed", "source", sources);

    let mut text = String::new();
    prometheus_text::encode(&mut text, &scrape.0).map(|()| text)
}

impl Scrape {
    fn gauge(&mut self, name: &str, help: &str, value: impl TryInto<i64>) {
        self.0.register(name, help, ConstGauge::new(value.try_into().unwrap_or(i64::MAX)));
    }

    fn gauges(
        &mut self,
        name: &str,
        help: &str,
        label: &'static str,
        values: impl IntoIterator<Item = (String, usize)>,
    ) {
        let family = Family::<_, Gauge>::default();
        for (of, value) in values {
            family.get_or_create(&[(label, of)]).set(value as i64);
        }
        self.0.register(name, help, family);
    }
}
