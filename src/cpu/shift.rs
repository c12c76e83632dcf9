//! The context shift: decodes the blocks that have a rotary value, turns each pair, and encodes them again.

use super::decode::decode_run;
use super::encode::encode_run;
use super::memory::{listed_index, locate_slot, row_mut, runs, words};
use super::rotation::unrotate_head;
use super::share::{Share, Work};
use super::simd::Simd;
use super::status::Status;
use crate::RopeStyle;
use crate::limits::MAX_KEY_DIM;
use crate::ops::CheckedShift;
use crate::spec::turbo::BLOCK;
use crate::status::{ROW_OUT_OF_RANGE, SATURATED};

const RUN_NANOSECONDS: usize = 400;

/// # Safety
/// As for [`Queue::shift`](crate::backend::Queue::shift).
pub unsafe fn shift<S: Simd>(simd: S, problem: &CheckedShift) {
    let status = Status::default();
    let work = Work {
        items: problem.keys,
        runs: problem.keys * problem.cache.layout.heads() * problem.runs().len(),
        run_nanoseconds: RUN_NANOSECONDS,
        scatters: problem.slots.is_some(),
    };
    work.share_out(&status, &|share| {
        simd.vectorize(
            #[inline(always)]
            // SAFETY: the operands are admitted, and no two shares have a slot in common.
            || unsafe { shift_share(simd, problem, share) },
        )
    });
    // SAFETY: the operands are admitted.
    unsafe { status.report(problem.status.as_ref()) };
}

/// # Safety
/// The operands must be admitted, and no other thread may access the share's slots.
#[inline(always)]
unsafe fn shift_share<S: Simd>(simd: S, problem: &CheckedShift, share: &Share) -> u32 {
    // SAFETY: the caller vouches for it.
    let (offsets, frequencies) =
        unsafe { (words::<i32>(&problem.offsets, 0), words::<f32>(&problem.frequencies, 0)) };
    let mut turns = [(0.0, 1.0); MAX_KEY_DIM / 2];
    let (turns, mut turns_offset) = (&mut turns[..frequencies.len()], 0);
    let mut status = 0;
    for key in share.items.clone() {
        // SAFETY: there is a slot for each key.
        let slot =
            problem.slots.as_ref().map_or(Some(key as u64), |slots| unsafe { listed_index(slots, key) });
        let Some(slot) = slot else { continue };
        let Some(place @ [batch, token]) = locate_slot(&problem.cache.layout, slot) else {
            status |= ROW_OUT_OF_RANGE;
            continue;
        };
        if offsets[key] == 0 || !share.owns(place) {
            continue;
        }
        // Most keys move as far as the one before.
        if offsets[key] != turns_offset {
            turns_offset = offsets[key];
            for (turn, &frequency) in turns.iter_mut().zip(frequencies) {
                *turn = (f64::from(turns_offset) * f64::from(frequency)).sin_cos();
            }
        }
        for head in 0..problem.cache.layout.heads() {
            // SAFETY: the row exists, and belongs to this share.
            let row = unsafe { row_mut(&problem.cache, [batch, token, head]) };
            status |= shift_blocks(simd, problem, turns, &mut row[problem.bytes()]);
        }
    }
    status
}

/// `turns` has the sine and cosine of each pair's angle.
#[inline(always)]
fn shift_blocks<S: Simd>(simd: S, problem: &CheckedShift, turns: &[(f64, f64)], blocks: &mut [u8]) -> u32 {
    let (format, dim) = (problem.cache.layout.format, problem.cache.layout.dim());
    let first_value = problem.start - problem.start % format.block_values();
    let runs = || runs(format, problem.start + problem.size - first_value).enumerate();
    let mut values = [[0.0; BLOCK]; MAX_KEY_DIM.div_ceil(BLOCK)];
    for (run, bytes) in runs() {
        values[run] = decode_run(simd, format, &blocks[bytes]);
        if format.is_turbo() {
            unrotate_head(&mut values[run], dim - first_value - run * BLOCK);
        }
    }
    let rotary = &mut values.as_flattened_mut()[problem.start - first_value..];
    let (step, apart) = match problem.style {
        RopeStyle::Neox => (1, turns.len()),
        RopeStyle::Interleaved => (2, 1),
    };
    let mut status = 0;
    for (pair, &(sin, cos)) in turns.iter().enumerate() {
        let (a, b) = (f64::from(rotary[step * pair]), f64::from(rotary[step * pair + apart]));
        rotary[step * pair] = saturate(a * cos - b * sin, &mut status);
        rotary[step * pair + apart] = saturate(a * sin + b * cos, &mut status);
    }
    for (run, bytes) in runs() {
        status |= encode_run(format, &mut values[run], true, problem.search, &mut blocks[bytes]);
    }
    status
}

/// A turn can take finite values past f32's range.
#[inline(always)]
fn saturate(value: f64, status: &mut u32) -> f32 {
    if value.is_finite() && value.abs() > f32::MAX.into() {
        *status |= SATURATED;
        return f32::MAX.copysign(value as f32);
    }
    value as f32
}
