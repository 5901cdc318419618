mod page;
mod report;

use std::io::{self, ErrorKind, IsTerminal as _, Write as _};
use std::process::ExitCode;
use std::time::Duration;

use anstream::AutoStream;

use crate::admin::{self, client};
use crate::command::{Error, Sources, block_on, json_line, warn};
use crate::config::{self, Admin, Config, Flags, Needs};

const PACKAGED_SOCKET: &str = "/run/firsthop/admin.sock";
const REFRESH: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

/// Show what the running daemon knows: listeners, upstreams, rules, traffic and recent failures
#[derive(clap::Args)]
#[command(after_help = "Example:\n  firsthop status --watch")]
pub struct Status {
    /// Print one JSON object; with --watch, one a line
    #[arg(long)]
    json: bool,
    /// Ask again every 2 seconds, until interrupted
    #[arg(long)]
    watch: bool,
}

impl Status {
    pub(super) fn run(self, sources: &Sources) -> Result<ExitCode, Error> {
        let admin = locate(sources)?.admin.ok_or_else(|| {
            config::Error::new(
                "`status` asks the admin endpoint, and none is set: give the daemon and this \
                 command the same --admin, or set `admin` in the file",
            )
        })?;
        block_on(async {
            loop {
                let shown = match client::json::<admin::Status>(&admin, "/status").await {
                    Ok(status) if self.json => self.show(&json_line(&status)?),
                    Ok(status) => self.show(&report::render(&status)),
                    Err(why) if !self.watch => return Err(Error::Failed(silence(&admin, &why))),
                    // It may be restarting, which is a thing to watch.
                    Err(why) if self.redraws() => self.show(&(silence(&admin, &why) + "\n")),
                    Err(why) => {
                        warn(silence(&admin, &why));
                        Ok(())
                    }
                };
                match shown {
                    Ok(()) if self.watch => tokio::time::sleep(REFRESH).await,
                    Err(why) if why.kind() != ErrorKind::BrokenPipe => return Err(why.into()),
                    _ => return Ok(ExitCode::SUCCESS),
                }
            }
        })
    }

    fn redraws(&self) -> bool {
        self.watch && !self.json && io::stdout().is_terminal()
    }

    fn show(&self, text: &str) -> io::Result<()> {
        // Past the filter, as NO_COLOR is about colour alone.
        if self.redraws() {
            io::stdout().write_all(CLEAR_SCREEN.as_bytes())?;
        }
        let gap = if self.watch && !self.json { "\n" } else { "" };
        write!(AutoStream::auto(io::stdout()), "{text}{gap}")
    }
}

/// Settings that say where the daemon is. It outlives a bad edit of its file, and is most worth
/// asking then, so a broken file is passed over if the endpoint is known without it.
pub(super) fn locate(sources: &Sources) -> Result<Config, config::Error> {
    let load = |flags| Config::load(flags, &sources.environment, Needs::Settings);
    let without_file = Flags { config: Some("/dev/null".into()), ..sources.flags.clone() };
    load(&sources.flags).or_else(|error| {
        let mut config = load(&without_file)?;
        let packaged = config::under(&config.root, PACKAGED_SOCKET);
        let is_packaged = sources.flags.config.is_none() && packaged.exists();
        config.admin = config.admin.or(is_packaged.then_some(Admin::Unix(packaged)));
        if config.admin.is_none() {
            return Err(error);
        }
        warn(error);
        Ok(config)
    })
}

/// Why the daemon could not be asked, and what to do about it.
pub(super) fn silence(admin: &Admin, why: &io::Error) -> String {
    let hint = match why.kind() {
        ErrorKind::PermissionDenied => "; try it as root",
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => "; is firsthop running?",
        _ => "",
    };
    format!("no daemon answers at {admin}: {why}{hint}")
}
