//! Lists of cache rows that are read from memory when an operator runs.

use super::View;
use crate::{Memory, Result};

/// A cache row for each token, as a packed array beside the cache.
///
/// A negative index skips the token. One past the cache's end does too, and sets
/// [`ROW_OUT_OF_RANGE`](crate::status::ROW_OUT_OF_RANGE). A row that is named twice gets unspecified bytes.
#[derive(Clone, Copy, Debug)]
pub enum RowIndices<'a> {
    /// 32-bit signed indices.
    I32(Memory<'a>),
    /// 64-bit signed indices.
    I64(Memory<'a>),
}

impl RowIndices<'_> {
    pub(super) fn check(self, name: &'static str, count: usize) -> Result<Indices> {
        let (memory, index_bytes) = match self {
            Self::I32(memory) => (memory, 4),
            Self::I64(memory) => (memory, 8),
        };
        let view = View::words(name, memory, count * index_bytes / 4)?;
        view.require_alignment(index_bytes)?;
        Ok(Indices { view, index_bytes })
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Indices {
    pub view: View,
    pub index_bytes: usize,
}
