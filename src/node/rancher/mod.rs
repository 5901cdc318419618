//! k3s and RKE2, which differ here only in name.
//!
//! An installation is found by its service, and where some services are enabled only those count.
//! With no service, a binary, a config file or a data directory shows that it is there. A server's
//! settings name the cluster's networks. An agent's do not, so what it has been told by its server
//! is read from its data directory. `tls-san` and registry mirrors may be external, and give no
//! facts.

mod settings;
#[cfg(test)]
mod tests;
mod values;

use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};

use serde::Deserialize;

pub use self::settings::Settings;
use self::settings::variable_name;
use super::facts::{self, Fact, Facts, Reader, Setting};
use super::files::Files;
use super::reading::{KubeconfigPath, Reading};
use super::service::{Manager, Service};
use super::{flags, kubelet};
use crate::route::Provenance;
use crate::target::Host;

/// The networks of pods and of Services, unless a server is given others.
pub const DEFAULT_NETWORKS: [&str; 2] = ["10.42.0.0/16", "10.43.0.0/16"];
pub const SERVER_ONLY: [&str; 3] = ["cluster-cidr", "service-cidr", "cluster-domain"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavor {
    K3s,
    Rke2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Server,
    Agent,
}

/// One server or agent on this host.
pub struct Installation {
    pub distribution: Flavor,
    pub role: Role,
    /// `None` when something other than a service manager starts it.
    pub service: Option<Service>,
    pub settings: Settings,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Flannel {
    #[serde(rename = "Network")]
    ipv4: String,
    #[serde(rename = "IPv6Network")]
    ipv6: String,
}

#[derive(Default, Deserialize)]
struct Balancer {
    #[serde(rename = "ServerURL")]
    url: Option<String>,
    #[serde(rename = "ServerAddresses")]
    addresses: Option<Vec<String>>,
}

/// What all of this host's servers and agents of one flavor say.
pub fn read(flavor: Flavor, files: &mut Files) -> Reading {
    let mut reading = Reading::default();
    for installation in flavor.installations(files) {
        installation.read(files, &mut reading);
    }
    reading
}

impl Flavor {
    pub const ALL: [Self; 2] = [Self::K3s, Self::Rke2];

    pub fn name(self) -> &'static str {
        match self {
            Self::K3s => "k3s",
            Self::Rke2 => "rke2",
        }
    }

    /// What is in use on this host.
    pub fn installations(self, files: &mut Files) -> Vec<Installation> {
        let name = self.name();
        let is_ours = |unit: &str| unit.split('-').next() == Some(name);
        let services = Manager::ALL.map(|manager| manager.services(files, is_ours));
        let mut services: Vec<_> = services.into_iter().flatten().collect();
        services.retain(|it| self.is_usual_name(it) || !self.arguments(it).is_empty());
        let any_enabled = services.iter().any(|service| service.enabled);
        services.retain(|service| service.enabled || !any_enabled);

        let mut found: Vec<_> = services.into_iter().map(|it| self.read(files, Some(it))).collect();
        let has = |role| found.iter().any(|it: &Installation| it.role == role);
        if found.is_empty() {
            let bare = self.read(files, None);
            let directories = ["/usr/local/bin", "/usr/bin", "/opt/bin", "/opt/rke2/bin"];
            let mut traces = directories.iter().map(|it| Path::new(it).join(name));
            if bare.settings.has_file
                || files.exists(bare.data_dir().join("agent"))
                || traces.any(|path| files.exists(path))
            {
                found.push(bare);
            }
        } else if !any_enabled && has(Role::Server) && has(Role::Agent) {
            // RKE2's installer lays down both units.
            let agent = found.iter().any(|it| it.role == Role::Agent && it.looks_like_agent(files));
            found.retain(|it| (it.role == Role::Agent) == agent);
        }
        for service in found.iter().flat_map(|it| &it.service) {
            if self.arguments(service).is_empty() {
                let cause = format_args!(
                    "shows no `{name} server` or `{name} agent`, so no flags are read"
                );
                files.complain(&service.command_file, cause);
            }
        }
        found
    }

    /// The server that `service` has joined as an agent, unless it is to reach that by the proxy.
    pub fn joined_server(self, service: &Service, files: &mut Files) -> Vec<Host> {
        let mut installations = self.installations(files).into_iter();
        let own =
            installations.find(|it| it.service.as_ref().is_some_and(|it| it.name == service.name));
        let agent = own.filter(|it| it.role == Role::Agent && !it.is_proxy_allowed());
        Vec::from_iter(agent.and_then(|it| facts::host(it.settings.last("server")?.list).ok()))
    }

    fn read(self, files: &mut Files, service: Option<Service>) -> Installation {
        let is_agent = service.as_ref().and_then(|service| {
            let command = self.arguments(service).first().map(String::as_str);
            command.or(service.name.split('-').nth(1)).map(|word| word == "agent")
        });
        let settings =
            Settings::read(files, self.name(), service.as_ref().map(|it| (it, self.arguments(it))));
        let mut found = Installation { distribution: self, role: Role::Server, service, settings };
        if is_agent.unwrap_or_else(|| found.looks_like_agent(files)) {
            found.role = Role::Agent;
        }
        found
    }

    /// The command line from `server` or `agent` on; empty if the service runs something else.
    fn arguments(self, service: &Service) -> &[String] {
        // Releases are named like `k3s-arm64` and `rke2.linux-amd64`.
        let is_program = |word: &String| {
            let file = word.rsplit('/').next().unwrap_or(word);
            file.starts_with(self.name()) && !file.ends_with(".sh")
        };
        let mut commands =
            service.inner.iter().chain([&service.command]).filter_map(|it| split_at_role(it));
        let named = commands.find(|(before, _)| before.iter().any(is_program));
        let renamed = || split_at_role(&service.command).filter(|_| self.is_usual_name(service));
        named.or_else(renamed).map_or(&[], |(_, arguments)| arguments)
    }

    /// Any other name, such as `k3s-backup`, may be that of a unit which runs something else.
    fn is_usual_name(self, service: &Service) -> bool {
        matches!(service.name.strip_prefix(self.name()), Some("" | "-server" | "-agent"))
    }
}

impl Installation {
    pub fn data_dir(&self) -> PathBuf {
        match self.settings.last("data-dir") {
            Some(setting) => setting.list.into(),
            None => Path::new("/var/lib/rancher").join(self.distribution.name()),
        }
    }

    /// Those that may list Nodes, the one with the fewest rights first.
    pub fn kubeconfigs(&self) -> [PathBuf; 2] {
        let name = self.distribution.name();
        let admin = format!("/etc/rancher/{name}/{name}.yaml");
        [self.data_dir().join("agent/kubeproxy.kubeconfig"), admin.into()]
    }

    fn read(&self, files: &mut Files, reading: &mut Reading) {
        let mut facts = Facts::default();
        self.read_node(files, &mut facts);
        self.read_servers(files, &mut facts);
        if self.role == Role::Server {
            for (key, read) in
                [("cluster-cidr", Fact::pods as Reader), ("service-cidr", Fact::services)]
            {
                self.settings.all(key).for_each(|it| facts.add_setting(files, it, read));
            }
        } else {
            self.read_flannel(files, &mut facts);
            let name = self.distribution.name();
            let config = format!("agent/etc/kubelet.conf.d/00-{name}-defaults.conf");
            kubelet::read(files, &self.data_dir().join(config), &mut facts);
        }

        // A domain in the wrong place or the wrong quotes is still the one that its author has
        // given to the cluster's other servers.
        let swallowed = self.settings.swallowed().filter(|it| it.key == "cluster-domain");
        for setting in self.settings.last("cluster-domain").into_iter().chain(swallowed) {
            facts.add_setting(files, setting, Fact::domain);
        }
        match self.role {
            Role::Server => self.assume_defaults(&facts, &mut reading.defaults),
            Role::Agent => self.assume_defaults(&facts, &mut reading.guesses),
        }
        reading.facts.merge(facts);
        let kubeconfigs = self.kubeconfigs().map(|path| KubeconfigPath { path, lists_nodes: true });
        reading.kubeconfigs.extend(kubeconfigs);
    }

    fn looks_like_agent(&self, files: &mut Files) -> bool {
        let data = self.data_dir();
        let joins = self.settings.last("server").is_some() || files.exists(data.join("agent"));
        let configures = SERVER_ONLY.iter().any(|key| self.settings.last(key).is_some());
        joins && !configures && !files.exists(data.join("server"))
    }

    fn read_node(&self, files: &mut Files, facts: &mut Facts) {
        for key in ["node-ip", "node-external-ip", "advertise-address", "cluster-dns"] {
            self.settings.all(key).for_each(|it| facts.add_setting(files, it, Fact::host));
        }
        let name = self.settings.last("node-name");
        name.into_iter().for_each(|name| facts.add_setting(files, name, Fact::host));
        if let Some(flag) = self.settings.last("with-node-id").filter(|it| flags::is_true(it.list))
            && let Some(id) = files.text("/etc/rancher/node/id")
        {
            let name = name.map_or_else(crate::sys::hostname, |name| name.list.into());
            let list = &format!("{name}-{}", id.trim());
            facts.add_setting(files, Setting { list, ..flag }, Fact::host);
        }
    }

    /// Whether it may reach its servers by the proxy.
    fn is_proxy_allowed(&self) -> bool {
        let allowed = variable_name(self.distribution.name(), "AGENT_HTTP_PROXY_ALLOWED");
        let allowed = self.service.as_ref().and_then(|service| service.variable(&allowed));
        allowed.is_some_and(|variable| flags::is_true(&variable.value))
    }

    fn read_servers(&self, files: &mut Files, facts: &mut Facts) {
        let read: Reader = match (self.is_proxy_allowed(), self.role) {
            (false, _) => Fact::host,
            (true, Role::Agent) => Fact::proxied_server,
            // Servers have to reach each other's etcd, which no proxy would carry.
            (true, Role::Server) => return,
        };
        if let Some(server) = self.settings.last("server") {
            facts.add_setting(files, server, read);
        }
        for balancer in ["agent", "api-server-agent"] {
            let name = self.distribution.name();
            let file =
                &self.data_dir().join(format!("agent/etc/{name}-{balancer}-load-balancer.json"));
            let Balancer { url, addresses } = files.yaml(file).unwrap_or_default();
            for list in url.iter().chain(addresses.iter().flatten()) {
                facts.add_setting(files, Setting { key: "server", list, file }, read);
            }
        }
    }

    fn read_flannel(&self, files: &mut Files, facts: &mut Facts) {
        let file = &self.data_dir().join("agent/etc/flannel/net-conf.json");
        let Flannel { ipv4, ipv6 } = files.yaml(file).unwrap_or_default();
        // A family that is not in use has the whole address space.
        for list in [&ipv4, &ipv6].into_iter().filter(|net| !net.ends_with("/0")) {
            facts.add_setting(files, Setting { key: "pod network", list, file }, Fact::pods);
        }
    }

    fn assume_defaults(&self, facts: &Facts, defaults: &mut Facts) {
        let node_ip = self.settings.all("node-ip").flat_map(|it| facts::values(it.list)).next();
        let is_ipv6 = node_ip.is_some_and(|it| it.parse::<Ipv6Addr>().is_ok());
        let name = self.distribution.name();
        let [pods, services] = DEFAULT_NETWORKS;
        for (is_primary, pods, services) in
            [(!is_ipv6, pods, services), (is_ipv6, "fd00:42::/56", "fd00:43::/112")]
        {
            if !is_primary && kubelet::dns_lies_in(facts, services) != Some(true) {
                continue;
            }
            if !facts.iter().any(|fact| matches!(fact, Fact::Pods(_))) {
                defaults.add(&Provenance::default_of(name, "cluster-cidr"), Fact::pods(pods));
            }
            let services = kubelet::default_services(facts, services);
            defaults.add(&Provenance::default_of(name, "service-cidr"), services);
        }
    }
}

fn split_at_role(command: &[String]) -> Option<(&[String], &[String])> {
    let at = command.iter().position(|word| word == "server" || word == "agent")?;
    Some(command.split_at(at))
}
