//! The proxy settings that the node has now.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::clients::PROFILE;
use super::usage;
use crate::cli::warn;
use crate::config::{Config, Environment, Flags, Needs, ProxyUrl, Upstream};
use crate::daemon::Error;
use crate::net;
use crate::node::files::Files;
use crate::node::service::Service;
use crate::node::static_pod;

pub const PROXIES: [&str; 6] =
    ["HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"];
pub const LISTS: [&str; 2] = ["NO_PROXY", "no_proxy"];
pub const DOCKER_CONFIG: &str = "/etc/docker/daemon.json";

/// Somewhere that has proxy variables. It has no `Debug`, as they may hold a password.
pub struct Place {
    pub name: String,
    variables: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
struct Docker {
    proxies: Option<BTreeMap<String, String>>,
}

/// The one whose proxy counts most comes first.
pub fn places(environment: &Environment, services: &[Service], files: &mut Files) -> Vec<Place> {
    let mut places = vec![Place::new("the environment", |name| environment.get(name))];
    for service in services {
        // k3s and RKE2 give these to containerd in place of the plain ones.
        for prefix in ["", "CONTAINERD_"] {
            places.push(Place::new(&service.name, |name| {
                Some(&service.variable(&format!("{prefix}{name}"))?.value)
            }));
        }
    }
    places.push(docker(files));
    let profiles = files.list("/etc/profile.d").into_iter().filter(|name| name.ends_with(".sh"));
    let profiles = profiles.map(|name| Path::new("/etc/profile.d").join(name));
    let shared = ["/etc/environment", "/etc/sysconfig/proxy"].map(PathBuf::from);
    for path in shared.into_iter().chain(profiles).filter(|path| path != Path::new(PROFILE)) {
        let variables = assignments(&files.text(&path).unwrap_or_default());
        let name = path.display().to_string();
        places.push(Place::new(&name, |name| variables.get(name).map(String::as_str)));
    }
    places
}

/// The upstreams of the first place that names any other than firsthop, which listens as in `own`.
pub fn find_upstreams<'a>(
    places: &'a [Place],
    own: &Config,
    flags: &Flags,
    extra: &[(&str, &str)],
) -> Result<(&'a Place, Vec<Upstream>), Error> {
    let mut found = None::<(&Place, Vec<Upstream>)>;
    for place in places {
        let theirs: Vec<_> = place.proxies().filter(|(_, url)| !is_own(url, own)).collect();
        if theirs.is_empty() {
            continue;
        }
        let environment: Environment = theirs.into_iter().chain(extra.iter().copied()).collect();
        let urls = |all: &[Upstream]| all.iter().map(|it| it.url.clone()).collect::<Vec<_>>();
        match (Config::load(flags, &environment, Needs::Settings), &found) {
            (Err(why), _) => warn(format_args!("passing over the proxy of {}: {why}", place.name)),
            (Ok(config), None) => found = Some((place, config.upstreams)),
            (Ok(other), Some((first, taken))) if urls(&other.upstreams) != urls(taken) => {
                warn(format_args!(
                    "{} has another proxy than {}, whose is taken; --upstream chooses",
                    place.name, first.name
                ));
            }
            _ => {}
        }
    }
    found.ok_or_else(|| {
        usage(
            "found no proxy on this node, other than at firsthop's own address; give \
             --upstream URL, or --upstream direct",
        )
    })
}

pub fn is_own(url: &str, config: &Config) -> bool {
    let address = ProxyUrl::parse(url).ok().and_then(|(url, _)| url.known_address());
    address.is_some_and(|it| config.listen.iter().any(|own| net::reaches(it, own.address)))
}

/// What Docker's own file says, which beats Docker's variables.
pub fn docker(files: &mut Files) -> Place {
    let proxies = files.yaml::<Docker>(DOCKER_CONFIG).and_then(|it| it.proxies).unwrap_or_default();
    Place::new(DOCKER_CONFIG, |name| proxies.get(&name.replace('_', "-")).map(String::as_str))
}

/// kubeadm copies the variables of the shell that ran it into these pods.
pub fn control_plane(files: &mut Files) -> Vec<Place> {
    let place = |path: &str| {
        let containers = static_pod::containers(files, Path::new(path));
        let variables = || containers.iter().flat_map(|container| &container.env);
        Place::new(path, |name| Some(&variables().find(|it| it.name == name)?.value))
    };
    [static_pod::API_SERVER, static_pod::CONTROLLER_MANAGER, static_pod::SCHEDULER]
        .map(place)
        .into()
}

impl Place {
    fn new<'a>(name: &str, get: impl Fn(&str) -> Option<&'a str>) -> Self {
        let set = |name: &str| Some((name.into(), get(name).filter(|it| !it.is_empty())?.into()));
        let variables = PROXIES.into_iter().chain(LISTS).filter_map(set).collect();
        Self { name: name.into(), variables }
    }

    pub fn proxies(&self) -> impl Iterator<Item = (&str, &str)> {
        PROXIES.into_iter().filter_map(|name| Some((name, self.variables.get(name)?.as_str())))
    }

    pub fn lists(&self) -> impl Iterator<Item = &str> {
        LISTS.into_iter().filter_map(|name| Some(self.variables.get(name)?.as_str()))
    }
}

/// The plain assignments of a script. What only a shell could work out is left out.
fn assignments(script: &str) -> BTreeMap<String, String> {
    let mut variables = BTreeMap::<String, String>::new();
    for line in script.lines() {
        let words = shlex::split(line).unwrap_or_default();
        let words = words.iter().skip_while(|word| *word == "export");
        for (name, value) in words.map_while(|word| word.split_once('=')) {
            let expand = |text: &str| match text.contains(['$', '`']) && !line.contains("='") {
                true => variables.get(text.trim_matches(['$', '{', '}'])).cloned(),
                false => Some(text.to_owned()),
            };
            let value = value.trim_end_matches(';');
            let value = match LISTS.contains(&name) {
                true => Some(value.split(',').filter_map(expand).collect::<Vec<_>>().join(",")),
                false => expand(value),
            };
            variables.extend(value.map(|value| (name.to_owned(), value)));
        }
    }
    variables
}
