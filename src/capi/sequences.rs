//! Paged caches and ragged batches.

use super::failure::{Outcome, invalid};
use super::sized::SizedStruct;
use super::tensor::{optional_size, size, tfa_memory};
use crate::Sequences;

/// Describes each sequence of an attention call by int32_t arrays on the device.
///
/// They are read when the call runs, so a captured graph follows their changes. A value out of range causes no
/// stray access: the queries that depend on it give NaN, and a status word bit is set.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tfa_sequences {
    /// sizeof(tfa_sequences).
    pub struct_size: usize,
    /// The sequences in the call. It is Q's batch, unless the queries are ragged.
    pub count: i64,
    /// The keys of each sequence, those of the call's own queries included.
    pub lengths: tfa_memory,
    /// Limits the lengths, and the call is planned for this many. Zero means all that the cache or the table
    /// has room for.
    pub most_keys: i64,
    /// Optional: [count, table_width]. It makes K and V pools of shape [pages, page size, kv heads, dim], and
    /// key j of sequence s is in page page_table[s][j / page size]. Entries past a length, or wholly before
    /// the window, may hold anything.
    pub page_table: tfa_memory,
    /// Entries in a row of `page_table`. For a plan, it alone makes the call paged.
    pub table_width: i64,
    /// Optional: count + 1 entries. It makes Q and the output [1, tokens, q heads, dim], in which sequence s
    /// has the tokens from query_starts[s] up to query_starts[s + 1]. Other tokens are not written.
    pub query_starts: tfa_memory,
    /// With `query_starts`: the kernels are chosen for at most this many queries a sequence. More give right
    /// results, but slowly. Zero means all of Q's tokens. For a plan, it alone makes the call ragged.
    pub most_queries: i64,
}

// SAFETY: it holds only 64-bit numbers and raw pointers.
unsafe impl SizedStruct for tfa_sequences {}

impl tfa_sequences {
    /// # Safety
    /// If the result is run, the arrays are valid until the stream has passed it.
    pub(super) unsafe fn parse(&self) -> Outcome<Sequences<'_>> {
        // SAFETY: the caller's promise.
        let (lengths, table, starts) =
            unsafe { (self.lengths.input(), self.page_table.input(), self.query_starts.input()) };
        let mut sequences = Sequences::new(size("sequences.count", self.count)?, lengths);
        if let Some(keys) = optional_size("sequences.most_keys", self.most_keys)? {
            sequences = sequences.most_keys(keys);
        }
        if let Some(width) = optional_size("sequences.table_width", self.table_width)? {
            sequences = sequences.paged(table, width);
        } else if self.page_table.is_given() {
            return Err(invalid!("sequences.table_width: it must be at least 1 when page_table is given"));
        }
        let most_queries = optional_size("sequences.most_queries", self.most_queries)?;
        if most_queries.is_some() || self.query_starts.is_given() {
            sequences = sequences.ragged(starts, most_queries.unwrap_or(usize::MAX));
        }
        Ok(sequences)
    }
}
