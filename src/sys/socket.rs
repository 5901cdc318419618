//! Socket calls that are Linux's own, or that the safe crates lack.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd as _};

use rustix::net::RecvFlags;
use socket2::{SockRef, Socket};
use tokio::io::ReadBuf;

/// Begins to connect a non-blocking socket, which becomes writable once the outcome is known.
pub fn start_connect(socket: &Socket, address: SocketAddr) -> io::Result<()> {
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => Ok(()),
        result => result,
    }
}

/// The address that an accepted connection was meant for, if the firewall redirected it.
pub fn original_destination(socket: impl AsFd) -> Option<SocketAddr> {
    let canonical =
        |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
    let socket = SockRef::from(&socket);
    let here = canonical(socket.local_addr().ok()?.as_socket()?);
    let original = if here.is_ipv4() { socket.original_dst_v4() } else { socket.original_dst_v6() };
    original.ok()?.as_socket().map(canonical).filter(|&original| original != here)
}

/// Receives into `buffer` without first zeroing it.
pub fn receive(socket: impl AsFd, buffer: &mut ReadBuf<'_>) -> io::Result<usize> {
    // SAFETY: `recv` writes only initialised bytes, and `length` of them at the start.
    let length = unsafe {
        let (_, length) = rustix::net::recv(socket, buffer.unfilled_mut(), RecvFlags::empty())?;
        buffer.assume_init(length);
        length
    };
    buffer.advance(length);
    Ok(length)
}

/// How many written bytes have yet to leave. A FIN counts as one, and a reset freezes the count.
pub fn unsent(socket: impl AsFd) -> usize {
    queue_length(socket, libc::SIOCOUTQNSD as _)
}

/// As [`unsent`], with the bytes that have left and that the peer has not yet acknowledged.
pub fn unacknowledged(socket: impl AsFd) -> usize {
    queue_length(socket, libc::TIOCOUTQ as _)
}

/// How many received bytes have yet to be read.
pub fn unread(socket: impl AsFd) -> usize {
    queue_length(socket, libc::FIONREAD as _)
}

/// How many bytes have arrived since the connection began.
pub fn received(socket: impl AsFd) -> usize {
    // The last of these is `tcpi_bytes_received`, which not every C library's `tcp_info` has.
    let mut info = [0_u64; 17];
    let (socket, mut length) = (socket.as_fd().as_raw_fd(), size_of_val(&info) as libc::socklen_t);
    // SAFETY: the kernel writes at most `length` bytes. If it fails, the count stays zero.
    unsafe {
        libc::getsockopt(
            socket,
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            info.as_mut_ptr().cast(),
            &mut length,
        )
    };
    info[16] as usize
}

fn queue_length(socket: impl AsFd, request: libc::Ioctl) -> usize {
    let mut bytes: libc::c_int = 0;
    // SAFETY: each of the three requests writes one `int`. They fail only for a listener.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), request, &mut bytes) };
    bytes as usize
}

/// Whether the next byte is where the peer sent urgent data.
pub fn is_at_mark(socket: impl AsFd) -> bool {
    unsafe extern "C" {
        safe fn sockatmark(socket: libc::c_int) -> libc::c_int;
    }
    sockatmark(socket.as_fd().as_raw_fd()) == 1
}

/// Makes the socket count as readable only once it holds this many bytes, or has ended.
pub fn set_low_water(socket: impl AsFd, bytes: u32) -> io::Result<()> {
    set_option(socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT, bytes)
}

/// Makes a listener hold a connection back, for up to a second, until its first bytes are there.
pub fn set_defer_accept(listener: impl AsFd, is_deferred: bool) -> io::Result<()> {
    set_option(listener, libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT, is_deferred.into())
}

pub(super) fn set_option(socket: impl AsFd, level: i32, name: i32, value: u32) -> io::Result<()> {
    let (socket, length) = (socket.as_fd().as_raw_fd(), size_of_val(&value) as libc::socklen_t);
    // SAFETY: the pointer is valid for `length` bytes.
    match unsafe { libc::setsockopt(socket, level, name, (&raw const value).cast(), length) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
