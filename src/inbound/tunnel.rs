//! A tunnel, whichever protocol asked for it.

use crate::failure::{Cause, Failure, Hop, Phase};
use crate::gateway::{Gateway, Requester};
use crate::net::relay::{self, Cut, Side};
use crate::net::{Socket, Stream};
use crate::target::Target;
use crate::telemetry::Record;

/// Holds nothing of the exchange that opened it, nor of the configuration.
pub struct Tunnel {
    client: Stream,
    server: Stream,
    record: Record,
}

impl Tunnel {
    /// `success` is the client's answer. It goes ahead of the server's first bytes, in one write.
    pub fn new(
        client: Stream,
        mut server: Stream,
        success: &[u8],
        mut record: Record,
    ) -> Box<Self> {
        server.unread(success);
        record.unmetered = success.len() as u64;
        Box::new(Self { client, server, record })
    }

    pub fn server_socket(&self) -> &Socket {
        self.server.socket()
    }

    pub async fn run(&mut self) {
        let Self { client, server, record } = self;
        let (carried, progress) = record.open_tunnel();
        let relayed = relay::run(client, server, carried, progress).await;
        record.conclude(relayed.map_err(|Cut { side, error }| {
            let hop = match (side, &record.target) {
                (Side::Server, Some(target)) => Hop::Origin(target.clone()),
                _ => Hop::Client,
            };
            let failure = Failure::io(hop, Phase::Relay, &error);
            match (side, &record.trail.upstream) {
                (Side::Server, Some(_)) => failure.and("or the upstream did"),
                _ => failure,
            }
        }));
    }
}

/// Opens the way to `target`, unless `client` hangs up first.
pub async fn open(
    gateway: &Gateway,
    target: Target,
    requester: Requester<'_>,
    client: &mut Stream,
    record: &mut Record,
) -> Result<Stream, Failure> {
    let hung_up = async {
        // One that has sent data and then a FIN has said all that it has to, and is listening.
        match if client.ahead().is_empty() { client.fill().await } else { Ok(1) } {
            Ok(0) => client.socket().abandoned().await,
            Ok(_) => client.socket().broken().await,
            Err(_) => {}
        }
    };
    tokio::select! {
        biased;
        opened = gateway.open(record.target.insert(target), requester, &mut record.trail) => opened,
        () = hung_up => Err(gone()),
    }
}

pub fn gone() -> Failure {
    Failure::client(Cause::Reset, "hung up before its answer")
}
