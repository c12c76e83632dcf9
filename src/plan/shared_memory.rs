//! The pieces of shared memory that the MMA kernels have in common.

use super::gpu::Request;
use crate::ops::{CheckedAttention, View};
use crate::spec::kernels::{TABLE_ENTRY_BYTES, TILE_KEYS, table_codes};
use crate::{Format, Result};

/// Copies move aligned words of this size.
const WORD: usize = 16;
/// The most that a 2-byte aligned address can be past a word's start.
const SKEW: usize = WORD - 2;
/// A contiguous tile is copied row by row only if that avoids bank conflicts and the rows are this long.
const SHORTEST_PADDED_ROW: usize = 512;
/// Later tiles of a block are read and masked without a look at the mask first.
const MOST_NOTES: usize = 4096;

/// Where one side's rows of 16 keys go in a slot, as they are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Side {
    pub offset: usize,
    /// Bytes from token to token.
    pub pitch: usize,
    pub copies: usize,
    pub bytes: usize,
}

impl Side {
    pub(super) fn new(view: &View, heads: usize, offset: usize, may_be_whole: bool) -> Self {
        let [_, token_stride, head_stride] = view.layout.strides;
        let row = (heads - 1) * head_stride + view.layout.row_bytes();
        // Fragment loads are free of conflicts when the rows that lanes read are an odd number of words apart.
        let conflicts = token_stride.is_multiple_of(2 * WORD);
        let spans_pages = view.is_pool && view.layout.tokens() < TILE_KEYS;
        let whole =
            may_be_whole && !spans_pages && token_stride == row && !(conflicts && row >= SHORTEST_PADDED_ROW);
        let pitch = if whole {
            row
        } else {
            // Each row's words must stay clear of the next row's, and keep the row's misalignment.
            let skews = [!view.is_aligned(WORD), !token_stride.is_multiple_of(WORD)];
            let least = row + SKEW * skews.into_iter().filter(|&skewed| skewed).count();
            let misalignment = if token_stride.is_multiple_of(WORD) { WORD } else { token_stride % WORD };
            least.saturating_sub(misalignment).next_multiple_of(2 * WORD) + misalignment
        };
        let bytes = (SKEW + (TILE_KEYS - 1) * pitch + row).next_multiple_of(WORD);
        Self { offset, pitch, copies: if whole { 1 } else { TILE_KEYS }, bytes }
    }
}

/// A row's misalignment must follow from its place in a tile, whatever page it is in.
pub(super) fn check_pages(request: &Request<'_>) -> Result<()> {
    for View { name, layout, .. } in
        [&request.problem.k, &request.problem.v].into_iter().filter(|view| view.is_pool)
    {
        let [page_stride, token_stride, _] = layout.strides;
        if !(page_stride | (layout.tokens() * token_stride)).is_multiple_of(WORD) {
            return request.refuse(format_args!(
                "{name}'s page stride, and its page size times its token stride, must be multiples of {WORD} bytes"
            ));
        }
    }
    Ok(())
}

/// Where a block notes what the mask tensor does to its tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TileLists {
    pub teams: usize,
    pub noted_turns: usize,
    pub notes: usize,
    pub lengths: usize,
}

/// Hands out offsets.
#[derive(Default)]
pub(super) struct Arena {
    pub end: usize,
}

impl Arena {
    pub fn take(&mut self, bytes: usize) -> usize {
        let start = self.end;
        self.end += bytes.next_multiple_of(128);
        start
    }

    /// `turns` is the most tiles that one team takes.
    pub fn take_lists(&mut self, problem: &CheckedAttention, teams: usize, turns: usize) -> TileLists {
        let noted_turns = if problem.mask.is_some() { turns.clamp(1, MOST_NOTES / teams) } else { 0 };
        let notes = self.take(size_of::<u16>() * noted_turns * teams);
        TileLists { teams, noted_turns, notes, lengths: self.take(size_of::<i32>() * teams) }
    }

    /// The tables of K and V, each as it is decoded beside the format in `others`.
    pub fn take_tables(&mut self, formats: [Format; 2], others: [Format; 2]) -> [usize; 2] {
        let mut take = |side: usize| {
            let codes = table_codes(formats[side], others[side]);
            self.take(
                formats[side].codebook().map_or(0, |codebook| TABLE_ENTRY_BYTES << (codebook.bits * codes)),
            )
        };
        let keys = take(0);
        [keys, if formats[0] == formats[1] { keys } else { take(1) }]
    }
}
