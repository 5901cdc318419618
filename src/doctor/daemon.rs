//! The daemon: whether it runs, is ready, follows the cluster, and can be reached from pods.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};

use futures_util::future::join_all;
use tokio::time::{Instant, timeout, timeout_at};

use super::STEP;
use super::finding::{Check, Finding, excerpt, listed};
use super::node::{Choice, Node};
use super::rancher;
use super::report::Notes;
use crate::admin::status::ListenerStatus;
use crate::admin::{Status, client};
use crate::config::{Admin, Config, Listen, ProxyUrl};
use crate::discover::{Learned, SourceStatus};
use crate::net::http::head;
use crate::net::{self, Socket, Stream};
use crate::node::rancher::Role;

const START: &str = "start it (`systemctl start firsthop`), and if that fails read its log";

/// Where firsthop is, or is meant to be, on this host.
#[derive(Default)]
pub struct Presence {
    listeners: Vec<Listen>,
    /// Whether a program with no proxy is cut off from the internet.
    pub is_needed: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Occupant {
    Firsthop,
    Stranger,
    Silent,
    Nobody,
}

impl Presence {
    /// By the configuration. The default port alone means nothing: it is squid's and cntlm's too.
    pub fn expected(config: &Config) -> Self {
        let is_set_up = !config.files.is_empty() || !config.is_listen_default;
        let listeners = config.listen.iter().filter(|it| is_set_up && it.address.port() != 0);
        let is_behind =
            !config.upstreams.is_empty() && config.upstreams.iter().all(|it| it.url.is_some());
        let is_needed = (is_behind || config.pac.is_some()) && config.transparent.is_empty();
        Self { listeners: listeners.cloned().collect(), is_needed }
    }

    pub fn serves(&self, url: &ProxyUrl) -> bool {
        self.listener(url).is_some()
    }

    pub fn is_named_by(&self, choice: &Choice<'_>) -> bool {
        choice.url().is_ok_and(|(url, _)| self.serves(&url))
    }

    fn listener(&self, url: &ProxyUrl) -> Option<&Listen> {
        self.listeners.iter().find(|listener| leads_to(url, listener))
    }
}

pub async fn examine(config: &Config, node: &Node, notes: &Notes) -> Presence {
    let deadline = Instant::now() + STEP + STEP / 2;
    let (ready, status) = match &config.admin {
        Some(admin) => {
            let status = async { timeout(STEP, client::json(admin, "/status")).await.ok()?.ok() };
            tokio::join!(async { Some(readiness(admin).await) }, status)
        }
        None => (None, None::<Status>),
    };
    // The daemon's own word counts first: it may have other flags, or a socket from systemd.
    let told = status.iter().flat_map(|status| &status.listeners).filter(|it| !it.transparent);
    let told: Vec<_> = told.map(listen).collect();
    notes.extend(told.iter().map(|it| running(it.address, Occupant::Firsthop, &[])));

    // It runs with no file too, so it may be behind the default port that a service uses.
    let expected = Presence::expected(config);
    let is_expected = !expected.listeners.is_empty() && told.is_empty();
    let candidates = config.listen.iter().filter(|listener| {
        let is_told = told.iter().any(|it| net::reaches(listener.address, it.address));
        let mut upstreams = config.upstreams.iter().flat_map(|upstream| &upstream.url);
        let is_inherited = upstreams.any(|url| leads_to(url, listener));
        listener.address.port() != 0
            && !is_told
            && (is_expected || is_inherited || !users(node, listener).is_empty())
    });
    let occupants =
        join_all(candidates.map(async |it| (it, occupant(it.address, deadline).await))).await;

    let is_running = !told.is_empty() || occupants.iter().any(|(_, it)| *it == Occupant::Firsthop);
    let mut presence = Presence { listeners: told, ..expected };
    for (listener, occupant) in occupants {
        if !expected.listeners.is_empty() || occupant == Occupant::Firsthop {
            notes.add(running(listener.address, occupant, &users(node, listener)));
            presence.listeners.extend((occupant != Occupant::Stranger).then(|| listener.clone()));
        }
    }
    if is_running || !is_expected {
        let absent = || Check::DaemonRunning.ok("firsthop is not set up on this host");
        notes.extend(ready.or_else(|| (!is_running).then(absent)));
    }
    notes.extend(status.iter().flat_map(health));
    presence
}

fn listen(listener: &ListenerStatus) -> Listen {
    let allow = listener.allow.iter().flat_map(|network| network.parse()).collect();
    Listen { address: listener.address, allow, pods: listener.pods }
}

fn users<'a>(node: &'a Node, listener: &Listen) -> Vec<&'a String> {
    let uses = |choice: Choice<'_>| choice.url().is_ok_and(|(url, _)| leads_to(&url, listener));
    node.programs.iter().filter(|it| it.proxies().any(uses)).map(|it| &it.name).collect()
}

fn running(address: SocketAddr, occupant: Occupant, users: &[&String]) -> Finding {
    let (fault, fix) = match occupant {
        Occupant::Firsthop => {
            return Check::DaemonRunning.ok(format_args!("firsthop answers at {address}"));
        }
        Occupant::Nobody => (format!("firsthop does not listen at {address}"), START),
        Occupant::Silent => {
            (format!("nothing answers at {address}"), "restart firsthop, and read its log")
        }
        Occupant::Stranger => {
            let message =
                format!("another program listens at {address}, which is firsthop's address");
            return Check::DaemonRunning.warning(message, "stop that program, or change `listen`");
        }
    };
    match users {
        [] => Check::DaemonRunning.warning(fault, fix),
        _ => Check::DaemonRunning
            .error(format_args!("{fault}, which is the proxy of {}", listed(users)), fix),
    }
}

