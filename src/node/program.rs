//! One of the node's programs, with the proxy variables that it really goes by.

use std::path::Path;

use super::files::Files;
use super::go_proxy::NoProxy;
use super::known_services::RUNTIMES;
use super::proxy_variables::{FOR_CONTAINERD, ProxyVariable, ProxyVariables};
use super::rancher::{Installation, Role};
use super::service::Service;
use super::{docker, static_pod};

const ADDRESS_TYPES: &str = "kubelet-preferred-address-types=";

pub struct Program {
    pub kind: ProgramKind,
    pub variables: ProxyVariables,
    /// Whether it dials kubelets by their Nodes' names rather than their addresses.
    pub dials_names: bool,
    /// What a k3s or RKE2 server adds to `NO_PROXY` by itself.
    appended: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ProgramKind {
    /// k3s or RKE2.
    Rancher,
    /// The kubelet, or kubeadm's API server. These pull no images.
    Kubernetes,
    /// containerd, CRI-O or Docker.
    Runtime,
}

impl Program {
    fn new(kind: ProgramKind, variables: ProxyVariables) -> Self {
        Self { kind, variables, dials_names: false, appended: String::new() }
    }

    pub fn of_service(service: &Service, files: &mut Files) -> Self {
        let mut variables = ProxyVariables::of_service(service, "");
        if service.name == docker::SERVICE {
            variables = variables.with(docker::proxy_variables(files));
        }
        let is_runtime = RUNTIMES.contains(&&*service.name);
        Self::new(
            if is_runtime { ProgramKind::Runtime } else { ProgramKind::Kubernetes },
            variables,
        )
    }

    /// The service of k3s or RKE2 and, if that gets variables of its own, its containerd.
    pub fn of_rancher(installation: &Installation) -> Vec<Self> {
        let Installation { role, service, settings, .. } = installation;
        let Some(service) = service else { return Vec::new() };
        let mut main = Self::new(ProgramKind::Rancher, ProxyVariables::of_service(service, ""));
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

        let own = ProxyVariables::of_service(service, FOR_CONTAINERD);
        if own.is_empty() {
            return vec![main];
        }
        let appended = if own.has("NO_PROXY") { String::new() } else { main.appended.clone() };
        let mut variables = main.variables.clone().with(own);
        variables.owner += "'s containerd";
        // Pulls are now containerd's business, so the service may well do without a proxy.
        if main.proxies().next().is_none() {
            main.kind = ProgramKind::Kubernetes;
        }
        vec![main, Self { appended, ..Self::new(ProgramKind::Runtime, variables) }]
    }

    /// kubeadm's API server, if this node has its static pod.
    pub fn of_api_server(files: &mut Files) -> Option<Self> {
        let manifest = Path::new(static_pod::API_SERVER);
        let container = static_pod::containers(files, manifest).into_iter().next()?;
        let flags = container.words().into_iter();
        let dials_names =
            !flags.clone().any(|it| it.contains(ADDRESS_TYPES)) || prefers_names(flags);
        let mut variables = static_pod::proxy_variables(files, manifest);
        variables.owner = "kube-apiserver".into();
        Some(Self { dials_names, ..Self::new(ProgramKind::Kubernetes, variables) })
    }

    pub fn name(&self) -> &str {
        &self.variables.owner
    }

    /// The upper-case variable `name`, or else its lower-case twin.
    pub fn get(&self, name: &str) -> Option<ProxyVariable<'_>> {
        self.variables.cases(name).next()
    }

    /// The variables in force that name a proxy. Go does not read `ALL_PROXY`.
    pub fn proxies(&self) -> impl Iterator<Item = ProxyVariable<'_>> {
        ["HTTPS_PROXY", "HTTP_PROXY"].into_iter().filter_map(|name| self.get(name))
    }

    /// Whether it joins both cases of `NO_PROXY`, as a server of k3s or RKE2 does.
    pub fn merges_lists(&self) -> bool {
        !self.appended.is_empty()
    }

    /// The cases of `NO_PROXY` that are in force.
    pub fn lists(&self) -> impl Iterator<Item = ProxyVariable<'_>> {
        self.variables.lists().take(if self.merges_lists() { 2 } else { 1 })
    }

    /// All that it dials without a proxy.
    pub fn no_proxy(&self) -> NoProxy {
        let lists = self.lists().map(|list| list.value);
        NoProxy::parse(&lists.chain([&*self.appended]).collect::<Vec<_>>().join(","))
    }
}

/// The domain that a server of k3s or RKE2 works with.
pub fn cluster_domain(installation: &Installation) -> &str {
    let setting = installation.settings.last("cluster-domain");
    setting.map_or("cluster.local", |setting| first_word(setting.list))
}

/// A value without the flags that its quoting swallowed, any of which may be the cluster's token.
pub fn first_word(value: &str) -> &str {
    value.split_whitespace().next().unwrap_or_default()
}

fn prefers_names<'a>(flags: impl Iterator<Item = &'a str>) -> bool {
    let types = flags.filter_map(|flag| flag.split_once(ADDRESS_TYPES)).last();
    types.and_then(|(_, types)| types.split(',').next()).is_some_and(|first| !first.ends_with("IP"))
}
