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
    take_dns_failure();
    let error = match dns_lookup::getaddrinfo(Some(name), None, Some(hints)) {
        Ok(list) => {
            return Ok(list.flatten().map(|entry| entry.sockaddr.ip().to_canonical()).collect());
        }
        Err(error) => error,
    };
    let (kind, error) = (error.kind(), io::Error::from(error));
    let is_unknown = match (kind, error.raw_os_error()) {
        (LookupErrorKind::Memory, _) | (_, Some(libc::EMFILE | libc::ENFILE)) => return Err(error),
        (LookupErrorKind::NoName | LookupErrorKind::NoData, _) => true,
        // For IPv6, glibc says this when the last module in nsswitch is not installed.
        (LookupErrorKind::System, Some(libc::EBUSY)) => true,
        _ => false,
    };
    Ok(if is_unknown && !take_dns_failure() { Outcome::NoSuchName } else { Outcome::NoAnswer })
}

/// Whether this thread's name servers failed or were silent since the last call.
///
/// glibc gives the verdict of the last module in nsswitch. With `files dns myhostname`, as Red Hat
/// has it, every failure of DNS comes out as "no such name". Only the resolver's own state, which
/// other modules leave alone, still tells.
#[cfg(target_env = "gnu")]
fn take_dns_failure() -> bool {
    use libc::{c_char, c_int, c_uint, c_ulong, c_ushort, c_void, sockaddr_in};

    /// The beginning of `struct __res_state`, which is part of glibc's ABI.
    #[repr(C)]
    struct ResolverState {
        retrans: c_int,
        retry: c_int,
        options: c_ulong,
        nscount: c_int,
        nsaddr_list: [sockaddr_in; 3],
        id: c_ushort,
        dnsrch: [*mut c_char; 7],
        defdname: [c_char; 256],
        pfcode: c_ulong,
        bit_fields: c_uint,
        sort_list: [[u32; 2]; 10],
        hooks: [*mut c_void; 2],
        res_h_errno: c_int,
    }
    unsafe extern "C" {
        safe fn __res_state() -> *mut ResolverState;
    }
    const TRY_AGAIN: c_int = 2;
    // SAFETY: the pointer is to this thread's own state, and the field is only a report.
    unsafe { (&raw mut (*__res_state()).res_h_errno).replace(0) == TRY_AGAIN }
}

/// Other C libraries ask DNS last.
#[cfg(not(target_env = "gnu"))]
fn take_dns_failure() -> bool {
    false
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
