//! Clients of every kind, each of which judges its own streams.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::Request;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use crate::daemon::PORT;
use crate::plan::{Dice, Kind, Order, Outcome, Plan, Protocol};
use crate::rig::Result;
use crate::rig::handshake::{self, Stream, Target};
use crate::servers::{HTTP_PORT, TUNNEL_PORT};
use crate::tally::Tally;
use crate::wire::{self, Body, Reset};

pub const CLIENTS: usize = 16;
/// A client's mean rest between streams, which is what paces the soak.
const REST_MS: u64 = 100;
const STUCK: Duration = Duration::from_secs(60);

pub struct Client<'a> {
    pub dice: Dice,
    pub tls: &'a TlsConnector,
    pub tally: &'a Tally,
}

pub fn trusting(ca_pem: &[u8]) -> Result<TlsConnector> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(ca_pem)?)?;
    let config = ClientConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(Arc::new(config).into())
}

/// A connection for plain requests. Dropping it closes it.
struct KeptAlive {
    sender: SendRequest<Body>,
    _driver: JoinSet<hyper::Result<()>>,
}

impl Client<'_> {
    pub async fn run_until(&mut self, end: Instant) {
        while Instant::now() < end {
            let protocol = self.dice.pick(&[Protocol::Http, Protocol::Connect, Protocol::Socks5]);
            let tls = protocol != Protocol::Socks5 && self.dice.roll(3) == 0;
            let kind = Kind { protocol, tls, upstream: self.dice.roll(2) == 0 };
            let mut connection = None;
            for _ in 0..if protocol == Protocol::Http { 1 + self.dice.roll(5) } else { 1 } {
                sleep(Duration::from_millis(self.dice.roll(2 * REST_MS))).await;
                let (plan, start) = (Plan::choose(&mut self.dice), Instant::now());
                match timeout(STUCK, self.stream(kind, plan, &mut connection)).await {
                    Ok((outcome, note)) => self.tally.record(kind, plan, start, outcome, &note),
                    Err(_) => {
                        self.tally.record_stuck(kind, plan);
                        break;
                    }
                }
            }
        }
    }

    /// The worse of what the two ends saw, and a note for whoever has to explain it.
    async fn stream(
        &self,
        kind: Kind,
        plan: Plan,
        connection: &mut Option<KeptAlive>,
    ) -> (Outcome, String) {
        let ticket = plan.announce();
        let seen = match kind.protocol {
            Protocol::Http => self.post(kind, plan, connection).await,
            _ => self.tunnel(kind, plan).await,
        };
        let client = *seen.as_ref().unwrap_or(&Outcome::Broken);
        if client != Outcome::Whole {
            *connection = None;
        }
        let origin = ticket.outcome().await;
        let seen = seen.map_or_else(|error| error.to_string(), |outcome| format!("{outcome:?}"));
        (client.max(origin), format!("client: {seen}; origin: {origin:?}"))
    }

    async fn tunnel(&self, kind: Kind, plan: Plan) -> Result<Outcome> {
        let (mut stream, reset) = self.dial(kind).await?;
        match kind.protocol {
            Protocol::Socks5 => handshake::socks5(&mut stream, target(kind, TUNNEL_PORT)).await?,
            _ => handshake::connect(&mut stream, target(kind, TUNNEL_PORT)).await?,
        }
        stream.write_u64(plan.id).await?;
        stream.flush().await?;
        let played =
            wire::exchange(stream, plan.up, plan.down, plan.order, Order::ClientFirst).await;
        Ok(played.map(|()| reset.disarm()).err().unwrap_or(Outcome::Whole))
    }

    async fn post(&self, kind: Kind, plan: Plan, kept: &mut Option<KeptAlive>) -> Result<Outcome> {
        let KeptAlive { sender, .. } = match kept {
            Some(connection) => connection,
            None => {
                // HTTP frames its messages, so here a plain close must do to show a cut.
                let (stream, reset) = self.dial(kind).await?;
                reset.disarm();
                let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
                kept.insert(KeptAlive { sender, _driver: JoinSet::from_iter([connection]) })
            }
        };
        let target = target(kind, HTTP_PORT);
        let request = Request::post(format!("http://{target}/{}", plan.id));
        let (mut head, ()) = request.header("host", target.to_string()).body(())?.into_parts();
        let body = wire::body(plan.up, &mut head.headers);
        sender.ready().await?;
        let (head, body) = sender.send_request(Request::from_parts(head, body)).await?.into_parts();
        if head.status != 200 {
            return Err(format!("{} {:?}", head.status, head.headers.get("proxy-status")).into());
        }
        Ok(wire::drain(body, plan.down).await.err().unwrap_or(Outcome::Whole))
    }

    async fn dial(&self, kind: Kind) -> Result<(Box<dyn Stream>, Reset)> {
        let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, PORT)).await?;
        let reset = Reset::arm(&stream)?;
        if !kind.tls {
            return Ok((Box::new(stream), reset));
        }
        Ok((Box::new(self.tls.connect(ServerName::try_from("localhost")?, stream).await?), reset))
    }
}

fn target(kind: Kind, port: u16) -> Target {
    if kind.upstream { Target::Remote(port) } else { Target::Local(port) }
}
