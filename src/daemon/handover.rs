//! Passes the listeners to a new binary, which may be of any later release.
//!
//! The successor starts with `FIRSTHOP_HANDOVER=1` and a Unix socket as its standard input. Waiting
//! there is one message: the listeners, and a byte for each that gives its [`Source`]. It writes
//! one byte back once it is serving.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd as _, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt as _;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::AsyncReadExt as _;
use tokio::time::timeout;

use super::listeners::{BoundSocket, Source};
use crate::sys;

pub const VARIABLE: &str = "FIRSTHOP_HANDOVER";

/// The most descriptors that Linux passes in one message.
const MOST: usize = 253;
const TIMEOUT: Duration = Duration::from_secs(20);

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
pub async fn start_successor(program: PathBuf, listeners: Vec<BoundSocket>) -> io::Result<u32> {
    if rustix::process::getpid().is_init() {
        return Err(io::Error::other(
            "a container ends with its first process; restart it instead",
        ));
    }
    let (ours, theirs) = UnixStream::pair()?;
    send(&ours, &listeners)?;
    let mut command = Command::new(&program);
    command.arg0(&program).args(std::env::args_os().skip(1)).stdin(OwnedFd::from(theirs));
    command.env(VARIABLE, "1");
    // These name this process, or descriptors that only it was given.
    for name in ["LISTEN_PID", "LISTEN_FDS", "LISTEN_FDNAMES", "WATCHDOG_PID"] {
        command.env_remove(name);
    }
    sys::process::orphan(&mut command);
    let started = tokio::task::spawn_blocking(move || command.status()).await?;
    started
        .map_err(|why| io::Error::other(format!("cannot start {}: {why}", program.display())))?;

    ours.set_nonblocking(true)?;
    let mut ours = tokio::net::UnixStream::from_std(ours)?;
    let mut id = [0; 4];
    ours.read_exact(&mut id).await?;
    let mut successor = Unproven(Pid::from_raw(i32::from_ne_bytes(id)));
    let ready = timeout(TIMEOUT, ours.read_u8()).await;
    let ready =
        ready.map_err(|_| io::Error::other(format!("it was not ready within {TIMEOUT:?}")))?;
    successor.0 = None;
    ready.map_err(|_| {
        io::Error::other(format!("{} exited before it was ready", program.display()))
    })?;
    Ok(u32::from_ne_bytes(id))
}

/// A successor that has neither exited nor become ready. It is killed if we give up on it.
struct Unproven(Option<Pid>);

impl Drop for Unproven {
    fn drop(&mut self) {
        if let Some(id) = self.0 {
            _ = kill_process(id, Signal::KILL);
        }
    }
}

fn send(socket: &UnixStream, listeners: &[BoundSocket]) -> io::Result<()> {
    let sockets: Vec<_> = listeners.iter().map(|spare| spare.socket.as_fd()).collect();
    let sources: Vec<u8> = listeners.iter().map(|spare| spare.source as u8).collect();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST))];
    let mut rights = SendAncillaryBuffer::new(&mut space);
    if !rights.push(SendAncillaryMessage::ScmRights(&sockets)) {
        return Err(io::Error::other(format!("no more than {MOST} listeners can be passed on")));
    }
    rustix::net::sendmsg(socket, &[IoSlice::new(&sources)], &mut rights, SendFlags::empty())?;
    Ok(())
}

/// The predecessor's listeners.
pub fn receive() -> io::Result<Vec<BoundSocket>> {
    let mut sources = [0; MOST];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST))];
    let mut rights = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
    rustix::net::recvmsg(io::stdin(), &mut [IoSliceMut::new(&mut sources)], &mut rights, flags)
        .map_err(|why| {
            io::Error::other(format!("{VARIABLE} is set, but no listeners came: {why}"))
        })?;
    let sockets = rights.drain().filter_map(|message| match message {
        RecvAncillaryMessage::ScmRights(sockets) => Some(sockets),
        _ => None,
    });
    let source = |byte: u8| {
        let mut known = [Source::ServiceManager, Source::FreePort].into_iter();
        known.find(|&source| source as u8 == byte).unwrap_or(Source::FixedPort)
    };
    sockets
        .flatten()
        .zip(sources)
        .map(|(socket, byte)| BoundSocket::adopt(socket, source(byte)))
        .collect()
}

/// Tells the predecessor that we are serving.
pub fn confirm() -> io::Result<()> {
    rustix::io::write(io::stdin(), b"R")?;
    Ok(())
}
