//! Turns a column's sums into a row of the output, by way of the workspace if the keys are split.

use std::ops::Range;

use super::column::Column;
use super::softmax::Softmax;
use crate::cpu::decode::decode_run;
use crate::cpu::encode::encode_plain;
use crate::cpu::memory::{Scratch, row, row_mut, runs, slice, slice_mut, store_word, words};
use crate::cpu::rotation::unrotate;
use crate::cpu::simd::Simd;
use crate::limits::MAX_VALUE_DIM;
use crate::ops::{CheckedAttention, View};
use crate::spec::turbo::BLOCK;

/// Writes a column's row of the output, and its log-sum-exp. `totals` are its weighted values, as V stores
/// them.
///
/// # Safety
/// The operands must be admitted, and no other thread may write that row.
#[inline(always)]
pub unsafe fn finish(problem: &CheckedAttention, column: &Column, softmax: Softmax, totals: &[f64]) {
    let sink = problem.sinks.as_ref().map_or(f64::NEG_INFINITY, |sinks| {
        // SAFETY: there is a sink for each query head.
        f64::from(unsafe { words::<f32>(sinks, 0) }[column.index[2]])
    });
    let offset = column.score_offset(problem);
    let level = || log_add_exp(offset + f64::from(softmax.max) + softmax.sum.ln(), sink);
    if let Some(log_sum_exp) = &problem.log_sum_exp {
        // SAFETY: the caller vouches for it.
        unsafe { store_word(log_sum_exp, column.index, level() as f32) };
    }
    if let Some(joined) = &problem.joined {
        // In f32, a huge score would round the sum away.
        // SAFETY: the caller vouches for it.
        unsafe { row_mut(joined, column.index)[..size_of::<f64>()].copy_from_slice(&level().to_ne_bytes()) };
    }
    // SAFETY: the caller vouches for it.
    let row = unsafe { row_mut(&problem.out, column.index) };
    if softmax.sum == 0.0 {
        return row.fill(0);
    }
    let sink_weight = (sink - offset - f64::from(softmax.max)).exp();
    let (factor, out) = (1.0 / (softmax.sum + sink_weight), &problem.out.layout);
    for (bytes, totals) in runs(out.format, out.dim()).zip(totals.chunks(BLOCK)) {
        let mut values = [0.0; BLOCK];
        for (value, total) in values.iter_mut().zip(totals) {
            *value = (total * factor) as f32;
        }
        if problem.unrotate_output {
            unrotate(&mut values);
        }
        encode_plain(out.format, &mut values, false, &mut row[bytes]);
    }
}

/// Adds to a column's sums the result over other keys that is in its row of the output.
///
/// # Safety
/// As for [`finish`], and each row of `log_sum_exp` must start with that result's, in f64.
#[inline(always)]
pub unsafe fn join_output<S: Simd>(
    simd: S,
    problem: &CheckedAttention,
    column: &Column,
    log_sum_exp: &View,
    softmax: &mut Softmax,
    totals: &mut [f64],
) {
    // SAFETY: the caller vouches for it.
    let (level, earlier) = unsafe { (row(log_sum_exp, column.index), row(&problem.out, column.index)) };
    let level =
        bytemuck::pod_read_unaligned::<f64>(&level[..size_of::<f64>()]) - column.score_offset(problem);
    softmax.raise(level as f32, totals);
    let (weight, out) = ((level - f64::from(softmax.max)).exp(), &problem.out.layout);
    softmax.sum += weight;
    for (bytes, totals) in runs(out.format, out.dim()).zip(totals.chunks_mut(BLOCK)) {
        for (total, value) in totals.iter_mut().zip(decode_run(simd, out.format, &earlier[bytes])) {
            *total += weight * f64::from(value);
        }
    }
}

fn log_add_exp(a: f64, b: f64) -> f64 {
    if a == f64::NEG_INFINITY { b } else { a.max(b) + (-(a - b).abs()).exp().ln_1p() }
}

/// Writes NaN for every head of some tokens.
///
/// # Safety
/// As for [`finish`], for each of those rows.
pub unsafe fn fail(problem: &CheckedAttention, batch: usize, tokens: Range<usize>) {
    let out = &problem.out.layout;
    for index in tokens.flat_map(|token| (0..out.heads()).map(move |head| [batch, token, head])) {
        // SAFETY: the caller vouches for it.
        let row = unsafe { row_mut(&problem.out, index) };
        for bytes in runs(out.format, out.dim()) {
            encode_plain(out.format, &mut [f32::NAN; BLOCK], false, &mut row[bytes]);
        }
        if let Some(log_sum_exp) = &problem.log_sum_exp {
            // SAFETY: the caller vouches for it.
            unsafe { store_word(log_sum_exp, index, f32::NAN) };
        }
    }
}

/// The workspace: for each row of Q and each split, the maximum, the sum, then the weighted values.
pub struct Partials<'a> {
    problem: &'a CheckedAttention,
    splits: usize,
    address: usize,
    words: usize,
}

impl<'a> Partials<'a> {
    pub fn new(problem: &'a CheckedAttention, splits: usize, address: usize) -> Self {
        Self { problem, splits, address, words: 2 + problem.stored_value_dim() }
    }

    #[inline(always)]
    fn address(&self, [batch, query, head]: [usize; 3], split: usize) -> usize {
        let q = &self.problem.q.layout;
        let row = (batch * q.tokens() + query) * q.heads() + head;
        self.address + (row * self.splits + split) * self.words * size_of::<f32>()
    }

    /// # Safety
    /// The workspace must be admitted, and no other thread may access this split of this column.
    #[inline(always)]
    pub unsafe fn store(&self, column: &Column, split: usize, softmax: Softmax, totals: &[f64]) {
        // SAFETY: the caller vouches for it.
        let words = unsafe { slice_mut::<f32>(self.address(column.index, split), self.words) };
        (words[0], words[1]) = (softmax.max, softmax.sum as f32);
        for (word, &total) in words[2..].iter_mut().zip(totals) {
            *word = total as f32;
        }
    }

    /// Writes the row of the output at `index`, from its first `splits`.
    ///
    /// # Safety
    /// As for [`finish`], and those splits of the row must have been stored.
    #[inline(always)]
    pub unsafe fn merge(&self, index: [usize; 3], splits: usize) {
        // SAFETY: the caller vouches for it.
        let parts = unsafe { slice::<f32>(self.address(index, 0), splits * self.words) };
        let mut scratch = Scratch::<f64, MAX_VALUE_DIM>::new();
        let (mut softmax, totals) = (Softmax::EMPTY, scratch.zeroed(self.words - 2));
        for part in parts.chunks_exact(self.words).filter(|part| part[1] != 0.0) {
            softmax.raise(part[0], totals);
            let factor = (f64::from(part[0]) - f64::from(softmax.max)).exp();
            softmax.sum += factor * f64::from(part[1]);
            for (total, &value) in totals.iter_mut().zip(&part[2..]) {
                *total += factor * f64::from(value);
            }
        }
        // SAFETY: the caller vouches for it.
        unsafe { finish(self.problem, &Column::new(self.problem, index), softmax, totals) }
    }
}
