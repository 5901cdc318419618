//! Certificates and keys as people save them: PEM in any text encoding, or DER.

use std::path::Path;

use rustls::pki_types::pem::PemObject as _;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

use super::key_holder::public_key;
use super::provider::PROVIDER;
use crate::config::Identity;
use crate::text;

const LARGEST: usize = 16 << 20;

/// At least one certificate.
pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    parse_certificates(&read(path)?).map_err(|why| format!("{} {why}", path.display()))
}

/// At least one certificate. An error continues a sentence about where the bytes are from.
pub fn parse_certificates(bytes: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    let certificates = match pem(bytes) {
        // The settings behind such a certificate may say that it is not to be trusted.
        Some(pem) if pem.contains("BEGIN TRUSTED CERT") && !pem.contains("BEGIN CERT") => {
            return Err("is in OpenSSL's own trust format; convert it with `openssl x509`".into());
        }
        Some(pem) => {
            let blocks = CertificateDer::pem_slice_iter(pem.as_bytes());
            let blocks: Vec<_> = blocks.collect::<Result<_, _>>().map_err(|_| "is damaged PEM")?;
            blocks.iter().flat_map(|block| in_der(block)).collect()
        }
        None => Vec::from_iter(in_der(bytes)),
    };
    if certificates.is_empty() {
        return Err("holds no X.509 certificate as PEM or DER; convert a .p7b or .pfx first".into());
    }
    Ok(certificates)
}

/// The certificates that `bytes` begin with, whatever white space follows each.
fn in_der(mut bytes: &[u8]) -> impl Iterator<Item = CertificateDer<'static>> {
    std::iter::from_fn(move || {
        let (rest, _) = x509_parser::parse_x509_certificate(bytes).ok()?;
        let certificate = bytes[..bytes.len() - rest.len()].to_vec();
        bytes = rest.trim_ascii_start();
        Some(certificate.into())
    })
}

/// An error continues a sentence about where the bytes are from, and quotes none of them.
pub fn parse_key(bytes: &[u8]) -> Result<PrivateKeyDer<'static>, &'static str> {
    let key = match pem(bytes) {
        Some(pem) if pem.contains("ENCRYPTED") => return Err("holds an encrypted key; decrypt it"),
        Some(pem) => PrivateKeyDer::from_pem_slice(pem.as_bytes()).ok(),
        None => PrivateKeyDer::try_from(bytes.to_vec()).ok(),
    };
    key.ok_or("holds no private key as PEM or DER")
}

/// A chain with the key that belongs to it.
pub fn identity(identity: &Identity) -> Result<CertifiedKey, String> {
    let (cert, key) = (identity.cert.display(), identity.key.display());
    let chain = certificates(&identity.cert)?;
    let private = parse_key(&read(&identity.key)?).map_err(|why| format!("{key} {why}"))?;
    let private = PROVIDER.key_provider.load_private_key(private);
    let private = private.map_err(|why| format!("cannot use {key}: {why}"))?;
    if chain.first().and_then(|leaf| public_key(leaf).ok()) != private.public_key() {
        return Err(format!("{key} is not the key of {cert}"));
    }
    Ok(CertifiedKey::new(chain, private))
}

fn read(path: &Path) -> Result<Vec<u8>, String> {
    text::read_bytes(path, LARGEST).map_err(|why| format!("cannot read {}: {why}", path.display()))
}

/// The text, if it is PEM, without the indentation and marks that pasting and `cat` leave.
fn pem(bytes: &[u8]) -> Option<String> {
    // The comments of a bundle may be in any encoding.
    let text = text::decode(bytes, None).lossy;
    let text = text.replace('\u{feff}', "").replace("----------", "-----\n-----");
    text.contains("-----BEGIN ")
        .then(|| text.lines().flat_map(|line| [line.trim(), "\n"]).collect())
}
