//! The arguments of the context shift.

use std::ops::Range;

use super::{CodeSearch, Encoder, RowIndices, View};
use crate::error::{Result, ensure};
use crate::limits::{MAX_KEY_DIM, MAX_ROWS};
use crate::spec::turbo::BLOCK;
use crate::{Memory, MemoryMut, TensorMut};

/// Which two of a head's rotary values turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopeStyle {
    /// Values `i` and `i + rotary size / 2`, as in GPT-NeoX and in Hugging Face's Llama.
    Neox,
    /// Values `2i` and `2i + 1`, as in GPT-J and in ggml's normal mode.
    Interleaved,
}

/// A model's rotary position embedding.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Rope<'a> {
    style: RopeStyle,
    size: usize,
    frequencies: Memory<'a>,
    start: usize,
}

impl<'a> Rope<'a> {
    /// Turns the first `size` values of each head. `frequencies` is beside the cache, and has `size / 2` f32
    /// values: the radians that each pair turns from one position to the next.
    pub fn new(style: RopeStyle, size: usize, frequencies: impl Into<Memory<'a>>) -> Self {
        Self { style, size, frequencies: frequencies.into(), start: 0 }
    }

    /// Puts the rotary values from `start` on, as MLA does.
    pub fn starting_at(self, start: usize) -> Self {
        Self { start, ..self }
    }
}

/// Moves stored keys to other positions, by applying RoPE to them again in place.
///
/// A key with an offset of zero keeps its bytes, and so does each block that has no rotary value.
#[derive(Debug)]
#[must_use = "nothing happens until `run` is called"]
pub struct Shift<'a> {
    k_cache: TensorMut<'a>,
    offsets: Memory<'a>,
    rope: Rope<'a>,
    slots: Option<(usize, RowIndices<'a>)>,
    encoder: Option<Encoder>,
    status: Option<MemoryMut<'a>>,
}

impl<'a> Shift<'a> {
    /// `k_cache` is `[batch, tokens, heads, dim]` in any format. `offsets` is `i32` `[batch, tokens]` beside
    /// it: each key's new position less its old one.
    pub fn new(k_cache: TensorMut<'a>, offsets: impl Into<Memory<'a>>, rope: Rope<'a>) -> Self {
        Self { k_cache, offsets: offsets.into(), rope, slots: None, encoder: None, status: None }
    }

    /// Shifts only `count` keys, for each of which `offsets` then has one value. A key's slot is
    /// `batch entry * tokens + token`, which in a pool is `page * page size + place`.
    pub fn slots(self, count: usize, slots: RowIndices<'a>) -> Self {
        Self { slots: Some((count, slots)), ..self }
    }

    /// Chooses how turbo codes are found, whatever the environment says.
    pub fn encoder(self, encoder: Encoder) -> Self {
        Self { encoder: Some(encoder), ..self }
    }

    /// A `u32` beside the cache, in which the operator sets [`status`](crate::status) bits.
    pub fn status(self, status: impl Into<MemoryMut<'a>>) -> Self {
        Self { status: Some(status.into()), ..self }
    }

    pub(crate) fn check(&self) -> Result<CheckedShift> {
        let cache = View::new("k_cache", self.k_cache.as_tensor())?;
        let ([batch, tokens, heads, dim], Rope { style, size, start, .. }) = (cache.layout.shape, self.rope);
        ensure!(
            dim <= MAX_KEY_DIM,
            Unsupported,
            "k_cache: a head of {dim} passes the limit of {MAX_KEY_DIM}"
        );
        ensure!(size > 0 && size % 2 == 0, Invalid, "rope: its size must be positive and even, not {size}");
        ensure!(
            start.saturating_add(size) <= dim,
            Invalid,
            "rope: {size} values from value {start} on do not fit in a head of {dim}"
        );
        let keys = self.slots.map_or(batch.saturating_mul(tokens), |(count, _)| count);
        ensure!(
            keys.saturating_mul(heads.max(1)) <= MAX_ROWS,
            Unsupported,
            "k_cache: {keys} keys of {heads} heads pass the limit of {MAX_ROWS} rows"
        );
        Ok(CheckedShift {
            cache,
            keys,
            offsets: View::words("offsets", self.offsets, keys)?,
            slots: self.slots.map(|(count, slots)| slots.check("slots", count)).transpose()?,
            frequencies: View::words("frequencies", self.rope.frequencies, size / 2)?,
            style,
            start,
            size,
            search: Encoder::or_from_env(self.encoder)?.search(&cache.layout),
            status: View::status(&self.status)?,
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct CheckedShift {
    pub cache: View,
    /// Entries in `offsets`, and in `slots`. Without those, entry `i` is for slot `i`.
    pub keys: usize,
    pub offsets: View,
    pub slots: Option<super::Indices>,
    pub frequencies: View,
    pub style: RopeStyle,
    /// The rotary values of a head.
    pub start: usize,
    pub size: usize,
    pub search: CodeSearch,
    pub status: Option<View>,
}

impl CheckedShift {
    /// The runs of 128 values that have a rotary one.
    pub fn runs(&self) -> Range<usize> {
        self.start / BLOCK..(self.start + self.size).div_ceil(BLOCK)
    }

    /// The bytes of a row that are rewritten: the blocks that have a rotary value.
    pub fn bytes(&self) -> Range<usize> {
        let format = self.cache.layout.format;
        let (values, bytes) = (format.block_values(), format.block_bytes());
        self.start / values * bytes..(self.start + self.size).div_ceil(values) * bytes
    }
}
