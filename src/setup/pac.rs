//! Tries the PAC script by itself. A trial request would hide a broken script, because it falls
//! back to the configured upstream.

use super::output::{Output, usage};
use super::trial::Trial;
use crate::command::Error;
use crate::config::Config;
use crate::net::{Dialer, Resolver};
use crate::pac::{Arguments, Fault, Mode, Pac};

/// Without a trial, a script in a file is only loaded, and one at a URL is not even fetched.
pub async fn check(
    config: &Config,
    trial: Option<&Trial>,
    output: Output<'_>,
) -> Result<(), Error> {
    Pac::check_file(config).await?;
    let Some(target) = trial.map(|it| &it.destination.target) else { return Ok(()) };
    let without_copy = Config { state_dir: None, ..config.clone() };
    let dialer = Dialer::new(config, Resolver::new(config), Vec::new());
    let Some(pac) = Pac::start(&without_copy, &dialer, Mode::Command, None) else { return Ok(()) };
    let Err(fault) = pac.ask(&Arguments::tunnel(target)).await else { return Ok(()) };
    let message = format!("{}: the PAC script {fault}", pac.status().0);
    match fault {
        // These may pass, as when a VPN comes up.
        Fault::Unavailable(_) | Fault::Timeout(_) => {
            output.warn(format_args!(
                "{message}; until it answers, only a configured upstream can serve"
            ));
            Ok(())
        }
        _ => Err(usage(message)),
    }
}
