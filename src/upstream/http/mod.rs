//! Requests toward an HTTP proxy, through whatever login it demands.

pub mod connect;
pub mod forward;
