//! Attention with an online softmax.
//!
//! A *column* is one row of Q. A task takes a tile of the columns that share a KV head through one split
//! of their keys, so it decodes each row of K and V once for all of them. No task depends on another or on
//! the thread that runs it, and splits are merged in order.

mod cache;
mod column;
mod output;
pub(super) mod products;
mod sequence;
mod softmax;
mod task;
#[cfg(test)]
mod tests;

use super::simd::Simd;
use super::status::Status;
use super::threads::for_each_task;
use crate::Plan;
use crate::ops::CheckedAttention;
use crate::status::LENGTH_OUT_OF_RANGE;
pub use cache::attend_cache;
use output::{Partials, fail};
use sequence::Sequence;
use task::Task;

/// Keys that are scored and weighed together.
const TILE_KEYS: usize = KeySet::BITS as usize;

/// A bit for each key of a tile.
type KeySet = u32;

const MULTIPLY_ADDS_PER_NANOSECOND: usize = 32;

/// Decoding a row takes about as long as using it for this many columns.
const DECODE_COLUMNS: usize = 3;

/// A sequence whose length the planner did not know is not cut finer than this.
const LEAST_SPLIT_KEYS: usize = 4 * TILE_KEYS;

/// # Safety
/// As for [`Queue::attend`](crate::backend::Queue::attend).
pub unsafe fn attend<S: Simd>(simd: S, call: &CheckedAttention, plan: &Plan, workspace: usize) {
    let status = Status::default();
    // SAFETY: the operands are admitted, and with valid starts no two sequences have a row in common.
    unsafe {
        if sequence::has_valid_starts(call) {
            let (count, schedule) = (sequence::count(call), Schedule::new(call, plan, workspace));
            for_each_task(count, schedule.nanoseconds, &|index| {
                let sequence = Sequence::new(call, index);
                if let Some(fault) = sequence.fault() {
                    status.set(fault);
                    return fail(call, sequence.batch, sequence.tokens);
                }
                schedule.attend(simd, &sequence);
            });
        } else {
            status.set(LENGTH_OUT_OF_RANGE);
            fail(call, 0, 0..call.q.layout.tokens());
        }
        status.report(call.status.as_ref());
    }
}

/// How a call is cut into tasks.
struct Schedule {
    tile_columns: usize,
    /// The splits of a row that the workspace has room for.
    most_splits: usize,
    splits_are_fixed: bool,
    workspace: usize,
    /// The keys of every tile of one KV head, added up.
    tile_keys: usize,
    nanoseconds: usize,
}

impl Schedule {
    /// # Safety
    /// The operands must be admitted, and have valid starts.
    unsafe fn new(call: &CheckedAttention, plan: &Plan, workspace: usize) -> Self {
        let tile_columns = task::most_columns(call);
        let (mut tile_keys, mut column_keys) = (0usize, 0usize);
        for index in 0..sequence::count(call) {
            // SAFETY: the caller vouches for it.
            let sequence = unsafe { Sequence::new(call, index) };
            let columns = sequence.columns();
            let keys = sequence.keys_of(&columns).len().max(TILE_KEYS);
            tile_keys = tile_keys.saturating_add(keys.saturating_mul(columns.len().div_ceil(tile_columns)));
            column_keys = column_keys.saturating_add(keys.saturating_mul(columns.len()));
        }
        let multiply_adds = (column_keys.saturating_add(tile_keys.saturating_mul(DECODE_COLUMNS)))
            .saturating_mul(call.k.layout.heads() * (call.q.layout.dim() + call.stored_value_dim()));
        let nanoseconds = multiply_adds / MULTIPLY_ADDS_PER_NANOSECOND;
        let splits_are_fixed = plan.forces_splits || call.sequences.is_none();
        Self { tile_columns, most_splits: plan.splits(), splits_are_fixed, workspace, tile_keys, nanoseconds }
    }

    /// Where lengths differ, each sequence is split in proportion to its share of the keys.
    fn splits(&self, sequence: &Sequence<'_>) -> usize {
        if self.splits_are_fixed {
            return self.most_splits;
        }
        let keys = sequence.keys_of(&sequence.columns()).len();
        let share = self.most_splits.saturating_mul(keys).div_ceil(self.tile_keys.max(1));
        share.min(keys / LEAST_SPLIT_KEYS).clamp(1, self.most_splits)
    }

    /// Idle threads share its tasks, whichever thread began the sequence.
    ///
    /// # Safety
    /// The operands must be admitted, the sequence must have no fault, and no other thread may run it.
    unsafe fn attend<S: Simd>(&self, simd: S, sequence: &Sequence<'_>) {
        let (problem, columns, splits) = (&sequence.problem, sequence.columns(), self.splits(sequence));
        let partials = (splits > 1).then(|| Partials::new(problem, self.most_splits, self.workspace));
        let (kv_heads, tiles) = (problem.k.layout.heads(), columns.len().div_ceil(self.tile_columns));
        for_each_task(tiles * kv_heads * splits, self.nanoseconds, &|index| {
            let (first, index) = (columns.start + index % tiles * self.tile_columns, index / tiles);
            let (kv_head, split) = (index % kv_heads, index / kv_heads);
            let columns = first..columns.end.min(first + self.tile_columns);
            let task = Task { sequence, kv_head, columns, split, splits };
            simd.vectorize(
                #[inline(always)]
                // SAFETY: the caller vouches for the sequence, and no other task has these columns and split.
                || unsafe { task.run(simd, partials.as_ref()) },
            );
        });

        if let Some(partials) = partials {
            let heads = problem.q.layout.heads();
            let rows = sequence.tokens.len() * heads;
            for_each_task(rows, rows * splits * problem.stored_value_dim() / 4, &|row| {
                let index = [sequence.batch, sequence.tokens.start + row / heads, row % heads];
                simd.vectorize(
                    #[inline(always)]
                    // SAFETY: every split has been stored, and no other task has this row.
                    || unsafe { partials.merge(index, splits) },
                );
            });
        }
    }
}
