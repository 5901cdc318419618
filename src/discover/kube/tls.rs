//! TLS toward the API server, as its kubeconfig asks for it.

use rustls::RootCertStore;
use rustls::sign::CertifiedKey;

use crate::net::tls::files::{parse_certificates, parse_key};
use crate::net::tls::{Connector, PROVIDER, Trust};
use crate::node::kubeconfig::Credentials;

pub fn connector(credentials: &Credentials) -> Result<Connector, String> {
    Connector::new(trust(credentials)?, credentials.identity.as_ref().map(identity).transpose()?)
}

fn trust(credentials: &Credentials) -> Result<Trust, String> {
    if credentials.skip_verification {
        return Ok(Trust::Any);
    }
    let Some(pem) = &credentials.authority else { return Trust::system(None) };
    let certificates = parse_certificates(pem.as_bytes());
    let certificates = certificates.map_err(|why| format!("its certificate-authority {why}"))?;
    let mut roots = RootCertStore::empty();
    match roots.add_parsable_certificates(certificates) {
        (0, _) => Err("its certificate-authority holds no certificate that can be a root".into()),
        _ => Ok(Trust::Roots(roots)),
    }
}

/// The key is not checked against the certificate. That would refuse X.509 version 1, which the
/// API server takes.
fn identity((chain, key): &(String, String)) -> Result<CertifiedKey, String> {
    let chain = parse_certificates(chain.as_bytes());
    let chain = chain.map_err(|why| format!("its client-certificate {why}"))?;
    let key = parse_key(key.as_bytes()).map_err(|why| format!("its client-key {why}"))?;
    let key = PROVIDER.key_provider.load_private_key(key);
    let key = key.map_err(|_| "its client-key is of a kind that firsthop cannot use")?;
    Ok(CertifiedKey::new(chain, key))
}
