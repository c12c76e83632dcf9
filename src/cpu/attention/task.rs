//! Takes a tile of columns through one split of their keys: score, weigh and accumulate, tile by tile.

use std::ops::Range;

use bytemuck::{Zeroable, cast_ref, cast_slice, cast_slice_mut, from_bytes};

use super::column::Column;
use super::output::{Partials, finish, join_output};
use super::products::{KEY_GROUP, STRIP, accumulate, add_strip, members, score, sum_products};
use super::sequence::{Head, Sequence};
use super::softmax::Softmax;
use super::{KeySet, TILE_KEYS};
use crate::Format;
use crate::cpu::decode::decode;
use crate::cpu::memory::{Scratch, row, runs};
use crate::cpu::rotation::rotate;
use crate::cpu::simd::{LANES, Pair, Simd};
use crate::limits::{MAX_KEY_DIM, MAX_VALUE_DIM};
use crate::ops::CheckedAttention;
use crate::spec::turbo::BLOCK;

// These bound a task's stack to about 140 KB: 64 columns with heads of 128, and 16 with the largest.
const MOST_COLUMNS: usize = 64;
const QUERY_VALUES: usize = 16 * MAX_KEY_DIM;
const TOTAL_VALUES: usize = 16 * MAX_VALUE_DIM;
const DECODED_VALUES: usize = KEY_GROUP * MAX_KEY_DIM;
const VALUE_TILE_VALUES: usize = TILE_KEYS * BLOCK;

/// Values of a row of V that a lone column sums at a time.
const DIRECT_STRIP: usize = DIRECT_PAIRS * 2 * LANES;
const DIRECT_PAIRS: usize = 4;

/// Values from one decoded row of Q or K to the next.
fn key_width(problem: &CheckedAttention) -> usize {
    problem.k.layout.format.stored_dim(problem.k.layout.dim())
}

/// Values from one column's totals to the next. Those past the stored size are never used.
fn value_width(problem: &CheckedAttention) -> usize {
    problem.stored_value_dim().next_multiple_of(STRIP)
}

/// The most columns that a task takes: whole GQA groups, if one fits.
pub fn most_columns(problem: &CheckedAttention) -> usize {
    let most = MOST_COLUMNS.min(QUERY_VALUES / key_width(problem)).min(TOTAL_VALUES / value_width(problem));
    most - most % problem.group().min(most)
}

pub struct Task<'a> {
    pub sequence: &'a Sequence<'a>,
    pub kv_head: usize,
    /// Some of [the sequence's](Sequence::columns).
    pub columns: Range<usize>,
    pub split: usize,
    pub splits: usize,
}

impl Task<'_> {
    /// Stores each column's result in `partials`, or without them in the output.
    ///
    /// # Safety
    /// The operands must be admitted, the sequence must have no fault, and no other thread may run these
    /// columns and this split.
    #[inline(always)]
    pub unsafe fn run<S: Simd>(&self, simd: S, partials: Option<&Partials<'_>>) {
        let (sequence, problem, count) = (self.sequence, &self.sequence.problem, self.columns.len());
        let (key_width, value_width, group) = (key_width(problem), value_width(problem), problem.group());
        let mut columns = Scratch::<Column, MOST_COLUMNS>::new();
        let mut softmaxes = Scratch::<Softmax, MOST_COLUMNS>::new();
        let mut seen = Scratch::<KeySet, MOST_COLUMNS>::new();
        let mut scores = Scratch::<[f32; TILE_KEYS], MOST_COLUMNS>::new();
        let mut queries = Scratch::<f32, QUERY_VALUES>::new();
        let mut totals = Scratch::<f64, TOTAL_VALUES>::new();
        let mut decoded = Scratch::<f32, DECODED_VALUES>::new();
        let mut state = State {
            simd,
            problem,
            k: sequence.head(&problem.k, self.kv_head),
            v: sequence.head(&problem.v, self.kv_head),
            key_width,
            value_width,
            columns: columns.zeroed(count),
            softmaxes: softmaxes.zeroed(count),
            seen: seen.zeroed(count),
            scores: scores.zeroed(count),
            queries: queries.zeroed(count * key_width),
            totals: totals.zeroed(count * value_width),
            decoded: decoded.zeroed(VALUE_TILE_VALUES.max(KEY_GROUP * key_width)),
        };
        state.softmaxes.fill(Softmax::EMPTY);
        for (column, number) in state.columns.iter_mut().zip(self.columns.clone()) {
            *column =
                Column::new(problem, [sequence.batch, number / group, self.kv_head * group + number % group]);
        }

        let keys = self.keys();
        if !keys.is_empty() {
            let absent = sequence.compressed.clone().unwrap_or(0..0);
            // SAFETY: the operands are admitted, and the columns and keys exist.
            unsafe {
                state.load_queries();
                for keys in [keys.start..keys.end.min(absent.start), keys.start.max(absent.end)..keys.end] {
                    state.attend(keys);
                }
            }
        }

        let results = state.softmaxes.iter().zip(state.totals.chunks_exact_mut(value_width));
        for (column, (&(mut softmax), totals)) in state.columns.iter().zip(results) {
            // SAFETY: this task alone has this column and split.
            unsafe {
                if let Some(log_sum_exp) = &sequence.earlier_log_sum_exp {
                    join_output(simd, problem, column, log_sum_exp, &mut softmax, totals);
                }
                match partials {
                    Some(partials) => partials.store(column, self.split, softmax, totals),
                    None => finish(problem, column, softmax, totals),
                }
            }
        }
    }

    /// This split's part of the keys that `causal` and `window` leave to any of the columns.
    fn keys(&self) -> Range<usize> {
        let all = self.sequence.keys_of(&self.columns);
        let part = all.len().div_ceil(self.splits);
        all.start + self.split * part..all.end.min(all.start + (self.split + 1) * part)
    }
}

