//! The listening sockets, which outlive reloads and pass to a successor.

use std::fs::{self, Permissions};
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt as _, PermissionsExt as _};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use socket2::{Domain, Type};
use tokio::net::{TcpListener, UnixListener};
use tokio::task::JoinSet;

use super::Error;
use crate::admin::Endpoint;
use crate::config::{Admin, Config, Listen};
use crate::gateway::Own;
use crate::inbound::{self, Mode};
use crate::{net, sys};

/// The kernel cuts this down to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;

#[derive(Clone, Default)]
pub struct Listeners {
    sockets: Vec<(BoundSocket, Listen, Mode)>,
    admin: Option<AdminSocket>,
}

/// A listening socket, whatever it was last used for.
#[derive(Clone)]
pub struct BoundSocket {
    pub socket: Arc<TcpListener>,
    pub source: Source,
    local: SocketAddr,
}

/// The values are part of the hand-over between releases.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Source {
    ServiceManager = b'm',
    FixedPort = b'f',
    FreePort = b'0',
}

#[derive(Clone)]
enum AdminSocket {
    Tcp(BoundSocket),
    Unix(PathBuf, Arc<UnixListener>),
}

impl BoundSocket {
    pub fn adopt(socket: OwnedFd, source: Source) -> io::Result<Self> {
        let socket = std::net::TcpListener::from(socket);
        let local =
            socket.local_addr().map_err(|_| io::Error::other("a passed socket is not TCP"))?;
        socket.set_nonblocking(true)?;
        Ok(Self { socket: Arc::new(TcpListener::from_std(socket)?), source, local })
    }

    /// Takes the spare that is bound to `address`, or binds a new socket that `prepare` has seen.
    fn take(
        spares: &mut Vec<Self>,
        address: SocketAddr,
        prepare: impl FnOnce(&socket2::Socket) -> io::Result<()>,
    ) -> Result<Self, Error> {
        let source = if address.port() == 0 { Source::FreePort } else { Source::FixedPort };
        let fits = |spare: &Self| match source {
            Source::FreePort => spare.source == source && spare.local.ip() == address.ip(),
            _ => spare.local == address,
        };
        if let Some(at) = spares.iter().position(fits) {
            return Ok(spares.remove(at));
        }
        let bind = || {
            let socket = socket2::Socket::new(Domain::for_address(address), Type::STREAM, None)?;
            socket.set_reuse_address(true)?;
            prepare(&socket)?;
            socket.bind(&address.into())?;
            socket.listen(BACKLOG)?;
            Self::adopt(socket.into(), source)
        };
        bind().map_err(|why| {
            let hint = match spares.iter().find(|spare| spare.local.port() == address.port()) {
                Some(Self { source: Source::ServiceManager, .. }) => {
                    "; firsthop.socket holds that port, so set the address there"
                }
                Some(_) => "; moving a port to an overlapping address needs a restart",
                None => "",
            };
            Error::Failed(format!("cannot listen on {address}: {why}{hint}"))
        })
    }
}

impl Listeners {
    /// The sockets for `config`. Those from the service manager are served whether it names them or not.
    pub fn bind(
        config: &Config,
        mut spares: Vec<BoundSocket>,
        old: Option<&Self>,
        is_successor: bool,
    ) -> Result<Self, Error> {
        let is_activated = |spare: &BoundSocket| spare.source == Source::ServiceManager;
        let is_replaced = config.is_listen_default && spares.iter().any(is_activated);
        let proxies =
            config.listen.iter().filter(|_| !is_replaced).map(|listen| (listen, Mode::Proxy));
        let mut sockets = Vec::new();
        for (listen, mode) in
            proxies.chain(config.transparent.iter().map(|listen| (listen, Mode::Transparent)))
        {
            let spare = BoundSocket::take(&mut spares, listen.address, |socket| {
                prepare(socket, listen, config)
            })?;
            sockets.push((spare.clone(), Listen { address: spare.local, ..listen.clone() }, mode));
        }
        let admin = match (&config.admin, old.and_then(|old| old.admin.as_ref())) {
            (None, _) => None,
            (Some(Admin::Tcp(address)), _) => {
                Some(AdminSocket::Tcp(BoundSocket::take(&mut spares, *address, |_| Ok(()))?))
            }
            (Some(Admin::Unix(path)), Some(kept @ AdminSocket::Unix(old, _))) if path == old => {
                Some(kept.clone())
            }
            (Some(Admin::Unix(path)), _) => {
                let failed =
                    |why| Error::Failed(format!("cannot listen on {}: {why}", path.display()));
                let socket = bind_unix(path, is_successor).map_err(failed)?;
                Some(AdminSocket::Unix(path.clone(), Arc::new(socket)))
            }
        };
        for spare in spares.into_iter().filter(is_activated) {
            let listen = Listen { address: spare.local, allow: config.allow.clone(), pods: false };
            sockets.push((spare, listen, Mode::Proxy));
        }
        if sockets.is_empty() {
            return Err(
                crate::config::Error::new("`listen` is empty, so nobody could connect").into()
            );
        }
        for (BoundSocket { socket, .. }, _, mode) in &sockets {
            net::configure(&**socket)?;
            // A proxy's client speaks first, and to accept it only then saves a wake-up.
            sys::socket::set_defer_accept(&**socket, *mode == Mode::Proxy)?;
        }
        Ok(Self { sockets, admin })
    }

