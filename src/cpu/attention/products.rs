//! The two matrix products, over decoded rows. Each inner loop keeps eight vector sums in registers.

use bytemuck::{Zeroable, cast};

use super::{KeySet, TILE_KEYS};
use crate::cpu::simd::{LANES, Simd};
use crate::spec::turbo::BLOCK;

/// Keys that are decoded and scored at a time.
pub const KEY_GROUP: usize = LANES;

/// Values of a row of V that are summed at a time.
pub const STRIP: usize = STRIP_VECTORS * LANES;
const STRIP_VECTORS: usize = 4;

/// A run of 128 values from each row of a tile of V.
pub type ValueTile<S> = [[[<S as Simd>::Vector; STRIP_VECTORS]; BLOCK / STRIP]; TILE_KEYS];

/// The keys of a set, in order.
#[inline(always)]
pub fn members(mut keys: KeySet) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let key = std::num::NonZero::new(keys)?.trailing_zeros() as usize;
        keys &= keys - 1;
        Some(key)
    })
}

/// Stores each query's dot products with a group of keys, from `scores[..][first_key]` on. Rows have
/// `width` vectors.
#[inline(always)]
pub fn score<S: Simd>(
    simd: S,
    queries: &[S::Vector],
    keys: &[S::Vector],
    width: usize,
    first_key: usize,
    scores: &mut [[f32; TILE_KEYS]],
) {
    const HALF: usize = KEY_GROUP / 2;
    let (pairs, odd) = scores.as_chunks_mut::<2>();
    for (pair, scores) in pairs.iter_mut().enumerate() {
        for key in [0, HALF] {
            let dots = dots::<S, 2, HALF>(simd, &queries[2 * pair * width..], &keys[key * width..], width);
            scores[0][first_key + key..][..HALF].copy_from_slice(&dots[..HALF]);
            scores[1][first_key + key..][..HALF].copy_from_slice(&dots[HALF..]);
        }
    }
    if let [scores] = odd {
        let dots = dots::<S, 1, KEY_GROUP>(simd, &queries[2 * pairs.len() * width..], keys, width);
        scores[first_key..][..KEY_GROUP].copy_from_slice(&dots);
    }
}

#[inline(always)]
fn rows<T, const COUNT: usize>(mut vectors: &[T], width: usize) -> [&[T]; COUNT] {
    let mut rows = [&vectors[..width]; COUNT];
    for row in &mut rows {
        (*row, vectors) = vectors.split_at(width);
    }
    rows
}

#[inline(always)]
pub fn dots<S: Simd, const QUERIES: usize, const KEYS: usize>(
    simd: S,
    queries: &[S::Vector],
    keys: &[S::Vector],
    width: usize,
) -> [f32; LANES] {
    let (queries, keys) = (rows::<_, QUERIES>(queries, width), rows::<_, KEYS>(keys, width));
    let mut sums = [S::Vector::zeroed(); LANES];
    for step in 0..width {
        for (index, sum) in sums.iter_mut().enumerate() {
            *sum = simd.mul_add(queries[index / KEYS][step], keys[index % KEYS][step], *sum);
        }
    }
    simd.sums(sums)
}

/// Adds one strip of the weighted values to each column's `totals`, which are `width` apart.
///
/// A column never touches a key that it does not see, because even a weight of zero would pass on a NaN.
#[inline(always)]
pub fn accumulate<S: Simd>(
    simd: S,
    weights: &[[f32; TILE_KEYS]],
    seen: &[KeySet],
    values: &ValueTile<S>,
    strip: usize,
    totals: &mut [f64],
    width: usize,
) {
    let mut column = 0;
    while column < seen.len() {
        let (keys, weights, totals) = (seen[column], &weights[column..], &mut totals[column * width..]);
        if keys == 0 {
            column += 1;
        } else if seen.get(column + 1) == Some(&keys) {
            add_strip::<S, 2>(simd, weights, keys, values, strip, totals, width);
            column += 2;
        } else {
            add_strip::<S, 1>(simd, weights, keys, values, strip, totals, width);
            column += 1;
        }
    }
}

#[inline(always)]
fn add_strip<S: Simd, const COLUMNS: usize>(
    simd: S,
    weights: &[[f32; TILE_KEYS]],
    keys: KeySet,
    values: &ValueTile<S>,
    strip: usize,
    totals: &mut [f64],
    width: usize,
) {
    let mut sums = [[S::Vector::zeroed(); STRIP_VECTORS]; COLUMNS];
    let weights = &weights[..COLUMNS];
    for key in members(keys) {
        for (sums, weights) in sums.iter_mut().zip(weights) {
            for (sum, &value) in sums.iter_mut().zip(&values[key][strip]) {
                *sum = simd.mul_add(simd.splat(weights[key]), value, *sum);
            }
        }
    }
    for (column, sums) in sums.into_iter().enumerate() {
        for (total, sum) in totals[column * width..][..STRIP].iter_mut().zip(cast::<_, [f32; STRIP]>(sums)) {
            *total += f64::from(sum);
        }
    }
}
