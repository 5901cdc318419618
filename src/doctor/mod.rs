//! `firsthop doctor`: examines the node, its cluster and its upstreams, and changes nothing.
//!
//! To add a finding, give it an id in [`finding`], report it from the file in [`checks`] that has
//! the first word of that id, and add its row to `docs/reference.md`. A new file in [`checks`] is
//! called from [`examine`]. What a check needs to know of the node's files is read in
//! [`crate::node`].
//!
//! doctor sends only these:
//!
//! | To | What |
//! |---|---|
//! | Each proxy | One CONNECT without credentials, and one for each different login |
//! | The API server | The lists that discovery makes, and a TLS handshake at each address |
//! | The daemon | `/readyz` and `/status`, and `OPTIONS *` to a listener that these do not name |
//! | A `host:port`, or else `example.com` | A connection by its route and, where TLS is spoken, `GET /` |
//! | A URL | A GET by its route and one directly, both without its login and its query |
//! | An image's registry | Anonymous GETs for a token, the manifest and the head of one blob |

mod advice;
mod checks;
mod context;
mod examine;
mod finding;
mod own_listeners;
mod proxy;
mod report;

pub use self::examine::{Subjects, examine};
pub use self::finding::{Finding, Severity};
