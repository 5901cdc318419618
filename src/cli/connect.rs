//! `firsthop connect`: joins standard input and output to a tunnel through the running daemon.
//!
//! Each direction ends by itself, so either side may half-close. Only a tunnel that both have ended
//! in order gives the status 0.

use std::io::{self, BufRead, BufReader, ErrorKind, IsTerminal as _, Write as _};
use std::net::{Shutdown, TcpStream};
use std::process::ExitCode;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use secrecy::ExposeSecret as _;
use socket2::SockRef;

use crate::command::{Error, Sources};
use crate::config::{self, Config, Needs};
use crate::net::http::MAX_FIELDS;
use crate::net::http::client::MAX_HEAD;
use crate::target::Target;
use crate::{sys, telemetry};

/// Join standard input and output to a tunnel through the running daemon, as ssh's ProxyCommand
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ssh -o ProxyCommand='firsthop connect %h %p' git@github.com")]
pub struct Connect {
    /// A name or an address
    host: String,
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
}

impl Connect {
    pub(super) fn run(self, sources: &Sources) -> Result<ExitCode, Error> {
        // The error does not quote the argument, which may hold a password.
        let unfit = |why| config::Error::new(format_args!("HOST is no name or address: {why}"));
        let target = Target { host: self.host.parse().map_err(unfit)?, port: self.port };
        // The daemon has its own upstreams, whatever this shell's variables say.
        let environment = sources.environment.clone().without_proxies();
        let config = Config::load(&sources.flags, &environment, Needs::Settings)?;
        let tunnel = open(&config, &target)?;
        relay(tunnel)
            .map_err(|why| Error::Failed(format!("the tunnel to {target} broke: {why}")))?;
        Ok(ExitCode::SUCCESS)
    }
}

fn open(config: &Config, target: &Target) -> Result<BufReader<TcpStream>, Error> {
    let address = config::client_address(&config.listen)
        .ok_or_else(|| config::Error::new("no listener has a fixed port; set --listen"))?;
    let mut request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n");
    // A user who may read no client's password is told by the daemon that it needs one.
    let login = |it: &config::Login| {
        Some(format!("{}:{}", it.username, it.password.read().ok()?.expose_secret()))
    };
    if let Some(login) = config.clients.iter().find_map(login) {
        request += &format!("Proxy-Authorization: Basic {}\r\n", BASE64_STANDARD.encode(login));
    }
    let ask = || {
        let mut tunnel = BufReader::new(TcpStream::connect(address)?);
        tunnel.get_ref().set_nodelay(true)?;
        tunnel.get_mut().write_all(format!("{request}\r\n").as_bytes())?;
        io::Result::Ok((refusal(&mut tunnel)?, tunnel))
    };
    match ask() {
        Ok((None, tunnel)) => Ok(tunnel),
        Ok((Some(why), _)) => Err(Error::Failed(why)),
        Err(why) => Err(Error::Failed(format!(
            "no daemon answers at {address}: {why}; is firsthop running?"
        ))),
    }
}

/// Reads the head of the answer to a CONNECT. The reason phrase of a refusal names its cause.
fn refusal(answer: impl BufRead) -> io::Result<Option<String>> {
    let (mut answer, mut head) = (answer.take(MAX_HEAD as u64), Vec::new());
    while answer.read_until(b'\n', &mut head)? > 0 {
        let mut fields = [httparse::EMPTY_HEADER; MAX_FIELDS];
        let mut response = httparse::Response::new(&mut fields);
        if response.parse(&head).map_err(io::Error::other)?.is_complete() {
            let mut why = String::new();
            telemetry::push_escaped(&mut why, response.reason.unwrap_or_default());
            return Ok((response.code != Some(200)).then_some(why));
        }
    }
    Err(ErrorKind::UnexpectedEof.into())
}

fn relay(mut tunnel: BufReader<TcpStream>) -> io::Result<()> {
    let (socket, (report, upload)) = (Arc::new(tunnel.get_ref().try_clone()?), mpsc::channel());
    let writer = socket.clone();
    thread::Builder::new().spawn(move || {
        let copied = pump(io::stdin().lock(), &*writer);
        let is_whole = copied.is_ok();
        _ = report.send(copied.and_then(|()| writer.shutdown(Shutdown::Write)));
        if !is_whole {
            // An upload that is cut must not look complete, and nothing is left to wait for.
            _ = SockRef::from(&*writer).set_linger(Some(Duration::ZERO));
            _ = writer.shutdown(Shutdown::Read);
        }
    })?;
    pump(&mut tunnel, io::stdout().lock())?;
    sys::process::close_stdout()?;
    // A person cannot see that the output has ended, except by getting the prompt back.
    if io::stdin().is_terminal() {
        return upload.try_recv().unwrap_or(Ok(()));
    }
    upload.recv().map_err(io::Error::other)??;
    socket.take_error()?.map_or(Ok(()), Err)
}

/// As [`io::copy`], but it holds nothing back: standard output would wait for the end of a line.
fn pump(mut from: impl io::Read, mut to: impl io::Write) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    while let length @ 1.. = from.read(&mut buffer)? {
        to.write_all(&buffer[..length])?;
        to.flush()?;
    }
    Ok(())
}
