//! Resolving, dialling and relaying, and the streams that they work on.

mod batch;
mod dial;
pub mod dns;
pub mod http;
pub mod relay;
pub mod roaming;
mod socket;
mod stream;
pub mod tls;
pub mod uploads;

pub use dial::{Dialer, reaches};
pub use dns::Resolver;
pub use socket::{Socket, configure};
pub use stream::Stream;
