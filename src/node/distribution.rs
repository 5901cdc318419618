//! The table of Kubernetes distributions, which discovery, doctor and setup all go by.
//!
//! To add one, write a file beside `kubeadm.rs` whose `read` turns its files into a [`Reading`],
//! and give it a row in [`Distribution::ALL`].

use super::files::Files;
use super::rancher::{self, Flavor};
use super::reading::Reading;
use super::service::{Manager, Service};
use super::{k0s, kubeadm, kubelet, microk8s};
use crate::target::Host;

pub struct Distribution {
    /// It names the source in `firsthop status` and in `cluster.json`, so it never changes.
    pub name: &'static str,
    /// The services that it installs and that obey proxy variables, in the order in which to
    /// restart them. A container runtime with a service of its own is not among them.
    pub services: &'static [&'static str],
    /// Whether its installer can also name a service `<name>-<anything>`.
    pub renames_services: bool,
    /// The managers under which setup points its services at firsthop before they are installed, so
    /// that their first pull works.
    pub set_up_ahead: &'static [Manager],
    /// Whether its services may run the API server, which dials every Node.
    pub runs_api_server: bool,
    /// Whether they start a containerd, which gets each `CONTAINERD_X` as `X`.
    pub runs_containerd: bool,
    /// Whether it copies its proxy variables into the pods of helm jobs.
    pub variables_reach_pods: bool,
    /// Whether its API has the `kubeadm-config` ConfigMap.
    pub has_kubeadm_config: bool,
    /// The API servers that one of its services dials as a kubelet or an agent.
    pub api_servers: fn(&Service, &mut Files) -> Vec<Host>,
    read: fn(&mut Files) -> Reading,
}

impl Distribution {
    pub const ALL: &[Self] = &[
        Self {
            name: "k3s",
            services: &["k3s", "k3s-agent"],
            renames_services: true,
            set_up_ahead: &Manager::ALL,
            runs_api_server: true,
            runs_containerd: true,
            variables_reach_pods: true,
            has_kubeadm_config: false,
            api_servers: |service, files| Flavor::K3s.joined_server(service, files),
            read: |files| rancher::read(Flavor::K3s, files),
        },
        Self {
            name: "rke2",
            services: &["rke2-server", "rke2-agent"],
            renames_services: false,
            set_up_ahead: &[Manager::Systemd],
            runs_api_server: true,
            runs_containerd: true,
            variables_reach_pods: true,
            has_kubeadm_config: false,
            api_servers: |service, files| Flavor::Rke2.joined_server(service, files),
            read: |files| rancher::read(Flavor::Rke2, files),
        },
        Self {
            name: k0s::NAME,
            services: &k0s::SERVICES,
            renames_services: false,
            set_up_ahead: &[],
            runs_api_server: true,
            runs_containerd: true,
            variables_reach_pods: false,
            has_kubeadm_config: false,
            api_servers: k0s::api_servers,
            read: k0s::read,
        },
        Self {
            name: "microk8s",
            services: &[microk8s::KUBELITE],
            renames_services: false,
            set_up_ahead: &[],
            runs_api_server: true,
            runs_containerd: false,
            variables_reach_pods: false,
            has_kubeadm_config: false,
            // Its kubelet dials loopback, on a worker too.
            api_servers: |_, _| Vec::new(),
            read: microk8s::read,
        },
        Self {
            name: kubeadm::NAME,
            services: &[kubelet::SERVICE],
            renames_services: false,
            set_up_ahead: &[],
            runs_api_server: false,
            runs_containerd: false,
            variables_reach_pods: false,
            has_kubeadm_config: true,
            api_servers: kubelet::api_servers,
            read: kubeadm::read,
        },
    ];

    /// The distribution that a service of this name would belong to.
    pub fn of_service(service: &str) -> Option<&'static Self> {
        Self::ALL.iter().find(|it| {
            it.services.contains(&service)
                || (it.renames_services && service.split('-').next() == Some(it.name))
        })
    }

    /// What its files say, and what is wrong with them.
    pub fn read(&self, files: &mut Files) -> Reading {
        let mut reading = (self.read)(files);
        reading.problems = files.take_problems();
        if reading.is_empty() {
            // What is unreadable is no sign that the distribution is there.
            reading.problems.retain(|problem| !problem.denied);
        }
        reading
    }
}
