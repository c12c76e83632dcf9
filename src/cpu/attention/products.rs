//! The two matrix products. Each inner loop keeps half of the registers as sums.
//!
//! A result has the same bits whichever loop makes it.

use bytemuck::{Zeroable, cast_slice};

use super::{KeySet, TILE_KEYS};
use crate::cpu::simd::{LANES, Pair, Simd};
use crate::spec::turbo::BLOCK;

/// Keys that are decoded and scored at a time.
pub const KEY_GROUP: usize = LANES;

/// Values of a row of V that are summed at a time.
pub const STRIP: usize = STRIP_PAIRS * 2 * LANES;
const STRIP_PAIRS: usize = 2;

/// A run of 128 values from each row of a tile of V.
pub type ValueTile<S> = [[[<S as Simd>::Pair; STRIP_PAIRS]; BLOCK / STRIP]; TILE_KEYS];

/// The keys of a set, in order.
#[inline(always)]
pub fn members(mut keys: KeySet) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let key = keys.lowest_one()? as usize;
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
    let mut column = 0;
    while column < scores.len() {
        let (queries, scores) = (&queries[column * width..], &mut scores[column..]);
        column += match scores.len() {
            4.. if S::Pair::IS_REGISTER => {
                score_pairs::<S, 2, KEY_GROUP>(simd, queries, keys, width, first_key, scores)
            }
            2.. if S::Pair::IS_REGISTER => {
                score_pairs::<S, 1, KEY_GROUP>(simd, queries, keys, width, first_key, scores)
            }
            2.. => {
                score_pairs::<S, 1, HALF>(simd, queries, keys, width, first_key, scores);
                score_pairs::<S, 1, HALF>(
                    simd,
                    queries,
                    &keys[HALF * width..],
                    width,
                    first_key + HALF,
                    scores,
                )
            }
            _ => {
                let dots = dots::<S, 1, KEY_GROUP>(simd, queries, keys, width);
                scores[0][first_key..][..KEY_GROUP].copy_from_slice(&dots);
                1
            }
        };
    }
}

/// Returns the queries that it has scored.
#[inline(always)]
fn score_pairs<S: Simd, const PAIRS: usize, const KEYS: usize>(
    simd: S,
    queries: &[S::Vector],
    keys: &[S::Vector],
    width: usize,
    first_key: usize,
    scores: &mut [[f32; TILE_KEYS]],
) -> usize {
    let mut pairs = [[&queries[..width]; 2]; PAIRS];
    for (index, pair) in pairs.iter_mut().enumerate() {
        *pair = rows(&queries[2 * index * width..], width);
    }
    let (keys, mut sums) = (rows::<_, KEYS>(keys, width), [[S::Pair::zeroed(); KEYS]; PAIRS]);
    for step in 0..width {
        for (sums, [first, second]) in sums.iter_mut().zip(pairs) {
            let queries = S::Pair::join(simd, first[step], second[step]);
            for (sum, key) in sums.iter_mut().zip(keys) {
                *sum = S::Pair::mul_add(simd, queries, S::Pair::join(simd, key[step], key[step]), *sum);
            }
        }
    }
    let scores = &mut scores[..2 * PAIRS];
    for (pair, sums) in sums.iter().enumerate() {
        for (group, &sums) in sums.as_chunks().0.iter().enumerate() {
            for (half, dots) in S::Pair::sums(simd, sums).iter().enumerate() {
                scores[2 * pair + half][first_key + group * dots.len()..][..dots.len()].copy_from_slice(dots);
            }
        }
    }
    2 * PAIRS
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
    sum_products(
        simd,
        width,
        #[inline(always)]
        |index, step| [queries[index / KEYS][step], keys[index % KEYS][step]],
    )
}

/// Eight dot products of `width` vectors, given the factors for each and each step.
#[inline(always)]
pub fn sum_products<S: Simd>(
    simd: S,
    width: usize,
    factors: impl Fn(usize, usize) -> [S::Vector; 2],
) -> [f32; LANES] {
    let mut sums = [S::Vector::zeroed(); LANES];
    for step in 0..width {
        for (index, sum) in sums.iter_mut().enumerate() {
            let [a, b] = factors(index, step);
            *sum = simd.mul_add(a, b, *sum);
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
        let values = |key: usize| values[key][strip];
        let are_alike = |count: usize| {
            seen[column..]
                .get(..count)
                .is_some_and(|seen| seen.iter().fold(0, |odd, set| odd | set ^ keys) == 0)
        };
        column += if keys == 0 {
            1
        } else if S::Pair::IS_REGISTER && are_alike(8) {
            add_strip::<S, 8, STRIP_PAIRS>(simd, weights, keys, values, totals, width)
        } else if S::Pair::IS_REGISTER && are_alike(4) {
            add_strip::<S, 4, STRIP_PAIRS>(simd, weights, keys, values, totals, width)
        } else if are_alike(2) {
            add_strip::<S, 2, STRIP_PAIRS>(simd, weights, keys, values, totals, width)
        } else {
            add_strip::<S, 1, STRIP_PAIRS>(simd, weights, keys, values, totals, width)
        };
    }
}

/// The same for columns that all see `keys`. Returns how many they are.
#[inline(always)]
pub fn add_strip<S: Simd, const COLUMNS: usize, const PAIRS: usize>(
    simd: S,
    weights: &[[f32; TILE_KEYS]],
    keys: KeySet,
    values: impl Fn(usize) -> [S::Pair; PAIRS],
    totals: &mut [f64],
    width: usize,
) -> usize {
    let mut sums = [[S::Pair::zeroed(); PAIRS]; COLUMNS];
    let weights = &weights[..COLUMNS];
    for key in members(keys) {
        let values = values(key);
        for (sums, weights) in sums.iter_mut().zip(weights) {
            for (sum, value) in sums.iter_mut().zip(values) {
                *sum = S::Pair::mul_add(simd, S::Pair::splat(simd, weights[key]), value, *sum);
            }
        }
    }
    for (column, sums) in sums.into_iter().enumerate() {
        let sums: &[f32] = cast_slice(&sums);
        for (total, &sum) in totals[column * width..][..sums.len()].iter_mut().zip(sums) {
            *total += f64::from(sum);
        }
    }
    COLUMNS
}
