//! The proxy variables that the node's processes run with, whatever its files say by now.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::service::Manager;
use super::tool;
use super::variables::{Variable, Variables, assignment};

/// A service that is running. It has no `Debug`, as a variable may hold a password.
pub struct RunningService {
    pub started: SystemTime,
    /// Only root may read them, and k3s writes its process title over them.
    pub variables: Option<Variables>,
}

pub struct PodProcess {
    pub name: String,
    pub variables: Variables,
    /// Whether its loopback is this host's.
    pub has_host_network: bool,
}

pub fn service(manager: Manager, name: &str) -> Option<RunningService> {
    let link = match manager {
        Manager::Systemd => format!("/run/systemd/units/invocation:{name}.service"),
        Manager::OpenRc => format!("/run/openrc/started/{name}"),
    };
    let started = fs::symlink_metadata(link).ok()?.modified().ok()?;
    let id = match manager {
        Manager::Systemd => tool::run(&[
            "systemctl",
            "show",
            "--value",
            "-p",
            "MainPID",
            &format!("{name}.service"),
        ]),
        Manager::OpenRc => fs::read_to_string(format!("/run/openrc/options/{name}/child_pid")),
    };
    let variables = id.ok().and_then(|id| variables(&Path::new("/proc").join(id.trim())));
    Some(RunningService { started, variables })
}

/// The processes of pods, which the kubelet marks by telling them where the API server is.
pub fn pods() -> impl Iterator<Item = PodProcess> {
    let network = |process: &Path| process.join("ns/net").read_link().ok();
    let ours = network(Path::new("/proc/self"));
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(move |entry| {
        entry.file_name().to_str()?.parse::<u32>().ok().filter(|&id| id != std::process::id())?;
        let process: PathBuf = entry.path();
        let variables =
            variables(&process).filter(|it| it.contains_key("KUBERNETES_SERVICE_HOST"))?;
        let name = fs::read_to_string(process.join("comm")).ok()?.trim().escape_debug().to_string();
        Some(PodProcess { name, variables, has_host_network: network(&process) == ours })
    })
}

/// Whoever starts a service or a pod sets `PATH`, so a block without it has been written over.
fn variables(process: &Path) -> Option<Variables> {
    let file = process.join("environ");
    let block = fs::read(&file).ok()?;
    let block = String::from_utf8_lossy(&block);
    let pairs = block.split('\0').filter_map(assignment);
    let variables: Variables =
        pairs.map(|(name, value)| (name.to_owned(), Variable::new(value, &file))).collect();
    variables.contains_key("PATH").then_some(variables)
}
