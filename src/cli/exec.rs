use std::ffi::OsString;
use std::io::{self, Write as _};
use std::os::unix::process::ExitStatusExt as _;
use std::process::{Command, ExitCode, ExitStatus};
use std::task::Poll;

use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};
use tokio::signal::unix::{self, SignalKind};

use crate::command::{Error, Sources, block_on};
use crate::config::{self, Config, Needs};
use crate::daemon::Daemon;
use crate::{sys, telemetry};

const PASSED_ON: [Signal; 6] =
    [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM, Signal::USR1, Signal::USR2];

/// Run one command behind a private instance on a free port
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  firsthop exec --upstream http://proxy.corp.example:3128 -- kubectl get nodes"
)]
pub struct Exec {
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

impl Exec {
    pub(super) fn run(
        self,
        Sources { flags, mut environment }: Sources,
    ) -> Result<ExitCode, Error> {
        // Standard error is the command's.
        environment.set_default("FIRSTHOP_LOG_LEVEL", "warn");
        let config = Config::load(&flags, &environment, Needs::Everything)?;
        telemetry::log::configure(config.log);
        config.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));

        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]);
        // Any of these may hold the corporate password.
        let others = ["ALL_PROXY", "all_proxy", "FTP_PROXY", "ftp_proxy", "CREDENTIALS_DIRECTORY"];
        environment.own_names().chain(others).for_each(|name| _ = command.env_remove(name));

        block_on(async {
            let listen =
                |signal: Signal| Ok((signal, unix::signal(SignalKind::from_raw(signal.as_raw()))?));
            let is_heard = |signal: &Signal| *signal != Signal::HUP || !ignores_hangup();
            let signals = PASSED_ON.into_iter().filter(is_heard).chain([Signal::CHILD]);
            let signals = signals.map(listen).collect::<io::Result<_>>()?;
            let descriptors = sys::process::descriptor_limit();
            let daemon = Daemon::private(config)?;
            command.envs(config::client_variables(&format!("http://{}", daemon.addresses()[0])));
            sys::process::limit_descriptors(&mut command, descriptors);
            let status = match command.spawn() {
                Ok(child) => attend(Pid::from_child(&child), signals).await?,
                Err(why) => {
                    _ = writeln!(
                        io::stderr(),
                        "error: cannot run {}: {why}",
                        self.command[0].display()
                    );
                    return Ok(if why.kind() == io::ErrorKind::NotFound { 127 } else { 126 }.into());
                }
            };
            daemon.finish().await;
            let code = status.code().or(status.signal().map(|signal| 128 + signal));
            Ok(code.and_then(|code| u8::try_from(code).ok()).unwrap_or(1).into())
        })
    }
}

/// True under `nohup`. Listening for the signal would take that protection from the command.
fn ignores_hangup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    mask.is_some_and(|mask| mask & (1 << (Signal::HUP.as_raw() - 1)) != 0)
}

/// Waits for `child`, passing signals on to it.
async fn attend(child: Pid, mut signals: Vec<(Signal, unix::Signal)>) -> io::Result<ExitStatus> {
    loop {
        // A container's first process is handed every orphan too.
        while let Some((ended, status)) = wait(WaitOptions::NOHANG)? {
            if ended == child {
                return Ok(ExitStatus::from_raw(status.as_raw()));
            }
        }
        let next = std::future::poll_fn(|cx| {
            let mut all = signals.iter_mut();
            let caught =
                all.find_map(|(signal, stream)| stream.poll_recv(cx).is_ready().then_some(*signal));
            caught.map_or(Poll::Pending, Poll::Ready)
        });
        let signal = next.await;
        // A terminal sends these to the command too, and a second one often means "exit now".
        let has_it =
            [Signal::INT, Signal::QUIT].contains(&signal) && sys::process::is_in_foreground();
        if signal != Signal::CHILD && !has_it {
            _ = kill_process(child, signal);
        }
    }
}
