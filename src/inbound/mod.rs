//! The client's side: accept, sniff, parse a target, connect, relay.
//!
//! `listener` accepts a connection and gives it to `proxy` or `transparent`, which find out what
//! it speaks. `http` and `socks` read what it asks for. A plain request is then served by
//! `forward`, and everything else becomes a `tunnel`. `dns` serves the DNS listener.

mod body;
mod capacity;
mod dns;
mod forward;
pub mod head;
mod head_budget;
mod http;
mod listener;
mod one_request;
mod own_tunnels;
mod policy;
mod proxy;
mod refusal;
mod shared;
pub mod sniff;
mod socks;
pub mod socks4;
mod transparent;
mod tunnel;

pub use dns::receive;
pub use listener::{Mode, accept};
pub use policy::ClientPolicy;
pub use shared::{Inbound, Snapshot};