    /// Accepts on every socket, until the tasks are dropped.
    pub fn serve(&self, endpoint: &Arc<Endpoint>) -> JoinSet<()> {
        let mut tasks = JoinSet::new();
        for (spare, _, mode) in &self.sockets {
            tasks.spawn(inbound::accept(
                endpoint.service.clone(),
                spare.socket.clone(),
                spare.local,
                *mode,
            ));
        }
        let endpoint = endpoint.clone();
        match self.admin.clone() {
            Some(AdminSocket::Tcp(BoundSocket { socket, .. })) => {
                tasks.spawn(async move { endpoint.serve(|| socket.accept()).await });
            }
            Some(AdminSocket::Unix(_, socket)) => {
                tasks.spawn(async move { endpoint.serve(|| socket.accept()).await });
            }
            None => {}
        }
        tasks
    }

    /// Each with the address that it is really bound to.
    pub fn all(&self) -> impl Iterator<Item = (&Listen, Mode)> {
        self.sockets.iter().map(|(_, listen, mode)| (listen, *mode))
    }

    /// Those that clients can be pointed at.
    pub fn proxies(&self) -> Vec<Listen> {
        self.all()
            .filter(|&(_, mode)| mode == Mode::Proxy)
            .map(|(listen, _)| listen.clone())
            .collect()
    }

    pub fn admin(&self) -> Option<Admin> {
        self.admin.as_ref().map(|admin| match admin {
            AdminSocket::Tcp(spare) => Admin::Tcp(spare.local),
            AdminSocket::Unix(path, _) => Admin::Unix(path.clone()),
        })
    }

    pub fn own(&self) -> Own {
        let listeners = self.sockets.iter().map(|(spare, ..)| spare.local).collect();
        Own { listeners, admin: self.tcp_admin().map(|spare| spare.local) }
    }

    /// Every TCP socket.
    pub fn spares(&self) -> Vec<BoundSocket> {
        self.sockets.iter().map(|(spare, ..)| spare).chain(self.tcp_admin()).cloned().collect()
    }

    fn tcp_admin(&self) -> Option<&BoundSocket> {
        match &self.admin {
            Some(AdminSocket::Tcp(spare)) => Some(spare),
            _ => None,
        }
    }
}

fn prepare(socket: &socket2::Socket, listen: &Listen, config: &Config) -> io::Result<()> {
    net::configure(socket)?;
    let address = listen.address;
    if address.is_ipv6() {
        // `[::]` takes IPv4 too, unless IPv4 has a listener of its own.
        let is_twin =
            |other: &Listen| other.address.is_ipv4() && other.address.port() == address.port();
        socket.set_only_v6(config.listen.iter().chain(&config.transparent).any(is_twin))?;
    }
    // The pods' address may be put on its interface after firsthop has started.
    match (listen.pods, address.is_ipv4()) {
        (true, true) => socket.set_freebind_v4(true),
        (true, false) => socket.set_freebind_v6(true),
        (false, _) => Ok(()),
    }
}

/// Replaces a socket that a dead daemon, or our predecessor, has left at `path`.
fn bind_unix(path: &Path, is_successor: bool) -> io::Result<UnixListener> {
    if fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket())
        && (is_successor || std::os::unix::net::UnixStream::connect(path).is_err())
    {
        fs::remove_file(path)?;
    }
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let socket = UnixListener::bind(path)?;
    // It only tells, so its directory decides who may ask.
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    Ok(socket)
}
