//! Negotiate (RFC 4559) with Kerberos, from a ticket cache or a keytab.

use std::ffi::{CStr, CString};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use super::attempts::{self, Event};
use super::limiter::LoginLimiter;
use crate::sys::{gssapi, user};

/// How long a failure stands that no KDC counted as a failed login.
const SHORT_PAUSE: Duration = Duration::from_secs(2);

/// One Kerberos identity, shared by every upstream that uses it.
pub struct Kerberos {
    pub limiter: LoginLimiter,
    identity: Identity,
    /// Held by the one thread that is inside the library, so that a silent KDC costs only that.
    last_failure: Arc<Mutex<Option<TicketFailure>>>,
    /// There has been a reload since the last try for a ticket.
    is_reloaded: AtomicBool,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Identity {
    keytab: Option<PathBuf>,
    principal: Option<String>,
}

/// The last failure to get a ticket.
struct TicketFailure {
    message: String,
    until: Instant,
    /// The service, unless the failure was the account's own.
    service: Option<String>,
    /// Wrong keys in a row.
    wrong_keys: usize,
    keytab_modified: Option<SystemTime>,
}

impl Kerberos {
    pub fn new(keytab: Option<PathBuf>, principal: Option<String>) -> Self {
        let identity = Identity { keytab, principal };
        Self {
            limiter: LoginLimiter::default(),
            identity,
            is_reloaded: false.into(),
            last_failure: Arc::default(),
        }
    }

    pub fn is(&self, other: &Self) -> bool {
        self.identity == other.identity
    }

    /// Ends any pause.
    pub fn reloaded(&self) {
        self.limiter.on(Event::Reloaded);
        self.is_reloaded.store(true, Relaxed);
    }

    /// A guess at whether there is a ticket, made without loading the library.
    pub fn looks_ready(&self) -> bool {
        let default_cache = format!("/tmp/krb5cc_{}", user::id());
        self.identity.keytab.is_some()
            || self.identity.principal.is_some()
            || ["KRB5CCNAME", "KRB5_CLIENT_KTNAME"].iter().any(|it| std::env::var_os(it).is_some())
            || Path::new(&default_cache).exists()
    }

    /// A token for one login, or why there is none.
    pub async fn token(&self, service: &str, binding: Option<Vec<u8>>) -> Result<Vec<u8>, String> {
        let (identity, service) = (self.identity.clone(), service.to_owned());
        let mut last_failure = self.last_failure.clone().lock_owned().await;
        if self.is_reloaded.swap(false, Relaxed) {
            *last_failure = None;
        }
        let fetch = move || identity.token(&mut last_failure, service, binding.as_deref());
        let token = spawn_blocking(fetch).await.map_err(|error| error.to_string())??;
        Ok(spnego(&token))
    }
}

impl Identity {
    fn token(
        &self,
        last_failure: &mut Option<TicketFailure>,
        service: String,
        binding: Option<&[u8]>,
    ) -> Result<Vec<u8>, String> {
        // The library passes over a keytab that it cannot read, and would blame the ticket cache.
        let modified = |keytab: &PathBuf| {
            let modified = std::fs::File::open(keytab).and_then(|file| file.metadata()?.modified());
            modified.map_err(|error| format!("cannot read {}: {error}", keytab.display()))
        };
        let keytab_modified = self.keytab.as_ref().map(modified).transpose()?;
        last_failure.take_if(|last| last.keytab_modified != keytab_modified);
        if let Some(last) = last_failure.as_ref().filter(|last| last.stands_for(&service)) {
            return Err(last.message.clone());
        }

        let store = self.store(keytab_modified).map_err(|_| "the keytab's path holds a NUL")?;
        let store: Vec<_> = store.iter().map(|(key, value)| (*key, value.as_c_str())).collect();
        let principal = self.principal.as_deref();
        let result = gssapi::token(&gssapi::Request {
            service: &service,
            principal,
            store: &store,
            binding,
        });

        let wrong_keys = last_failure.take().map_or(0, |last| last.wrong_keys);
        result.map_err(|gssapi::Error { mut message, wrong_key }| {
            let pause = if wrong_key { attempts::pause(wrong_keys) } else { SHORT_PAUSE };
            if wrong_key {
                message +=
                    "; backing off until the keytab changes, a reload, or a pause has passed";
            }
            *last_failure = Some(TicketFailure {
                message: message.clone(),
                until: Instant::now() + pause,
                service: (!wrong_key).then_some(service),
                wrong_keys: wrong_keys + usize::from(wrong_key),
                keytab_modified,
            });
            message
        })
    }

    /// A keytab's tickets stay in memory, in a cache that is new whenever the keytab is.
    fn store(
        &self,
        keytab_modified: Option<SystemTime>,
    ) -> Result<Vec<(&'static CStr, CString)>, std::ffi::NulError> {
        let Some(keytab) = &self.keytab else { return Ok(Vec::new()) };
        let mut hasher = DefaultHasher::new();
        (self, keytab_modified).hash(&mut hasher);
        Ok(vec![
            (
                c"client_keytab",
                CString::new([b"FILE:", keytab.as_os_str().as_encoded_bytes()].concat())?,
            ),
            (c"ccache", CString::new(format!("MEMORY:firsthop-{:x}", hasher.finish()))?),
        ])
    }
}

impl TicketFailure {
    fn stands_for(&self, service: &str) -> bool {
        Instant::now() < self.until && self.service.as_ref().is_none_or(|it| it == service)
    }
}

/// Wraps a Kerberos token in a `NegTokenInit` that offers nothing else (RFC 4178, 4.2.1). The
/// library's own SPNEGO would hide why Kerberos failed, and might pick another mechanism.
fn spnego(token: &[u8]) -> Vec<u8> {
    const SPNEGO: &[u8] = b"\x2b\x06\x01\x05\x05\x02";
    let (octets, oid, sequence, application) = (0x04, 0x06, 0x30, 0x60);
    let mechanisms = der(0xa0, &der(sequence, &der(oid, gssapi::KERBEROS)));
    let init = der(sequence, &[mechanisms, der(0xa2, &der(octets, token))].concat());
    der(application, &[der(oid, SPNEGO), der(0xa0, &init)].concat())
}

fn der(tag: u8, content: &[u8]) -> Vec<u8> {
    let length = content.len().to_be_bytes();
    let length = &length[length.iter().take_while(|&&byte| byte == 0).count()..];
    match content.len() {
        short @ ..0x80 => [&[tag, short as u8], content].concat(),
        _ => [&[tag, 0x80 | length.len() as u8], length, content].concat(),
    }
}

#[cfg(test)]
mod tests {
    use x509_parser::asn1_rs::{Any, FromDer};

    use super::*;

    #[test]
    fn token_of_any_size_is_wrapped_in_valid_der() {
        for size in [1, 127, 128, 255, 256, 48_000, 70_000] {
            let token = vec![7; size];
            let wrapped = spnego(&token);
            // The token is the last element at each of five levels.
            let innermost = (0..5).fold(&wrapped[..], |mut rest, _| {
                loop {
                    match Any::from_der(rest).unwrap() {
                        ([], last) => break last.data,
                        (more, _) => rest = more,
                    }
                }
            });
            assert_eq!(innermost, token, "{size}");
        }
    }
}
