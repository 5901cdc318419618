//! The server that a redirected client names in its first bytes. Nothing is terminated.

use std::mem::MaybeUninit;

use rustls::server::Acceptor;

use super::head::{has_looped, host_name};
use crate::net::http::MAX_FIELDS;
use crate::net::tls::HANDSHAKE;
use crate::target::Name;

#[derive(Debug, PartialEq, Eq)]
pub enum SniffedHost {
    Tls(Option<Name>),
    /// A request for a web server.
    Http(Option<Name>),
    /// A request that this instance sent.
    Own,
    Unknown,
}

impl SniffedHost {
    /// Gives `None` until there are enough bytes to tell. `via` is this process's entry in `Via`.
    pub fn parse(bytes: &[u8], via: &str) -> Option<Self> {
        if *bytes.first()? == HANDSHAKE { Self::tls(bytes) } else { Self::http(bytes, via) }
    }

    pub fn name(&self) -> Option<&Name> {
        match self {
            Self::Tls(name) | Self::Http(name) => name.as_ref(),
            Self::Own | Self::Unknown => None,
        }
    }

    fn tls(mut bytes: &[u8]) -> Option<Self> {
        let mut acceptor = Acceptor::default();
        while !bytes.is_empty() {
            match acceptor.read_tls(&mut bytes).ok().map(|_| acceptor.accept()) {
                Some(Ok(None)) => {}
                Some(Ok(Some(accepted))) => {
                    let name =
                        accepted.client_hello().server_name().and_then(|name| name.parse().ok());
                    return Some(Self::Tls(name));
                }
                _ => return Some(Self::Unknown),
            }
        }
        None
    }

    fn http(bytes: &[u8], via: &str) -> Option<Self> {
        let mut fields = [const { MaybeUninit::uninit() }; MAX_FIELDS];
        let mut request = httparse::Request::new(&mut []);
        match request.parse_with_uninit_headers(bytes, &mut fields) {
            Ok(httparse::Status::Partial) => None,
            Ok(_) if has_looped(request.headers, via) => Some(Self::Own),
            // Any other form is meant for a proxy at the original address.
            Ok(_) if request.path.is_some_and(|path| path.starts_with('/')) => {
                Some(Self::Http(host_name(request.headers)))
            }
            _ => Some(Self::Unknown),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rustls::{ClientConfig, ClientConnection, RootCertStore};

    use super::*;
    use crate::net::tls::PROVIDER;

    #[test]
    fn a_client_hello_in_many_records_gives_its_name_only_once_it_is_whole() {
        let mut config = ClientConfig::builder_with_provider(PROVIDER.clone())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(RootCertStore::empty())
            .with_no_client_auth();
        config.max_fragment_size = Some(512);
        config.alpn_protocols = vec![vec![b'x'; 200]; 100];
        let name = "Registry.Example".try_into().unwrap();
        let mut client = ClientConnection::new(Arc::new(config), name).unwrap();
        let mut hello = Vec::new();
        while client.wants_write() {
            client.write_tls(&mut hello).unwrap();
        }

        for length in (0..hello.len()).step_by(997) {
            assert_eq!(SniffedHost::parse(&hello[..length], "via"), None);
        }
        assert_eq!(
            SniffedHost::parse(&hello, "via"),
            Some(SniffedHost::Tls("registry.example".parse().ok()))
        );
    }

    #[test]
    fn other_first_bytes_are_told_apart() {
        for (bytes, sniffed) in [
            (
                "GET / HTTP/1.1\r\nHost: a.example:81\r\n\r\n",
                SniffedHost::Http("a.example".parse().ok()),
            ),
            ("GET / HTTP/1.1\r\nHost: 10.0.0.1\r\n\r\n", SniffedHost::Http(None)),
            ("CONNECT a:1 HTTP/1.1\r\nVia: 1.1 us\r\n\r\n", SniffedHost::Own),
            ("CONNECT a:1 HTTP/1.1\r\n\r\n", SniffedHost::Unknown),
            ("SSH-2.0-OpenSSH\r\n", SniffedHost::Unknown),
        ] {
            assert_eq!(SniffedHost::parse(bytes.as_bytes(), "1.1 us"), Some(sniffed));
        }
    }
}
