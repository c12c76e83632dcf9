//! The memory of a cache.

use std::ops::Range;

use crate::ops::{CacheLength, CacheSide, View, exact_row};
use crate::spec::cache::{FIRST_TOKENS, RING_TOKENS, RUN_TOKENS};
use crate::{Buffer, Format, Layout, Memory, MemoryMut, Result, Stream, Tensor, TensorMut};

/// Packed rows `[1, tokens, heads, dim]` in their own buffer.
#[derive(Debug)]
pub(super) struct Rows {
    pub buffer: Buffer,
    pub layout: Layout,
    view: View,
}

impl Rows {
    pub fn new(stream: &Stream, name: &'static str, layout: Layout) -> Result<Self> {
        let buffer = Buffer::zeroed(stream, layout.bytes())?;
        Ok(Self { view: View::new(name, Tensor::new(&buffer, layout))?, buffer, layout })
    }

    fn words(stream: &Stream, name: &'static str, bytes: usize) -> Result<Self> {
        Self::new(stream, name, Layout::packed(Format::F32, [1, 1, 1, bytes / 4]))
    }

    pub fn view(&self) -> View {
        self.view
    }

    /// Where a token starts, in bytes.
    pub fn offset(&self, token: usize) -> usize {
        token * self.layout.strides[1]
    }

    pub fn tensor(&self, tokens: Range<usize>) -> Tensor<'_> {
        Tensor::new(
            Memory::from(&self.buffer).skip(self.offset(tokens.start)),
            self.layout.with_tokens(tokens.len()),
        )
    }

    pub fn tensor_mut(&mut self, tokens: Range<usize>) -> TensorMut<'_> {
        let offset = self.offset(tokens.start);
        TensorMut::new(MemoryMut::from(&mut self.buffer).skip(offset), self.layout.with_tokens(tokens.len()))
    }
}

/// The pairs are K and V.
#[derive(Debug)]
pub(super) struct Store {
    pub exact: [Rows; 2],
    /// Row 0 is the token after the first ones.
    pub compressed: [Rows; 2],
    /// Plain keys have none, as they would only be rounded again.
    pub means: Option<Rows>,
    pub lengths: Rows,
    pub status: Rows,
}

impl Store {
    /// `sides` are the layouts that the whole capacity would have in the compressed formats.
    pub fn new(stream: &Stream, sides: [Layout; 2]) -> Result<Self> {
        let later = sides[0].tokens().saturating_sub(FIRST_TOKENS);
        let rows = |name, side: usize, format, tokens| {
            Rows::new(stream, name, Layout::packed(format, sides[side].with_tokens(tokens).shape))
        };
        let exact = |name, side| rows(name, side, Format::F16, FIRST_TOKENS + RING_TOKENS);
        let compressed = |name, side: usize| rows(name, side, sides[side].format, later);
        let means = || rows("key_means", 0, Format::F16, later.div_ceil(RUN_TOKENS));
        let mut store = Self {
            exact: [exact("exact_keys", 0)?, exact("exact_values", 1)?],
            compressed: [compressed("keys", 0)?, compressed("values", 1)?],
            means: (!sides[0].format.is_plain()).then(means).transpose()?,
            lengths: Rows::words(stream, "length", 2 * size_of::<CacheLength>())?,
            status: Rows::words(stream, "status", size_of::<u32>())?,
        };
        store.lengths.buffer.write(0, &[CacheLength::new(0, 0)])?;
        Ok(store)
    }

    pub fn bytes(&self) -> usize {
        let all =
            self.exact.iter().chain(&self.compressed).chain(&self.means).chain([&self.lengths, &self.status]);
        all.map(|rows| rows.buffer.len()).sum()
    }

    pub fn side(&self, side: usize, source: View) -> CacheSide {
        let means = self.means.as_ref().filter(|_| side == 0).map(Rows::view);
        CacheSide { source, exact: self.exact[side].view(), compressed: self.compressed[side].view(), means }
    }
}

/// The exact rows of some first tokens, or of some recent ones, which may wrap round the ring.
pub(super) fn exact_rows(positions: &Range<usize>) -> [Range<usize>; 2] {
    let start = exact_row(positions.start);
    let unwrapped = positions.len().min(FIRST_TOKENS + RING_TOKENS - start);
    [start..start + unwrapped, FIRST_TOKENS..FIRST_TOKENS + positions.len() - unwrapped]
}
