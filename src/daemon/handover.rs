//! Both ends of an upgrade, in which a new binary takes the listeners over from the running one.
//!
//! The two may be of any releases. [`sys::handover`] passes the sockets, and [`VARIABLE`] tells the
//! successor what it needs to refuse a configuration that a reload would refuse.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use serde::Deserialize;
use serde::de::IgnoredAny;
use tokio::io::{AsyncBufReadExt as _, AsyncWriteExt as _, BufReader};
use tokio::net::TcpStream;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::listeners::BoundSocket;
use super::validate::{has_upstream, refuse_lost_upstream};
use crate::admin::client;
use crate::command::{Error, Sources};
use crate::config::{Admin, Config, Environment, Needs};
use crate::sys;

/// Is set for a successor, to [`HAS_UPSTREAM`] or [`NO_UPSTREAM`]. The first release sets it to `1`.
const VARIABLE: &str = "FIRSTHOP_HANDOVER";
const HAS_UPSTREAM: &str = "upstream";
const NO_UPSTREAM: &str = "direct";

/// A predecessor with no upstream answers at once, so this only ends the wait for a slow upstream.
const ASK_TIMEOUT: Duration = Duration::from_secs(5);

/// Where a new binary will be found. Ask before it is replaced.
///
/// The path by which we were started is preferred, as an upgrade may be a moved symbolic link.
pub fn program() -> io::Result<PathBuf> {
    let real = std::env::current_exe()?;
    let typed = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    let path = std::env::var_os("PATH").filter(|_| typed.components().count() == 1);
    // Without `PATH` there is one directory, the empty one.
    let path = path.unwrap_or_default();
    let places = std::env::split_paths(&path).map(|directory| directory.join(&typed));
    let mut places = places.flat_map(std::path::absolute);
    Ok(places.find(|place| place.canonicalize().is_ok_and(|found| found == real)).unwrap_or(real))
}

/// Starts `program` with our arguments, and gives its process id once it is serving.
pub async fn start_successor(
    program: PathBuf,
    sockets: Vec<BoundSocket>,
    had_upstream: bool,
    sources: Sources,
) -> Result<u32, Error> {
    // An older successor does not check this. A file that we cannot read is for the successor to
    // judge, as it may know keys that we do not.
    let load = move || Config::load(&sources.flags, &sources.environment, Needs::Settings);
    if let Ok(Ok(config)) = spawn_blocking(load).await {
        refuse_lost_upstream(had_upstream, &config)?;
    }
    let mut command = Command::new(program);
    command.args(std::env::args_os().skip(1));
    command.env(VARIABLE, if had_upstream { HAS_UPSTREAM } else { NO_UPSTREAM });
    let sockets: Vec<_> = sockets.iter().flat_map(BoundSocket::labelled).collect();
    Ok(sys::handover::start(command, &sockets).await?)
}

/// The predecessor's sockets, or `None` if this process has no predecessor.
pub async fn take_over(
    environment: &Environment,
    config: &Config,
) -> Result<Option<Vec<BoundSocket>>, Error> {
    let Some(told) = environment.get(VARIABLE) else { return Ok(None) };
    let passed = sys::handover::receive()
        .map_err(|why| Error::Failed(format!("{VARIABLE} is set, but no listeners came: {why}")))?;
    let sockets = BoundSocket::from_labelled(passed)?;
    if !has_upstream(config) {
        let had_upstream = match told {
            HAS_UPSTREAM => true,
            NO_UPSTREAM => false,
            // The first release does not say, but it still serves, so it can be asked.
            _ => match ask_admin(environment, config).await {
                Some(had_upstream) => had_upstream,
                None => !dials_by_itself(&sockets).await,
            },
        };
        refuse_lost_upstream(had_upstream, config)?;
    }
    Ok(Some(sockets))
}

/// Whether the predecessor has an upstream, if its admin endpoint can be found without its file.
async fn ask_admin(environment: &Environment, config: &Config) -> Option<bool> {
    #[derive(Deserialize)]
    struct Status {
        upstreams: Vec<IgnoredAny>,
        pac: Option<IgnoredAny>,
    }
    let packaged = |directory| Admin::Unix(Path::new(directory).join("admin.sock"));
    let admin = config.admin.clone().or(environment.get("RUNTIME_DIRECTORY").map(packaged))?;
    let status: Status = client::json(&admin, "/status").await.ok()?;
    Some(!status.upstreams.is_empty() || status.pac.is_some())
}

/// Whether a predecessor of the first release goes direct to an address that no rule names.
///
/// It is asked for a tunnel to the broadcast address. No kernel sends a packet for that, and only a
/// daemon that dials the address itself blames the origin. Any other answer, or none, counts as an
/// upstream: a refused upgrade costs less than traffic that goes direct.
async fn dials_by_itself(sockets: &[BoundSocket]) -> bool {
    const REQUEST: &str = "CONNECT 255.255.255.255:1 HTTP/1.1\r\nHost: 255.255.255.255:1\r\n\r\n";
    // That release will never change, and neither will its words.
    const DIALLED: &str = "HTTP/1.1 502 firsthop: origin 255.255.255.255:1 ";

    let ask = async |address: SocketAddr| {
        let mut stream = BufReader::new(TcpStream::connect(address).await?);
        stream.write_all(REQUEST.as_bytes()).await?;
        let mut line = String::new();
        stream.read_line(&mut line).await?;
        io::Result::Ok(line.starts_with(DIALLED))
    };
    // Nothing says which of the sockets are for proxy clients.
    let answers = sockets.iter().map(|socket| timeout(ASK_TIMEOUT, ask(socket.address)));
    let answers = futures_util::future::join_all(answers).await;
    answers.iter().any(|answer| matches!(answer, Ok(Ok(true))))
}
