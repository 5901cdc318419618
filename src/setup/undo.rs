//! `--undo`: the node as it was, but for what the user has edited since.

use std::io;
use std::path::Path;

use super::manager::{self, Running};
use super::record::{Record, Stage};
use super::tree::Change;
use super::{Node, Setup, clients, diff, network, say, settings, usage};
use crate::cli::warn;
use crate::config::{CREDENTIAL_STORE, Flags};
use crate::daemon::Error;
use crate::node::service::Manager;

/// A failure leaves the record, so that another run goes on from there.
pub fn run(setup: &Setup, flags: &Flags, node: &Node) -> Result<(), Error> {
    let Flags {
        transparent,
        listen,
        allow,
        upstream,
        bypass,
        bypass_file,
        never_bypass,
        block,
        ..
    } = flags;
    let lists = [transparent, listen, allow, upstream, bypass, bypass_file, never_bypass, block];
    let values = [&flags.pac, &flags.upstream_ca, &flags.kubeconfig, &flags.admin];
    if lists.iter().any(|it| !it.is_empty()) || values.iter().any(|it| it.is_some()) {
        return Err(usage(
            "--undo takes back all of setup, so it cannot be used with --transparent or other settings",
        ));
    }
    let Some(record) = Record::load(&node.tree)? else {
        say("This node is not set up, so there is nothing to undo.\n");
        return Ok(());
    };
    let changes = changes(&record, node)?;
    if setup.dry_run {
        changes.iter().for_each(|(_, change)| say(&diff::unified(change)));
        return Ok(());
    }
    let restore = |wanted| {
        for (_, change) in changes.iter().filter(|(stage, _)| *stage == wanted) {
            node.tree.write(&change.path, change.to.as_ref())?;
            say(&diff::summary(change));
        }
        node.running.map_or(Ok(()), Running::reread)
    };

    restore(Stage::Clients)?;
    let mut users = node.running.map(|running| users(&record, running)).unwrap_or_default();
    if let Some(running) = node.running {
        if setup.restart {
            for name in users.drain(..) {
                match running.tell("restart", name) {
                    Ok(()) => say(&format!("restarted {name}\n")),
                    Err(why) => warn(why),
                }
            }
        }
        // A service that still has its variables must not be left with a dead port.
        if users.is_empty() {
            running.stop_firsthop()?;
        }
        network::run(if users.is_empty() { "remove" } else { "unload" })?;
    }
    restore(Stage::Firsthop)?;
    node.tree.write(&Record::path(&node.tree)?, None)?;
    node.tree.remove_directories(&record.directories);

    match node.running {
        None => say("Undone. Restart the services that were pointed at firsthop.\n"),
        Some(running) if users.is_empty() => {
            if record.was_running {
                running.tell("start", "firsthop").unwrap_or_else(warn);
            }
            say("Undone.\n");
        }
        Some(Running(manager)) => {
            let end = match (record.was_running, manager) {
                (true, _) => manager::command(manager, "restart", &["firsthop"]),
                (false, Manager::Systemd) => "systemctl stop firsthop.socket firsthop".into(),
                // Its script may be gone.
                (false, Manager::OpenRc) => "supervise-daemon firsthop --stop".into(),
            };
            say(&format!(
                "Undone. firsthop runs on for the services that still use it. To finish:\n  \
                 {}\n  {end}\n",
                manager::command(manager, "restart", &users)
            ));
        }
    }
    Ok(())
}

fn changes(record: &Record, node: &Node) -> io::Result<Vec<(Stage, Change)>> {
    let (mut changes, mut keeps_settings) = (Vec::new(), false);
    for (path, written) in &record.files {
        let from = node.tree.read(path)?;
        let change = Change { path: path.clone(), from, to: written.original.clone() };
        if change.from.as_ref().is_some_and(|now| written.is_intact(now)) {
            changes.push((written.stage, change));
        } else if !change.is_void() {
            warn(format_args!(
                "{} has been edited since setup, so it is left alone",
                path.display()
            ));
            keeps_settings |= path == Path::new(settings::PATH);
        }
    }
    changes.retain(|(_, Change { path, .. })| {
        let is_needed = keeps_settings && path.starts_with(CREDENTIAL_STORE);
        if is_needed {
            warn(format_args!("{} is left alone, as {} names it", path.display(), settings::PATH));
        }
        !is_needed
    });
    Ok(changes)
}

/// The services that were started behind firsthop and still run.
fn users(record: &Record, running: Running) -> Vec<&str> {
    let services = record.services.iter().filter(|(name, first)| {
        running.instance(name).is_some_and(|now| first.as_ref() != Some(&now))
    });
    let mut names: Vec<_> = services.map(|(name, _)| name.as_str()).collect();
    names.sort_by_key(|name| clients::rank(name));
    names
}
