//! The C library's databases of hosts and users, so that nsswitch and a VPN's DNS apply.

use std::ffi::CString;
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::{io, ptr};

use dns_lookup::{AddrFamily, AddrInfoHints, LookupErrorKind, SockType};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

/// What the system resolver said of a name's addresses in one family.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The best first, and at least one.
    Addresses(Vec<IpAddr>),
    /// The name does not exist, or has no address in this family.
    NoSuchName,
    /// The name servers failed or were silent.
    NoAnswer,
}

impl FromIterator<IpAddr> for Outcome {
    fn from_iter<T: IntoIterator<Item = IpAddr>>(all: T) -> Self {
        let mut addresses = Vec::new();
        for address in all {
            if !addresses.contains(&address) {
                addresses.push(address);
            }
        }
        if addresses.is_empty() { Self::NoSuchName } else { Self::Addresses(addresses) }
    }
}

/// Blocks for as long as the resolver takes, and fails if this process is out of resources.
///
/// It asks for one family because, asked for both, the C library hides a failed query behind the
/// answer to the other.
pub fn host(name: &str, family: Family) -> io::Result<Outcome> {
    let family = match family {
        Family::V4 => AddrFamily::Inet,
        Family::V6 => AddrFamily::Inet6,
    };
    let (address, socktype) = (family.into(), SockType::Stream.into());
    let hints = AddrInfoHints { address, socktype, ..AddrInfoHints::default() };
    let error = match dns_lookup::getaddrinfo(Some(name), None, Some(hints)) {
        Ok(list) => {
            return Ok(list.flatten().map(|entry| entry.sockaddr.ip().to_canonical()).collect());
        }
        Err(error) => error,
    };
    match (error.kind(), io::Error::from(error)) {
        (LookupErrorKind::NoName | LookupErrorKind::NoData, _) => Ok(Outcome::NoSuchName),
        (LookupErrorKind::Memory, error) => Err(error),
        (_, error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
            Err(error)
        }
        _ => Ok(Outcome::NoAnswer),
    }
}

/// The id of the user with this name.
pub fn user(name: &str) -> Option<u32> {
    let name = CString::new(name).ok()?;
    let mut entry = MaybeUninit::uninit();
    let mut strings = vec![0; 16 << 10];
    let mut found = ptr::null_mut();
    // SAFETY: every pointer is valid for the call, and `found` is null or points to `entry`,
    // which is then initialised.
    unsafe {
        let (buffer, length) = (strings.as_mut_ptr(), strings.len());
        libc::getpwnam_r(name.as_ptr(), entry.as_mut_ptr(), buffer, length, &mut found);
        found.as_ref().map(|entry| entry.pw_uid)
    }
}
