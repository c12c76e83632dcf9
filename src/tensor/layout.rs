//! The shape of a tensor and the place of each of its rows.

use crate::Format;

/// Rows of `dim` values, indexed by `[batch, token, head]`. The values of a row are adjacent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// How a row is stored.
    pub format: Format,
    /// `[batch, tokens, heads, dim]`. `dim` is the true head size, without turbo's padding.
    pub shape: [usize; 4],
    /// Bytes from one batch entry, token and head to the next.
    pub strides: [usize; 3],
}

impl Layout {
    /// Rows packed without gaps in the order of `shape`, which is how llama.cpp lays out its cache.
    pub const fn packed(format: Format, shape: [usize; 4]) -> Self {
        // A size that saturates here is refused by the operator that gets it.
        let head = format.row_bytes(shape[3]);
        let token = head.saturating_mul(shape[2]);
        Self { format, shape, strides: [token.saturating_mul(shape[1]), token, head] }
    }

    /// The first `tokens` tokens of each batch entry, such as the filled part of a cache.
    #[must_use]
    pub const fn with_tokens(mut self, tokens: usize) -> Self {
        self.shape[1] = tokens;
        self
    }

    /// Entries in the batch.
    pub const fn batch(&self) -> usize {
        self.shape[0]
    }

    /// Tokens in a batch entry.
    pub const fn tokens(&self) -> usize {
        self.shape[1]
    }

    /// Heads of a token.
    pub const fn heads(&self) -> usize {
        self.shape[2]
    }

    /// Values in a row.
    pub const fn dim(&self) -> usize {
        self.shape[3]
    }

    /// Rows in the whole tensor.
    pub const fn rows(&self) -> usize {
        self.batch().saturating_mul(self.tokens()).saturating_mul(self.heads())
    }

    /// Bytes in a row.
    pub const fn row_bytes(&self) -> usize {
        self.format.row_bytes(self.dim())
    }

    /// Bytes from the start of the first row to the end of the last; `usize::MAX` if that overflows.
    pub fn bytes(&self) -> usize {
        if self.shape.contains(&0) { 0 } else { self.span(|_| true) }
    }

    /// Whether two rows may share a byte. Axes must nest to be known apart.
    pub(crate) fn rows_may_overlap(&self) -> bool {
        let mut axes = self.axes();
        axes.sort_unstable();
        let mut inner = self.row_bytes();
        axes.into_iter().filter(|&(_, extent)| extent > 1).any(|(stride, extent)| {
            let overlaps = stride < inner;
            inner = inner.saturating_add(stride.saturating_mul(extent - 1));
            overlaps
        })
    }

    /// The bytes spanned when only the axes with a chosen stride move.
    pub(crate) fn span(&self, chosen: impl Fn(usize) -> bool) -> usize {
        self.axes()
            .into_iter()
            .filter(|&(stride, _)| chosen(stride))
            .fold(self.row_bytes(), |span, (stride, extent)| {
                span.saturating_add(stride.saturating_mul(extent.saturating_sub(1)))
            })
    }

    fn axes(&self) -> [(usize, usize); 3] {
        std::array::from_fn(|axis| (self.strides[axis], self.shape[axis]))
    }
}
