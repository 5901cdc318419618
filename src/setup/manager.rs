//! The running service manager.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::MetadataExt as _;
use std::path::Path;
use std::process::{Command, Stdio};

use super::tree::Tree;
use crate::node::service::Manager;

/// Running services by name, each with a token that changes when it is started again.
pub type Instances = BTreeMap<String, String>;

#[derive(Clone, Copy)]
pub struct Running(pub Manager);

/// The manager that the node's files are for.
pub fn installed(tree: &Tree) -> Manager {
    let files = &mut tree.files();
    let has_systemd = ["/usr/lib", "/lib"].map(|lib| format!("{lib}/systemd/systemd"));
    let has_openrc = ["/sbin/openrc-run", "/usr/sbin/openrc-run"].iter().any(|it| files.exists(it))
        || !Manager::OpenRc.services(files, |_| true).is_empty();
    match has_openrc && !has_systemd.iter().any(|path| files.exists(path)) {
        true => Manager::OpenRc,
        false => Manager::Systemd,
    }
}

impl Running {
    pub fn find() -> Option<Self> {
        let signs =
            [("/run/systemd/system", Manager::Systemd), ("/run/openrc/softlevel", Manager::OpenRc)];
        signs.into_iter().find(|(sign, _)| Path::new(sign).exists()).map(|(_, it)| Self(it))
    }

    pub fn instance(self, name: &str) -> Option<String> {
        match self.0 {
            Manager::Systemd => {
                let unit = format!("{name}.service");
                let shown = run(&["systemctl", "show", "-p", "ActiveState,InvocationID", &unit]);
                let shown = shown.ok()?;
                let value = |key| shown.lines().find_map(|line| line.strip_prefix(key));
                let is_up = ["active", "activating", "reloading"].contains(&value("ActiveState=")?);
                value("InvocationID=").filter(|_| is_up).map(str::to_owned)
            }
            Manager::OpenRc => {
                let link = Path::new("/run/openrc/started").join(name).symlink_metadata().ok()?;
                Some(format!("{}.{:09}", link.mtime(), link.mtime_nsec()))
            }
        }
    }

    /// Makes it read its files again.
    pub fn reread(self) -> io::Result<()> {
        match self.0 {
            Manager::Systemd => run(&["systemctl", "daemon-reload"]).map(drop),
            // Its cache misses a change made in the second in which it was written.
            Manager::OpenRc => run(&["rc-update", "--update"]).map(drop),
        }
    }

    /// Runs `start`, `stop` or `restart`.
    pub fn tell(self, verb: &str, name: &str) -> io::Result<()> {
        match self.0 {
            Manager::Systemd => run(&["systemctl", verb, &format!("{name}.service")]),
            Manager::OpenRc => run(&["rc-service", name, verb]),
        }
        .map(drop)
    }

    /// Stops firsthop and whatever would start it again or hold its port.
    pub fn stop_firsthop(self) -> io::Result<()> {
        match self.0 {
            Manager::Systemd => {
                // A pattern matches only what is loaded, so a missing unit is no error.
                let units = ["firsthop.s[o]cket", "firsthop.s[e]rvice", "firsthop-d[i]scover.*"];
                run(&[&["systemctl", "stop"], &units[..]].concat()).map(drop)
            }
            Manager::OpenRc => ["firsthop", "firsthop-discover"]
                .into_iter()
                .filter(|name| self.instance(name).is_some())
                .try_for_each(|name| self.tell("stop", name)),
        }
    }
}

/// The command with which a person does `verb` to these services.
pub fn command(manager: Manager, verb: &str, names: &[&str]) -> String {
    match manager {
        Manager::Systemd => format!("systemctl {verb} {}", names.join(" ")),
        Manager::OpenRc => {
            let each = names.iter().map(|name| format!("rc-service {name} {verb}"));
            each.collect::<Vec<_>>().join("; ")
        }
    }
}

/// Runs a command that has to succeed, and gives what it printed.
pub fn run(words: &[&str]) -> io::Result<String> {
    let mut command = Command::new(words[0]);
    // Ours may hold the corporate password, which a service must not inherit.
    command.args(&words[1..]).env_clear().stdin(Stdio::null());
    command.env("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin");
    let failed = |why: &str| io::Error::other(format!("`{}` failed: {why}", words.join(" ")));
    let output = command.output().map_err(|why| failed(&why.to_string()))?;
    match String::from_utf8_lossy(&output.stderr).trim() {
        _ if output.status.success() => Ok(String::from_utf8_lossy(&output.stdout).into()),
        "" => Err(failed(&output.status.to_string())),
        said => Err(failed(said)),
    }
}
