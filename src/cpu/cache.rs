//! The operators of the cache type.

use std::ops::Range;

use half::{f16, slice::HalfFloatSliceExt};

use super::decode::decode_run;
use super::encode::encode_run;
use super::memory::{row, row_mut, runs, slice_mut};
use super::simd::{Simd, with_best_simd};
use super::status::Status;
use super::threads::for_each_task;
use super::{CpuQueue, attention};
use crate::backend::CacheQueue;
use crate::ops::{CacheAppend, CacheAttention, CacheLength, CacheSide, View, exact_row};
use crate::spec::cache::{FIRST_TOKENS, RUN_TOKENS};
use crate::spec::turbo::BLOCK;
use crate::status::{NON_FINITE, SATURATED};
use crate::{Encoder, Format, Plan, Result};

const ENCODE_NANOSECONDS: usize = 500;

impl CacheQueue for CpuQueue {
    unsafe fn append_to_cache(&self, append: &CacheAppend) -> Result<()> {
        // SAFETY: the caller vouches for the operands, and that the tokens fit.
        unsafe { with_best_simd!(simd => append_tokens(simd, append)) };
        Ok(())
    }

    unsafe fn truncate_cache(&self, length: &View, tokens: usize) -> Result<()> {
        // SAFETY: the caller vouches for it.
        let length = unsafe { stored_length(length) };
        *length = length.truncated(tokens);
        Ok(())
    }

    unsafe fn add_means(&self, keys: &View, means: &View, first_key: usize) -> Result<()> {
        let [_, tokens, heads, _] = keys.layout.shape;
        for (token, head) in (0..tokens).flat_map(|token| (0..heads).map(move |head| (token, head))) {
            // SAFETY: the caller vouches for both rows.
            let (key, mean) = unsafe {
                (row_mut(keys, [0, token, head]), row(means, [0, (first_key + token) / RUN_TOKENS, head]))
            };
            let (key, mean): (&mut [f32], &[f16]) =
                (bytemuck::cast_slice_mut(key), bytemuck::cast_slice(mean));
            key.iter_mut().zip(mean).for_each(|(value, mean)| *value += mean.to_f32());
        }
        Ok(())
    }

    unsafe fn attend_cache(&self, call: &CacheAttention, plan: &Plan, workspace: usize) -> Result<()> {
        // SAFETY: the caller vouches for the operands.
        unsafe {
            with_best_simd!(simd => attention::attend_cache(simd, call, *stored_length(&call.length), plan, workspace))
        };
        Ok(())
    }
}

/// # Safety
/// `view` is a cache's length, which nothing else borrows.
unsafe fn stored_length<'a>(view: &View) -> &'a mut CacheLength {
    // SAFETY: the caller vouches for it.
    unsafe { &mut slice_mut(view.address(), 1)[0] }
}

/// # Safety
/// As for [`CacheQueue::append_to_cache`].
unsafe fn append_tokens<S: Simd>(simd: S, append: &CacheAppend) {
    // SAFETY: the caller vouches for it.
    let length = unsafe { stored_length(&append.lengths) };
    let (before, after) = (*length, length.appended(append.tokens(), append.values.is_none()));
    let (status, heads) = (Status::default(), append.keys.source.layout.heads());
    let aged = before.compressed().len()..after.compressed().len();
    let token_runs = aged.start / RUN_TOKENS..aged.end.div_ceil(RUN_TOKENS);
    for side in append.sides().filter(|_| !aged.is_empty()) {
        for_each_task(token_runs.len() * heads, aged.len() * heads * ENCODE_NANOSECONDS, &|index| {
            let first = (token_runs.start + index / heads) * RUN_TOKENS;
            let rows = first.max(aged.start)..aged.end.min(first + RUN_TOKENS);
            status.set(simd.vectorize(
                #[inline(always)]
                // SAFETY: no other task has these rows of this head.
                || unsafe { compress(simd, side, append.encoder, before.tokens(), rows, index % heads) },
            ));
        });
    }
    for position in after.exact().into_iter().flatten().filter(|&position| position >= before.tokens()) {
        status.set(simd.vectorize(
            #[inline(always)]
            // SAFETY: the token is a new one, and the row's last owner has been compressed.
            || unsafe { keep(simd, append, position - before.tokens(), exact_row(position)) },
        ));
    }
    *length = after;
    // SAFETY: the caller vouches for it.
    unsafe { status.report(Some(&append.status)) };
}

