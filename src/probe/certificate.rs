//! Looks at the certificates that a server shows, whether or not they deserve trust.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use jiff::Timestamp;
use rustls::RootCertStore;
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use x509_parser::extensions::GeneralName;
use x509_parser::parse_x509_certificate;

use crate::failure::{Cause, Failure, Hop, Phase};
use crate::net::Stream;
use crate::net::tls::{self, Connector, PROVIDER, Trust};
use crate::node::files::Files;
use crate::node::trust_store;
use crate::target::Host;
use crate::text::{excerpt, listed};

/// How long before its end a certificate is warned of.
const NOTICE_SECONDS: i64 = 14 * 24 * 3600;

pub struct Chain {
    leaf: CertificateDer<'static>,
    rest: Vec<CertificateDer<'static>>,
    pub names: Vec<String>,
    /// Who signed the last certificate: the CA that a client has to trust.
    pub authority: String,
    not_before: Timestamp,
    not_after: Timestamp,
}

/// The CAs of a node.
#[derive(Clone)]
pub struct Roots {
    pub trusted: RootCertStore,
    /// Those that an administrator has added, which no public server has.
    added: RootCertStore,
    /// Those of the node's services, which do not have this process's `SSL_CERT_FILE`.
    of_services: Option<RootCertStore>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flaw {
    Expired,
    NotYetValid,
    Untrusted,
    OtherName,
}

impl Chain {
    /// Shakes hands with anybody. No secret may be sent on the stream that it gives.
    pub async fn fetch(
        stream: Stream,
        host: &Host,
        hop: &Hop,
        limit: Duration,
    ) -> Result<(Self, Stream), Failure> {
        let connector = Connector::new(Trust::Any, None);
        let connector = connector.map_err(|why| Failure::here(Cause::Tls, why))?;
        let stream = connector.connect(stream, host, hop, limit).await?;
        let chain = stream.tls().and_then(|tls| tls.peer_certificates()).and_then(Self::parse);
        let unreadable = "has a certificate that cannot be read";
        let unreadable = || Failure::new(hop.clone(), Phase::Tls, Cause::Tls, unreadable);
        Ok((chain.ok_or_else(unreadable)?, stream))
    }

    fn parse(certificates: &[CertificateDer<'static>]) -> Option<Self> {
        let (leaf, rest) = certificates.split_first()?;
        let (_, first) = parse_x509_certificate(leaf).ok()?;
        let (_, last) = parse_x509_certificate(certificates.last()?).ok()?;
        let alternatives = first.subject_alternative_name().ok().flatten();
        let names = alternatives.iter().flat_map(|it| &it.value.general_names);
        let names = names.filter_map(|name| match *name {
            GeneralName::DNSName(name) => Some(excerpt(name)),
            GeneralName::IPAddress(bytes) => {
                let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
                Some(v4.or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()?.to_string())
            }
            _ => None,
        });
        let time = |seconds| Timestamp::from_second(seconds).unwrap_or(Timestamp::MAX);
        Some(Self {
            leaf: leaf.clone(),
            rest: rest.to_vec(),
            names: names.collect(),
            authority: excerpt(&last.issuer().to_string()),
            not_before: time(first.validity().not_before.timestamp()),
            not_after: time(first.validity().not_after.timestamp()),
        })
    }

    /// Why a client that asks for `host` would refuse it. With no `roots`, any CA will do.
    pub fn flaw(&self, host: &Host, roots: Option<&RootCertStore>) -> Option<Flaw> {
        let is_named = || {
            let (leaf, name) = (ParsedCertificate::try_from(&self.leaf).ok()?, server_name(host)?);
            verify_server_name(&leaf, &name).ok()
        };
        if self.not_after < Timestamp::now() {
            Some(Flaw::Expired)
        } else if self.not_before > Timestamp::now() {
            Some(Flaw::NotYetValid)
        } else if roots.is_some_and(|roots| !self.leads_to(roots)) {
            Some(Flaw::Untrusted)
        } else {
            is_named().is_none().then_some(Flaw::OtherName)
        }
    }

    pub fn leads_to(&self, roots: &RootCertStore) -> bool {
        let algorithms = PROVIDER.signature_verification_algorithms.all;
        ParsedCertificate::try_from(&self.leaf).is_ok_and(|leaf| {
            let now = UnixTime::now();
            verify_server_cert_signed_by_trust_anchor(&leaf, roots, &self.rest, now, algorithms)
                .is_ok()
        })
    }

    /// A short-lived certificate is always near its end, so it gets less notice.
    pub fn expires_soon(&self) -> bool {
        let [start, now, end] =
            [self.not_before, Timestamp::now(), self.not_after].map(Timestamp::as_second);
        end - now < NOTICE_SECONDS.min((end - start) / 5)
    }

    pub fn fingerprint(&self) -> String {
        tls::fingerprint(&self.leaf)
    }

    /// The CA's subject and fingerprint, by which a person can tell whether a file holds that CA.
    pub fn authority_in_full(&self) -> String {
        let (authority, last) = (&self.authority, self.rest.last().unwrap_or(&self.leaf));
        let fingerprint = tls::fingerprint(last);
        match parse_x509_certificate(last).map(|(_, last)| last) {
            Ok(last) if last.subject() == last.issuer() => {
                format!("\"{authority}\" (SHA-256 {fingerprint})")
            }
            Ok(last) if !self.rest.is_empty() => {
                let subject = excerpt(&last.subject().to_string());
                format!("\"{authority}\" (by way of \"{subject}\", SHA-256 {fingerprint})")
            }
            _ => format!("\"{authority}\" (not sent, so its fingerprint is unknown)"),
        }
    }

    /// Words that complete "the certificate ...".
    pub fn describe(&self, flaw: Flaw, host: &Host) -> String {
        match flaw {
            Flaw::Expired => format!("expired at {}", self.not_after),
            Flaw::NotYetValid => format!("is not valid before {}", self.not_before),
            Flaw::Untrusted => {
                format!("is from {}, which is not trusted", self.authority_in_full())
            }
            Flaw::OtherName if self.names.is_empty() => format!("names no host, so not {host}"),
            Flaw::OtherName => format!("is for {}, not {host}", listed(&self.names)),
        }
    }
}

/// The text completes "the certificate ...".
impl fmt::Display for Chain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "is from \"{}\" and expires on {}", self.authority, self.not_after.strftime("%F"))
    }
}

