//! The only home of `unsafe` and of Unix calls. A port to another system replaces these files.

#![allow(unsafe_code)]

pub mod child;
pub mod datagram;
pub mod error;
pub mod file;
pub mod gssapi;
pub mod handover;
pub mod inotify;
pub mod interfaces;
pub mod journal;
pub mod local_socket;
pub mod lookup;
pub mod manager;
pub mod memory;
pub mod netlink;
pub mod pipe;
pub mod process;
pub mod signal;
pub mod socket;
pub mod state;
pub mod user;

/// This host's name, as the kernel has it.
pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Bytes from the kernel's random number generator. The getrandom crate would need /dev/urandom in
/// the static binary, whose root may be empty.
pub fn random<const N: usize>() -> std::io::Result<[u8; N]> {
    let mut bytes = [0; N];
    let mut filled = 0;
    while filled < N {
        let flags = rustix::rand::GetRandomFlags::empty();
        filled +=
            rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes[filled..], flags))?;
    }
    Ok(bytes)
}
