//! `--undo`: the node as it was, but for what the user has edited since.

use std::path::Path;
use std::{fs, io};

use super::machine::Machine;
use super::manager::{self, RunningManager};
use super::output::Output;
use super::record::{SetupRecord, Stage};
use super::request::UndoRequest;
use super::tree::{Change, Tree, failed};
use super::{diff, firewall, settings, warnings};
use crate::command::{Error, Sources};
use crate::config::CREDENTIAL_STORE;
use crate::node::known_services;
use crate::node::paths::{PROFILE, SERVICE_VARIABLES};
use crate::node::service::Manager;

/// A failure leaves the record in place, so that another run goes on from there.
pub fn undo(request: &UndoRequest, sources: &Sources, output: Output<'_>) -> Result<(), Error> {
    let machine = Machine::open(sources, request.dry_run, output)?;
    let Some(record) = SetupRecord::load(&machine.tree)? else {
        output.say("This node is not set up, so there is nothing to undo.");
        return Ok(());
    };
    let changes = changes(request, &record, &machine.tree, output)?;
    if request.dry_run {
        changes.iter().for_each(|(_, change)| output.say(diff::unified(change)));
        return Ok(());
    }
    let restore = |wanted| {
        for (_, change) in changes.iter().filter(|(stage, _)| *stage == wanted) {
            machine.tree.write(&change.path, change.to.as_ref())?;
            output.say(diff::summary(change));
        }
        machine.running.map_or(Ok(()), RunningManager::reread)
    };

    restore(Stage::Clients)?;
    let mut users = machine.running.map(|running| users(&record, running)).unwrap_or_default();
    if let Some(running) = machine.running {
        if request.restart {
            for name in users.drain(..) {
                match running.tell("restart", name) {
                    Ok(()) => output.say(format_args!("restarted {name}")),
                    Err(why) => output.warn(why),
                }
            }
        }
        // A service that still has its variables must not be left with a dead port.
        if users.is_empty() {
            running.stop_firsthop()?;
        }
        firewall::run_script(if users.is_empty() { "remove" } else { "unload" })?;
    }
    restore(Stage::Firsthop)?;
    machine.tree.write(&SetupRecord::path(&machine.tree)?, None)?;
    machine.tree.remove_directories(&record.directories);

    match machine.running {
        None => output.say("Undone. Restart the services that were pointed at firsthop."),
        Some(running) if users.is_empty() => {
            if record.was_running {
                running.tell("start", "firsthop").unwrap_or_else(|why| output.warn(why));
            }
            output.say("Undone.");
        }
        Some(RunningManager(manager)) => {
            let end = match (record.was_running, manager) {
                (true, _) => manager::command(manager, "restart", &["firsthop"]),
                (false, Manager::Systemd) => "systemctl stop firsthop.socket firsthop".into(),
                // `rc-service` would need the init script, which may be gone.
                (false, Manager::OpenRc) => "supervise-daemon firsthop --stop".into(),
            };
            output.say(format_args!(
                "Undone. firsthop runs on for the services that still use it. To finish:\n  \
                 {}\n  {end}",
                manager::command(manager, "restart", &users)
            ));
        }
    }
    Ok(())
}

/// The changes that restore every file which is still as setup wrote it.
fn changes(
    request: &UndoRequest,
    record: &SetupRecord,
    tree: &Tree,
    output: Output<'_>,
) -> io::Result<Vec<(Stage, Change)>> {
    let (mut changes, mut keeps_settings) = (Vec::new(), false);
    for (path, written) in &record.files {
        let change = written.restoration(tree, path)?;
        let has_variables = path.starts_with(SERVICE_VARIABLES) || path == Path::new(PROFILE);
        match &change.from {
            Some(now) if written.is_intact(now) => changes.push((written.stage, change)),
            _ if change.is_void() => {}
            Some(_) if has_variables && request.move_edited => {
                let (real, path) = (tree.real(path), path.display());
                fs::rename(&real, real.with_added_extension("saved"))
                    .map_err(failed("move", &real))?;
                output.warn(format_args!("{path} was edited, and is now {path}.saved"));
            }
            _ => {
                output.warn(warnings::edited(path));
                keeps_settings |= path == Path::new(settings::PATH);
            }
        }
    }
    let is_needed = |it: &Change| keeps_settings && it.path.starts_with(CREDENTIAL_STORE);
    for (_, Change { path, .. }) in changes.extract_if(.., |(_, change)| is_needed(change)) {
        output.warn(format!("{} is left alone, as {} names it", path.display(), settings::PATH));
    }
    Ok(changes)
}

/// The services that were started behind firsthop and still run.
fn users(record: &SetupRecord, running: RunningManager) -> Vec<&str> {
    let services = record.services.iter().filter(|(name, first)| {
        running.instance(name).is_some_and(|now| first.as_ref() != Some(&now))
    });
    let mut names: Vec<_> = services.map(|(name, _)| name.as_str()).collect();
    names.sort_by_key(|name| known_services::restart_order(name));
    names
}
