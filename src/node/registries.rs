//! Where each of the node's container runtimes would get an image.

use std::fmt;

use ipnet::IpNet;
use serde::Deserialize;

use super::containerd::{self, Registries};
use super::docker::{self, DAEMON_JSON};
use super::endpoint::Endpoint;
use super::files::Files;
use super::image::{DOCKER_HUB, Image};
use super::inventory::Inventory;
use super::rancher::Installation;
use crate::target::{Host, Target};

/// One runtime's way to one image.
pub struct Pull {
    pub image: Image,
    runtime: &'static str,
    /// In the order in which they are tried.
    pub endpoints: Vec<Endpoint>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct DockerRegistries {
    registry_mirrors: Option<Vec<String>>,
    insecure_registries: Option<Vec<String>>,
}

/// A pull for each runtime that would go another way. A node with none is taken to get containerd.
pub fn pulls(image: &Image, node: &mut Inventory) -> Vec<Pull> {
    let Inventory { files, installations, programs, .. } = node;
    let mut has = |name, file| programs.iter().any(|it| it.name() == name) || files.exists(file);
    let has_docker = has(docker::SERVICE, DAEMON_JSON);
    let has_containerd = has("containerd", containerd::CONFIG);
    let mut ways = Vec::new();
    for installation in installations.iter() {
        ways.push((installation.distribution.name(), of_rancher(image, installation, files)));
    }
    if has_containerd || (ways.is_empty() && !has_docker) {
        ways.push(("containerd", containerd::endpoints(image, files)));
    }
    ways.extend(has_docker.then(|| (docker::SERVICE, of_docker(image, files))));

    let mut pulls: Vec<Pull> = Vec::new();
    for (runtime, endpoints) in ways {
        if pulls.iter().all(|pull| pull.endpoints != endpoints) {
            pulls.push(Pull { image: image.clone(), runtime, endpoints });
        }
    }
    pulls
}

/// The endpoints of all mirrors of k3s or RKE2, as they are written.
pub fn mirror_endpoints(files: &mut Files, installation: &Installation) -> Vec<String> {
    let mirrors = registries_yaml(files, installation).mirrors.unwrap_or_default();
    mirrors.into_values().flatten().flat_map(|mirror| mirror.endpoint).flatten().collect()
}

fn registries_yaml(files: &mut Files, installation: &Installation) -> Registries {
    let usual = format!("/etc/rancher/{}/registries.yaml", installation.distribution.name());
    let file = installation.settings.last("private-registry").map_or(&*usual, |it| it.list);
    files.yaml(file).unwrap_or_default()
}

/// At its start it turns `registries.yaml` into a `certs.d`, and keeps what else is in there.
fn of_rancher(image: &Image, installation: &Installation, files: &mut Files) -> Vec<Endpoint> {
    let (registries, settings) = (registries_yaml(files, installation), &installation.settings);
    let usual = format!("/var/lib/rancher/{}", installation.distribution.name());
    let data = settings.last("data-dir").map_or(&*usual, |it| it.list);
    let directory = format!("{data}/agent/etc/containerd/certs.d");
    let disabled = settings.all("disable-default-registry-endpoint").last();
    let falls_back = disabled.is_none_or(|it| it.list == "false");
    let by_hand = || containerd::in_directory(&directory, image, files);
    let by_hand = registries.mirror(image).is_none().then(by_hand).flatten();
    by_hand.unwrap_or_else(|| registries.endpoints(image, falls_back, files))
}

/// Docker has mirrors only for Docker Hub.
fn of_docker(image: &Image, files: &mut Files) -> Vec<Endpoint> {
    let settings: DockerRegistries = files.yaml(DAEMON_JSON).unwrap_or_default();
    let mirrors =
        settings.registry_mirrors.iter().flatten().filter(|_| image.registry == DOCKER_HUB);
    let mirrors =
        mirrors.map(|url| Endpoint::at(&format!("{}/v2", url.trim_end_matches('/')), image));
    let mut all: Vec<_> = mirrors.chain([Endpoint::of_registry(image)]).collect();
    for endpoint in &mut all {
        let host = Target::parse(&endpoint.authority, Some(443)).map(|target| target.host);
        let is_listed = |entry: &String| match (entry.parse::<IpNet>(), &host) {
            (Ok(network), Ok(Host::Ip(address))) => network.contains(address),
            _ => entry.rsplit("://").next() == Some(&endpoint.authority),
        };
        if settings.insecure_registries.iter().flatten().any(is_listed) {
            (endpoint.skips_verification, endpoint.may_be_plain) = (true, true);
        }
        endpoint.trust_all_in(&format!("/etc/docker/certs.d/{}", endpoint.authority), files);
    }
    all
}

impl fmt::Display for Pull {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}'s pull of {}", self.runtime, self.image)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::files::tree;

