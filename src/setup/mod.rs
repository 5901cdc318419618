//! Puts a node behind firsthop.
//!
//! [`draft`] turns what is asked for and what is [`present`] into a [`plan`] of file changes, which
//! is plain data. [`diff`] shows it; [`apply`] carries it out and keeps a [`record`] for [`undo`].

mod apply;
pub mod clients;
mod diff;
mod draft;
mod manager;
pub mod network;
mod plan;
mod present;
pub mod record;
mod script;
mod settings;
pub mod tree;
mod trial;
mod undo;
mod units;

use std::fs::{File, TryLockError};
use std::os::unix::fs::OpenOptionsExt as _;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Args as _;

use self::manager::Running;
use self::tree::Tree;
use self::trial::Trial;
use crate::cli::{Sources, block_on, print, warn};
use crate::config::{self, Environment};
use crate::daemon::Error;
use crate::node::service::Manager;
use crate::target::{Target, UrlParts};

/// Only root may open it, so no other user can hold setup up.
const LOCK: &str = "/run/firsthop-setup.lock";

/// Put this node's k3s, RKE2, containerd, Docker and kubelet behind firsthop
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  \
    sudo firsthop setup --upstream http://proxy.corp.example:3128\n  \
    sudo firsthop setup --transparent --dry-run\n  \
    sudo firsthop setup --undo --restart")]
pub struct Setup {
    /// Show what would change, as a diff, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Restore every file, except those that have been edited since
    #[arg(long, conflicts_with_all = ["pods", "shells", "probe", "password_file"])]
    #[arg(conflicts_with_all = ["transparent_ports", "transparent_interfaces"])]
    undo: bool,
    /// Restart the running services whose proxy variables have changed
    #[arg(long)]
    restart: bool,
    /// Give k3s and RKE2 an address that works in pods too; any pod may then use the upstream
    #[arg(long)]
    pods: bool,
    /// Point login shells at firsthop too
    #[arg(long)]
    shells: bool,
    /// Read the upstream's password from FILE, which may be /dev/stdin
    #[arg(long, value_name = "FILE")]
    password_file: Option<String>,
    /// What a request has to reach before any service is touched [default: example.com:443]
    #[arg(long, value_name = "TARGET", value_parser = target)]
    probe: Option<Target>,
    /// Try no request, as when building an image
    #[arg(long, conflicts_with = "probe")]
    no_probe: bool,
    /// The ports that --transparent redirects [default: 80,443]
    #[arg(long, value_name = "PORTS", value_delimiter = ',')]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    transparent_ports: Vec<u16>,
    /// The interfaces whose containers --transparent serves [default: docker*,br-*,cni* and such]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    #[arg(value_parser = network::interface_pattern)]
    transparent_interfaces: Vec<String>,
}

/// The node that is worked on.
struct Node {
    root: PathBuf,
    tree: Tree,
    manager: Manager,
    /// `None` under `--root`.
    running: Option<Running>,
}

impl Setup {
    pub fn run(self, sources: &Sources) -> Result<ExitCode, Error> {
        refuse_variables(&sources.environment)?;
        let node = self.node(sources)?;
        let _lock = (!self.dry_run).then(|| node.lock()).transpose()?;
        if self.undo {
            return undo::run(&self, &sources.flags, &node).map(|()| ExitCode::SUCCESS);
        }
        block_on(async {
            let draft = draft::draw(&self, sources, &node).await?;
            if !self.dry_run {
                apply::run(&self, &node, draft).await?;
            } else if draft.plan.changes.is_empty() {
                say("Nothing to change.\n");
            } else {
                draft.plan.changes.iter().for_each(|(_, change)| say(&diff::unified(change)));
            }
            Ok(ExitCode::SUCCESS)
        })
    }

    fn node(&self, Sources { flags, environment }: &Sources) -> Result<Node, Error> {
        let given = flags.root.clone().or_else(|| environment.get("FIRSTHOP_ROOT").map(Into::into));
        if given.is_none() && !rustix::process::geteuid().is_root() {
            if !self.dry_run {
                return Err(Error::Failed("setup needs root; run it with sudo".into()));
            }
            warn("without root, setup sees only some of the node's files, and can change none");
        }
        let running = Running::find().filter(|_| given.is_none());
        if given.is_none() && running.is_none() && !(self.undo || self.dry_run) {
            return Err(Error::Failed(
                "neither systemd nor OpenRC is running; `--root /` writes the files all the same"
                    .into(),
            ));
        }
        let root = given.unwrap_or_else(|| "/".into());
        if !root.is_dir() {
            return Err(usage(format_args!("--root: {} is not a directory", root.display())));
        }
        let tree = Tree::under(&root)?;
        let manager = running.map_or_else(|| manager::installed(&tree), |running| running.0);
        Ok(Node { root, tree, manager, running })
    }

    fn trial(&self) -> Option<Trial> {
        let target = self.probe.clone().or_else(|| target(trial::DEFAULT_TARGET).ok());
        target
            .filter(|_| !self.no_probe)
            .map(|it| Trial { target: it, is_chosen: self.probe.is_some() })
    }
}

impl Node {
    /// Of two runs at once, each would overwrite the other's record. Under `--root` the directory
    /// itself is locked, which leaves nothing in it.
    fn lock(&self) -> Result<File, Error> {
        let file = match self.running {
            Some(_) => {
                let file = File::options().append(true).create(true).mode(0o600).open(LOCK);
                file.map_err(tree::failed("open", Path::new(LOCK)))?
            }
            None => File::open(&self.root).map_err(tree::failed("open", &self.root))?,
        };
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => Err(Error::Failed(
                "another `firsthop setup` is at work on this node; try again when it has ended"
                    .into(),
            )),
            // Some file systems have no locks.
            Ok(()) | Err(TryLockError::Error(_)) => Ok(file),
        }
    }
}

/// Only settings have variables. Passing over `FIRSTHOP_DRY_RUN` would change the node.
fn refuse_variables(environment: &Environment) -> Result<(), Error> {
    let command = Setup::augment_args(clap::Command::new("setup"));
    for flag in command.get_arguments().filter_map(clap::Arg::get_long) {
        let name = format!("FIRSTHOP_{}", flag.replace('-', "_").to_uppercase());
        if environment.get(&name).is_some() {
            return Err(usage(format_args!(
                "setup does not read {name}; unset it, and give --{flag} if you mean that"
            )));
        }
    }
    Ok(())
}

fn target(text: &str) -> Result<Target, String> {
    let url = UrlParts::of(text);
    let port = if url.scheme == Some("http") { 80 } else { 443 };
    Target::parse(url.authority, Some(port)).map_err(|why| why.to_string())
}

/// A terminal that has gone away must not stop the work halfway.
fn say(text: &str) {
    _ = print(text);
}

fn usage(message: impl std::fmt::Display) -> Error {
    config::Error::new(message).into()
}
