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

/// The levels of one format. They are symmetric about zero, so only the positive halves are listed.
#[derive(Debug)]
pub struct Codebook {
    /// Bits in a code.
    pub bits: usize,
    positive_centroids: &'static [f32],
    positive_thresholds: &'static [f32],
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
}

pub(super) const TURBO2: Codebook =
    Codebook { bits: 2, positive_centroids: &[0.039994, 0.133462], positive_thresholds: &[0.086728] };

pub(super) const TURBO3: Codebook = Codebook {
    bits: 3,
    positive_centroids: &[0.021663, 0.066822, 0.118786, 0.190207],
    positive_thresholds: &[0.044243, 0.092804, 0.154496],
};

pub(super) const TURBO4: Codebook = Codebook {
    bits: 4,
    positive_centroids: &[0.011349, 0.034299, 0.058050, 0.083292, 0.111036, 0.143016, 0.182877, 0.241529],
    positive_thresholds: &[0.022824, 0.046174, 0.070671, 0.097164, 0.127026, 0.162947, 0.212203],
};