    /// The URLs at which the tag is looked up, in order.
    fn asked(image: &str, files: &[(&str, &str)]) -> Vec<String> {
        let ((root, _), image) = (tree(files), image.parse().unwrap());
        let mut node = Inventory::read(root.path());
        let endpoints = pulls(&image, &mut node).into_iter().flat_map(|pull| pull.endpoints);
        assert_eq!(node.take_problems(), []);
        endpoints.filter(|it| it.resolves).map(|it| it.url("manifests", "1", &image)).collect()
    }

    const HUB: &str = "https://registry-1.docker.io/v2/library/app/manifests/1";

    #[test]
    fn hosts_toml_is_read_in_its_order_and_only_where_containerd_looks() {
        let hosts = "[host.'z.example/cache']\n[host.'http://a.example/v2/hub']\n\
            override_path = true\n[host.'b.example']\ncapabilities = ['pull']\n";
        let hosts = ("/etc/containerd/certs.d/_default/hosts.toml", hosts);
        let mirrored = [
            "https://z.example/cache/v2/library/app/manifests/1?ns=docker.io",
            "http://a.example/v2/hub/library/app/manifests/1?ns=docker.io",
            HUB,
        ];
        let config = (containerd::CONFIG, "version = 2\nimports = ['conf.d/*.toml']");
        let path =
            "plugins.'io.containerd.grpc.v1.cri'.registry.config_path = '/etc/containerd/certs.d'";

        assert_eq!(asked("app", &[hosts]), mirrored);
        assert_eq!(asked("app", &[hosts, config]), [HUB]);
        assert_eq!(
            asked("app", &[hosts, config, ("/etc/containerd/conf.d/a.toml", path)]),
            mirrored
        );
        let own =
            ("/etc/containerd/certs.d/r.example_5000_/hosts.toml", "server = 'http://s.example'");
        let served = "http://s.example/v2/app/manifests/1?ns=r.example:5000";
        assert_eq!(asked("r.example:5000/app", &[hosts, own]), [served]);
    }

    #[test]
    fn k3s_rewrites_for_its_mirrors_and_may_have_no_fallback() {
        let unit = ("/etc/systemd/system/k3s.service", "[Service]\nExecStart=/bin/k3s server\n");
        let yaml = "mirrors:\n  docker.io:\n    endpoint: [m.example]\n    \
            rewrite: {'^library/(.*)': 'hub/$1'}\n  quay.example:\nconfigs:\n";
        let yaml = ("/etc/rancher/k3s/registries.yaml", yaml);
        let only = ("/etc/rancher/k3s/config.yaml", "disable-default-registry-endpoint: true\n");
        let mirror = "https://m.example/v2/hub/app/manifests/1?ns=docker.io";

        assert_eq!(asked("app", &[unit, yaml]), [mirror, HUB]);
        assert_eq!(asked("app", &[unit, yaml, only]), [mirror]);
        assert_eq!(
            asked("a.example/b", &[unit, yaml, only]),
            ["https://a.example/v2/b/manifests/1"]
        );
    }

    #[test]
    fn docker_mirrors_only_its_hub() {
        let json = [(DAEMON_JSON, r#"{"registry-mirrors": ["https://m.example/"]}"#)];
        let mirror = "https://m.example/v2/library/app/manifests/1?ns=docker.io";

        assert_eq!(asked("app", &json), [mirror, HUB]);
        assert_eq!(asked("a.example/b", &json), ["https://a.example/v2/b/manifests/1"]);
    }
}