/// One run of 128 values in f16. Every token passes through that, so that its bytes do not depend on how it was
/// appended.
#[inline(always)]
fn load_halves<S: Simd>(simd: S, format: Format, bytes: &[u8], status: &mut u32) -> [f16; BLOCK] {
    let (mut values, largest) = (decode_run(simd, format, bytes), f16::MAX.to_f32());
    if !values.iter().fold(true, |fit, value| fit & (value.abs() <= largest)) {
        for value in values.iter_mut().filter(|value| !(-largest..=largest).contains(*value)) {
            *status |= if value.is_finite() { SATURATED } else { NON_FINITE };
            *value = if value.is_finite() { largest.copysign(*value) } else { f32::NAN };
        }
    }
    let mut halves = [f16::ZERO; BLOCK];
    halves.convert_from_f32_slice(&values);
    halves
}

/// Fills `rows`, which are all of one run, of one compressed head. The cache had `earlier_tokens`.
///
/// # Safety
/// The tokens must exist, and nothing else may access those rows or their mean.
#[inline(always)]
unsafe fn compress<S: Simd>(
    simd: S,
    side: &CacheSide,
    encoder: Encoder,
    earlier_tokens: usize,
    rows: Range<usize>,
    head: usize,
) -> u32 {
    let (stored, mut status) = (side.compressed.layout, 0);
    let mut loaded = [[0f32; BLOCK]; RUN_TOKENS];
    let loaded = &mut loaded[..rows.len()];
    for (run, written) in runs(stored.format, stored.dim()).enumerate() {
        let values = run * BLOCK..stored.dim().min((run + 1) * BLOCK);
        for (position, loaded) in (FIRST_TOKENS + rows.start..).zip(loaded.iter_mut()) {
            let (view, token) = (position.checked_sub(earlier_tokens))
                .map_or((&side.exact, exact_row(position)), |token| (&side.source, token));
            let view = view.slice(3, &values);
            // SAFETY: the caller vouches for it.
            let bytes = unsafe { row(&view, [0, token, head]) };
            load_halves(simd, view.layout.format, bytes, &mut status).convert_to_f32_slice(loaded);
        }
        let mut mean = [0f32; BLOCK];
        if let Some(means) = side.means {
            // SAFETY: the caller vouches for it.
            let bytes = unsafe { row_mut(&means.slice(3, &values), [0, rows.start / RUN_TOKENS, head]) };
            let halves: &mut [f16] = bytemuck::cast_slice_mut(bytes);
            // A run that a rollback cut keeps its mean.
            if rows.start.is_multiple_of(RUN_TOKENS) {
                halves.convert_from_f32_slice(&mean_of_finite(loaded)[..values.len()]);
            }
            halves.convert_to_f32_slice(&mut mean[..values.len()]);
        }
        for (token, values) in rows.clone().zip(loaded.iter_mut()) {
            values.iter_mut().zip(mean).for_each(|(value, mean)| *value -= mean);
            // SAFETY: the caller vouches for it.
            let bytes = unsafe { &mut row_mut(&side.compressed, [0, token, head])[written.clone()] };
            status |= encode_run(stored.format, values, true, encoder.search(&stored), bytes);
        }
    }
    status
}

#[inline(always)]
fn mean_of_finite(rows: &[[f32; BLOCK]]) -> [f32; BLOCK] {
    let (mut sums, mut counts) = ([0f32; BLOCK], [0f32; BLOCK]);
    for row in rows {
        for ((sum, count), value) in sums.iter_mut().zip(&mut counts).zip(row) {
            *sum += if value.is_nan() { 0.0 } else { *value };
            *count += f32::from(!value.is_nan());
        }
    }
    std::array::from_fn(|index| sums[index] / counts[index].max(1.0))
}

/// Stores a new token in an exact row. Its values become finite, as the GPU needs, and its key takes their NaN.
///
/// # Safety
/// The token and the row must exist, and nothing else may access the row.
#[inline(always)]
unsafe fn keep<S: Simd>(simd: S, append: &CacheAppend, token: usize, exact_row: usize) -> u32 {
    let mut all_heads = 0;
    for head in 0..append.keys.source.layout.heads() {
        let mut status = 0;
        let exact = |side: &CacheSide| {
            // SAFETY: the caller vouches for it.
            bytemuck::cast_slice_mut(unsafe { row_mut(&side.exact, [0, exact_row, head]) })
        };
        for side in append.sides() {
            // SAFETY: the caller vouches for it.
            let (source, layout) = (unsafe { row(&side.source, [0, token, head]) }, side.source.layout);
            for (read, written) in runs(layout.format, layout.dim()).zip(exact(side).chunks_mut(BLOCK)) {
                for (stored, half) in
                    written.iter_mut().zip(load_halves(simd, layout.format, &source[read], &mut status))
                {
                    *stored = if half.is_nan() { f16::ZERO } else { half };
                }
            }
        }
        if status & NON_FINITE != 0 {
            exact(&append.keys)[0] = f16::NAN;
        }
        all_heads |= status;
    }
    all_heads
}
