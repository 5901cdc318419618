//! Points the node's services, and its login shells, at firsthop.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use ipnet::IpNet;

use super::network;
use super::plan::{Content, Outcome, Plan};
use super::present::LISTS;
use super::record::Stage;
use crate::config::{self, Config};
use crate::discover::Learned;
use crate::doctor::overruled::Overruled;
use crate::node::files::Files;
use crate::node::go_proxy::NoProxy;
use crate::node::service::{Manager, Service};
use crate::route::{Hosts, Origin, Pattern};

pub const VARIABLE_FILES: &str = "/etc/firsthop/services";
/// Of drop-ins and of profile scripts, the last by name wins.
pub const PROFILE: &str = "/etc/profile.d/zz-firsthop.sh";
const DROP_IN: &str = "zz-firsthop.conf";

/// In the order in which to restart them.
const KNOWN: [&str; 6] = ["containerd", "crio", "docker", "kubelet", "rke2-server", "rke2-agent"];
/// These are pointed at firsthop before they are installed, so that their first pull works.
const EXPECTED: [&str; 2] = ["k3s", "k3s-agent"];

/// A program cannot be started with a variable of 128 KiB. firsthop routes what is left out.
const MAX_ADDED: usize = 512;

/// What the services are told.
pub struct Pointer<'a> {
    pub config: &'a Config,
    pub manager: Manager,
    pub url: &'a str,
    /// For services whose variables reach pods.
    pub pods_url: Option<&'a str>,
    /// What every `NO_PROXY` gains.
    pub cluster: Vec<String>,
    /// What a service that is yet to be installed would have taken from the node's lists.
    pub carried: BTreeSet<String>,
}

/// The installed services that reach for the network on the cluster's behalf.
pub fn installed(manager: Manager, files: &mut Files) -> Vec<Service> {
    let mut services = manager.services(files, |name| KNOWN.contains(&name) || is_k3s(name));
    // The installer's INSTALL_K3S_NAME makes `k3s-NAME`, and people name their own units so too.
    let has_role = |it: &Service| {
        it.inner.iter().flatten().chain(&it.command).any(|word| word == "server" || word == "agent")
    };
    services.retain(|it| !is_k3s(&it.name) || EXPECTED.contains(&&*it.name) || has_role(it));
    services.sort_by_key(|service| rank(&service.name));
    services
}

pub fn rank(name: &str) -> usize {
    KNOWN.iter().position(|known| *known == name).unwrap_or(KNOWN.len())
}

/// Whether it copies its proxy variables into helm's job pods.
pub fn reaches_pods(name: &str) -> bool {
    is_k3s(name) || name.starts_with("rke2-")
}

fn is_k3s(name: &str) -> bool {
    name.split('-').next() == Some("k3s")
}

/// What to say of each of the service's own lists that keeps targets from firsthop.
pub fn bypasses(service: &Service, config: &Config) -> BTreeSet<String> {
    let names = ["", "CONTAINERD_"].map(|prefix| LISTS.map(|name| format!("{prefix}{name}")));
    let warning = |name: &String| {
        let list = service.variable(name)?;
        let overruled = Overruled::by(&NoProxy::parse(&list.value), config)?;
        Some(format!(
            "{} bypasses firsthop for {overruled}, by an entry of {} in {}; remove or narrow it, \
             and run setup again",
            service.name,
            name.to_uppercase(),
            list.file.display()
        ))
    };
    names.iter().flatten().filter_map(warning).collect()
}

