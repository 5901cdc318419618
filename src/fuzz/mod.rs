//! What the targets in `fuzz/` call. Each takes any bytes, and panics if a parser breaks a promise.
//!
//! Those that take a `root` want an empty directory, and read and write only below it.

mod checks;
mod config;
mod host;
mod http;
mod login;
mod node;
mod state;
#[cfg(test)]
mod tests;
mod urls;

pub use self::config::config;
pub use self::host::host;
pub use self::http::http;
pub use self::login::login;
pub use self::node::node;
pub use self::state::state;
pub use self::urls::urls;
