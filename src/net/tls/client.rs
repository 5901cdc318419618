//! The one TLS client.

use std::io;
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::pki_types::ServerName;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, ClientConfig, RootCertStore};
use tokio_rustls::{TlsConnector, TlsStream};

use super::files;
use super::key_holder::KeyHolder;
use super::provider::{ALPN, PROVIDER};
use crate::failure::{Cause, Failure, Hop, Phase};
use crate::net::stream::Stream;
use crate::target::Host;

static SYSTEM_ROOTS: LazyLock<RootCertStore> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots
});

/// Which servers to believe.
pub enum Trust {
    Roots(RootCertStore),
    /// Only the certificate with this fingerprint, whoever signed it and whatever it names.
    Pin(String),
    /// Any certificate, for looking at one or for a kubeconfig that says so. No setting of
    /// firsthop's leads here.
    Any,
}

#[derive(Clone)]
pub struct Connector(TlsConnector);

impl Trust {
    /// The system's roots, and those in `ca_file`. It reads files, so a thread that carries traffic
    /// calls [`Connector::system`] instead.
    pub fn system(ca_file: Option<&Path>) -> Result<Self, String> {
        let mut roots = SYSTEM_ROOTS.clone();
        if let Some(path) = ca_file {
            let (usable, _) = roots.add_parsable_certificates(files::certificates(path)?);
            if usable == 0 {
                return Err(format!("{} holds no certificate that can be a root", path.display()));
            }
        }
        Ok(Self::Roots(roots))
    }
}

impl Connector {
    /// Trusts the system's roots and those in `ca_file`, which a blocking thread reads.
    pub async fn system(ca_file: Option<&Path>) -> Result<Self, String> {
        let ca_file = ca_file.map(Path::to_owned);
        let load = move || Self::new(Trust::system(ca_file.as_deref())?, None);
        tokio::task::spawn_blocking(load).await.map_err(|why| why.to_string())?
    }

    pub fn new(trust: Trust, identity: Option<CertifiedKey>) -> Result<Self, String> {
        let verifier: Arc<dyn ServerCertVerifier> = match trust {
            Trust::Pin(fingerprint) => Arc::new(KeyHolder { pin: Some(fingerprint) }),
            Trust::Any => Arc::new(KeyHolder { pin: None }),
            Trust::Roots(roots) => {
                (WebPkiServerVerifier::builder_with_provider(roots.into(), PROVIDER.clone())
                    .build())
                .map_err(|_| "no root certificate was found; install ca-certificates")?
            }
        };
        let builder = ClientConfig::builder_with_provider(PROVIDER.clone())
            .with_safe_default_protocol_versions()
            .map_err(|why| why.to_string())?
            .dangerous()
            .with_custom_certificate_verifier(verifier);
        let has_identity = identity.is_some();
        let mut config = match identity {
            Some(key) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(key))),
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![ALPN.to_vec()];
        if has_identity {
            // Squid aborts the resumption of a session that had a client certificate.
            config.resumption = rustls::client::Resumption::disabled();
        }
        Ok(Self(Arc::new(config).into()))
    }

    /// Shakes hands with `hop` over `stream`, expecting a certificate for `host`.
    pub async fn connect(
        &self,
        stream: Stream,
        host: &Host,
        hop: &Hop,
        limit: Duration,
    ) -> Result<Stream, Failure> {
        let why = "has a name that TLS cannot check";
        let unusable = |_| Failure::new(hop.clone(), Phase::Tls, Cause::Tls, why);
        let name = match host {
            Host::Ip(address) => ServerName::from(*address),
            Host::Name(name) => ServerName::try_from(name.to_string()).map_err(unusable)?,
        };
        match tokio::time::timeout(limit, Box::pin(self.0.connect(name, stream))).await {
            Ok(Ok(tls)) => Ok(TlsStream::from(tls).into()),
            Ok(Err(error)) => Err(Self::failure(hop, Phase::Tls, &error)),
            Err(_) => Err(Failure::timeout(hop.clone(), Phase::Tls, limit)),
        }
    }

    /// As [`Failure::io`], for a stream that may be TLS. In TLS 1.3 a server refuses a client's
    /// certificate only after the handshake, so any phase can meet such an error.
    pub fn failure(hop: &Hop, phase: Phase, error: &io::Error) -> Failure {
        use CertificateError as Bad;
        use rustls::AlertDescription as Alert;
        let Some(tls) = error.get_ref().and_then(|inner| inner.downcast_ref()) else {
            return Failure::io(hop.clone(), phase, error);
        };
        let fix = |setting: &str| match hop {
            Hop::Upstream(_) => format!("; set {setting}"),
            _ => String::new(),
        };
        let (cause, detail) = match tls {
            rustls::Error::InvalidCertificate(bad) => {
                let detail = match bad {
                    Bad::UnknownIssuer | Bad::BadSignature => {
                        format!("from a CA that is not trusted{}", fix("ca_file or pin_sha256"))
                    }
                    Bad::NotValidForName | Bad::NotValidForNameContext { .. } => {
                        format!("for another name ({bad}){}", fix("server_name or pin_sha256"))
                    }
                    Bad::Expired | Bad::ExpiredContext { .. } => "that has expired".to_owned(),
                    Bad::NotValidYet | Bad::NotValidYetContext { .. } => {
                        "that is not valid yet; check this host's clock".to_owned()
                    }
                    Bad::ApplicationVerificationFailure => {
                        "that does not match pin_sha256".to_owned()
                    }
                    _ => format!("that {}{}", flaw(bad), fix("pin_sha256")),
                };
                (Cause::Certificate, format!("has a certificate {detail}"))
            }
            rustls::Error::AlertReceived(
                Alert::CertificateRequired | Alert::BadCertificate | Alert::UnknownCA,
            ) => {
                let fix = fix("client_cert and client_key");
                (Cause::Certificate, format!("wants a client certificate that it trusts{fix}"))
            }
            rustls::Error::InvalidMessage(_) if phase == Phase::Tls => {
                (Cause::Protocol, "does not speak TLS".to_owned())
            }
            other => (Cause::Tls, format!("failed at TLS: {other}")),
        };
        Failure::new(hop.clone(), Phase::Tls, cause, detail)
    }
}

/// What keeps a certificate from being verified, whoever signed it.
fn flaw(bad: &CertificateError) -> String {
    let inner = match bad {
        CertificateError::UnsupportedSignatureAlgorithmContext { .. } => {
            return "is signed by an algorithm that is not accepted, such as SHA-1".into();
        }
        CertificateError::Other(other) => other.0.downcast_ref(),
        _ => None,
    };
    match inner {
        Some(webpki::Error::CaUsedAsEndEntity) => "is a CA's own, not a server's".into(),
        Some(webpki::Error::UnsupportedCertVersion) => "is of the obsolete version 1".into(),
        Some(other) => format!("cannot be verified ({other})"),
        None => format!("cannot be verified ({:.80})", bad.to_string()),
    }
}

/// The certificate that the far end of `stream` has shown.
pub fn peer_certificate(stream: &Stream) -> Option<&[u8]> {
    Some(stream.tls()?.peer_certificates()?.first()?)
}
