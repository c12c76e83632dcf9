//! A batch whose lengths, pages and query counts are read from memory when the call runs.

use std::ops::Range;

use super::View;
use crate::error::{Result, ensure};
use crate::limits::MAX_EXTENT;
use crate::{Layout, Memory};

/// Describes each sequence of an [`Attention`](crate::Attention) call by `i32` arrays beside the cache.
///
/// They are read when the call runs, so a captured [`Graph`](crate::Graph) follows their changes. A value out
/// of range causes no stray access: the queries that depend on it give NaN, and a [`status`](crate::status)
/// bit is set.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Sequences<'a> {
    count: usize,
    lengths: Memory<'a>,
    table: Option<(Memory<'a>, usize)>,
    query_starts: Option<(Memory<'a>, usize)>,
    most_keys: Option<usize>,
}

impl<'a> Sequences<'a> {
    /// `lengths` has the keys of each of the `count` sequences, those of the call's own queries included.
    pub fn new(count: usize, lengths: impl Into<Memory<'a>>) -> Self {
        Self { count, lengths: lengths.into(), table: None, query_starts: None, most_keys: None }
    }

    /// Makes K and V pools of shape `[pages, page size, kv heads, dim]`. `table` is `[count, width]`, and key
    /// `j` of sequence `s` is in page `table[s][j / page size]`. Entries past a length, or wholly before the window,
    /// may hold anything.
    pub fn paged(self, table: impl Into<Memory<'a>>, width: usize) -> Self {
        Self { table: Some((table.into(), width)), ..self }
    }

    /// Makes Q and the output `[1, tokens, q heads, dim]`, in which sequence `s` has the tokens from
    /// `starts[s]` up to `starts[s + 1]`. Other tokens are not written.
    ///
    /// The kernels are chosen for at most `most_queries` a sequence. More give right results, but slowly.
    pub fn ragged(self, starts: impl Into<Memory<'a>>, most_queries: usize) -> Self {
        Self { query_starts: Some((starts.into(), most_queries)), ..self }
    }

    /// Limits the lengths to less than the cache or the table has room for. The call is planned for this many.
    pub fn most_keys(self, keys: usize) -> Self {
        Self { most_keys: Some(keys), ..self }
    }

    pub(super) fn is_paged(&self) -> bool {
        self.table.is_some()
    }

    pub(super) fn count(&self) -> usize {
        self.count
    }

    /// Also returns the most keys that a sequence may have.
    pub(super) fn check(&self, q: Layout, k: Layout) -> Result<(CheckedSequences, usize)> {
        let (count, [batch, tokens, ..]) = (self.count, q.shape);
        let width = self.table.map_or(0, |(_, width)| width);
        ensure!(
            count.max(width) <= MAX_EXTENT,
            Unsupported,
            "sequences: {count} sequences of {width} pages pass the limit of {MAX_EXTENT} entries on an axis"
        );
        match self.query_starts {
            None => {
                ensure!(batch == count, Invalid, "q: its batch must be the {count} sequences, not {batch}");
            }
            Some((_, most)) => {
                ensure!(batch == 1, Invalid, "q: ragged queries must have a batch of 1, not {batch}");
                ensure!(most > 0, Invalid, "most_queries: it must be at least 1");
            }
        }
        let room = if self.is_paged() { width.saturating_mul(k.tokens()) } else { k.tokens() };
        let keys = self.most_keys.unwrap_or(room);
        ensure!(keys <= room, Invalid, "most_keys: it is {keys}, but a sequence has room for {room}");
        ensure!(
            keys <= MAX_EXTENT,
            Unsupported,
            "page_table: {keys} keys a sequence pass the limit of {MAX_EXTENT}"
        );
        let checked = CheckedSequences {
            lengths: View::words("lengths", self.lengths, count)?,
            table: self
                .table
                .map(|(table, _)| View::word_rows("page_table", table, count, width))
                .transpose()?,
            pool: if self.is_paged() { [k.batch(), k.tokens()] } else { [1, 1] },
            query_starts: (self.query_starts)
                .map(|(starts, _)| View::words("query_starts", starts, count + 1))
                .transpose()?,
            most_queries: self.query_starts.map_or(tokens, |(_, most)| most.min(tokens)),
            call_tokens: tokens,
            earlier_tokens: 0,
            stored_end: None,
        };
        Ok((checked, keys))
    }
}

/// The views are of `i32` values.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CheckedSequences {
    pub lengths: View,
    /// A batch entry for each sequence.
    pub table: Option<View>,
    /// The pages that it may name, and their size; ones without a table.
    pub pool: [usize; 2],
    pub query_starts: Option<View>,
    /// What to plan for; the device may hold more.
    pub most_queries: usize,
    /// Q's tokens in the whole call, and those before this part of it.
    pub call_tokens: usize,
    pub earlier_tokens: usize,
    /// The key from which a cache's are not compressed, and so are left to another call. Only a GPU reads it.
    pub stored_end: Option<View>,
}

impl CheckedSequences {
    /// One contiguous sequence.
    pub fn single(length: View, queries: usize) -> Self {
        Self {
            lengths: length,
            table: None,
            pool: [1, 1],
            query_starts: None,
            most_queries: queries,
            call_tokens: queries,
            earlier_tokens: 0,
            stored_end: None,
        }
    }

    pub fn count(&self) -> usize {
        self.lengths.layout.dim()
    }

    /// For some of Q's batch entries and tokens. Any sequence may have some of a ragged Q's tokens.
    pub(super) fn part(mut self, batch: &Range<usize>, tokens: &Range<usize>) -> Self {
        self.earlier_tokens += tokens.start;
        if self.query_starts.is_none() {
            self.lengths = self.lengths.slice(3, batch);
            self.table = self.table.map(|table| table.slice(0, batch));
        }
        self
    }
}
