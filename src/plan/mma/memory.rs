//! Lays out the shared memory of an MMA block.
//!
//! ```text
//! | copies, barriers, lists, query scales | tables | first slot of each team | other slots | query rows |
//!                                                        if memory is short: | query rows ...
//!                            at the end: | result states | result rows ...
//! ```

use super::Request;
use crate::ops::{CheckedAttention, View};
use crate::spec::kernels::{
    COPY_TABLE_BYTES, MmaShape, TABLE_ENTRY_BYTES, TILE_COLUMNS, TILE_KEYS, table_codes,
};
use crate::{Format, MmaLayout};

/// Copies move aligned words of this size.
const WORD: usize = 16;
/// The most that a 2-byte aligned address can be past a word's start.
const SKEW: usize = WORD - 2;
/// A contiguous tile is copied row by row only if that avoids bank conflicts and the rows are this long.
const SHORTEST_PADDED_ROW: usize = 512;
/// Later tiles of a block are read and masked without a look at the mask first.
const MOST_SUMMARIES: usize = 4096;

/// Where one side of a key tile goes in a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Side {
    pub offset: usize,
    /// Bytes from token to token.
    pub pitch: usize,
    pub copies: usize,
    bytes: usize,
}

impl Side {
    fn new(view: &View, heads: usize, offset: usize) -> Self {
        let [_, token_stride, head_stride] = view.layout.strides;
        let row = (heads - 1) * head_stride + view.layout.row_bytes();
        // Fragment loads are free of conflicts when the rows that lanes read are an odd number of words apart.
        let conflicts = token_stride.is_multiple_of(2 * WORD);
        let whole = token_stride == row && !(conflicts && row >= SHORTEST_PADDED_ROW);
        let pitch = if whole {
            row
        } else {
            // Each row's words must stay clear of the next row's, and keep the row's misalignment.
            let least = if view.is_aligned(WORD) { row } else { row + 2 * SKEW };
            let misalignment = if token_stride.is_multiple_of(WORD) { WORD } else { token_stride % WORD };
            least.saturating_sub(misalignment).next_multiple_of(2 * WORD) + misalignment
        };
        let bytes = (SKEW + (TILE_KEYS - 1) * pitch + row).next_multiple_of(WORD);
        Self { offset, pitch, copies: if whole { 1 } else { TILE_KEYS }, bytes }
    }
}

/// Whether V is the start of each row of K, as in MLA, so that one copy serves both.
fn values_are_in_keys(problem: &CheckedAttention) -> bool {
    let (k, v) = (&problem.k, &problem.v);
    k.address() == v.address()
        && k.address() != 0
        && (k.layout.format, k.layout.strides) == (v.layout.format, v.layout.strides)
        && v.layout.dim() <= k.layout.dim()
}

/// Offsets and sizes in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SharedMemory {
    pub k: Side,
    pub v: Side,
    pub paired_tokens: bool,
    pub summarised_turns: usize,
    pub block_columns: usize,
    pub queries_in_ring: bool,
    pub copy_table: usize,
    pub barriers: usize,
    pub list_lengths: usize,
    pub summaries: usize,
    pub query_scales: usize,
    pub k_table: usize,
    pub v_table: usize,
    pub ring: usize,
    pub slot_bytes: usize,
    pub query_rows: usize,
    pub query_pitch: usize,
    pub result_states: usize,
    pub result_rows: usize,
    pub result_pitch: usize,
    pub total: usize,
}

impl SharedMemory {
    /// `turns` is the most key tiles that one team takes.
    pub(super) fn new(request: &Request<'_>, shape: MmaShape, layout: MmaLayout, turns: usize) -> Self {
        let problem = request.problem;
        let (key, value) = (problem.k.layout, problem.v.layout);
        let heads = layout.heads.min(key.heads());
        let k = Side::new(&problem.k, heads, 0);
        let v = if values_are_in_keys(problem) {
            Side { copies: 0, bytes: 0, ..k }
        } else {
            Side::new(&problem.v, heads, k.bytes)
        };
        let slot_bytes = k.bytes + v.bytes;
        let warps = layout.heads * layout.column_groups * layout.teams;
        let warp_columns = layout.column_tiles * TILE_COLUMNS;
        let block_columns = problem.columns().clamp(1, layout.column_groups * warp_columns);
        let rows = heads * block_columns;
        let summarised_turns =
            if problem.mask.is_some() { turns.clamp(1, MOST_SUMMARIES / layout.teams) } else { 0 };

        let mut end = 0;
        let mut take = |bytes: usize| {
            let start = end;
            end += bytes.next_multiple_of(128);
            start
        };
        let table_bytes = |format: Format, other: Format| {
            format
                .codebook()
                .map_or(0, |codebook| TABLE_ENTRY_BYTES << (codebook.bits * table_codes(format, other)))
        };
        let copy_table = take(COPY_TABLE_BYTES);
        let barriers = take(16 * layout.teams * layout.slots);
        let list_lengths = take(size_of::<i32>() * layout.teams);
        let summaries = take(size_of::<u16>() * summarised_turns * layout.teams);
        let query_scales = take(size_of::<f32>() * rows);
        let k_table = take(table_bytes(key.format, value.format));
        let v_table =
            if key.format == value.format { k_table } else { take(table_bytes(value.format, key.format)) };
        let ring = take(layout.teams * layout.slots * slot_bytes);

        // The padding puts the rows that a warp touches together in different banks.
        let query_pitch = 2 * shape.key_dim + 64;
        let result_pitch = 4 * shape.value_dim + 16;
        let queries_in_ring = end + rows * query_pitch > request.shared_bytes;
        let query_rows = if queries_in_ring { ring + layout.teams * slot_bytes } else { end };
        let result_rows = k_table + warps * warp_columns * 8;
        let total =
            end.max(query_rows + rows * query_pitch).max(result_rows + warps * warp_columns * result_pitch);
        let leading = if key.format.is_plain() { v } else { k };
        Self {
            k,
            v,
            paired_tokens: leading.pitch % WORD == WORD / 2,
            summarised_turns,
            block_columns,
            queries_in_ring,
            copy_table,
            barriers,
            list_lengths,
            summaries,
            query_scales,
            k_table,
            v_table,
            ring,
            slot_bytes,
            query_rows,
            query_pitch,
            result_states: k_table,
            result_rows,
            result_pitch,
            total,
        }
    }
}
