//! The connections that firsthop has opened for redirected clients.
//!
//! If one of them arrives at the transparent port, the firewall does not spare firsthop's own
//! traffic, and to serve it would start a loop.

use std::collections::HashSet;
use std::net::SocketAddr;

use parking_lot::Mutex;

#[derive(Default)]
pub struct OwnTunnels(Mutex<HashSet<Ends>>);

/// Source and destination. Connections to different destinations may have the same source.
type Ends = (SocketAddr, SocketAddr);

/// Keeps a connection in the set until it is dropped.
pub struct Entry<'a>(&'a OwnTunnels, Ends);

impl OwnTunnels {
    pub fn insert(&self, ends: Ends) -> Entry<'_> {
        self.0.lock().insert(ends);
        Entry(self, ends)
    }

    pub fn contains(&self, ends: Ends) -> bool {
        self.0.lock().contains(&ends)
    }
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        self.0.0.lock().remove(&self.1);
    }
}
