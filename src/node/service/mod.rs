//! What a service would be started with, worked out from its manager's files.

mod definition;
mod manager;
mod openrc;
mod syntax;
mod systemd;
#[cfg(test)]
mod tests;

pub use self::definition::{Misread, Service};
pub use self::manager::Manager;
