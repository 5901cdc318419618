//! TLS toward a client that was given an `https://` proxy.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::SystemTime;

use rustls::ServerConfig;
use rustls::server::ResolvesServerCert;
use rustls::sign::SingleCertAndKey;
use tokio::task::spawn_blocking;
use tokio_rustls::{TlsAcceptor, TlsStream};

use super::files;
use super::local_ca::LocalCa;
use super::provider::{ALPN, PROVIDER};
use crate::config::Config;
use crate::net::stream::Stream;
use crate::sys;
use crate::target::Host;

pub struct Acceptor {
    acceptor: TlsAcceptor,
    local_ca: Option<Arc<LocalCa>>,
}

impl Acceptor {
    /// Reads the configured certificate, if there is one. It writes nothing.
    pub fn new(
        config: &Config,
        listeners: &[SocketAddr],
        previous: Option<&Self>,
    ) -> Result<Self, String> {
        let mut local_ca = None;
        let certificates: Arc<dyn ResolvesServerCert> = match &config.tls.identity {
            Some(identity) => Arc::new(SingleCertAndKey::from(files::identity(identity)?)),
            None => {
                let previous = previous.and_then(|previous| previous.local_ca.as_deref());
                let ca = LocalCa::new(config.state_dir.clone(), names(config, listeners), previous);
                local_ca.insert(Arc::new(ca)).clone()
            }
        };
        let mut server = ServerConfig::builder_with_provider(PROVIDER.clone())
            .with_safe_default_protocol_versions()
            .map_err(|why| why.to_string())?
            .with_no_client_auth()
            .with_cert_resolver(certificates);
        server.alpn_protocols = vec![ALPN.to_vec()];
        Ok(Self { acceptor: Arc::new(server).into(), local_ca })
    }

    /// The local CA's certificate as PEM, made now if need be so that clients can trust it
    /// before they connect. It blocks.
    pub fn prepare_local_ca(&self) -> Option<String> {
        self.local_ca.as_ref()?.prepare()
    }

    pub async fn accept(&self, stream: Stream) -> io::Result<Stream> {
        if let Some(ca) = self.local_ca.as_ref().filter(|ca| ca.is_due(SystemTime::now())).cloned()
        {
            // Making keys and storing them would hold up every other connection on this thread.
            spawn_blocking(move || ca.issue_if_due(SystemTime::now())).await?;
        }
        Ok(TlsStream::from(Box::pin(self.acceptor.accept(stream)).await?).into())
    }
}

/// What clients may call the listeners. The host's other addresses are left out, as each change
/// of one would need a new CA.
fn names(config: &Config, listeners: &[SocketAddr]) -> Vec<Host> {
    let addresses = listeners.iter().map(|listener| listener.ip().to_canonical());
    let is_shared = addresses.clone().any(|address| !address.is_loopback());
    let words = ["localhost".to_owned()].into_iter().chain(is_shared.then(sys::hostname));
    let addresses = addresses.chain([Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]);
    let mut names: Vec<Host> = (words.filter_map(|word| word.parse().ok()))
        .chain(addresses.filter(|address| !address.is_unspecified()).map(Host::Ip))
        .chain(config.tls.names.iter().cloned())
        .collect();
    names.sort_by_cached_key(Host::to_string);
    names.dedup();
    names
}
