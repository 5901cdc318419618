//! TLS toward the API server, as its kubeconfig asks for it.

use std::sync::Arc;

use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, RootCertStore};

use crate::net::tls::files::{parse_certificates, parse_key};
use crate::net::tls::{KeyHolder, PROVIDER, Trust};
use crate::node::kubeconfig::Credentials;

pub fn config(credentials: &Credentials) -> Result<ClientConfig, String> {
    let builder = ClientConfig::builder_with_provider(PROVIDER.clone())
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?;
    let builder = if credentials.skip_verification {
        builder.dangerous().with_custom_certificate_verifier(Arc::new(KeyHolder { pin: None }))
    } else {
        builder.with_root_certificates(roots(credentials.authority.as_deref())?)
    };
    let Some((chain, key)) = &credentials.identity else {
        return Ok(builder.with_no_client_auth());
    };
    let chain = parse_certificates(chain.as_bytes());
    let chain = chain.map_err(|why| format!("its client-certificate {why}"))?;
    let key = parse_key(key.as_bytes()).map_err(|why| format!("its client-key {why}"))?;
    let key = PROVIDER.key_provider.load_private_key(key);
    let key = key.map_err(|_| "its client-key is of a kind that firsthop cannot use")?;
    // `with_client_auth_cert` would refuse X.509 version 1, which the API server takes.
    let identity = SingleCertAndKey::from(CertifiedKey::new(chain, key));
    Ok(builder.with_client_cert_resolver(Arc::new(identity)))
}

fn roots(authority: Option<&str>) -> Result<RootCertStore, String> {
    let mut roots = RootCertStore::empty();
    if let Some(pem) = authority {
        let certificates = parse_certificates(pem.as_bytes());
        let certificates =
            certificates.map_err(|why| format!("its certificate-authority {why}"))?;
        roots.add_parsable_certificates(certificates);
    } else if let Trust::Roots(system) = Trust::system(None)? {
        roots = system;
    }
    Ok(roots)
}
