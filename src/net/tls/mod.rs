//! TLS on both sides. Only `http/1.1` is offered, and no client is asked for a certificate.

mod client;
pub mod files;
mod key_holder;
mod local_ca;
mod provider;
mod server;

pub use client::{Connector, Trust, peer_certificate};
pub use key_holder::fingerprint;
pub use local_ca::CA_FILE;
pub use provider::{HANDSHAKE, PROVIDER};
pub use server::Acceptor;
