//! Attention over a cache: score the mean keys, attend over the compressed rows, and join in the exact ones.

use std::f32::consts::LOG2_E;

use bytemuck::{cast_slice, cast_slice_mut};

use super::products::{KEY_GROUP, score};
use super::sequence::Sequence;
use super::{MULTIPLY_ADDS_PER_NANOSECOND, Schedule, TILE_KEYS, attend, task};
use crate::cpu::decode::decode;
use crate::cpu::memory::{Scratch, row, row_index, row_mut};
use crate::cpu::simd::{LANES, Simd};
use crate::cpu::threads::for_each_task;
use crate::limits::MAX_KEY_DIM;
use crate::ops::{CacheAttention, CacheLength, CheckedAttention, View};
use crate::spec::cache::RING_TOKENS;
use crate::{Format, Plan};

/// # Safety
/// As for [`CacheQueue::attend_cache`](crate::backend::CacheQueue::attend_cache), with the cache's `length`.
pub unsafe fn attend_cache<S: Simd>(
    simd: S,
    call: &CacheAttention,
    length: CacheLength,
    plan: &Plan,
    workspace: usize,
) {
    let exact = &call.exact;
    let multiply_adds =
        exact.q.layout.rows() * RING_TOKENS * (exact.q.layout.dim() + exact.stored_value_dim());
    let schedule = Schedule {
        tile_columns: task::most_columns(exact),
        most_splits: 1,
        splits_are_fixed: true,
        workspace,
        tile_keys: 0,
        nanoseconds: multiply_adds / MULTIPLY_ADDS_PER_NANOSECOND,
    };
    // SAFETY: the caller vouches for the operands, and the last sequence has only keys that the cache holds.
    unsafe {
        if let Some(means) = &call.means {
            score_means(simd, &call.compressed, means);
        }
        attend(simd, &call.compressed, plan, workspace);
        schedule.attend(simd, &Sequence::new(exact, 0).of_exact_rows(length, call.compressed.joined));
    }
}

/// Fills the call's `run_scores`.
///
/// # Safety
/// The operands must be admitted.
unsafe fn score_means<S: Simd>(simd: S, call: &CheckedAttention, means: &View) {
    let (q, runs, table) =
        (&call.q, means.layout.tokens(), call.run_scores.as_ref().expect("it is the output"));
    let (rows, dim) = (q.layout.rows(), q.layout.dim());
    for_each_task(rows, rows * runs * dim * 4 / MULTIPLY_ADDS_PER_NANOSECOND, &|index| {
        let index @ [.., head] = row_index(&q.layout, index);
        let (mut query, mut keys) =
            (Scratch::<f32, MAX_KEY_DIM>::new(), Scratch::<f32, { KEY_GROUP * MAX_KEY_DIM }>::new());
        let (query, keys, mut dots) = (query.zeroed(dim), keys.zeroed(KEY_GROUP * dim), [[0.0; TILE_KEYS]]);
        simd.vectorize(
            #[inline(always)]
            // SAFETY: the rows exist, and no other task has this one of the table.
            || unsafe {
                decode(simd, q.layout.format, row(q, index), query);
                let scores: &mut [f32] = cast_slice_mut(row_mut(table, index));
                for (first, scores) in (0..).step_by(KEY_GROUP).zip(scores.chunks_mut(KEY_GROUP)) {
                    for (run, key) in (first..runs).zip(keys.chunks_exact_mut(dim)) {
                        decode(simd, Format::F16, row(means, [0, run, head / call.group()]), key);
                    }
                    score(simd, cast_slice(query), cast_slice(keys), dim / LANES, 0, &mut dots);
                    scores
                        .iter_mut()
                        .zip(dots[0])
                        .for_each(|(score, dot)| *score = dot * call.scale * LOG2_E);
                }
            },
        );
    });
}
