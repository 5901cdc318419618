//! `firsthop health`: asks whether the daemon is ready.

use std::process::ExitCode;

use super::locate::{locate, no_answer};
use crate::admin::{client, probe};
use crate::command::{Error, Sources, block_on, print};
use crate::config::{self, Admin, Config};

/// Exit with 0 if the daemon is ready, and with 1 if it is not
///
/// It asks the admin endpoint or, with none set, connects to the listener.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  firsthop health --listen 127.0.0.1:3128")]
pub struct Health {}

impl Health {
    pub(super) fn run(self, sources: &Sources) -> Result<ExitCode, Error> {
        // Container runtimes reserve the status 2, so a bad configuration gets 1 here.
        let config = locate(sources).map_err(|why| Error::Failed(why.to_string()))?;
        block_on(async {
            let readiness = match &config.admin {
                Some(admin) => ask(admin).await,
                None => check(&config).await,
            };
            readiness.map_err(Error::Failed)
        })?;
        print("ready\n")
    }
}

async fn ask(admin: &Admin) -> Result<(), String> {
    let answer = client::get(admin, "/readyz").await.map_err(|why| no_answer(admin, &why))?;
    if answer.status().is_success() {
        return Ok(());
    }
    let body = String::from_utf8_lossy(answer.body());
    let mut why = String::from("not ready: ");
    crate::telemetry::push_escaped(&mut why, body.lines().next().unwrap_or_default());
    Err(why)
}

async fn check(config: &Config) -> Result<(), String> {
    let address = config::client_address(&config.listen)
        .ok_or("no listener has a fixed port to check; set --listen or --admin")?;
    let checked = probe::check_listener(address, probe::CHECK_TIMEOUT).await;
    checked.map_err(|why| format!("no daemon answers at {address}: {why}"))
}
