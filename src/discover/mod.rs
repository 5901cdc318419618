//! Turns this host and its cluster into rules.
//!
//! The host, its files (`scan`) and the API (`kube`) each give facts. The `store` keeps the last
//! good ones, and `trust` judges them. The `engine` repeats that whenever a link, a file or the
//! API announces a change, and `service` runs it for the daemon and for the commands.

mod cni;
mod dialer;
mod engine;
mod guess;
mod host;
pub mod kube;
mod learned;
mod lock;
mod name_server;
pub mod scan;
mod service;
pub mod state;
mod status;
mod store;
pub mod trust;

pub use self::cni::leads_to_pods;
pub use self::dialer::{ApiDialer, all_private};
pub use self::learned::Learned;
pub use self::service::{Discovery, publish, survey, survey_in_full};
pub use self::state::published_file;
pub use self::status::SourceStatus;
