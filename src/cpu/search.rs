//! Finds turbo codes for a rotated unit vector: the nearest ones, or those that fit best among a few scales.
//!
//! `csrc/kv/search.cuh` makes the same choices, so sums follow its order: eight lanes, added pairwise.

use super::math::ROUNDER;
use super::rotation::{AFTER, Block};
use super::simd::LANES;
use crate::Format;
use crate::spec::turbo::{BLOCK, HIGHER_GAINS, LARGEST_SEARCHED_NORM, LOWER_GAINS, PAIR_BINS, PairTable};

type Lanes = [f32; LANES];

/// The adjacent values that a lane holds.
const SHARE: usize = BLOCK / LANES;

const PAIRS: usize = BLOCK / 2;

#[inline(always)]
fn total(sums: Lanes) -> f32 {
    ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]))
}

/// Not finite if any value is not: the bits of magnitudes order as they do, with NaN last.
#[inline(always)]
pub fn largest_magnitude(values: &[f32]) -> f32 {
    let mut largest = 0;
    for value in values {
        largest = largest.max(value.abs().to_bits());
    }
    f32::from_bits(largest)
}

#[inline(always)]
pub fn length(values: &Block) -> f32 {
    let mut sums = [0.0; LANES];
    for step in 0..SHARE {
        for (lane, sum) in sums.iter_mut().enumerate() {
            let value = values[SHARE * lane + step];
            *sum += value * value;
        }
    }
    total(sums).sqrt()
}

/// Sums over a block and a candidate for it: of their products, and of the candidate's squares.
#[derive(Clone, Copy, Default)]
struct Fit<T = f32> {
    dot: T,
    squares: T,
}

impl Fit<Lanes> {
    #[inline(always)]
    fn add(&mut self, lane: usize, dot: f32, squares: f32) {
        self.dot[lane] += dot;
        self.squares[lane] += squares;
    }

    #[inline(always)]
    fn total(self) -> Fit {
        Fit { dot: total(self.dot), squares: total(self.squares) }
    }
}

/// The scale with the largest cosine so far.
struct Best {
    fit: Fit,
    scale: f32,
    /// With a smaller sum of squares, the norm could saturate.
    least_squares: f32,
}

impl Best {
    #[inline(always)]
    fn new(fit: Fit, scale: f32, source_length: f32) -> Self {
        let least_length = source_length * LARGEST_SEARCHED_NORM.recip();
        Self { fit, scale, least_squares: least_length * least_length }
    }

    #[inline(always)]
    fn consider(&mut self, fit: Fit, scale: f32) {
        let is_closer = fit.dot * fit.dot * self.fit.squares > self.fit.dot * self.fit.dot * fit.squares;
        if is_closer && fit.squares >= self.least_squares {
            (self.fit, self.scale) = (fit, scale);
        }
    }
}

/// The upper half of a codebook, as arrays.
pub struct Levels<const HALF: usize> {
    centroids: [f32; HALF],
    /// The least value that gets each code.
    floors: [f32; HALF],
    /// For the step from each centroid up to the next: one over their sum, and the rise in the square.
    inverse_sums: [f32; HALF],
    rises: [f32; HALF],
    pairs: PairTable,
}

impl<const HALF: usize> Levels<HALF> {
    pub const fn new(format: Format) -> Self {
        let codebook = format.codebook().expect("a turbo format");
        assert!(codebook.levels() == 2 * HALF);
        let (zeros, pairs) = ([0.0; HALF], codebook.pair_table());
        let mut levels = Self { centroids: zeros, floors: zeros, inverse_sums: zeros, rises: zeros, pairs };
        let mut step = 0;
        while step < HALF {
            levels.centroids[step] = codebook.centroid(HALF + step);
            levels.floors[step] = codebook.threshold(HALF + step - 1);
            if step > 0 {
                let (low, high) = (levels.centroids[step - 1], levels.centroids[step]);
                levels.inverse_sums[step - 1] = 1.0 / (high + low);
                levels.rises[step - 1] = (high - low) * (high + low);
                let (below, floor) = (levels.floors[step - 1], levels.floors[step]);
                assert!(
                    below * HIGHER_GAINS[1] < floor && below < floor * LOWER_GAINS[0],
                    "gains skip a code"
                );
            }
            step += 1;
        }
        levels
    }

    /// The number of thresholds that are at most `value`, and the magnitude of that code's centroid.
    #[inline(always)]
    pub fn nearest(&self, value: f32) -> (u8, f32) {
        // A value on a threshold gets the code above it, which for a negative one is nearer zero.
        let magnitude = f32::from_bits(value.abs().to_bits() - u32::from(value < 0.0));
        let (mut steps, mut centroid) = (0, self.centroids[0]);
        for step in 1..HALF {
            let passed = self.floors[step] <= magnitude;
            steps += u32::from(passed);
            centroid = if passed { self.centroids[step] } else { centroid };
        }
        let code = if value < 0.0 { HALF as u32 - 1 - steps } else { HALF as u32 + steps };
        (code as u8, centroid)
    }

    /// The entry of `table` for the code nearest to `magnitude`, or for the code `BACK` below that.
    #[inline(always)]
    fn look_up<const BACK: usize>(&self, table: &[f32; HALF], magnitude: f32) -> f32 {
        let mut entry = if BACK == 0 { table[0] } else { 0.0 };
        for step in 1..HALF {
            entry = if self.floors[step] <= magnitude { table[step - BACK] } else { entry };
        }
        entry
    }

