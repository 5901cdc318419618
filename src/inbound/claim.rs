//! The server that a redirected client names in its first bytes. Nothing is terminated.

use std::mem::MaybeUninit;
use std::net::SocketAddr;

use httparse::Header;
use rustls::server::Acceptor;

use super::head::{has_looped, named};
use crate::net::http::MAX_FIELDS;
use crate::net::tls::HANDSHAKE;
use crate::target::{Host, Name, Target};

#[derive(Debug, PartialEq, Eq)]
pub enum Claim {
    Tls(Option<Name>),
    /// A request for a web server.
    Http(Option<Name>),
    /// A request that this instance sent.
    Own,
    Unknown,
}

impl Claim {
    /// `None` while more bytes could tell. `via` is this instance's.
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

/// What a client asks for that dialled `original`, and perhaps named the server.
pub fn redirected_target(name: Option<Name>, original: SocketAddr) -> Target {
    Target { host: name.map_or(Host::Ip(original.ip()), Host::Name), port: original.port() }
}

/// The name in `Host`. An address there says nothing: the one that was dialled is known.
pub fn host_name(fields: &[Header<'_>]) -> Option<Name> {
    let host = str::from_utf8(named(fields, "host").next()?).ok()?;
    match Target::parse(host, Some(80)).ok()?.host {
        Host::Name(name) => Some(name),
        Host::Ip(_) => None,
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
            assert_eq!(Claim::parse(&hello[..length], "via"), None);
        }
        assert_eq!(Claim::parse(&hello, "via"), Some(Claim::Tls("registry.example".parse().ok())));
    }

    #[test]
    fn other_first_bytes_are_told_apart() {
        for (bytes, claim) in [
            ("GET / HTTP/1.1\r\nHost: a.example:81\r\n\r\n", Claim::Http("a.example".parse().ok())),
            ("GET / HTTP/1.1\r\nHost: 10.0.0.1\r\n\r\n", Claim::Http(None)),
            ("CONNECT a:1 HTTP/1.1\r\nVia: 1.1 us\r\n\r\n", Claim::Own),
            ("CONNECT a:1 HTTP/1.1\r\n\r\n", Claim::Unknown),
            ("SSH-2.0-OpenSSH\r\n", Claim::Unknown),
        ] {
            assert_eq!(Claim::parse(bytes.as_bytes(), "1.1 us"), Some(claim));
        }
    }
}
