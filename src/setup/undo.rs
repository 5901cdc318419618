//! `--undo`: the node as it was, but for what the user has edited since.

use std::path::Path;
use std::{fs, io};

use super::machine::Machine;
use super::manager::{self, RunningManager};
use super::output::Output;
use super::record::{Record, Stage};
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
    let Some(record) = Record::load(&machine.tree)? else {
        output.say("This node is not set up, so there is nothing to undo.");
        return Ok(());
    };
    if request.move_edited && !request.dry_run {
        move_edited(&record, &machine.tree, output)?;
    }
    let changes = changes(&record, &machine.tree, output)?;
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
    machine.tree.write(&Record::path(&machine.tree)?, None)?;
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

/// Renames the edited files of variables, which would otherwise go on naming firsthop's port.
fn move_edited(record: &Record, tree: &Tree, output: Output<'_>) -> io::Result<()> {
    for (path, written) in &record.files {
        let has_variables = path.starts_with(SERVICE_VARIABLES) || path == Path::new(PROFILE);
        let change =
            Change { path: path.clone(), from: tree.read(path)?, to: written.original.clone() };
        let is_edited = change.from.as_ref().is_some_and(|now| !written.is_intact(now));
        if has_variables && is_edited && !change.is_void() {
            let saved = path.with_added_extension("saved");
            fs::rename(tree.real(path), tree.real(&saved)).map_err(failed("move", path))?;
            output.warn(format_args!(
                "{} was edited, and is now {}",
                path.display(),
                saved.display()
            ));
        }
    }
    Ok(())
}

/// The changes that restore every file which is still as setup wrote it.
fn changes(record: &Record, tree: &Tree, output: Output<'_>) -> io::Result<Vec<(Stage, Change)>> {
    let (mut changes, mut keeps_settings) = (Vec::new(), false);
    for (path, written) in &record.files {
        let from = tree.read(path)?;
        let change = Change { path: path.clone(), from, to: written.original.clone() };
        if change.from.as_ref().is_some_and(|now| written.is_intact(now)) {
            changes.push((written.stage, change));
        } else if !change.is_void() {
            output.warn(warnings::edited(path));
            keeps_settings |= path == Path::new(settings::PATH);
        }
    }
    changes.retain(|(_, Change { path, .. })| {
        let is_needed = keeps_settings && path.starts_with(CREDENTIAL_STORE);
        if is_needed {
            output.warn(format_args!(
                "{} is left alone, as {} names it",
                path.display(),
                settings::PATH
            ));
        }
        !is_needed
    });
    Ok(changes)
}

/// The services that were started behind firsthop and still run.
fn users(record: &Record, running: RunningManager) -> Vec<&str> {
    let services = record.services.iter().filter(|(name, first)| {
        running.instance(name).is_some_and(|now| first.as_ref() != Some(&now))
    });
    let mut names: Vec<_> = services.map(|(name, _)| name.as_str()).collect();
    names.sort_by_key(|name| known_services::restart_order(name));
    names
}
