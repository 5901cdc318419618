//! A target in, and a connected stream or a failure out.
//!
//! The [`Gateway`] has three parts. The `router` decides between direct, upstream and refused;
//! `failover` turns that into next hops, with the PAC script's help, and tries them in turn; and
//! `direct` dials a target itself.

mod connector;
mod direct;
mod dispatch;
mod explain;
mod failover;
mod route;
mod router;
mod scripted;
pub mod stand_in;

pub use self::connector::{CurrentGateway, api_dialer, connector};
pub use self::dispatch::{Gateway, OwnAddresses};
pub use self::explain::{Destination, Explanation};
pub use self::route::Requester;
