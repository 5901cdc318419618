//! `service.restart`: whether a running service has the proxy variables that its files give it,
//! and the CAs that the node has now.

use std::path::Path;

use crate::config::Config;
use crate::doctor::finding::{Check, Finding};
use crate::doctor::own_listeners::OwnListeners;
use crate::node::files::Files;
use crate::node::proxy_variables::{PREFIXES, ProxyVariables};
use crate::node::running::{self, RunningService};
use crate::node::service::{Manager, Service};
use crate::node::{known_services, kubelet, trust_store};

pub fn examine(config: &Config, firsthop: &OwnListeners) -> Vec<Finding> {
    // Under `--root` the files are not those of this host's processes.
    if config.root != Path::new("/") {
        return Vec::new();
    }
    let mut findings = Vec::new();
    for manager in Manager::ALL {
        let files = &mut Files::under(&config.root);
        let services = known_services::installed(manager, files);
        // Half of a service's variables would lead to a wrong diagnosis.
        if files.take_problems().iter().any(|problem| problem.denied) {
            continue;
        }
        for service in services {
            let name = &service.name;
            let Some(running) = running::service(manager, name) else { continue };
            // A runtime reads its roots once. The kubelet pulls nothing itself.
            let mut anchors = trust_store::anchor_files(files, "").into_iter();
            let added = anchors.find(|file| is_newer(Path::new(file), &running));
            findings.extend(added.filter(|_| name != kubelet::SERVICE).map(|file| {
                Check::ServiceRestart.warning(
                    format_args!("{name} was started before the CA in {file} was trusted"),
                    format_args!("restart {name}"),
                )
            }));
            let Some(why) = difference(&service, running, firsthop) else { continue };
            findings.push(Check::ServiceRestart.warning(
                format_args!("{name} still runs with its old variables: {why}"),
                format_args!("restart {name}"),
            ));
        }
    }
    findings
}

fn is_newer(file: &Path, running: &RunningService) -> bool {
    file.metadata().and_then(|it| it.modified()).is_ok_and(|at| at > running.started)
}

/// It names a variable but never its value, which may hold a password.
fn difference(
    service: &Service,
    running: RunningService,
    firsthop: &OwnListeners,
) -> Option<String> {
    PREFIXES.into_iter().find_map(|prefix| {
        let wanted = ProxyVariables::of_service(service, prefix);
        let mut each = wanted.proxies().chain(wanted.lists());
        let Some(environment) = &running.variables else {
            let newer = each.find(|it| is_newer(it.file, &running))?;
            return Some(format!("{} has changed since it started", newer.file.display()));
        };
        let unprefixed = environment.iter().filter_map(|(name, variable)| {
            Some((name.strip_prefix(prefix)?.to_owned(), variable.clone()))
        });
        let real = ProxyVariables::new(&service.name, unprefixed);
        if let Some(new) = each.find(|it| real.get(it.name).is_none_or(|old| old.value != it.value))
        {
            return Some(format!("its {prefix}{} is not that of {}", new.name, new.file.display()));
        }
        // Any other proxy may come from the service manager's own environment.
        let left = real.proxies().find(|it| !wanted.has(it.name) && firsthop.is_named_by(it))?;
        Some(format!("its {prefix}{} names firsthop, which its files no longer do", left.name))
    })
}
