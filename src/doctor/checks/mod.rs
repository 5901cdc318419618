//! The checks. Each file is named for the first word of the ids that it reports, or for a part of
//! them that needs a file of its own.

pub mod api;
pub mod cluster;
pub mod daemon;
pub mod daemon_network;
pub mod image;
pub mod node;
pub mod service;
pub mod service_no_proxy;
pub mod service_restart;
pub mod target;
pub mod upstream;
pub mod upstream_history;
mod upstream_login;
