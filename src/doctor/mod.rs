//! `firsthop doctor`: examines the node, its cluster and its upstreams, and changes nothing.

mod api;
mod attempt;
mod certificate;
mod coverage;
mod daemon;
mod finding;
mod network;
mod node;
pub mod overruled;
mod probe;
mod rancher;
mod report;
mod target;
mod upstream;
mod variables;

use std::collections::HashSet;
use std::io::{ErrorKind, Write as _};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use secrecy::ExposeSecret as _;

use self::coverage::Cluster;
use self::daemon::Presence;
use self::finding::{Check, Finding, Severity, listed};
use self::node::Node;
use self::report::{Findings, Part, Report};
use self::target::Targets;
use self::upstream::Subject;
use crate::cli::{Sources, block_on, explain, json_line};
use crate::config::{self, Config, Needs, Timeouts};
use crate::daemon::Error;
use crate::discover::{self, Learned, SourceStatus};
use crate::gateway::{self, Gateway, Question};

/// For any one step. Two rounds of steps that hang, each with its aftermath, fit in the deadline.
const STEP: Duration = Duration::from_secs(4);

/// Examine the node, its cluster and its upstreams; name each fault and its fix
#[derive(clap::Args)]
#[command(after_help = "Example:\n  sudo firsthop doctor https://registry.example/v2/")]
pub struct Doctor {
    /// Also try these: host, host:port, [v6]:port, or a URL, which is asked for on both routes
    #[arg(value_name = "TARGET")]
    targets: Vec<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Doctor {
    pub fn run(self, sources: &Sources) -> Result<ExitCode, Error> {
        let mut config = sources.load(Needs::Settings)?;
        let Timeouts { lookup, dial, tls, upstream, response, pac, .. } = &mut config.timeouts;
        for limit in [lookup, dial, tls, upstream, response, pac] {
            *limit = STEP.min(*limit);
        }
        let mut questions = explain::questions(&self.targets)?;
        for question in &mut questions {
            question.url = question.url.as_deref().map(crate::target::without_secrets);
        }

        let findings = block_on(examine(config, &questions))?;
        let text = if self.json { json_line(&findings)? } else { findings.styled() };
        match anstream::stdout().write_all(text.as_bytes()) {
            Err(why) if why.kind() != ErrorKind::BrokenPipe => Err(why.into()),
            _ => Ok(u8::from(findings.count(Severity::Error) > 0).into()),
        }
    }
}

/// The first round needs nothing but the settings. The second needs the cluster's routes, and
/// has to know which accounts to leave alone.
async fn examine(config: Config, questions: &[Question]) -> Result<Findings, Error> {
    let report = Report::begin();
    let mut node = Node::read(&config);
    let subjects = subjects(&config, &node);
    let routing = Arc::new(routing(&config, &subjects));

    let connect = gateway::connector(&routing)?;
    let survey = report.examine(Part::Cluster, "the cluster", async |notes| {
        let (learned, sources) = discover::survey_in_full(&routing, connect).await;
        notes.extend(discovery(&sources));
        learned
    });
    let daemon = report.examine(Part::Daemon, "the daemon", async |notes| {
        daemon::examine(&config, &node, notes).await
    });
    let table = report.examine(Part::Daemon, "the firewall", async |notes| {
        notes.extend(network::pods_address(&config));
        network::table(&config, notes).await
    });
    let (barred, learned, firsthop, redirected) =
        tokio::join!(upstreams(&report, &routing, subjects), survey, daemon, table);
    let (barred, learned, firsthop) =
        (barred?, learned.unwrap_or_default(), firsthop.unwrap_or_default());

    let endpoints =
        if config.discovery.enabled { api::endpoints(&config, &mut node) } else { Vec::new() };
    let named_hosts = rancher::named_hosts(&mut node);
    files(&report, &config, &mut node, &learned, &firsthop);

    let gateway = &Gateway::detached(&routing, learned)?;
    let redirected = &redirected.unwrap_or_default();
    let targets =
        &Targets { gateway, node: &node, firsthop: &firsthop, barred: &barred, redirected };
    let apis = endpoints.iter().map(|endpoint| {
        let subject = format!("the API server at {}", endpoint.target);
        report.examine(Part::Cluster, subject, async |notes| endpoint.examine(targets, notes).await)
    });
    let mirrors = (!named_hosts.is_empty()).then(|| {
        report.examine(Part::Cluster, "tls-san and the mirrors", async |notes| {
            notes.extend(rancher::suggest_bypass(&named_hosts, gateway).await);
        })
    });
    let attempts = questions.iter().map(|question| {
        report
            .examine(Part::Targets, question, async |notes| targets.examine(question, notes).await)
    });
    tokio::join!(join_all(apis), join_all(mirrors), join_all(attempts));
    Ok(report.finish())
}

/// The configured upstreams, and then the proxies that services use without firsthop.
fn subjects(config: &Config, node: &Node) -> Vec<Subject> {
    let own = Presence::expected(config);
    let services = node.proxies().filter_map(|choice| Subject::of_service(&choice));
    let configured = config.upstreams.iter().filter_map(Subject::configured);
    configured.chain(services.filter(|subject| !own.serves(&subject.url))).collect()
}

/// `config` as it would route: with no upstream of its own, by the one that the services use.
fn routing(config: &Config, subjects: &[Subject]) -> Config {
    let mut routing = config.clone();
    if config.upstreams.is_empty() && config.pac.is_none() {
        let first = |traffic| {
            subjects.iter().find(|it| it.settings.use_for == traffic).or(subjects.first())
        };
        let kinds = [config::Traffic::Tunnels, config::Traffic::Requests].into_iter();
        let borrowed = kinds.filter_map(|use_for| {
            Some(config::Upstream { use_for, ..first(use_for)?.settings.clone() })
        });
        routing.upstreams = borrowed.collect();
    }
    // One whose files cannot be read is a finding, and must not end the examination.
    let is_usable = |upstream: &config::Upstream| {
        let alone = Config { upstreams: vec![upstream.clone()], ..config.clone() };
        Gateway::detached(&Arc::new(alone), Learned::default()).is_ok()
    };
    for upstream in routing.upstreams.iter_mut().filter(|upstream| !is_usable(upstream)) {
        (upstream.client, upstream.ca_file, upstream.pin_sha256) =
            (None, None, Some(String::new()));
    }
    routing
}

/// Gives the upstreams that must not be asked again.
async fn upstreams(
    report: &Report,
    config: &Arc<Config>,
    mut subjects: Vec<Subject>,
) -> Result<Vec<String>, Error> {
    if config.pac.is_some() {
        let gateway = Gateway::detached(config, Learned::default())?;
        let scripted = report.examine(Part::Upstreams, "the PAC script", async |notes| {
            Subject::scripted(&gateway, notes).await
        });
        subjects.extend(scripted.await.into_iter().flatten());
    } else if subjects.is_empty() {
        let none = Check::UpstreamSettings.ok("no upstream is named, so everything goes direct");
        report.notes(Part::Upstreams).add(none);
    }
    let mut seen = HashSet::new();
    subjects.retain(|subject| {
        let config::Credentials { username, password, .. } = &subject.settings.credentials;
        let password = password.as_ref().and_then(|password| password.read().ok());
        let password = password.map(|password| password.expose_secret().to_owned());
        seen.insert((subject.url.clone(), username.clone(), password))
    });
    let examined = subjects.iter().map(|subject| {
        let name = format!("the upstream {}", subject.url);
        report.examine(Part::Upstreams, name, async |notes| subject.examine(config, notes).await)
    });
    let barred = subjects
        .iter()
        .zip(join_all(examined).await)
        .filter(|(_, is_safe)| *is_safe == Some(false));
    Ok(barred.map(|(subject, _)| subject.url.to_string()).collect())
}

/// All that the node's files show.
fn files(
    report: &Report,
    config: &Config,
    node: &mut Node,
    learned: &Learned,
    firsthop: &Presence,
) {
    let (cluster, notes) = (Cluster::new(learned, node), report.notes(Part::Services));
    notes.add(node.legibility());
    for program in &node.programs {
        notes.extend(variables::examine(program, firsthop));
        notes.extend(variables::bypass(program, firsthop, config));
        notes.extend(cluster.examine(program, firsthop));
    }
    report.notes(Part::Cluster).extend(node.installations.iter().flat_map(rancher::flags));
    report.notes(Part::Daemon).extend(daemon::pods(node, firsthop, learned));
}

fn discovery(sources: &[SourceStatus]) -> Option<Finding> {
    sources.first()?;
    Some(match daemon::lagging(sources) {
        None => {
            let names = listed(sources.iter().map(|it| &it.source));
            Check::ClusterDiscovery.ok(format_args!("learned the cluster from {names}"))
        }
        Some(lagging) => Check::ClusterDiscovery.warning(
            format_args!("part of the cluster may be unknown to these checks: {lagging}"),
            "run doctor as root while the API is up, or give it a --kubeconfig that may list Nodes",
        ),
    })
}
