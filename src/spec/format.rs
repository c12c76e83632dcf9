//! The formats in which a row of values can be stored.

use std::{fmt, str::FromStr};

use super::turbo::{self, Codebook};

/// How the values of one head are stored. `docs/formats.md` gives the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// IEEE single precision.
    F32 = 1,
    /// IEEE half precision.
    F16 = 2,
    /// bfloat16.
    Bf16 = 3,
    /// ggml's 8-bit blocks: 32 values in 34 bytes.
    Q8_0 = 4,
    /// ggml's 4-bit blocks: 32 values in 18 bytes.
    Q4_0 = 5,
    /// TurboQuant with 2-bit codes: 128 rotated values in 34 bytes.
    Turbo2 = 6,
    /// TurboQuant with 3-bit codes: 128 rotated values in 50 bytes.
    Turbo3 = 7,
    /// TurboQuant with 4-bit codes: 128 rotated values in 66 bytes.
    Turbo4 = 8,
}

impl Format {
    /// Every format.
    pub const ALL: [Self; 8] =
        [Self::F32, Self::F16, Self::Bf16, Self::Q8_0, Self::Q4_0, Self::Turbo2, Self::Turbo3, Self::Turbo4];

    /// Name, values in a block, bytes in a block.
    const fn entry(self) -> (&'static str, usize, usize) {
        match self {
            Self::F32 => ("f32", 1, 4),
            Self::F16 => ("f16", 1, 2),
            Self::Bf16 => ("bf16", 1, 2),
            Self::Q8_0 => ("q8_0", 32, 34),
            Self::Q4_0 => ("q4_0", 32, 18),
            Self::Turbo2 => ("turbo2", turbo::BLOCK, 34),
            Self::Turbo3 => ("turbo3", turbo::BLOCK, 50),
            Self::Turbo4 => ("turbo4", turbo::BLOCK, 66),
        }
    }

    /// The name that llama.cpp and its forks use, such as `turbo4` or `q8_0`.
    pub const fn name(self) -> &'static str {
        self.entry().0
    }

    /// Values that share one scale; 1 for the plain formats.
    pub const fn block_values(self) -> usize {
        self.entry().1
    }

    /// Bytes in a block.
    pub const fn block_bytes(self) -> usize {
        self.entry().2
    }

    /// Whether this is f32, f16 or bf16.
    pub const fn is_plain(self) -> bool {
        self.block_values() == 1
    }

    /// Whether values are stored in the rotated basis.
    pub const fn is_turbo(self) -> bool {
        self.codebook().is_some()
    }

    /// Values that a head of `dim` occupies: turbo pads it with zeros to whole blocks.
    pub const fn stored_dim(self, dim: usize) -> usize {
        dim.div_ceil(self.block_values()).saturating_mul(self.block_values())
    }

    /// Bytes that a head of `dim` values occupies.
    pub const fn row_bytes(self, dim: usize) -> usize {
        dim.div_ceil(self.block_values()).saturating_mul(self.block_bytes())
    }

    /// What a row's address must be a multiple of.
    pub const fn alignment(self) -> usize {
        if self.is_plain() { self.block_bytes() } else { 2 }
    }

    pub(crate) const fn codebook(self) -> Option<&'static Codebook> {
        match self {
            Self::Turbo2 => Some(&turbo::TURBO2),
            Self::Turbo3 => Some(&turbo::TURBO3),
            Self::Turbo4 => Some(&turbo::TURBO4),
            _ => None,
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl FromStr for Format {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::ALL.into_iter().find(|format| format.name().eq_ignore_ascii_case(text.trim())).ok_or_else(
            || format!("{text:?} is not a format; the formats are {}", Self::ALL.map(Self::name).join(", ")),
        )
    }
}
