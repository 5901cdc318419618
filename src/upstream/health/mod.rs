//! Marks a dead or hung upstream down, and probes it in the background until it is back.
//!
//! `state` has the rules, `probe` the requests that put an upstream to the test, and `monitor` runs
//! the second as the first asks.

mod monitor;
mod probe;
mod state;

pub use self::monitor::Monitor;
pub use self::state::{Event, ProbeTarget};
