//! Attention with an online softmax.
//!
//! A *column* is one row of Q. A task takes a tile of the columns that share a KV head through one split
//! of their keys, so it decodes each row of K and V once for all of them. No task depends on another or on
//! the thread that runs it, and splits are merged in order.

mod column;
mod output;
mod products;
mod softmax;
mod task;

use super::simd::Simd;
use super::threads::for_each_task;
use crate::ops::CheckedAttention;
use output::Partials;
use task::Task;

/// Keys that are scored and weighed together.
const TILE_KEYS: usize = KeySet::BITS as usize;

/// A bit for each key of a tile.
type KeySet = u32;

const MULTIPLY_ADDS_PER_NANOSECOND: usize = 32;

/// Decoding a row takes about as long as using it for this many columns.
const DECODE_COLUMNS: usize = 3;

/// # Safety
/// As for [`Queue::attend`](crate::backend::Queue::attend).
pub unsafe fn attend<S: Simd>(simd: S, problem: &CheckedAttention, splits: usize, workspace: usize) {
    let (q, k) = (problem.q.layout, problem.k.layout);
    let partials = (splits > 1).then(|| Partials::new(problem, splits, workspace));
    let tile_columns = task::most_columns(problem);
    let tiles = problem.columns().div_ceil(tile_columns);
    let head_tiles = q.batch() * k.heads() * tiles;

    let keys = problem.visible_keys(q.tokens() - 1).len().max(TILE_KEYS);
    let multiply_adds = ((q.rows() + DECODE_COLUMNS * head_tiles) * (q.dim() + problem.stored_value_dim()))
        .saturating_mul(keys);
    for_each_task(head_tiles * splits, multiply_adds / MULTIPLY_ADDS_PER_NANOSECOND, &|index| {
        let (tile, index) = (index % tiles, index / tiles);
        let (kv_head, index) = (index % k.heads(), index / k.heads());
        let (split, batch) = (index % splits, index / splits);
        let columns = tile * tile_columns..problem.columns().min((tile + 1) * tile_columns);
        let task = Task { problem, batch, kv_head, columns, split, splits };
        simd.vectorize(
            #[inline(always)]
            // SAFETY: the operands are admitted, and no other task has these columns and this split.
            || unsafe { task.run(simd, partials.as_ref()) },
        );
    });

    if let Some(partials) = partials {
        let nanoseconds = q.rows() * splits * problem.stored_value_dim() / 4;
        for_each_task(q.rows(), nanoseconds, &|row| {
            let (entry, head) = (row / q.heads(), row % q.heads());
            simd.vectorize(
                #[inline(always)]
                // SAFETY: every split has been stored, and no other task has this row.
                || unsafe { partials.merge([entry / q.tokens(), entry % q.tokens(), head]) },
            );
        });
    }
}
