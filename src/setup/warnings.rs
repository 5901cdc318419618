//! Warnings about what setup leaves as it is, because only the user can change it.

use std::collections::BTreeSet;
use std::path::Path;

use super::upstreams::other_proxies;
use crate::config::Config;
use crate::node::files::Files;
use crate::node::go_proxy::NoProxy;
use crate::node::overruled::Overruled;
use crate::node::proxy_variables::{self, PREFIXES, ProxyVariables};
use crate::node::service::{Manager, Misread, Service};
use crate::node::{docker, known_services, static_pod};

pub fn edited(path: &Path) -> String {
    format!("{} has been edited since setup, so it is left alone", path.display())
}

/// Names the proxy variables that cannot be carried over as they were meant.
pub fn misread(service: &Service) -> impl Iterator<Item = String> {
    proxy_variables::misread(service).map(|(name, Misread { why, file })| {
        format!("{name} in {}: systemd {why}; {}", file.display(), why.remedy())
    })
}

/// Names what will go on bypassing firsthop. `services` are as they would be without setup's files.
pub fn leftovers(
    manager: Manager,
    services: &[Service],
    config: &Config,
    files: &mut Files,
) -> Vec<String> {
    let mut warnings: Vec<_> =
        services.iter().flat_map(|it| overruling_lists(it, config)).collect();
    let has_other_proxy = |variables| other_proxies(&variables, config).next().is_some();
    for manifest in static_pod::CONTROL_PLANE {
        if has_other_proxy(static_pod::proxy_variables(files, Path::new(manifest))) {
            warnings.push(format!(
                "the pod of {manifest} will not use firsthop until you change its proxy variables \
                 there"
            ));
        }
    }
    for Service { name, .. } in services {
        let Some(variables) = known_services::overrides(name, files) else { continue };
        let file = variables.owner.clone();
        if has_other_proxy(variables) {
            warnings.push(match name.as_str() {
                docker::SERVICE => {
                    format!("Docker will not use firsthop until you remove `proxies` from {file}")
                }
                _ => format!("{name} will not use firsthop until you remove the proxy from {file}"),
            });
        }
    }
    for variables in known_services::left_out(manager, files) {
        if variables.proxies().count() == other_proxies(&variables, config).count() {
            warnings.push(format!(
                "{} is left out, as setup does not know it; give it the variables of `firsthop env`",
                variables.owner
            ));
        }
    }
    warnings
}

fn overruling_lists(service: &Service, config: &Config) -> BTreeSet<String> {
    let mut warnings = BTreeSet::new();
    for prefix in PREFIXES {
        for list in ProxyVariables::of_service(service, prefix).without_setups_ranges().lists() {
            let Some(overruled) = Overruled::by(&NoProxy::parse(list.value), config) else {
                continue;
            };
            warnings.insert(format!(
                "{} bypasses firsthop for {overruled}, by an entry of {prefix}NO_PROXY in {}; \
                 remove or narrow it, and run setup again",
                service.name,
                list.file.display()
            ));
        }
    }
    warnings
}
