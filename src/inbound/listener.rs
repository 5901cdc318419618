//! Accepts connections, and starts a task for each.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;

use super::capacity::ConnectionPermit;
use super::shared::{Arrival, Inbound};
use super::{dns, proxy, transparent};
use crate::net::Socket;

/// How a listener's clients come to it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Proxy,
    Transparent,
    Dns,
}

/// Serves the connections of the listener that is bound to `local`, until it is dropped.
pub async fn accept(
    inbound: Arc<Inbound>,
    listener: Arc<TcpListener>,
    local: SocketAddr,
    mode: Mode,
) {
    let mut is_failing = false;
    loop {
        match listener.accept().await {
            Ok((tcp, address)) => {
                is_failing = false;
                let address = SocketAddr::new(address.ip().to_canonical(), address.port());
                let limits = inbound.snapshot.load().gateway.config.limits;
                let permit = ConnectionPermit::take(&inbound.capacity, &limits, address.ip());
                let Some(permit) = permit else { continue };
                let arrival = Box::new(Arrival { socket: Socket::accepted(tcp), address, local });
                match mode {
                    Mode::Proxy => tokio::spawn(proxy::serve(inbound.clone(), arrival, permit)),
                    Mode::Dns => tokio::spawn(dns::serve(inbound.clone(), arrival, permit)),
                    Mode::Transparent => {
                        tokio::spawn(transparent::serve(inbound.clone(), arrival, permit))
                    }
                };
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            // Out of descriptors, most likely. Clients wait in the backlog until some are free.
            Err(error) => {
                if !std::mem::replace(&mut is_failing, true) {
                    tracing::warn!(address = %local, "cannot accept connections: {error}");
                }
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}
