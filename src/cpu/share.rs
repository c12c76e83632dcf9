//! Shares the rows that an operator writes among tasks, so that no two of them write the same one.

use std::ops::Range;

use super::status::Status;
use super::threads::{for_each_task, threads};

/// Runs of 128 values that make a task worth having.
const TASK_RUNS: usize = 128;

/// The items that one task looks at.
///
/// Indices may name a token twice, so a scatter is shared out by destination: each task looks at every
/// index, and writes the tokens that it owns.
pub struct Share {
    pub items: Range<usize>,
    owner: usize,
    owners: usize,
}

impl Share {
    #[inline(always)]
    pub fn owns(&self, [batch, token]: [usize; 2]) -> bool {
        // Neighbours stay together, as they may share a cache line. The hash evens out strided indices.
        let hash = ((batch + token / 8) as u32).wrapping_mul(0x9e37_79b9);
        (u64::from(hash) * self.owners as u64) >> 32 == self.owner as u64
    }
}

pub struct Work {
    pub items: usize,
    /// Runs of 128 values in all the items, and a rough guess at the time of one.
    pub runs: usize,
    pub run_nanoseconds: usize,
    /// Whether indices say where the items go.
    pub scatters: bool,
}

impl Work {
    /// Runs `task` for each share, and collects the status bits that it returns.
    pub fn share_out(&self, status: &Status, task: &(dyn Fn(&Share) -> u32 + Sync)) {
        let most_tasks = if self.scatters { threads() } else { self.items };
        let tasks = self.runs.div_ceil(TASK_RUNS).min(most_tasks).max(1);
        let task_items = self.items.div_ceil(tasks);
        for_each_task(tasks, self.runs.saturating_mul(self.run_nanoseconds), &|index| {
            status.set(task(&if self.scatters {
                Share { items: 0..self.items, owner: index, owners: tasks }
            } else {
                let [start, end] = [index, index + 1].map(|index| self.items.min(index * task_items));
                Share { items: start..end, owner: 0, owners: 1 }
            }));
        });
    }
}
