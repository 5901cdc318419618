//! What the targets in `fuzz/` call. Each takes any bytes, and panics if a parser breaks a promise.
//!
//! Beside the absence of panics and hangs, the targets check these things:
//!
//! - `config`: UTF-16 and CRLF read the same, a rule means the same alone and as printed, and
//!   neither an error nor `check` shows a secret.
//! - `host`: no variable makes a password show, and no entry or line voids its neighbour.
//! - `urls`: a target has one safe spelling, no password changes a URL's host, and `DIRECT` is
//!   first only if the script put it first.
//! - `http`: any split of the input gives the same result, the rules judge the host that hyper
//!   names, and a client adds no line to a CONNECT.
//! - `login`: no field hides a later one, echoed text stays quoted, and an NTLM answer is well
//!   formed and names only our service.
//! - `node`: any quoted value is read back, nothing outside `--root` is looked at, and no warning
//!   about a setting quotes it.
//! - `state`: what is read can be stored and read again, and each learned rule can match and is no
//!   wider than a /8.
//!
//! Those that take a `root` want an empty directory, and read and write only below it. No target
//! opens a socket.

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
