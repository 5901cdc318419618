//! A CA that can vouch only for the listeners' own names, so that trusting it risks nothing else.
//!
//! It keeps its key and subject when it is renewed, so a copy that a client holds goes on working
//! until that copy expires. The listener's own certificate exists only in memory.

use std::error::Error;
use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, CertificateParams, CidrSubnet, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, GeneralSubtree, IsCa, Issuer, KeyPair, KeyUsagePurpose,
    NameConstraints, SanType,
};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use x509_parser::extensions::GeneralName;

use super::files;
use super::key_holder::fingerprint;
use super::provider::PROVIDER;
use crate::sys::state;
use crate::target::Host;

/// The certificate's name in the state directory.
pub const CA_FILE: &str = "ca.crt";
const KEY_FILE: &str = "ca.key";

const DAY: Duration = Duration::from_hours(24);
const CA_DAYS: u32 = 3650;
/// The CA is renewed with this many days left, which is also how long a listener's certificate lasts.
const LEAF_DAYS: u32 = 90;

pub struct LocalCa {
    directory: Option<PathBuf>,
    names: Vec<Host>,
    /// The key from before a reload, if it exists only in memory.
    inherited: Option<Arc<KeyPair>>,
    issued: ArcSwapOption<Issued>,
    /// Held by the blocking thread that issues a certificate. A handshake never waits for it.
    issuing: Mutex<()>,
}

pub struct Issued {
    at: SystemTime,
    ca_pem: String,
    ca_key: Arc<KeyPair>,
    is_stored: bool,
    leaf: Arc<CertifiedKey>,
}

impl LocalCa {
    pub fn new(directory: Option<PathBuf>, names: Vec<Host>, previous: Option<&Self>) -> Self {
        Self {
            directory,
            names,
            inherited: previous.and_then(Self::unstored_key),
            issued: ArcSwapOption::empty(),
            issuing: Mutex::new(()),
        }
    }

    fn unstored_key(&self) -> Option<Arc<KeyPair>> {
        let _issuing = self.issuing.lock();
        match &*self.issued.load() {
            Some(issued) => (!issued.is_stored).then(|| issued.ca_key.clone()),
            None => self.inherited.clone(),
        }
    }

    /// The CA's certificate. A stored one that will do costs no cryptography.
    pub fn prepare(&self) -> Option<String> {
        let now = SystemTime::now();
        self.stored(now, None).or_else(|| Some(self.issue_if_due(now)?.ca_pem.clone()))
    }

    /// Whether the listener needs a new certificate before its next handshake.
    pub fn is_due(&self, now: SystemTime) -> bool {
        // A clock that has jumped back, as one without a battery does, calls for a new one too.
        let age = self.issued.load().as_ref().and_then(|issued| now.duration_since(issued.at).ok());
        age.is_none_or(|age| age > DAY * LEAF_DAYS / 3)
    }

    /// Gives what is in force afterwards. It blocks.
    pub fn issue_if_due(&self, now: SystemTime) -> Option<Arc<Issued>> {
        let _issuing = self.issuing.lock();
        // Another thread may have issued one while this one waited, which is no jump of the clock.
        let now = now.max(SystemTime::now());
        if self.is_due(now) {
            let old = self.issued.load().as_ref().map(|old| old.ca_key.clone());
            match self.issue(now, old.or_else(|| self.inherited.clone())) {
                Ok(new) => self.issued.store(Some(Arc::new(new))),
                Err(why) => tracing::error!("cannot issue the listener's certificate: {why}"),
            }
        }
        self.issued.load_full()
    }

    fn issue(&self, now: SystemTime, old: Option<Arc<KeyPair>>) -> Result<Issued, Box<dyn Error>> {
        let (ca_key, is_key_safe) = match (self.stored_key(), old) {
            (Ok(Some(key)), _) => (Arc::new(key), true),
            (stored, Some(old)) => (old, stored.is_ok()),
            (stored, None) => (Arc::new(KeyPair::generate()?), stored.is_ok()),
        };
        let ca = self.ca_params(now, &ca_key);
        let ca_pem = match self.stored(now, Some(&ca_key)) {
            Some(pem) => pem,
            None => {
                let pem = ca.self_signed(&*ca_key)?.pem();
                let stored = match self.directory.as_ref().filter(|_| state::is_writable()) {
                    Some(directory) if is_key_safe => store(directory, &ca_key, &pem),
                    Some(_) => Err(io::Error::other("its key cannot be read")),
                    None => Ok(()),
                };
                if let Err(why) = stored {
                    tracing::warn!("the local CA lasts only for this run: cannot store it: {why}");
                }
                pem
            }
        };

        let mut leaf = params("firsthop", now, LEAF_DAYS);
        leaf.use_authority_key_identifier_extension = true;
        leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        for name in &self.names {
            leaf.subject_alt_names.push(match name {
                Host::Ip(address) => SanType::IpAddress(*address),
                Host::Name(name) => SanType::DnsName(name.as_str().try_into()?),
            });
        }
        let key = KeyPair::generate()?;
        let chain = vec![leaf.signed_by(&key, &Issuer::from_params(&ca, &*ca_key))?.der().clone()];
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        let leaf = Arc::new(CertifiedKey::from_der(chain, key, &PROVIDER)?);
        let is_stored = self.stored(now, Some(&ca_key)).is_some();
        Ok(Issued { at: now, ca_pem, ca_key, is_stored, leaf })
    }

