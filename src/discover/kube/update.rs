//! What the API's client tells the fact store, and how much of it is kept.

use super::objects::Kind;
use crate::discover::status::Health;
use crate::node::facts::{Fact, Facts};
use crate::route::Provenance;

pub enum Update {
    /// The API server's host if that goes direct, or nothing.
    Server(Facts),
    Listed(Kind, Facts),
    /// The API lacks an optional kind, or refuses to list it.
    Withheld(Kind),
    /// One object and its facts. A deleted one has none.
    Changed(Kind, Provenance, Vec<Fact>),
    Health(Kind, Health),
}

/// How many objects and facts of one kind are kept, taken together. That is room for 70,000
/// dual-stack Nodes, where Kubernetes supports 5,000.
pub const MAX_SIZE: usize = 500_000;

/// What an object counts toward [`MAX_SIZE`]. One with no facts is not kept.
pub fn size_of_object(facts: &[Fact]) -> usize {
    if facts.is_empty() { 0 } else { 1 + facts.len() }
}

pub fn too_large() -> String {
    format!("the API has more than {MAX_SIZE} objects, names and addresses; ignoring new ones")
}
