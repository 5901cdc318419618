//! The table of Kubernetes distributions, which discovery, doctor and setup all go by.
//!
//! To add one, write a file beside `kubeadm.rs` whose `read` turns its files into a [`Reading`],
//! and give it a row in [`Distribution::ALL`].

use super::files::Files;
use super::kubeadm;
use super::rancher::{self, Flavor};
use super::reading::Reading;

pub struct Distribution {
    /// It names the source in `firsthop status` and in `cluster.json`, so it never changes.
    pub name: &'static str,
    /// The services that it installs and that obey proxy variables, in the order in which to
    /// restart them. Container runtimes that are installed on their own are not among them.
    pub services: &'static [&'static str],
    /// Whether its installer can also name a service `<name>-<anything>`.
    pub renames_services: bool,
    /// Whether setup points its services at firsthop before they are installed, so that their
    /// first pull works.
    pub set_up_ahead: bool,
    /// Whether it copies its proxy variables into the pods of helm jobs.
    pub variables_reach_pods: bool,
    /// Whether its API has the `kubeadm-config` ConfigMap.
    pub has_kubeadm_config: bool,
    read: fn(&mut Files) -> Reading,
}

impl Distribution {
    pub const ALL: &[Self] = &[
        Self {
            name: "k3s",
            services: &["k3s", "k3s-agent"],
            renames_services: true,
            set_up_ahead: true,
            variables_reach_pods: true,
            has_kubeadm_config: false,
            read: |files| rancher::read(Flavor::K3s, files),
        },
        Self {
            name: "rke2",
            services: &["rke2-server", "rke2-agent"],
            renames_services: false,
            set_up_ahead: false,
            variables_reach_pods: true,
            has_kubeadm_config: false,
            read: |files| rancher::read(Flavor::Rke2, files),
        },
        Self {
            name: kubeadm::NAME,
            services: &["kubelet"],
            renames_services: false,
            set_up_ahead: false,
            variables_reach_pods: false,
            has_kubeadm_config: true,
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
