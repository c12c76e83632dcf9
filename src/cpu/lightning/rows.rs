//! Advances some rows of a state a chunk of tokens at a time, so that they are loaded once for the whole chunk.

use bytemuck::{cast, cast_slice, cast_slice_mut};

use super::Piece;
use crate::cpu::attention::products::dots;
use crate::cpu::memory::{Scratch, row, row_address, slice, slice_mut};
use crate::cpu::simd::{LANES, Simd};
use crate::cpu::{decode::decode, encode::encode_plain};
use crate::ops::{CheckedLightning, View};
use crate::spec::turbo::BLOCK;

/// With a chunk's queries and keys, they fit in the L1 cache.
pub const ROWS: usize = 32;
const CHUNK: usize = 16;
const MOST_VECTORS: usize = 128 / LANES;
/// Vectors of a row that are summed at a time.
const STRIP: usize = 8;

/// The powers of a head's factor, up to a chunk's length.
struct Decay([f64; CHUNK + 1]);

impl Decay {
    fn new(rate: f32) -> Self {
        /// Less would make subnormal products, which are very slow.
        const LEAST: f64 = 1e-30;
        let (factor, mut powers) = (f64::from(-rate).exp(), [1.0; CHUNK + 1]);
        for tokens in 1..=CHUNK {
            powers[tokens] = Some(powers[tokens - 1] * factor).filter(|&power| power >= LEAST).unwrap_or(0.0);
        }
        Self(powers)
    }

    #[inline(always)]
    fn over(&self, tokens: usize) -> f32 {
        self.0[tokens] as f32
    }

    /// What that rounds away. Near 1, it would add up over many steps.
    #[inline(always)]
    fn remainder(&self, tokens: usize) -> f32 {
        if self.0[tokens] > 0.5 { (self.0[tokens] - f64::from(self.over(tokens))) as f32 } else { 0.0 }
    }
}

/// The rows of `state`, `queries` and `keys` have `width` vectors.
pub struct StateRows<'a, S: Simd> {
    simd: S,
    width: usize,
    decay: Decay,
    state: &'a mut [S::Vector],
    queries: &'a mut [S::Vector],
    keys: &'a mut [S::Vector],
    values: [[f32; ROWS]; CHUNK],
}

impl<S: Simd> StateRows<'_, S> {
    /// Writes a piece's output and its rows of the final state.
    ///
    /// # Safety
    /// The operands must be admitted and have the piece and the slot, which no other thread may write.
    #[inline(always)]
    pub unsafe fn advance(simd: S, problem: &CheckedLightning, piece: &Piece, slot: usize, rate: f32) {
        let (format, dim) = (problem.k.layout.format, problem.k.layout.dim());
        let (width, longest) = (dim / LANES, piece.tokens.len().min(CHUNK));
        let mut state = Scratch::<_, { ROWS * MOST_VECTORS }>::new();
        let [mut queries, mut keys] = [const { Scratch::<_, { CHUNK * MOST_VECTORS }>::new() }; 2];
        let mut rows = StateRows {
            simd,
            width,
            decay: Decay::new(rate),
            state: state.zeroed(ROWS * width),
            queries: queries.zeroed(longest * width),
            keys: keys.zeroed(longest.next_multiple_of(LANES) * width),
            values: [[0.0; ROWS]; CHUNK],
        };
        let own_rows = |pool: &View| row_address(pool, [slot, piece.head, piece.first_row]);
        if let Some(pool) = &problem.initial_state {
            // SAFETY: the caller vouches for the slot, whose matrices are packed.
            cast_slice_mut(rows.state).copy_from_slice(unsafe { slice::<f32>(own_rows(pool), ROWS * dim) });
        }
        for first in piece.tokens.clone().step_by(CHUNK) {
            let live = CHUNK.min(piece.tokens.end - first);
            for token in 0..live {
                let index = [piece.batch, first + token, piece.head];
                // SAFETY: the caller vouches for the piece.
                let [q, k, v] = [&problem.q, &problem.k, &problem.v].map(|view| unsafe { row(view, index) });
                decode(simd, format, q, cast_slice_mut(&mut rows.queries[token * width..]));
                decode(simd, format, k, cast_slice_mut(&mut rows.keys[token * width..]));
                decode(simd, format, &v[2 * piece.first_row..][..2 * ROWS], &mut rows.values[token]);
                let mut out = [0.0; BLOCK];
                out[..ROWS].copy_from_slice(&rows.output(token).map(|sum| problem.scale * sum));
                // SAFETY: likewise.
                encode_plain(
                    format,
                    &mut out,
                    false,
                    cast_slice_mut(unsafe { piece.output(problem, first + token) }),
                );
            }
            rows.absorb(live);
        }
        if let Some(pool) = &problem.final_state {
            // SAFETY: as for the initial state.
            unsafe { slice_mut::<f32>(own_rows(pool), ROWS * dim) }.copy_from_slice(cast_slice(rows.state));
        }
    }

    /// From the state before the chunk, and its tokens up to this one.
    #[inline(always)]
    fn output(&self, token: usize) -> [f32; ROWS] {
        let (simd, width) = (self.simd, self.width);
        let query = &self.queries[token * width..];
        let mut sums = [simd.splat(0.0); ROWS / LANES];
        for (group, sum) in sums.iter_mut().enumerate() {
            let products = dots::<S, 1, LANES>(simd, query, &self.state[group * LANES * width..], width);
            *sum = simd.mul(cast(products), simd.splat(self.decay.over(token + 1)));
        }
        for first in (0..=token).step_by(LANES) {
            let scores = dots::<S, 1, LANES>(simd, query, &self.keys[first * width..], width);
            for (key, score) in (first..=token).zip(scores) {
                let weight = simd.splat(score * self.decay.over(token - key));
                for (sum, &values) in sums.iter_mut().zip(self.values[key].as_chunks::<LANES>().0) {
                    *sum = simd.mul_add(weight, cast(values), *sum);
                }
            }
        }
        cast(sums)
    }

    /// Moves the state to the end of a chunk.
    #[inline(always)]
    fn absorb(&mut self, live: usize) {
        let (simd, strips) = (self.simd, self.width / STRIP);
        for (token, values) in self.values[..live].iter_mut().enumerate() {
            let weight = self.decay.over(live - 1 - token);
            values.iter_mut().for_each(|value| *value *= weight);
        }
        let (decay, remainder) = (simd.splat(self.decay.over(live)), simd.splat(self.decay.remainder(live)));
        let keys = self.keys.as_chunks::<STRIP>().0;
        for (row, state) in self.state.chunks_exact_mut(self.width).enumerate() {
            for (strip, state) in state.as_chunks_mut::<STRIP>().0.iter_mut().enumerate() {
                let mut terms = *state;
                terms.iter_mut().for_each(|term| *term = simd.mul(remainder, *term));
                for (token, values) in self.values[..live].iter().enumerate() {
                    let value = simd.splat(values[row]);
                    for (term, &key) in terms.iter_mut().zip(&keys[token * strips + strip]) {
                        *term = simd.mul_add(value, key, *term);
                    }
                }
                for (sum, term) in state.iter_mut().zip(terms) {
                    *sum = simd.mul_add(decay, *sum, term);
                }
            }
        }
    }
}
