//! What the daemon tells about itself: the log, the record of each connection, and their counts.

mod failures;
mod format;
pub mod history;
mod journal;
pub mod log;
mod protocol;
mod record;
mod tally;
mod targets;
mod writer;

pub use failures::FailureStatus;
pub use format::push_escaped;
pub use protocol::Protocol;
pub use record::{Record, RouteRecord};
pub use tally::{RouteStatus, Tally};
pub use targets::TargetStatus;
