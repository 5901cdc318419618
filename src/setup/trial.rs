//! One request through firsthop, before anything depends on it.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use tokio::io::{AsyncBufReadExt as _, AsyncWriteExt as _, BufReader};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

use crate::config::{Config, Discovery, Listen, User};
use crate::daemon::{Daemon, Error};
use crate::route::Origin;
use crate::target::Target;

/// Reserved for examples, and served on every network that has a way out.
pub const DEFAULT_TARGET: &str = "example.com:443";

/// For a daemon that its manager does not wait for.
const START: Duration = Duration::from_secs(20);
/// Beyond the daemon's own deadlines, which say more.
const ANSWER: Duration = Duration::from_mins(3);

pub struct Trial {
    pub target: Target,
    /// The user has named the target, so it has to be reached.
    pub is_chosen: bool,
}

pub enum Passed {
    Connected,
    /// The upstream took the request and its credentials, but failed further on.
    UpToUpstream(String),
}

impl Trial {
    /// Through an instance of this process's own, so that a running daemon is not disturbed.
    pub async fn privately(&self, config: Config) -> Result<Passed, Error> {
        let address = SocketAddr::new(Ipv4Addr::LOCALHOST.into(), 0);
        let user = rustix::process::geteuid().as_raw();
        let daemon = Daemon::start(Config {
            listen: vec![Listen { address, allow: Vec::new(), pods: false }],
            transparent: Vec::new(),
            allow_users: vec![User { name: user.to_string(), origin: Origin::BuiltIn }],
            admin: None,
            state_dir: None,
            discovery: Discovery { enabled: false, ..config.discovery.clone() },
            ..config
        })?;
        let passed = self.through(daemon.addresses()[0]).await;
        daemon.finish().await;
        passed
    }

    pub async fn through(&self, proxy: SocketAddr) -> Result<Passed, Error> {
        let target = &self.target;
        let head = timeout(ANSWER, self.ask(proxy)).await.unwrap_or_else(|late| Err(late.into()));
        let head = head.map_err(|why| Error::Failed(format!("firsthop at {proxy}: {why}")))?;
        let mut words = head[0].splitn(3, ' ').skip(1);
        let (status, reason) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
        let reason = reason.trim_start_matches("firsthop: ").replace(char::is_control, "");
        let is_upstreams = head.iter().any(|line| {
            line.strip_prefix("Proxy-Status: ").is_some_and(|it| {
                it.split("; ").nth(2) == Some(&format!("received-status={status}"))
            })
        });
        let hint = match (status.as_bytes(), is_upstreams) {
            ([b'2', ..], _) => return Ok(Passed::Connected),
            ([b'5', ..], true) if !self.is_chosen => return Ok(Passed::UpToUpstream(reason)),
            (_, true) => "; if that is its policy, name a host that it allows with --probe",
            _ => "",
        };
        Err(Error::Failed(format!("a request for {target} did not get through: {reason}{hint}")))
    }

    /// The lines of the answer's head, of which there is at least one.
    async fn ask(&self, proxy: SocketAddr) -> io::Result<Vec<String>> {
        let deadline = Instant::now() + START;
        let mut stream = loop {
            match TcpStream::connect(proxy).await {
                Err(_) if Instant::now() < deadline => sleep(Duration::from_millis(50)).await,
                connected => break connected?,
            }
        };
        let request = format!("CONNECT {0} HTTP/1.1\r\nHost: {0}\r\n\r\n", self.target);
        stream.write_all(request.as_bytes()).await?;
        let (mut lines, mut head) = (BufReader::new(stream).lines(), Vec::new());
        while let Some(line) = lines.next_line().await?.filter(|line| !line.is_empty()) {
            head.push(line);
        }
        if head.is_empty() { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(head) }
    }
}
