//! Carries a plan out, whole or not at all.

use std::io;
use std::path::Path;
use std::sync::Arc;

use tokio::signal::unix::{SignalKind, signal};

use super::draft::Draft;
use super::manager::{self, Running};
use super::record::Stage;
use super::tree::Transaction;
use super::trial::{Passed, Trial};
use super::{Node, Setup, clients, diff, network, say, units};
use crate::cli::warn;
use crate::config::{Config, Environment, Flags, Needs};
use crate::daemon::{self, Error};
use crate::node::service::Manager;

/// What has been done so far, and so has to be taken back.
struct Progress<'a> {
    files: Transaction<'a>,
    /// Set once firsthop has been told anything: whether it was running until then.
    was_running: Option<bool>,
    restarted: Vec<String>,
}

pub async fn run(setup: &Setup, node: &Node, mut draft: Draft<'_>) -> Result<(), Error> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    let files = Transaction::new(&node.tree);
    let mut progress = Progress { files, was_running: None, restarted: Vec::new() };
    let interrupted = || Err(Error::Failed("interrupted".into()));
    let outcome = tokio::select! {
        outcome = progress.advance(setup, node, &mut draft) => outcome,
        _ = interrupt.recv() => interrupted(),
        _ = terminate.recv() => interrupted(),
        _ = hangup.recv() => interrupted(),
    };
    match outcome {
        Ok(()) => conclude(node, &draft),
        Err(_) => match progress.roll_back(node) {
            Ok(()) => say("Setup failed, and the node is as it was.\n"),
            Err(why) => warn(format_args!("the rollback failed; try `setup --undo`: {why}")),
        },
    }
    outcome
}

impl Progress<'_> {
    async fn advance(
        &mut self,
        setup: &Setup,
        node: &Node,
        draft: &mut Draft<'_>,
    ) -> Result<(), Error> {
        // The record goes first, so that `--undo` can follow a crash.
        let record = draft.plan.record.save(&node.tree)?;
        if !record.is_void() {
            self.files.apply(&record)?;
        }
        draft.plan.of(Stage::Firsthop).try_for_each(|change| self.files.apply(change))?;

        let (config, trial) = (as_the_service_reads_it(node)?, setup.trial());
        if let Some(trial) = &trial {
            report(trial, trial.privately(config).await?);
        }
        if let Some(running) = node.running {
            self.start_firsthop(running, draft).map_err(|why| with_log(why, running))?;
            if let Some(trial) = &trial {
                trial.through(draft.address).await.map_err(|why| with_log(why, running))?;
            }
        }

        draft.plan.of(Stage::Clients).try_for_each(|change| self.files.apply(change))?;
        let Some(running) = node.running else { return Ok(()) };
        if draft.plan.of(Stage::Clients).next().is_some() {
            running.reread()?;
        }
        for name in outdated(draft, running).into_iter().filter(|_| setup.restart) {
            self.restarted.push(name.into());
            running.tell("restart", name)?;
            say(&format!("restarted {name}\n"));
        }
        Ok(())
    }

    fn start_firsthop(&mut self, running: Running, draft: &Draft<'_>) -> io::Result<()> {
        let was_running = running.instance("firsthop").is_some();
        let mut changes = draft.plan.of(Stage::Firsthop).peekable();
        if changes.peek().is_some() || !was_running {
            self.was_running = Some(was_running);
            running.reread()?;
            // While systemd keeps the socket, clients wait there for the new daemon.
            let keeps_socket = running.0 == Manager::Systemd
                && changes.all(|change| change.path != Path::new(units::SOCKET_DROP_IN));
            if !keeps_socket {
                running.stop_firsthop()?;
            }
            running.tell(if keeps_socket { "restart" } else { "start" }, "firsthop")?;
        }
        network::run("check")
    }

    fn roll_back(self, node: &Node) -> io::Result<()> {
        let Some(running) = node.running else { return self.files.roll_back() };
        if self.was_running.is_some() {
            running.stop_firsthop().and_then(|()| network::run("remove")).unwrap_or_else(warn);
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

/// The configuration from the node's files alone.
fn as_the_service_reads_it(node: &Node) -> Result<Config, Error> {
    let flags = Flags { root: Some(node.root.clone()), ..Flags::default() };
    let config = Config::load(&flags, &Environment::default(), Needs::Everything)?;
    daemon::validate(&Arc::new(config.clone()))?;
    Ok(config)
}

fn report(Trial { target, .. }: &Trial, passed: Passed) {
    match passed {
        Passed::Connected => say(&format!("A request for {target} got through firsthop.\n")),
        Passed::UpToUpstream(why) => warn(format_args!(
            "the upstream took a request for {target}, but could not serve it ({why}); \
             --probe HOST tries another"
        )),
    }
}

fn with_log(why: impl std::fmt::Display, Running(manager): Running) -> Error {
    let log = match manager {
        Manager::Systemd => "journalctl -u firsthop",
        Manager::OpenRc => "/var/log/firsthop.log",
    };
    Error::Failed(format!("{why}\nThe service's log may say more: {log}"))
}

/// The services that run with variables which have changed since.
fn outdated<'a>(draft: &'a Draft<'_>, running: Running) -> Vec<&'a str> {
    let is_outdated = |name: &&str| {
        let then = draft.plan.record.outdated.get(*name);
        then.is_some() && then == running.instance(name).as_ref()
    };
    draft.services.iter().map(String::as_str).filter(is_outdated).collect()
}

fn conclude(node: &Node, draft: &Draft<'_>) {
    let Draft { plan, address, services } = draft;
    plan.changes.iter().for_each(|(_, change)| say(&diff::summary(change)));
    say(&match plan.changes.is_empty() {
        true => format!("Nothing to change: this node is behind firsthop at http://{address}.\n"),
        false => format!("This node is behind firsthop at http://{address}.\n"),
    });
    let waiting = match node.running {
        Some(running) => outdated(draft, running),
        None if plan.changes.is_empty() => Vec::new(),
        None => ["firsthop"].into_iter().chain(services.iter().map(String::as_str)).collect(),
    };
    if !waiting.is_empty() {
        let command = manager::command(node.manager, "restart", &waiting);
        say(&format!(
            "These need a restart: {}. To restart them:\n  {command}\n",
            waiting.join(", ")
        ));
    }
    let has_helm = services.iter().any(|name| clients::reaches_pods(name));
    if !plan.record.choices.pods && (has_helm || services.is_empty()) {
        say(
            "Helm jobs of k3s and RKE2 cannot reach that address: charts from outside need --pods.\n",
        );
    }
}
