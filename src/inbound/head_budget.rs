//! A bound on the memory that all unfinished heads hold together.
//!
//! Only a head that is both large and still incomplete draws on it. So however many slow or
//! hostile senders have used it up, an ordinary request is served.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::failure::{Cause, Failure};

/// What each connection may hold without drawing on the budget.
pub const FREE: usize = 4 << 10;
const TOTAL: usize = 16 << 20;

#[derive(Default)]
pub struct HeadBudget {
    used: AtomicUsize,
}

/// One connection's part of the budget, until it is dropped.
pub struct Share<'a> {
    budget: &'a HeadBudget,
    held: usize,
}

impl HeadBudget {
    pub fn share(&self) -> Share<'_> {
        Share { budget: self, held: 0 }
    }
}

impl Share<'_> {
    /// Makes room for a head of `length` bytes. Only other heads count against it, so a lone one
    /// can always reach `limits.head_size`.
    pub fn cover(&mut self, length: usize) -> Result<(), Failure> {
        let more @ 1.. = length.saturating_sub(FREE + self.held) else { return Ok(()) };
        let others = self.budget.used.fetch_add(more, Relaxed) - self.held;
        self.held += more;
        if others >= TOTAL {
            let why = "too many clients are in the middle of sending a large head; try again";
            return Err(Failure::here(Cause::Limit, why));
        }
        Ok(())
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        if self.held > 0 {
            self.budget.used.fetch_sub(self.held, Relaxed);
        }
    }
}
