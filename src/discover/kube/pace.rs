//! When to ask the API again. Every node runs an instance and all of them see an outage at the same
//! moment, so each wait has a random part, which grows with the cluster.

use std::hash::{BuildHasher as _, RandomState};
use std::time::Duration;

pub const FIRST_DELAY: Duration = Duration::from_millis(250);
pub const MAX_DELAY: Duration = Duration::from_secs(8);
/// For what is not expected to mend soon, and the most that a `Retry-After` can ask for.
pub const MAX_REST: Duration = Duration::from_mins(5);

/// With this, a cluster of any supported size makes about 250 attempts a second.
const SPREAD_PER_NODE: Duration = Duration::from_millis(4);
const MAX_NODES: usize = 5000;

/// A time from `least` up to half as much again.
pub fn jittered(least: Duration) -> Duration {
    least + up_to(least / 2)
}

/// How long this instance lets others go first, in a cluster of so many `nodes`.
pub fn turn(nodes: usize) -> Duration {
    up_to(SPREAD_PER_NODE * nodes.min(MAX_NODES) as u32)
}

fn up_to(most: Duration) -> Duration {
    most * u32::from(RandomState::new().hash_one(()) as u16) / (1 << 16)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_cluster_comes_back_evenly_and_a_small_one_at_once() {
        let mut each_second = [0; 20];
        (0..5000).for_each(|_| each_second[turn(5000).as_secs() as usize] += 1);
        assert!(each_second.iter().all(|count| (125..500).contains(count)), "{each_second:?}");
        assert!(turn(50) < FIRST_DELAY);
    }
}
