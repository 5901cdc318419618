//! One of the node's programs, with the proxy variables that it really goes by.

use std::path::Path;

use super::distribution::Distribution;
use super::files::Files;
use super::go_proxy::NoProxy;
use super::known_services::{self, RUNTIMES};
use super::proxy_variables::{self, FOR_CONTAINERD, ProxyVariable, ProxyVariables};
use super::rancher::{Installation, Role};
use super::service::{Misread, Service};
use super::{flags, k0s, microk8s, static_pod};

const ADDRESS_TYPES: &str = "kubelet-preferred-address-types=";

pub struct Program {
    pub kind: ProgramKind,
    pub variables: ProxyVariables,
    /// How it dials kubelets, if it is or runs the API server.
    pub dials: Option<NodeAddress>,
    /// The proxy variables that its manager does not read as they were written.
    pub misread: Vec<(String, Misread)>,
    /// What a k3s or RKE2 server adds to `NO_PROXY` by itself.
    appended: String,
}

/// The kind of a Node's address that an API server prefers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NodeAddress {
    Name,
    Internal,
    External,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ProgramKind {
    /// k3s or RKE2.
    Rancher,
    /// k0s, which also runs all of Kubernetes and a containerd.
    K0s,
    /// The kubelet, or kubeadm's API server. These pull no images.
    Kubernetes,
    /// containerd, CRI-O or Docker.
    Runtime,
}

impl Program {
    fn new(kind: ProgramKind, variables: ProxyVariables) -> Self {
        Self { kind, variables, dials: None, misread: Vec::new(), appended: String::new() }
    }

    fn with_faults_of(self, service: &Service) -> Self {
        let misread =
            proxy_variables::misread(service).map(|(name, it)| (name.clone(), it.clone()));
        Self { misread: misread.collect(), ..self }
    }

    /// The service and, if that gets variables of its own, its containerd.
    pub fn of_service(service: &Service, files: &mut Files) -> Vec<Self> {
        let name = service.name.as_str();
        let own = ProxyVariables::of_service(service, "");
        let variables =
            known_services::overrides(name, files).into_iter().fold(own, ProxyVariables::with);
        let dials =
            [k0s::CONTROLLER, microk8s::KUBELITE].contains(&name).then_some(NodeAddress::Internal);
        if Distribution::of_service(name).is_some_and(|it| it.runs_containerd) {
            return Self { dials, ..Self::new(ProgramKind::K0s, variables) }
                .with_faults_of(service)
                .with_containerd(service);
        }
        let kind =
            if RUNTIMES.contains(&name) { ProgramKind::Runtime } else { ProgramKind::Kubernetes };
        vec![Self { dials, ..Self::new(kind, variables) }.with_faults_of(service)]
    }

    /// The service of k3s or RKE2 and, if that gets variables of its own, its containerd.
    pub fn of_rancher(installation: &Installation) -> Vec<Self> {
        let Installation { role, service, settings, .. } = installation;
        let Some(service) = service else { return Vec::new() };
        let mut main = Self::new(ProgramKind::Rancher, ProxyVariables::of_service(service, ""));
        if *role == Role::Server {
            let is_external =
                settings.last("flannel-external-ip").is_some_and(|it| flags::is_true(it.list));
            let usual = if is_external { NodeAddress::External } else { NodeAddress::Internal };
            let given = preferred_address(settings.all("kube-apiserver-arg").map(|it| it.list));
            main.dials = Some(given.unwrap_or(usual));
            let ranges = |key, default: &str| {
                let given: Vec<_> = settings.all(key).map(|setting| setting.list).collect();
                if given.is_empty() { default.to_owned() } else { given.join(",") }
            };
            let pods = ranges("cluster-cidr", "10.42.0.0/16,fd00:42::/56");
            let services = ranges("service-cidr", "10.43.0.0/16,fd00:43::/112");
            main.appended = format!(".svc,.{},{pods},{services}", cluster_domain(installation));
        }
        main.with_faults_of(service).with_containerd(service)
    }

    fn with_containerd(mut self, service: &Service) -> Vec<Self> {
        let own = ProxyVariables::of_service(service, FOR_CONTAINERD);
        if own.is_empty() {
            return vec![self];
        }
        let appended = if own.has("NO_PROXY") { String::new() } else { self.appended.clone() };
        let mut variables = self.variables.clone().with(own);
        variables.owner += "'s containerd";
        // Pulls are now containerd's business, so the service may well do without a proxy.
        if self.proxies().next().is_none() {
            self.kind = ProgramKind::Kubernetes;
        }
        vec![self, Self { appended, ..Self::new(ProgramKind::Runtime, variables) }]
    }

    /// kubeadm's API server, if this node has its static pod.
    pub fn of_api_server(files: &mut Files) -> Option<Self> {
        let manifest = Path::new(static_pod::API_SERVER);
        let container = static_pod::containers(files, manifest).into_iter().next()?;
        let dials =
            Some(preferred_address(container.words().into_iter()).unwrap_or(NodeAddress::Name));
        let mut variables = static_pod::proxy_variables(files, manifest);
        variables.owner = "kube-apiserver".into();
        Some(Self { dials, ..Self::new(ProgramKind::Kubernetes, variables) })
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

fn preferred_address<'a>(flags: impl Iterator<Item = &'a str>) -> Option<NodeAddress> {
    let (_, types) = flags.filter_map(|flag| flag.split_once(ADDRESS_TYPES)).last()?;
    Some(match types.split(',').next()? {
        "InternalIP" => NodeAddress::Internal,
        "ExternalIP" => NodeAddress::External,
        _ => NodeAddress::Name,
    })
}
