//! What the node's files say: its services with their proxy variables, and its API servers.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::finding::{Check, Finding, listed};
use crate::config::{Config, Credentials, ProxyUrl};
use crate::node::files::{Files, Problem};
use crate::node::go_proxy::NoProxy;
use crate::node::rancher::{Distribution, Installation, Role};
use crate::node::service::{Environment, Manager, Variable};
use crate::node::static_pod;
use crate::setup::clients::VARIABLE_FILES;

const DOCKER_SETTINGS: &str = "/etc/docker/daemon.json";
const ADDRESS_TYPES: &str = "kubelet-preferred-address-types=";

pub const PROXIES: [&str; 2] = ["HTTPS_PROXY", "HTTP_PROXY"];

pub struct Node {
    pub files: Files,
    pub installations: Vec<Installation>,
    pub programs: Vec<Program>,
    problems: Vec<Problem>,
}

/// A program that obeys the proxy variables. It has no `Debug`: they may hold a password.
pub struct Program {
    pub name: String,
    pub kind: Kind,
    /// Whether it dials kubelets by their Nodes' names rather than their addresses.
    pub dials_names: bool,
    environment: Environment,
    /// What a k3s or RKE2 server adds to `NO_PROXY` by itself.
    appended: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Rancher(Role),
    /// The kubelet, or kubeadm's API server.
    Kubernetes,
    /// containerd, CRI-O or Docker.
    Runtime,
}

/// A proxy variable that is in force.
pub struct Choice<'a> {
    pub program: &'a Program,
    pub name: &'a str,
    pub variable: &'a Variable,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Docker {
    proxies: BTreeMap<String, String>,
}

impl Node {
    pub fn read(config: &Config) -> Self {
        let (installations, programs, problems) = Default::default();
        let mut node =
            Self { files: Files::under(&config.root), installations, programs, problems };
        for distribution in Distribution::ALL {
            let installations = distribution.installations(&mut node.files);
            if installations.is_empty() {
                // What is unreadable is no sign that the distribution is there.
                node.files.take_problems();
            }
            node.admit(installations.iter().flat_map(Program::of_rancher).collect());
            node.installations.extend(installations);
        }
        for name in ["containerd", "crio", "docker", "kubelet"] {
            let programs =
                Manager::ALL.map(|manager| Program::of_service(&mut node.files, manager, name));
            node.admit(programs.into_iter().flatten().collect());
        }
        let api_server = Program::of_api_server(&mut node.files);
        node.admit(api_server.into_iter().collect());
        node
    }

    /// Half of a program's variables would lead to a wrong diagnosis, so that is left out.
    fn admit(&mut self, programs: Vec<Program>) {
        let problems = self.files.take_problems();
        if !problems.iter().any(|problem| problem.denied) {
            self.programs.extend(programs);
        }
        self.problems.extend(problems);
    }

    pub fn proxies(&self) -> impl Iterator<Item = Choice<'_>> {
        self.programs.iter().flat_map(Program::proxies)
    }

    /// Whether all that was asked of `files` so far could be read.
    pub fn legibility(&mut self) -> Finding {
        self.problems.extend(self.files.take_problems());
        let message = format!("not everything was examined: {}", listed(&self.problems));
        if self.problems.iter().any(|problem| problem.denied) {
            Check::NodeFiles.warning(message, "run doctor as root")
        } else if !self.problems.is_empty() {
            Check::NodeFiles.warning(message, "mend the file: its own program has to read it too")
        } else if self.programs.is_empty() {
            Check::NodeFiles
                .ok("found no service of k3s, RKE2, containerd, CRI-O, Docker or the kubelet")
        } else {
            let names = listed(self.programs.iter().map(|program| &program.name));
            Check::NodeFiles.ok(format_args!("read the settings of {names}"))
        }
    }
}

impl Program {
    fn new(name: impl Into<String>, kind: Kind, environment: Environment) -> Self {
        Self { name: name.into(), kind, dials_names: false, environment, appended: String::new() }
    }

    /// The service itself and, if that gets variables of its own, its containerd.
    fn of_rancher(installation: &Installation) -> Vec<Self> {
        let Installation { role, service, settings, .. } = installation;
        let Some(service) = service else { return Vec::new() };
        let mut main = Self::new(&service.name, Kind::Rancher(*role), service.environment.clone());
        if *role == Role::Server {
            main.dials_names = prefers_names(settings.all("kube-apiserver-arg").map(|it| it.list));
            let ranges = |key, default: &str| {
                let given: Vec<_> = settings.all(key).map(|setting| setting.list).collect();
                if given.is_empty() { default.to_owned() } else { given.join(",") }
            };
            let pods = ranges("cluster-cidr", "10.42.0.0/16,fd00:42::/56");
            let services = ranges("service-cidr", "10.43.0.0/16,fd00:43::/112");
            main.appended = format!(".svc,.{},{pods},{services}", cluster_domain(installation));
        }

        let own = service.environment.iter().filter_map(|(name, variable)| {
            let name = name.strip_prefix("CONTAINERD_")?;
            name.to_uppercase().ends_with("_PROXY").then(|| (name.to_owned(), variable.clone()))
        });
        let own: Environment = own.collect();
        if own.is_empty() {
            return vec![main];
        }
        let name = format!("{}'s containerd", service.name);
        let mut containerd = Self::new(name, Kind::Runtime, service.environment.clone());
        if !own.contains_key("NO_PROXY") {
            containerd.appended.clone_from(&main.appended);
        }
        containerd.environment.extend(own);
        // Pulls are now containerd's business, so the service may well do without a proxy.
        main.kind = if main.proxies().next().is_some() { main.kind } else { Kind::Kubernetes };
        vec![main, containerd]
    }

