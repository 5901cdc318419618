//! HTTP/1.1 toward a next hop, and the parts of it that have to be known outside hyper.

mod body;
pub mod client;
mod framing;
pub mod head;
mod idle;
pub mod marks;
mod pool;
mod request;

pub use framing::Framing;
pub use head::MAX_FIELDS;
pub use idle::{IdlePool, PoolKey};
pub use pool::{Lease, LeasedResponse, Pool};
pub use request::Request;
