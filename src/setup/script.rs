//! Tries the PAC script by itself: a trial request would fall back to the upstream, and pass.

use super::trial::Trial;
use super::usage;
use crate::cli::warn;
use crate::config::Config;
use crate::daemon::Error;
use crate::net::{Dialer, Resolver};
use crate::pac::{Fault, Pac, Question, Role};

/// Without a trial, a file is only loaded and a URL is not fetched.
pub async fn check(config: &Config, trial: Option<Trial>) -> Result<(), Error> {
    Pac::check_file(config).await?;
    let Some(Trial { target, .. }) = trial else { return Ok(()) };
    let without_copy = Config { state_dir: None, ..config.clone() };
    let dialer = Dialer::new(config, Resolver::new(config), Vec::new());
    let Some(pac) = Pac::start(&without_copy, &dialer, Role::Command, None) else { return Ok(()) };
    let Err(fault) = pac.ask(&Question::tunnel(&target)).await else { return Ok(()) };
    let message = format!("{}: the PAC script {fault}", pac.status().0);
    match fault {
        // These may pass, as when a VPN comes up.
        Fault::Unavailable(_) | Fault::Timeout(_) => {
            warn(format_args!("{message}; until it answers, only a configured upstream can serve"));
            Ok(())
        }
        _ => Err(usage(message)),
    }
}
