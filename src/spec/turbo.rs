//! The constants of TurboQuant: the rotation's signs and each format's levels.

/// Values in a block, and the size of the rotation.
pub const BLOCK: usize = 128;

/// Makes the Walsh-Hadamard transform of a block orthogonal: `1 / sqrt(128)`.
pub const HADAMARD_SCALE: f32 = 0.088_388_346;

/// A block whose length is at most this is encoded as the zero vector.
pub const ZERO_LENGTH: f32 = 1e-10;

/// The signs applied before the Hadamard transform. Bit i set means that value i is negated.
pub const SIGNS_BEFORE: u128 = u128::from_le_bytes([
    0x59, 0x03, 0x6a, 0xe4, 0x49, 0x59, 0xf8, 0x42, 0xbb, 0x3b, 0xc6, 0xa4, 0xa9, 0x50, 0xf2, 0x49,
]);

/// The signs applied after it.
pub const SIGNS_AFTER: u128 = u128::from_le_bytes([
    0x90, 0xee, 0xac, 0x16, 0xdc, 0x8f, 0x62, 0x3f, 0x7a, 0x35, 0xa5, 0xb7, 0x62, 0x65, 0xa5, 0xbe,
]);

/// The gains that the search tries besides 1, in ascending order.
pub const LOWER_GAINS: [f32; 2] = [0.8, 0.9];
pub const HIGHER_GAINS: [f32; 2] = [1.12, 1.25];

/// A search passes over codes that need a larger norm. It is a little inside f16's range, to allow for rounding.
pub const LARGEST_SEARCHED_NORM: f32 = 65_472.0;

/// The evenly spaced magnitudes, from zero to the largest centroid, that a [`PairTable`] has an entry for.
pub const PAIR_BINS: usize = 257;

/// How many scales the pair encoder tries. Four would lower its error by only 2%.
pub const PAIR_REACHES: usize = 2;

/// For each magnitude, the two codes whose centroids have the nearest mean.
pub struct PairTable {
    /// For the first half of a block, and for the second.
    pub codes: [[u8; PAIR_BINS]; 2],
    pub means: [f32; PAIR_BINS],
    /// What a block's largest magnitude is scaled to, in units of the largest centroid.
    pub reaches: [f32; PAIR_REACHES],
}

/// The levels of one format. They are symmetric about zero, so only the positive halves are listed.
#[derive(Debug)]
pub struct Codebook {
    /// Bits in a code.
    pub bits: usize,
    positive_centroids: &'static [f32],
    positive_thresholds: &'static [f32],
    /// Tuned on Gaussian blocks. The fewer the levels, the more it pays to clip the largest values.
    pair_reaches: [f32; PAIR_REACHES],
}

impl Codebook {
    /// How many codes there are.
    pub const fn levels(&self) -> usize {
        1 << self.bits
    }

    /// The value that `code` stands for, in a block of norm 1.
    pub const fn centroid(&self, code: usize) -> f32 {
        let half = self.levels() / 2;
        if code < half {
            -self.positive_centroids[half - 1 - code]
        } else {
            self.positive_centroids[code - half]
        }
    }

    /// The least value that gets a code above `code`.
    pub const fn threshold(&self, code: usize) -> f32 {
        let middle = self.levels() / 2 - 1;
        if code < middle {
            -self.positive_thresholds[middle - 1 - code]
        } else if code == middle {
            0.0
        } else {
            self.positive_thresholds[code - middle - 1]
        }
    }

    /// The pair encoder's table.
    pub const fn pair_table(&self) -> PairTable {
        let mut table =
            PairTable { codes: [[0; PAIR_BINS]; 2], means: [0.0; PAIR_BINS], reaches: self.pair_reaches };
        let mut bin = 0;
        while bin < PAIR_BINS {
            let wanted = self.centroid(self.levels() - 1) * bin as f32 / (PAIR_BINS - 1) as f32;
            // Of the pairs with a mean of zero, the smallest comes first and stays.
            let (mut high, mut least_error) = (self.levels() / 2, f32::INFINITY);
            while high < self.levels() {
                let mut low = self.levels() - 1 - high;
                while low <= high {
                    let mean = (self.centroid(high) + self.centroid(low)) / 2.0;
                    if (mean - wanted).abs() < least_error {
                        least_error = (mean - wanted).abs();
                        (table.codes[0][bin], table.codes[1][bin]) = (low as u8, high as u8);
                        table.means[bin] = mean;
                    }
                    low += 1;
                }
                high += 1;
            }
            bin += 1;
        }
        table
    }
}

pub(super) const TURBO2: Codebook = Codebook {
    bits: 2,
    positive_centroids: &[0.039994, 0.133462],
    positive_thresholds: &[0.086728],
    pair_reaches: [1.175, 1.375],
};

pub(super) const TURBO3: Codebook = Codebook {
    bits: 3,
    positive_centroids: &[0.021663, 0.066822, 0.118786, 0.190207],
    positive_thresholds: &[0.044243, 0.092804, 0.154496],
    pair_reaches: [1.0, 1.05],
};

pub(super) const TURBO4: Codebook = Codebook {
    bits: 4,
    positive_centroids: &[0.011349, 0.034299, 0.058050, 0.083292, 0.111036, 0.143016, 0.182877, 0.241529],
    positive_thresholds: &[0.022824, 0.046174, 0.070671, 0.097164, 0.127026, 0.162947, 0.212203],
    pair_reaches: [0.8, 1.0],
};
