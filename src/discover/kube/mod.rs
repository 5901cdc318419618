//! A small client for the Kubernetes API: list, then watch.
//!
//! It is not the `kube` crate, because three read-only resources and a dozen fields do not warrant
//! dozens of dependencies. That crate's client also obeys `HTTPS_PROXY`, which on a node points at
//! firsthop itself.

mod access;
mod api;
mod client;
mod follow;
mod list;
pub mod objects;
mod pace;
mod server;
mod tls;
mod update;

pub use self::access::ApiAccess;
pub use self::api::Api;
pub use self::objects::Kind;
pub use self::server::server_facts;
pub use self::update::{MAX_SIZE, Update, size_of_object, too_large};
