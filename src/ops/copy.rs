//! The arguments of the operators that move rows without changing their bytes.

use super::View;
use crate::error::{Result, ensure};
use crate::limits::{MAX_EXTENT, MAX_ROWS};
use crate::spec::turbo::BLOCK;
use crate::{Memory, MemoryMut, TensorMut};

/// Copies pages within a pool, as a sequence that forks needs for its last one.
#[derive(Debug)]
#[must_use = "nothing happens until `run` is called"]
pub struct CopyPages<'a> {
    count: usize,
    pairs: Memory<'a>,
    k_pool: TensorMut<'a>,
    v_pool: Option<TensorMut<'a>>,
    status: Option<MemoryMut<'a>>,
}

impl<'a> CopyPages<'a> {
    /// `pairs` is `i32` `[count, 2]` beside the pool: a source page, then its destination. `k_pool` is
    /// `[pages, page size, heads, dim]` in any format.
    ///
    /// A pair with a negative page is skipped. One with a page past the pool's end is too, and sets
    /// [`PAGE_OUT_OF_RANGE`](crate::status::PAGE_OUT_OF_RANGE). If one pair writes a page that another reads
    /// or writes, their destinations get unspecified bytes.
    pub fn new(count: usize, pairs: impl Into<Memory<'a>>, k_pool: TensorMut<'a>) -> Self {
        Self { count, pairs: pairs.into(), k_pool, v_pool: None, status: None }
    }

    /// Also copies the same pages of `v_pool`.
    pub fn values(self, v_pool: TensorMut<'a>) -> Self {
        Self { v_pool: Some(v_pool), ..self }
    }

    /// A `u32` beside the pool, in which the operator sets [`status`](crate::status) bits.
    pub fn status(self, status: impl Into<MemoryMut<'a>>) -> Self {
        Self { status: Some(status.into()), ..self }
    }

    pub(crate) fn check(&self) -> Result<CheckedCopy> {
        let count = self.count;
        ensure!(count <= MAX_EXTENT, Unsupported, "pairs: {count} of them pass the limit of {MAX_EXTENT}");
        let within = |name, pool: &TensorMut<'_>| {
            let pool = View::new(name, pool.as_tensor())?;
            RowCopy::new(pool, pool, count)
        };
        let first = within("k_pool", &self.k_pool)?;
        let second = self.v_pool.as_ref().map(|pool| within("v_pool", pool)).transpose()?;
        let pages = first.source.layout.batch();
        if let Some(shape) = second.map(|second| second.source.layout.shape) {
            ensure!(shape[0] == pages, Invalid, "v_pool: shape {shape:?} must have k_pool's {pages} pages");
        }
        let pairs = Some(View::words("pairs", self.pairs, 2 * count)?);
        Ok(CheckedCopy { first, second, count, pairs, status: View::status(&self.status)? })
    }
}

/// Two views of the same format and shape, which may be the same one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RowCopy {
    pub source: View,
    pub destination: View,
}

impl RowCopy {
    fn new(source: View, destination: View, count: usize) -> Result<Self> {
        let (name, shape) = (source.name, source.layout.shape);
        let [_, tokens, heads, dim] = shape;
        ensure!(!shape[1..].contains(&0), Invalid, "{name}: shape {shape:?} has no values in a page");
        ensure!(
            [tokens, heads, dim.div_ceil(BLOCK)].into_iter().fold(count.max(1), usize::saturating_mul)
                <= MAX_ROWS,
            Unsupported,
            "{name}: {count} entries of shape {shape:?} pass the limit of {MAX_ROWS} runs of {BLOCK} values"
        );
        Ok(Self { source, destination })
    }

    /// Rows in one batch entry.
    pub fn entry_rows(&self) -> usize {
        self.source.layout.tokens() * self.source.layout.heads()
    }
}

/// Copies `count` batch entries: those that `pairs` names, or else each to its own place.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CheckedCopy {
    pub first: RowCopy,
    pub second: Option<RowCopy>,
    pub count: usize,
    pub pairs: Option<View>,
    pub status: Option<View>,
}

impl CheckedCopy {
    pub fn whole(source: View, destination: View) -> Result<Self> {
        let count = source.layout.batch();
        let first = RowCopy::new(source, destination, count)?;
        Ok(Self { first, second: None, count, pairs: None, status: None })
    }
}