/// Sends a request that names no target. firsthop refuses it in its own name.
async fn occupant(address: SocketAddr, deadline: Instant) -> Occupant {
    let ip = if address.ip().is_unspecified() { Ipv4Addr::LOCALHOST.into() } else { address.ip() };
    let asked = async {
        let Ok(socket) = Socket::connect((ip, address.port()).into()).await else {
            return Occupant::Nobody;
        };
        let mut stream = Stream::from(socket);
        let request = format!("OPTIONS * HTTP/1.1\r\nHost: {address}\r\nMax-Forwards: 0\r\n\r\n");
        _ = stream.send(request.as_bytes()).await;
        let is_ours = |bytes: &[u8]| {
            let mut fields = [httparse::EMPTY_HEADER; 64];
            let mut response = httparse::Response::new(&mut fields);
            let is_whole = response.parse(bytes)?.is_complete();
            let is_ours = response.reason.is_some_and(|reason| reason.starts_with("firsthop:"));
            Ok::<_, httparse::Error>(is_whole.then_some((is_ours, 0)))
        };
        match head::read(&mut stream, 16 << 10, is_ours).await {
            Ok((true, _)) => Occupant::Firsthop,
            _ => Occupant::Stranger,
        }
    };
    timeout_at(deadline, asked).await.unwrap_or(Occupant::Silent)
}

async fn readiness(admin: &Admin) -> Finding {
    let answer = timeout(STEP, client::get(admin, "/readyz")).await;
    match answer.unwrap_or_else(|elapsed| Err(elapsed.into())) {
        Ok(answer) if answer.status().is_success() => Check::DaemonReady.ok("the daemon is ready"),
        Ok(answer) => {
            let why = excerpt(String::from_utf8_lossy(answer.body()).trim());
            Check::DaemonReady
                .error(format_args!("the daemon is not ready: {why}"), "see `firsthop status`")
        }
        Err(why) => Check::DaemonReady.warning(
            format_args!("the daemon cannot be asked at {admin}: {why}"),
            if why.kind() == ErrorKind::PermissionDenied { "run doctor as root" } else { START },
        ),
    }
}

fn health(status: &Status) -> Vec<Finding> {
    let stale = status.last_reload.iter().flat_map(|reload| &reload.error).map(|why| {
        let message =
            format!("the daemon keeps its old settings, as its last reload failed: {why}");
        Check::DaemonReady.warning(message, "mend that, and reload it")
    });
    let upstreams =
        status.upstreams.iter().filter(|it| it.url != "direct").map(|it| match it.down {
            true => Check::DaemonUpstream.warning(
                format_args!(
                    "the daemon has marked {} down: {}",
                    it.url,
                    it.last_fault.as_deref().unwrap_or("")
                ),
                "mend the upstream; the daemon then returns to it by itself",
            ),
            false => Check::DaemonUpstream.ok(format_args!("the daemon takes {} to be up", it.url)),
        });
    let discovery = status.discovery.first().map(|_| match lagging(&status.discovery) {
        Some(lagging) => Check::DaemonDiscovery.warning(
            format_args!("the daemon's discovery is out of step: {lagging}"),
            "check that the API server and firsthop-discover run, and read the latter's log",
        ),
        None => {
            let sources = listed(status.discovery.iter().map(|it| &it.source));
            Check::DaemonDiscovery.ok(format_args!("the daemon is in step with {sources}"))
        }
    });
    stale.chain(upstreams).chain(discovery).collect()
}

/// The sources that are out of step, and why.
pub fn lagging(sources: &[SourceStatus]) -> Option<String> {
    let lagging = sources.iter().filter(|source| !source.in_step);
    let mut details: Vec<_> = lagging.map(|it| (&it.source, &it.detail)).collect();
    details.dedup_by_key(|(_, detail)| *detail);
    let details: Vec<_> =
        details.iter().map(|(source, detail)| format!("{source}: {detail}")).collect();
    (!details.is_empty()).then(|| details.join("; "))
}

/// helm-controller copies a server's proxy variables into its job pods.
pub fn pods(node: &mut Node, firsthop: &Presence, learned: &Learned) -> Option<Finding> {
    let server = node.installations.iter().find(|it| it.role == Role::Server)?;
    let name = &server.service.as_ref()?.name;
    let program = node.programs.iter().find(|program| program.name == *name)?;
    let (url, _) = program.get("HTTPS_PROXY")?.url().ok()?;
    let admits_pods = |Listen { pods, allow, .. }: &Listen| {
        let is_allowed = |pods| allow.iter().any(|allowed| allowed.contains(pods));
        *pods || (!allow.is_empty() && learned.pod_networks.iter().all(is_allowed))
    };
    let fault = match firsthop.listener(&url) {
        _ if url.known_address().is_some_and(|it| it.ip().is_loopback()) => {
            "which in a pod is the pod itself"
        }
        Some(listener) if !admits_pods(listener) => "where firsthop admits no pod",
        Some(_) => {
            return Some(Check::DaemonPods.ok(format_args!("helm jobs are admitted at {url}")));
        }
        None => return None,
    };
    let message = format!("helm jobs inherit {url} from {name}, {fault}");
    Some(match rancher::outside_chart(&mut node.files, server) {
        Some(file) => Check::DaemonPods.error(
            format_args!("{message}, and {} needs a chart from outside", file.display()),
            "run `firsthop setup --pods`",
        ),
        None => Check::DaemonPods
            .advise(message, "for charts from outside, run `firsthop setup --pods`"),
    })
}

fn leads_to(url: &ProxyUrl, listener: &Listen) -> bool {
    url.known_address().is_some_and(|address| net::reaches(address, listener.address))
}