/// The cluster's nodes, networks and domains, as `NO_PROXY` entries.
pub fn cluster_entries(learned: &Learned) -> Vec<String> {
    let (mut networks, mut others) = (Vec::<IpNet>::new(), BTreeSet::new());
    for rule in &learned.rules {
        // Bridges come and go, and each would call for a restart.
        let is_lasting = matches!(&rule.origin, Origin::Discovered(origin)
            if !origin.strip_prefix("interface ").is_some_and(network::is_for_containers));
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

impl Pointer<'_> {
    /// Plans every service's files, and gives each one's name and whether its variables change.
    /// `now` has the services as they are, and `before` as they would be without setup's files.
    pub fn point_services(
        &self,
        now: &[Service],
        before: &[Service],
        plan: &mut Plan<'_>,
    ) -> io::Result<Vec<(String, bool)>> {
        let mut names: Vec<_> = now.iter().map(|service| service.name.as_str()).collect();
        names.extend(EXPECTED.iter().filter(|name| now.iter().all(|it| it.name != **name)));
        let point = |name: &str| {
            let views: Vec<_> = now.iter().chain(before).filter(|it| it.name == name).collect();
            let variables = self.variables(name, &views, before.iter().find(|it| it.name == name));
            let outcomes = match self.manager {
                Manager::Systemd => systemd(name, &variables, plan)?,
                Manager::OpenRc => openrc(name, &variables, plan)?,
            };
            Ok((name.to_owned(), outcomes.contains(&Outcome::Changed)))
        };
        names.into_iter().map(point).collect()
    }

    pub fn point_shells(&self, plan: &mut Plan<'_>) -> io::Result<Outcome> {
        let line = |(name, value): (String, String)| match LISTS.contains(&name.as_str()) {
            true => format!("export {name}=\"${{{name}:+${name},}}{value}\"\n"),
            false => format!("export {name}={}\n", quoted(&value)),
        };
        // A program reads the list in one case, and the other only while that one is empty.
        let mut script =
            String::from(": \"${NO_PROXY:=${no_proxy:-}}\" \"${no_proxy:=$NO_PROXY}\"\n");
        script.extend(config::client_variables(self.url).into_iter().map(line));
        plan.want(Stage::Clients, PROFILE, Content::text(&script))
    }

    fn variables(
        &self,
        name: &str,
        views: &[&Service],
        own: Option<&Service>,
    ) -> BTreeMap<String, String> {
        let url = self.pods_url.filter(|_| reaches_pods(name)).unwrap_or(self.url);
        let values = |name: String| views.iter().filter_map(move |it| it.variable(&name));
        let mut variables = BTreeMap::new();
        for prefix in ["", "CONTAINERD_"] {
            let others = ["ALL_PROXY", "all_proxy"].map(|name| (name.into(), url.into()));
            for (plain, mut value) in config::client_variables(url).into_iter().chain(others) {
                let name = format!("{prefix}{plain}");
                let is_usual = prefix.is_empty() && !plain.eq_ignore_ascii_case("all_proxy");
                if !is_usual && values(name.clone()).next().is_none() {
                    continue;
                }
                if LISTS.contains(&plain.as_str()) {
                    let lists = LISTS.into_iter().flat_map(|it| values(format!("{prefix}{it}")));
                    let lists = lists.map(|it| &it.value).chain([&value]).chain(&self.cluster);
                    let all = union(lists.chain(self.carried.iter().filter(|_| views.is_empty())));
                    let own =
                        LISTS.into_iter().filter_map(|it| own?.variable(&format!("{prefix}{it}")));
                    value = self.heeding_rules(all, &union(own.map(|it| &it.value)));
                }
                variables.insert(name, value);
            }
        }
        variables
    }

    /// An entry that overrules firsthop stays only while the service's `own` list has it.
    fn heeding_rules(&self, list: String, own: &str) -> String {
        let Some(overruled) = Overruled::by(&NoProxy::parse(&list), self.config) else {
            return list;
        };
        let stays =
            |entry: &&str| own.split(',').any(|it| it == *entry) || !overruled.is_due_to(entry);
        list.split(',').filter(stays).collect::<Vec<_>>().join(",")
    }
}

/// The installer of k3s rewrites the unit and its `.env`, and a file beats `Environment=`. So only
/// a drop-in with a file of its own lasts and wins. `Requires=` would restart k3s with firsthop.
fn systemd(
    name: &str,
    variables: &BTreeMap<String, String>,
    plan: &mut Plan<'_>,
) -> io::Result<[Outcome; 2]> {
    let file = format!("{VARIABLE_FILES}/{name}.env");
    let lines: String = variables.iter().map(|(k, v)| format!("{k}={}\n", quoted(v))).collect();
    let drop_in = format!(
        "[Unit]\nWants=firsthop.service\nAfter=firsthop.service\n\n\
         [Service]\nEnvironmentFile=-{file}\n"
    );
    let path = format!("/etc/systemd/system/{name}.service.d/{DROP_IN}");
    Ok([
        plan.want(Stage::Clients, file, Content::text(&lines))?,
        plan.want(Stage::Clients, path, Content::text(&drop_in))?,
    ])
}

/// k3s's script reads the installer's file after `conf.d`, so exporting is not enough. The
/// supervisor's `--env` has the last word.
fn openrc(
    name: &str,
    variables: &BTreeMap<String, String>,
    plan: &mut Plan<'_>,
) -> io::Result<[Outcome; 2]> {
    let file = format!("{VARIABLE_FILES}/{name}.sh");
    let (mut script, mut options) = (String::new(), String::new());
    for (name, value) in variables {
        script += &format!("export {name}={}\n", quoted(value));
        // OpenRC passes the options through `eval`.
        options += &format!(" --env {name}={}", quoted(value));
    }
    script += &format!(
        "rc_want=\"${{rc_want:-}} firsthop\"\n\
         firsthop_options={}\n\
         supervise_daemon_args=\"${{supervise_daemon_args:-$start_stop_daemon_args}}$firsthop_options\"\n",
        quoted(&options)
    );
    let line = format!("if [ -f {file} ]; then . {file}; fi # added by `firsthop setup`");
    Ok([
        plan.want(Stage::Clients, &file, Content::text(&script))?,
        plan.want(Stage::Clients, format!("/etc/conf.d/{name}"), Content::Line(line))?,
    ])
}

/// Every entry of these lists once, as Go splits them. One with an `@` can match no host, and may
/// hold a password.
fn union<'a>(lists: impl Iterator<Item = &'a String>) -> String {
    let mut seen = BTreeSet::new();
    let entries = lists.flat_map(|list| list.split([',', '\n'])).map(str::trim);
    let entries = entries.filter(|it| !it.is_empty() && !it.contains('@') && seen.insert(*it));
    entries.collect::<Vec<_>>().join(",")
}

/// A shell and systemd's `EnvironmentFile=` read this alike.
fn quoted(value: &str) -> String {
    if value.chars().all(|c| c.is_ascii_alphanumeric() || ",-./:_".contains(c)) {
        return value.into();
    }
    let escape = |c| "\"\\`$".contains(c).then_some('\\').into_iter().chain([c]);
    format!("\"{}\"", value.chars().flat_map(escape).collect::<String>())
}