    /// The gain under which the nearest codes fit best. No gain moves a code by more than one, so each one's
    /// sums are those of a gain of 1 plus the changes from the values that cross a threshold.
    #[inline(always)]
    pub fn best_gain(&self, unit: &Block, source_length: f32) -> f32 {
        let mut magnitudes = [[0.0; LANES]; SHARE];
        for (index, value) in unit.iter().enumerate() {
            magnitudes[index % SHARE][index / SHARE] = value.abs();
        }
        let mut plain = Fit::<Lanes>::default();
        let (mut falls, mut rises) = ([plain; 2], [plain; 2]);
        for row in &magnitudes {
            for (lane, &magnitude) in row.iter().enumerate() {
                let centroid = self.look_up::<0>(&self.centroids, magnitude);
                plain.add(lane, magnitude * centroid, centroid * centroid);
                // A ratio of one half is on the threshold.
                let below = magnitude * self.look_up::<1>(&self.inverse_sums, magnitude);
                let above = magnitude * self.look_up::<0>(&self.inverse_sums, magnitude);
                let fall = self.look_up::<1>(&self.rises, magnitude);
                let rise = self.look_up::<0>(&self.rises, magnitude);
                for index in 0..2 {
                    let fall = if 0.5 / LOWER_GAINS[index] >= below { fall } else { 0.0 };
                    let rise = if above >= 0.5 / HIGHER_GAINS[index] { rise } else { 0.0 };
                    falls[index].add(lane, below * fall, fall);
                    rises[index].add(lane, above * rise, rise);
                }
            }
        }
        let plain = plain.total();
        let mut best = Best::new(plain, 1.0, source_length);
        for index in 0..2 {
            let (fall, rise) = (falls[index].total(), rises[index].total());
            let lower = Fit { dot: plain.dot - fall.dot, squares: plain.squares - fall.squares };
            let higher = Fit { dot: plain.dot + rise.dot, squares: plain.squares + rise.squares };
            best.consider(lower, LOWER_GAINS[index]);
            best.consider(higher, HIGHER_GAINS[index]);
        }
        best.scale
    }

    /// For a block whose halves are equal but for their signs. If codes chosen in pairs fit better than the
    /// nearest, it sets them and returns the length of the vector of their means.
    #[inline(always)]
    pub fn choose_pairs(&self, unit: &Block, source_length: f32, codes: &mut [u8; BLOCK]) -> Option<f32> {
        // Two lanes have the same magnitudes, and each takes half of them.
        let mut magnitudes = [0.0; PAIRS];
        for (index, magnitude) in magnitudes.iter_mut().enumerate() {
            let (step, half, lane) = (index / LANES, index % LANES / 4, index % 4);
            *magnitude = unit[SHARE * lane + SHARE / 2 * half + step].abs();
        }
        let mut levels = [0.0; PAIRS];
        for (level, &magnitude) in levels.iter_mut().zip(&magnitudes) {
            *level = self.look_up::<0>(&self.centroids, magnitude);
        }
        let mut best = Best::new(pair_fit(&magnitudes, &levels), 0.0, source_length);
        let full_scale = 1.0 / largest_magnitude(&magnitudes);
        for reach in self.pairs.reaches {
            let scale = full_scale * reach;
            for (level, bin) in levels.iter_mut().zip(&bins(&magnitudes, scale)) {
                *level = self.pairs.means[*bin as usize];
            }
            best.consider(pair_fit(&magnitudes, &levels), scale);
        }
        if best.scale == 0.0 {
            return None;
        }
        let (first_half, halves) = (&unit.as_chunks().0[0], codes.as_chunks_mut::<PAIRS>().0);
        let bins = bins(first_half, best.scale);
        for ((codes, table), signs) in
            halves.iter_mut().zip(&self.pairs.codes).zip(AFTER.as_chunks::<PAIRS>().0)
        {
            for (code, &bin) in codes.iter_mut().zip(&bins) {
                *code = table[bin as usize];
            }
            for index in 0..PAIRS {
                // The halves are equal before the rotation's last signs, and must agree on the sign of a zero.
                let is_negative = (first_half[index] * AFTER[index] < 0.0) != (signs[index] < 0.0);
                codes[index] ^= if is_negative { 2 * HALF as u8 - 1 } else { 0 };
            }
        }
        Some(best.fit.squares.sqrt())
    }
}

/// The entries of a [`PairTable`] for values that, times `scale`, are in units of the largest centroid.
#[inline(always)]
fn bins(values: &[f32; PAIRS], scale: f32) -> [u32; PAIRS] {
    let mut bins = [0; PAIRS];
    for (bin, value) in bins.iter_mut().zip(values) {
        let place = value.abs() * scale;
        let place = if place < 1.0 { place } else { 1.0 } * (PAIR_BINS - 1) as f32;
        *bin = (place + ROUNDER).to_bits() - ROUNDER.to_bits();
    }
    bins
}

/// The sums for a whole block, from half of its magnitudes.
#[inline(always)]
fn pair_fit(magnitudes: &[f32; PAIRS], levels: &[f32; PAIRS]) -> Fit {
    let mut sums = Fit::<Lanes>::default();
    for step in 0..PAIRS / LANES {
        for lane in 0..LANES {
            let (magnitude, level) = (magnitudes[LANES * step + lane], levels[LANES * step + lane]);
            sums.add(lane, magnitude * level, level * level);
        }
    }
    let half = sums.total();
    Fit { dot: 2.0 * half.dot, squares: 2.0 * half.squares }
}