impl Roots {
    /// This process's roots, and those among `files`, which may be another system's.
    pub fn of(files: &mut Files) -> Self {
        let roots = |pems: Vec<String>| pems.iter().flat_map(|pem| roots_in(pem).roots).collect();
        let added = roots(trust_store::added_authorities(files));
        let of_services: RootCertStore = roots(trust_store::of_services(files));
        let mut trusted = system_roots(None);
        trusted.extend(of_services.roots.iter().cloned());
        Self { trusted, added, of_services: Some(of_services).filter(|it| !it.is_empty()) }
    }

    /// Without those that only this process has.
    pub fn for_services(self) -> Self {
        Self { trusted: self.of_services.clone().unwrap_or(self.trusted), ..self }
    }

    /// As they would be if an administrator had added the CAs in `pem`.
    pub fn with(mut self, pem: &str) -> Self {
        for roots in [&mut self.trusted, &mut self.added].into_iter().chain(&mut self.of_services) {
            roots.extend(roots_in(pem).roots);
        }
        self
    }

    /// As they would be without the added file `pem`. A CA that another such file holds too stays.
    pub fn without(mut self, pem: &str) -> Self {
        for root in roots_in(pem).roots {
            let Some(index) = self.added.roots.iter().position(|it| *it == root) else { continue };
            self.added.roots.remove(index);
            if !self.added.roots.contains(&root) {
                for store in [&mut self.trusted].into_iter().chain(&mut self.of_services) {
                    store.roots.retain(|it| *it != root);
                }
            }
        }
        self
    }

    /// A sentence, if this process trusts `chain` and the node's runtimes would not.
    pub fn disagreement(&self, chain: &Chain) -> Option<String> {
        (!chain.leads_to(self.of_services.as_ref()?) && chain.leads_to(&self.trusted)).then(|| {
            let authority = chain.authority_in_full();
            format!(
                "the CA {authority} is not in the node's trust store, so though this shell trusts \
                 it, containerd and Docker would not"
            )
        })
    }

    /// Whether `chain` is not from a public CA. A server's own private CA looks the same.
    pub fn may_be_proxys(&self, chain: &Chain) -> bool {
        let public = self.of_services.as_ref().unwrap_or(&self.trusted);
        chain.leads_to(&self.added) || !chain.leads_to(public)
    }
}

/// The system's roots, and those in `ca_file`.
pub fn system_roots(ca_file: Option<&std::path::Path>) -> RootCertStore {
    match Trust::system(ca_file) {
        Ok(Trust::Roots(roots)) => roots,
        _ => RootCertStore::empty(),
    }
}

pub fn roots_in(pem: &str) -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(
        tls::files::parse_certificates(pem.as_bytes()).unwrap_or_default(),
    );
    roots
}

fn server_name(host: &Host) -> Option<ServerName<'static>> {
    match host {
        Host::Ip(address) => Some((*address).into()),
        Host::Name(name) => name.to_string().try_into().ok(),
    }
}