    fn ca_params(&self, now: SystemTime, key: &KeyPair) -> CertificateParams {
        let subtree = |name: &Host| match *name {
            Host::Name(ref name) => GeneralSubtree::DnsName(name.to_string()),
            Host::Ip(ip) => {
                let prefix = if ip.is_ipv4() { 32 } else { 128 };
                GeneralSubtree::IpAddress(CidrSubnet::from_addr_prefix(ip, prefix))
            }
        };
        // The key is in the name, so that the CAs of several hosts can be trusted side by side.
        let id = fingerprint(key.public_key_raw());
        let mut ca = params(&format!("firsthop local CA {}", &id[..8]), now, CA_DAYS);
        ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        ca.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        ca.name_constraints = Some(NameConstraints {
            permitted_subtrees: self.names.iter().map(subtree).collect(),
            excluded_subtrees: Vec::new(),
        });
        ca
    }

    /// The stored certificate, if it has time left, permits exactly our names, and is `key`'s.
    fn stored(&self, now: SystemTime, key: Option<&KeyPair>) -> Option<String> {
        let directory = self.directory.as_ref().filter(|dir| dir.join(KEY_FILE).exists())?;
        let pem = std::fs::read_to_string(directory.join(CA_FILE)).ok()?;
        let der = files::parse_certificates(pem.as_bytes()).ok()?.into_iter().next()?;
        let (_, ca) = x509_parser::parse_x509_certificate(&der).ok()?;

        let seconds = since_epoch(now).as_secs() as i64;
        let last_use = ca.validity.not_after.timestamp() - (DAY * LEAF_DAYS).as_secs() as i64;
        let permitted = ca.name_constraints().ok()??.value.permitted_subtrees.as_ref()?;
        let names = permitted.iter().map(|subtree| match subtree.base {
            GeneralName::DNSName(name) => name.parse().ok(),
            GeneralName::IPAddress(net) if net.len() == 8 => net.first_chunk::<4>().map(ip),
            GeneralName::IPAddress(net) => net.first_chunk::<16>().map(ip),
            _ => None,
        });
        let public_key = &*ca.public_key().subject_public_key.data;
        let will_do = (ca.validity.not_before.timestamp()..last_use).contains(&seconds)
            && names.eq(self.names.iter().cloned().map(Some))
            && key.is_none_or(|key| key.public_key_raw() == public_key);
        will_do.then_some(pem)
    }

    /// An error means that there may be a key that must not be overwritten.
    fn stored_key(&self) -> io::Result<Option<KeyPair>> {
        let path = self.directory.as_ref().map(|directory| directory.join(KEY_FILE));
        let Some(path) = path.filter(|path| path.exists()) else { return Ok(None) };
        let key = KeyPair::from_pem(&String::from_utf8_lossy(&std::fs::read(&path)?)).ok();
        if key.is_none() {
            let aside = state::set_aside(&path)?;
            tracing::warn!("the local CA's key is damaged, and is now {}", aside.display());
        }
        Ok(key)
    }
}

fn store(directory: &Path, key: &KeyPair, pem: &str) -> io::Result<()> {
    let path = directory.join(CA_FILE);
    let is_renewal = path.exists();
    state::write(&directory.join(KEY_FILE), key.serialize_pem().as_bytes(), 0o600)
        .and_then(|()| state::write(&path, pem.as_bytes(), 0o644))
        .map_err(|why| io::Error::other(format!("{}: {why}", directory.display())))?;
    if is_renewal {
        tracing::warn!("{} was renewed; give https:// clients the new copy", path.display());
    }
    Ok(())
}

fn params(common_name: &str, now: SystemTime, days: u32) -> CertificateParams {
    let now = rcgen::date_time_ymd(1970, 1, 1) + since_epoch(now);
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    (params.not_before, params.not_after) = (now - DAY, now + DAY * days);
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    params
}

fn since_epoch(time: SystemTime) -> Duration {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

fn ip<const N: usize>(octets: &[u8; N]) -> Host
where
    IpAddr: From<[u8; N]>,
{
    Host::Ip((*octets).into())
}

impl ResolvesServerCert for LocalCa {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.issued.load().as_ref().map(|issued| issued.leaf.clone())
    }
}

impl std::fmt::Debug for LocalCa {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("LocalCa").field("names", &self.names).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ca(directory: &Path, names: &str) -> LocalCa {
        let names = names.split(' ').map(|name| name.parse().unwrap()).collect();
        LocalCa::new(Some(directory.into()), names, None)
    }

    #[test]
    fn it_is_renewed_with_the_same_key_before_it_expires_or_when_its_names_change() {
        let directory = tempfile::tempdir().unwrap();
        let after = |days: u32, names: &str| {
            let issued = ca(directory.path(), names).issue_if_due(SystemTime::now() + DAY * days);
            let pem = issued.unwrap().ca_pem.clone();
            (pem, std::fs::read(directory.path().join(KEY_FILE)).unwrap())
        };
        let first = after(0, "127.0.0.1 ::1 localhost");
        assert_eq!(after(CA_DAYS - LEAF_DAYS - 1, "127.0.0.1 ::1 localhost"), first);
        let renewed = after(CA_DAYS - LEAF_DAYS + 1, "127.0.0.1 ::1 localhost");
        let narrowed = after(CA_DAYS - LEAF_DAYS + 1, "127.0.0.1 localhost");
        assert!(renewed.0 != first.0 && narrowed.0 != renewed.0);
        assert!(renewed.1 == first.1 && narrowed.1 == first.1);
    }

    #[test]
    fn the_listeners_certificate_is_replaced_long_before_it_expires() {
        let ca = LocalCa::new(None, vec!["localhost".parse().unwrap()], None);
        let start = SystemTime::now();
        let leaf = |days| ca.issue_if_due(start + DAY * days).unwrap().leaf.cert.clone();
        let first = leaf(0);
        assert_eq!(leaf(1), first);
        assert_ne!(leaf(LEAF_DAYS / 2), first);
    }
}
