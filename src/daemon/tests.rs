//! What only a daemon inside the test's own process can show.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tokio::io::{AsyncReadExt as _, AsyncWriteExt as _};
use tokio::net::{TcpListener, TcpStream};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use super::serving::Daemon;
use crate::config::{Config, Environment, Flags, Needs};

/// Panics in the task that writes the next connection's record, once it is set.
struct Trap(Arc<AtomicBool>);

impl Subscriber for Trap {
    fn event(&self, event: &Event<'_>) {
        let is_record = event.metadata().fields().field("outcome").is_some();
        assert!(!(is_record && self.0.swap(false, Relaxed)), "this panic is the test's own");
    }

    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}

/// The client's end and the origin's.
async fn tunnel(proxy: SocketAddr, origin: &TcpListener) -> (TcpStream, TcpStream) {
    let mut client = TcpStream::connect(proxy).await.unwrap();
    let request = format!("CONNECT {} HTTP/1.1\r\n\r\n", origin.local_addr().unwrap());
    client.write_all(request.as_bytes()).await.unwrap();
    let mut answer = Vec::new();
    while !answer.ends_with(b"\r\n\r\n") {
        answer.push(client.read_u8().await.unwrap());
    }
    assert!(answer.starts_with(b"HTTP/1.1 200 "));
    (client, origin.accept().await.unwrap().0)
}

#[tokio::test]
async fn a_panic_resets_its_own_connection_and_no_other() {
    let is_set = Arc::new(AtomicBool::new(true));
    // While there is only one subscriber, `tracing` caches what any thread's default wants.
    let _second = tracing::Dispatch::new(Trap(Arc::default()));
    let _trap = tracing::subscriber::set_default(Trap(is_set.clone()));
    let root = tempfile::tempdir().unwrap();
    let flags = Flags {
        root: Some(root.path().into()),
        listen: vec!["127.0.0.1:0".into()],
        no_discovery: true,
        ..Flags::default()
    };
    let config = Config::load(&flags, &Environment::default(), Needs::Everything).unwrap();
    let daemon = Daemon::start(config, Vec::new(), false).unwrap();
    let (proxy, origin) = (daemon.addresses()[0], TcpListener::bind("127.0.0.1:0").await.unwrap());
    let before = tunnel(proxy, &origin).await;

    let mut victim = TcpStream::connect(proxy).await.unwrap();
    victim.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();

    assert_eq!(victim.read_u8().await.unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert!(!is_set.load(Relaxed));
    assert_eq!(daemon.instance.inbound.capacity.open(), 1);
    for (mut client, mut server) in [before, tunnel(proxy, &origin).await] {
        client.write_u8(7).await.unwrap();
        assert_eq!(server.read_u8().await.unwrap(), 7);
    }
}
