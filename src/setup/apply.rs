//! Carries a plan out, whole or not at all.

use std::io;
use std::path::Path;
use std::sync::Arc;

use super::draft::{self, Draft};
use super::machine::Machine;
use super::manager::{self, RunningManager};
use super::output::Output;
use super::record::Stage;
use super::request::SetupRequest;
use super::tree::Transaction;
use super::trial::Passed;
use super::{diff, firewall, install};
use crate::command::{Error, Sources};
use crate::config::Needs;
use crate::daemon;
use crate::node::known_services::starts_helm_jobs;
use crate::node::service::Manager;
use crate::sys::signal::{Signal, Signals};

/// One run, with what it has done so far and so would have to take back.
struct Progress<'a> {
    request: &'a SetupRequest,
    machine: &'a Machine,
    output: Output<'a>,
    files: Transaction<'a>,
    /// Whether firsthop was running. This is set only once it has been started or stopped.
    was_running: Option<bool>,
    restarted: Vec<String>,
}

/// Puts the node behind firsthop or, in a dry run, shows how.
pub async fn run(
    request: &SetupRequest,
    sources: &Sources,
    output: Output<'_>,
) -> Result<(), Error> {
    let machine = &Machine::open(sources, request.dry_run, output)?;
    if machine.running.is_none() && !machine.is_offline && !request.dry_run {
        return Err(Error::Failed(
            "neither systemd nor OpenRC is running; `--root /` writes the files all the same"
                .into(),
        ));
    }
    let mut draft = draft::draw(request, sources, machine, output).await?;
    if request.dry_run {
        if draft.plan.changes.is_empty() {
            output.say("Nothing to change.");
        }
        draft.plan.changes.iter().for_each(|(_, change)| output.say(diff::unified(change)));
        return Ok(());
    }

    let mut signals = Signals::listen(&[Signal::Stop, Signal::Hangup])?;
    let (files, restarted) = (Transaction::new(&machine.tree), Vec::new());
    let mut progress = Progress { request, machine, output, files, was_running: None, restarted };
    let outcome = tokio::select! {
        outcome = progress.advance(&mut draft) => outcome,
        _ = signals.next() => Err(Error::Failed("interrupted".into())),
    };
    match outcome {
        Ok(()) => conclude(machine, &draft),
        Err(_) => match progress.roll_back() {
            Ok(()) => output.say("Setup failed, and the node is as it was."),
            Err(why) => output.warn(format_args!("the rollback failed; try `setup --undo`: {why}")),
        },
    }
    outcome
}

impl Progress<'_> {
    async fn advance(&mut self, draft: &mut Draft<'_>) -> Result<(), Error> {
        let Self { request, machine, output, .. } = *self;
        // The record goes first, so that `--undo` can follow a crash.
        let record = draft.plan.record.save(&machine.tree)?;
        if !record.is_void() {
            self.files.apply(&record)?;
        }
        draft.plan.changes_of(Stage::Firsthop).try_for_each(|change| self.files.apply(change))?;

        let config = machine.stored_config(Needs::Everything)?;
        daemon::validate(&Arc::new(config.clone()))?;
        if let Some(trial) = &request.trial {
            let target = &trial.target;
            match trial.privately(config).await? {
                Passed::Connected => {
                    output.say(format_args!("A request for {target} got through firsthop."));
                }
                Passed::UpToUpstream(why) => output.warn(format_args!(
                    "the upstream took a request for {target}, but could not serve it ({why}); \
                     --probe HOST tries another"
                )),
            }
        }
        if let Some(running) = machine.running {
            self.start_firsthop(running, draft).map_err(|why| with_log(why, running))?;
            if let Some(trial) = &request.trial {
                trial.through(draft.address).await.map_err(|why| with_log(why, running))?;
            }
        }

        draft.plan.changes_of(Stage::Clients).try_for_each(|change| self.files.apply(change))?;
        let Some(running) = machine.running else { return Ok(()) };
        if draft.plan.changes_of(Stage::Clients).next().is_some() {
            running.reread()?;
        }
        for name in outdated(draft, running).into_iter().filter(|_| request.restart) {
            self.restarted.push(name.into());
            running.tell("restart", name)?;
            output.say(format_args!("restarted {name}"));
        }
        Ok(())
    }

    fn start_firsthop(&mut self, running: RunningManager, draft: &Draft<'_>) -> io::Result<()> {
        let was_running = running.instance("firsthop").is_some();
        let mut changes = draft.plan.changes_of(Stage::Firsthop).peekable();
        if changes.peek().is_some() || !was_running {
            self.was_running = Some(was_running);
            running.reread()?;
            // While systemd keeps the socket, clients wait there for the new daemon.
            let keeps_socket = running.0 == Manager::Systemd
                && changes.all(|change| change.path != Path::new(install::SOCKET_DROP_IN));
            if !keeps_socket {
                running.stop_firsthop()?;
            }
            running.tell(if keeps_socket { "restart" } else { "start" }, "firsthop")?;
        }
        firewall::run_script("check")
    }

    fn roll_back(self) -> io::Result<()> {
        let warn = |why| self.output.warn(why);
        let Some(running) = self.machine.running else { return self.files.roll_back() };
        if self.was_running.is_some() {
            let stopped = running.stop_firsthop();
            stopped.and_then(|()| firewall::run_script("remove")).unwrap_or_else(warn);
        }
        self.files.roll_back()?;
        running.reread()?;
        if self.was_running == Some(true) {
            running.tell("start", "firsthop")?;
        }
        self.restarted.iter().for_each(|name| running.tell("restart", name).unwrap_or_else(warn));
        Ok(())
    }
}

fn with_log(why: impl std::fmt::Display, RunningManager(manager): RunningManager) -> Error {
    let log = match manager {
        Manager::Systemd => "journalctl -u firsthop",
        Manager::OpenRc => "/var/log/firsthop.log",
    };
    Error::Failed(format!("{why}\nThe service's log may say more: {log}"))
}

/// The services that run with variables which have changed since.
fn outdated<'a>(draft: &'a Draft<'_>, running: RunningManager) -> Vec<&'a str> {
    let is_outdated = |name: &&str| {
        let then = draft.plan.record.outdated.get(*name);
        then.is_some() && then == running.instance(name).as_ref()
    };
    draft.services.iter().map(String::as_str).filter(is_outdated).collect()
}

/// Says what has changed, and what is left for the user to do.
fn conclude(machine: &Machine, draft: &Draft<'_>) {
    let Draft { plan, address, services } = draft;
    let output = plan.output;
    plan.changes.iter().for_each(|(_, change)| output.say(diff::summary(change)));
    let start = if plan.changes.is_empty() { "Nothing to change: this" } else { "This" };
    output.say(format_args!("{start} node is behind firsthop at http://{address}."));
    let waiting = match machine.running {
        Some(running) => outdated(draft, running),
        None if plan.changes.is_empty() => Vec::new(),
        None => ["firsthop"].into_iter().chain(services.iter().map(String::as_str)).collect(),
    };
    if !waiting.is_empty() {
        let command = manager::command(machine.manager, "restart", &waiting);
        let names = waiting.join(", ");
        output.say(format_args!("These need a restart: {names}. To restart them:\n  {command}"));
    }
    let has_helm = services.iter().any(|name| starts_helm_jobs(name));
    if !plan.record.choices.pods && (has_helm || services.is_empty()) {
        output.say(
            "Helm jobs of k3s and RKE2 cannot reach that address: charts from outside need --pods.",
        );
    }
}