    fn of_service(files: &mut Files, manager: Manager, name: &str) -> Option<Self> {
        let mut environment = manager.services(files, |found| found == name).pop()?.environment;
        if name == "docker" {
            // dockerd puts these over its variables, in both cases.
            for (key, value) in files.yaml::<Docker>(DOCKER_SETTINGS).unwrap_or_default().proxies {
                let (name, file) = (key.replace('-', "_"), PathBuf::from(DOCKER_SETTINGS));
                let names = [name.to_uppercase(), name].into_iter().filter(|_| !value.is_empty());
                let variable = Variable { value: value.clone(), file };
                environment.extend(names.map(|name| (name, variable.clone())));
            }
        }
        let kind = if name == "kubelet" { Kind::Kubernetes } else { Kind::Runtime };
        Some(Self::new(name, kind, environment))
    }

    /// kubeadm copies the variables of the shell that ran it into this pod.
    fn of_api_server(files: &mut Files) -> Option<Self> {
        let file = Path::new(static_pod::API_SERVER);
        let container = static_pod::containers(files, file).into_iter().next()?;
        let flags = container.words().into_iter();
        let dials_names =
            !flags.clone().any(|it| it.contains(ADDRESS_TYPES)) || prefers_names(flags);
        let variables = container.env.into_iter();
        let variables =
            variables.map(|it| (it.name, Variable { value: it.value, file: file.into() }));
        Some(Self {
            dials_names,
            ..Self::new("kube-apiserver", Kind::Kubernetes, variables.collect())
        })
    }

    /// Those of `name` and its lower-case twin that are set and not empty, the winner first.
    pub fn cases(&self, name: &str) -> impl Iterator<Item = Choice<'_>> + use<'_> {
        let cases = [name.to_owned(), name.to_lowercase()].into_iter();
        let cases = cases.filter_map(|name| self.environment.get_key_value(&name));
        let set = cases.filter(|(_, variable)| !variable.value.is_empty());
        set.map(|(name, variable)| Choice { program: self, name, variable })
    }

    pub fn get(&self, name: &str) -> Option<Choice<'_>> {
        self.cases(name).next()
    }

    pub fn proxies(&self) -> impl Iterator<Item = Choice<'_>> {
        PROXIES.into_iter().filter_map(|name| self.get(name))
    }

    /// A server of k3s or RKE2 joins both cases of `NO_PROXY`.
    pub fn merges_lists(&self) -> bool {
        !self.appended.is_empty()
    }

    /// The lists that count.
    pub fn lists(&self) -> impl Iterator<Item = Choice<'_>> {
        self.cases("NO_PROXY").take(if self.merges_lists() { 2 } else { 1 })
    }

    /// How to take an entry out of the lists.
    pub fn narrowing(&self) -> String {
        match self.lists().next().filter(|list| !list.is_setups()) {
            Some(list) => format!("remove or narrow that entry in {}", list.file()),
            None => format!(
                "remove or narrow that entry in the NO_PROXY that {} has of its own, and run \
                 `firsthop setup` again",
                self.name
            ),
        }
    }

    pub fn no_proxy(&self) -> NoProxy {
        let lists = self.lists().map(|list| list.variable.value.as_str());
        NoProxy::parse(&lists.chain([&*self.appended]).collect::<Vec<_>>().join(","))
    }
}

impl Choice<'_> {
    pub fn url(&self) -> Result<(ProxyUrl, Credentials), String> {
        ProxyUrl::parse(&self.variable.value)
    }

    /// An edit to such a file would keep setup from updating it.
    pub fn is_setups(&self) -> bool {
        self.variable.file.starts_with(VARIABLE_FILES)
    }

    /// How to have setup replace this variable, if it can.
    pub fn by_setup(&self) -> Option<String> {
        match self.variable.file.to_str() {
            Some(static_pod::API_SERVER) => None,
            Some(DOCKER_SETTINGS) => {
                Some(format!("remove `proxies` from {DOCKER_SETTINGS} and run `firsthop setup`"))
            }
            _ => Some("run `firsthop setup`".into()),
        }
    }

    /// How to keep `entries` from the proxy that this names.
    pub fn exempting(&self, entries: &str) -> String {
        let list = self.program.lists().next();
        let list = list.as_ref().unwrap_or(self);
        let by_hand =
            (!list.is_setups()).then(|| format!("add {entries} to NO_PROXY in {}", list.file()));
        self.by_setup().into_iter().chain(by_hand).collect::<Vec<_>>().join("; or ")
    }

    pub fn file(&self) -> std::path::Display<'_> {
        self.variable.file.display()
    }
}

/// Names the variable, and never shows its value.
impl std::fmt::Display for Choice<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} of {}", self.name, self.program.name)
    }
}

/// The domain that a server of k3s or RKE2 works with.
pub fn cluster_domain(installation: &Installation) -> &str {
    let setting = installation.settings.last("cluster-domain");
    setting.map_or("cluster.local", |setting| super::rancher::first_word(setting.list))
}

fn prefers_names<'a>(flags: impl Iterator<Item = &'a str>) -> bool {
    let types = flags.filter_map(|flag| flag.split_once(ADDRESS_TYPES)).last();
    types.and_then(|(_, types)| types.split(',').next()).is_some_and(|first| !first.ends_with("IP"))
}