/// What a task works on. Each slice but the last has an entry or a row for each column.
///
/// The unsafe methods need the operands to be admitted, and the keys that they are given to exist.
struct State<'a, S> {
    simd: S,
    problem: &'a CheckedAttention,
    k: Head<'a>,
    v: Head<'a>,
    key_width: usize,
    value_width: usize,
    columns: &'a mut [Column],
    softmaxes: &'a mut [Softmax],
    /// The keys of the current tile that the column sees.
    seen: &'a mut [KeySet],
    /// The current tile's dot products, then its scores, then its weights.
    scores: &'a mut [[f32; TILE_KEYS]],
    queries: &'a mut [f32],
    totals: &'a mut [f64],
    /// Rows of K or V. Those of hidden keys hold leftovers.
    decoded: &'a mut [f32],
}

impl<S: Simd> State<'_, S> {
    #[inline(always)]
    unsafe fn attend(&mut self, keys: Range<usize>) {
        let simd = self.simd;
        // Decoded rows repay their stores only when columns share them, or when the decoding is long.
        let [k_is_direct, v_is_direct] = [self.problem.k.layout, self.problem.v.layout].map(|rows| {
            self.columns.len() == 1 && rows.format == Format::F16 && rows.dim() % DIRECT_STRIP == 0
        });
        // SAFETY: the caller vouches for the operands, and each tile lies within `keys`.
        unsafe {
            for start in keys.clone().step_by(TILE_KEYS) {
                let len = TILE_KEYS.min(keys.end - start);
                let wanted = self.find_seen(start, len);
                if wanted == 0 {
                    continue;
                }
                simd.vectorize(
                    #[inline(always)]
                    || if k_is_direct { self.score_f16(start, wanted) } else { self.score(start, wanted) },
                );
                simd.vectorize(
                    #[inline(always)]
                    || self.weigh(start, len),
                );
                simd.vectorize(
                    #[inline(always)]
                    || {
                        if v_is_direct {
                            self.accumulate_f16(start, wanted)
                        } else {
                            self.accumulate(start, wanted)
                        }
                    },
                );
            }
        }
    }

    #[inline(always)]
    unsafe fn load_queries(&mut self) {
        let q = &self.problem.q;
        for (column, query) in self.columns.iter().zip(self.queries.chunks_exact_mut(self.key_width)) {
            // SAFETY: each column is a row of Q.
            decode(self.simd, q.layout.format, unsafe { row(q, column.index) }, query);
            if self.problem.rotate_query {
                for block in query.as_chunks_mut().0 {
                    rotate(block);
                }
            }
        }
    }

    /// Returns the keys that any column sees.
    #[inline(always)]
    unsafe fn find_seen(&mut self, start: usize, len: usize) -> KeySet {
        let mut wanted = 0;
        for (index, column) in self.columns.iter().enumerate() {
            self.seen[index] = if index > 0 && column.sees_same_keys(&self.columns[index - 1]) {
                self.seen[index - 1]
            } else {
                // SAFETY: the caller vouches for it.
                unsafe { column.seen(self.problem, start, len) }
            };
            wanted |= self.seen[index];
        }
        wanted
    }

    #[inline(always)]
    unsafe fn score(&mut self, start: usize, wanted: KeySet) {
        let Self { simd, k, v, key_width: width, .. } = *self;
        let format = self.problem.k.layout.format;
        for first in (0..TILE_KEYS).step_by(KEY_GROUP) {
            let group = wanted >> first & ((1 << KEY_GROUP) - 1);
            if group == 0 {
                continue;
            }
            for slot in members(group) {
                let key = start + first + slot;
                v.prefetch(simd, key);
                // SAFETY: a key that a column sees exists.
                decode(simd, format, unsafe { k.row(key) }, &mut self.decoded[slot * width..][..width]);
            }
            score(
                simd,
                cast_slice(self.queries),
                cast_slice(self.decoded),
                width / LANES,
                first,
                self.scores,
            );
        }
    }

    /// For a lone column, straight from the cache.
    #[inline(always)]
    unsafe fn score_f16(&mut self, start: usize, wanted: KeySet) {
        let Self { simd, k, v, .. } = *self;
        let query: &[S::Vector] = cast_slice(self.queries);
        // SAFETY: the caller vouches for it.
        let rows = unsafe { k.tile(start, wanted) };
        for (group, rows) in rows.as_chunks::<KEY_GROUP>().0.iter().enumerate() {
            for slot in 0..KEY_GROUP {
                v.prefetch(simd, start + group * KEY_GROUP + slot);
            }
            let mut keys = [&[][..]; KEY_GROUP];
            for (key, row) in keys.iter_mut().zip(rows) {
                *key = &row.as_chunks().0[..query.len()];
            }
            self.scores[0].as_chunks_mut().0[group] = sum_products(
                simd,
                query.len(),
                #[inline(always)]
                |key, step| [query[step], simd.widen_f16(keys[key][step])],
            );
        }
    }

    #[inline(always)]
    unsafe fn weigh(&mut self, start: usize, len: usize) {
        for (index, scores) in self.scores.iter_mut().enumerate() {
            if self.seen[index] != 0 {
                // SAFETY: the caller vouches for it.
                unsafe { self.columns[index].adjust(self.simd, self.problem, start, len, scores) };
                let totals = &mut self.totals[index * self.value_width..][..self.value_width];
                self.softmaxes[index].weigh(self.simd, scores, self.seen[index], totals);
            }
        }
    }

    #[inline(always)]
    unsafe fn accumulate(&mut self, start: usize, wanted: KeySet) {
        let Self { simd, k, v, value_width: width, .. } = *self;
        let layout = self.problem.v.layout;
        let tile = &mut self.decoded[..VALUE_TILE_VALUES];
        for (run, bytes) in runs(layout.format, layout.dim()).enumerate() {
            for slot in members(wanted) {
                if run == 0 {
                    k.prefetch(simd, start + TILE_KEYS + slot);
                }
                // SAFETY: a key that a column sees exists.
                let row = unsafe { v.row(start + slot) };
                decode(simd, layout.format, &row[bytes.clone()], &mut tile[slot * BLOCK..][..BLOCK]);
            }
            let values = from_bytes(cast_slice_mut(tile));
            for strip in 0..BLOCK.min(width - run * BLOCK) / STRIP {
                let totals = &mut self.totals[run * BLOCK + strip * STRIP..];
                accumulate(simd, self.scores, self.seen, values, strip, totals, width);
            }
        }
    }

    /// For a lone column, straight from the cache.
    #[inline(always)]
    unsafe fn accumulate_f16(&mut self, start: usize, wanted: KeySet) {
        let Self { simd, k, v, value_width: width, .. } = *self;
        for slot in members(wanted) {
            k.prefetch(simd, start + TILE_KEYS + slot);
        }
        // SAFETY: the caller vouches for it.
        let rows = unsafe { v.tile(start, wanted) };
        for (strip, totals) in self.totals.as_chunks_mut::<DIRECT_STRIP>().0.iter_mut().enumerate() {
            add_strip::<S, 1, DIRECT_PAIRS>(
                simd,
                self.scores,
                wanted,
                #[inline(always)]
                |key| {
                    let halves: &[[_; 2]; DIRECT_PAIRS] =
                        cast_ref(&rows[key].as_chunks::<{ 2 * DIRECT_STRIP }>().0[strip]);
                    let mut values = [S::Pair::zeroed(); DIRECT_PAIRS];
                    for (pair, &[first, second]) in values.iter_mut().zip(halves) {
                        *pair = S::Pair::join(simd, simd.widen_f16(first), simd.widen_f16(second));
                    }
                    values
                },
                totals,
                width,
            );
        }
    }
}
