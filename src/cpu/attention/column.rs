//! Which keys a row of Q sees, and what is added to their scores.

use std::f32::consts::LN_2;

use bytemuck::{Zeroable, cast, cast_slice};
use half::f16;

use super::{KeySet, TILE_KEYS};
use crate::cpu::math::tanh;
use crate::cpu::memory::{row, row_address, slice};
use crate::cpu::simd::{LANES, Simd};
use crate::ops::CheckedAttention;
use crate::spec::cache::RUN_TOKENS;

const HIDDEN: u16 = f16::NEG_INFINITY.to_bits();

#[derive(Clone, Copy)]
pub struct Column {
    /// `[batch, query, head]`.
    pub index: [usize; 3],
    /// The keys that `causal` and `window` leave.
    first_key: usize,
    end_key: usize,
    /// The one of them that is nearest the query, and how far that is.
    nearest_key: i32,
    nearest_distance: u32,
    slope: f32,
    mask_row: usize,
}

// SAFETY: every field is a number.
unsafe impl Zeroable for Column {}

impl Column {
    pub fn new(problem: &CheckedAttention, index: [usize; 3]) -> Self {
        let [_, query, head] = index;
        let (keys, position) = (problem.visible_keys(query), problem.first_position + query as i64);
        let nearest_key = position.min(keys.end as i64 - 1).max(keys.start as i64);
        Self {
            index,
            first_key: keys.start,
            end_key: keys.end,
            nearest_key: nearest_key as i32,
            nearest_distance: position.abs_diff(nearest_key) as u32,
            slope: slope(problem, problem.earlier_heads + head),
            mask_row: problem.mask.filter(|_| !keys.is_empty()).map_or(0, |mask| row_address(&mask, index)),
        }
    }

    /// What [`Self::adjust`] leaves out of every score. ALiBi's distances are taken from the nearest key,
    /// because f32 would lose the scores of a query that is far from all of its keys.
    pub fn score_offset(&self, problem: &CheckedAttention) -> f64 {
        let by_distance = problem.max_bias > 0.0 && problem.mask.is_none();
        if by_distance { -f64::from(self.slope) * f64::from(self.nearest_distance) } else { 0.0 }
    }

    #[inline(always)]
    pub fn sees_same_keys(&self, other: &Self) -> bool {
        (self.first_key, self.end_key, self.mask_row) == (other.first_key, other.end_key, other.mask_row)
    }

    /// The keys that it sees among the `len` from `start` on.
    ///
    /// # Safety
    /// The mask must be admitted, and those keys must exist.
    #[inline(always)]
    pub unsafe fn seen(&self, problem: &CheckedAttention, start: usize, len: usize) -> KeySet {
        let before = |key: usize| !KeySet::MAX.unbounded_shl(key.saturating_sub(start).min(len) as u32);
        let in_range = before(self.end_key) & !before(self.first_key);
        if problem.mask.is_none() || in_range == 0 {
            return in_range;
        }
        let mut shown = 0;
        // SAFETY: the caller vouches for it.
        for (key, entry) in unsafe { self.mask(start, len) }.into_iter().enumerate() {
            shown |= KeySet::from(entry != HIDDEN) << key;
        }
        in_range & shown
    }

    /// Turns the dot products with the `len` keys from `start` on into scores.
    ///
    /// # Safety
    /// As for [`Self::seen`].
    #[inline(always)]
    pub unsafe fn adjust<S: Simd>(
        &self,
        simd: S,
        problem: &CheckedAttention,
        start: usize,
        len: usize,
        scores: &mut [f32; TILE_KEYS],
    ) {
        let (scale, softcap, slope) = (problem.scale, problem.softcap, self.slope);
        for score in scores.iter_mut() {
            *score *= scale;
        }
        if let Some(table) = &problem.run_scores {
            // SAFETY: the table is the cache's own, and has a row for each column.
            let runs: &[f32] = cast_slice(unsafe { row(table, self.index) });
            for (key, score) in (start..start + len).zip(scores.iter_mut()) {
                *score += runs[key / RUN_TOKENS] * LN_2;
            }
        }
        if softcap != 0.0 {
            for score in scores.iter_mut() {
                *score = softcap * tanh::<S>(*score / softcap);
            }
        }
        if problem.mask.is_some() {
            // SAFETY: the caller vouches for it.
            let mask: [[u8; 2 * LANES]; TILE_KEYS / LANES] = cast(unsafe { self.mask(start, len) });
            for (scores, mask) in scores.as_chunks_mut::<LANES>().0.iter_mut().zip(mask) {
                *scores = cast(simd.mul_add(simd.splat(slope), simd.widen_f16(mask), cast(*scores)));
            }
        } else if problem.max_bias > 0.0 {
            let first = start as i32 - self.nearest_key;
            for (key, score) in scores.iter_mut().enumerate() {
                *score = S::scalar_mul_add(-slope, ((first + key as i32) as f32).abs(), *score);
            }
        }
    }

    #[inline(always)]
    unsafe fn mask(&self, start: usize, len: usize) -> [u16; TILE_KEYS] {
        // SAFETY: the mask's row has an aligned entry for each key.
        let entries = unsafe { slice::<u16>(self.mask_row + start * size_of::<f16>(), len) };
        if let Some(&whole) = entries.first_chunk() {
            return whole;
        }
        let mut padded = [HIDDEN; TILE_KEYS];
        padded[..len].copy_from_slice(entries);
        padded
    }
}

fn slope(problem: &CheckedAttention, head: usize) -> f32 {
    if problem.max_bias == 0.0 {
        return 1.0;
    }
    let power = problem.slope_heads;
    let half_steps = if head < power { 2 * (head + 1) } else { 2 * (head - power) + 1 };
    (-f64::from(problem.max_bias) * half_steps as f64 / (2 * power) as f64).exp2() as f32
}
