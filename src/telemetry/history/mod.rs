//! The history of the targets that went upstream, which `firsthop report` and doctor read.

mod recorder;
mod store;
mod summary;
mod visits;

pub use recorder::{flush, keep_in};
pub(super) use recorder::{note_connection, note_failure};
pub use summary::{Entry, Summary};
pub use visits::private_address;
