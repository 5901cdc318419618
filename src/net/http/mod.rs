//! The parts of HTTP/1.1 that have to be known outside hyper.

mod framing;
pub mod head;

pub use framing::Framing;

/// The most fields in one head.
pub const MAX_FIELDS: usize = 512;
