//! Sizes a sweep's chunks, its tiles and its regions of the workspace.

use std::{fmt, iter, ops::Range};

use crate::Format;
use crate::ops::CheckedCrossEntropy;

/// Tiles start at a multiple of this many classes, and rows in the workspace are padded to one.
const STEP: usize = 64;
/// The tokens and classes that one of cuBLAS's blocks typically takes.
const BLOCK: [usize; 2] = [128, 256];
/// The largest tile of a sweep that keeps nothing.
const TILE_TOKENS: usize = 2048;
const TILE_VALUES: usize = 16 << 20;
/// With fewer tokens in a chunk, reading W for each costs more than computing the logits again.
const LEAST_KEPT_TOKENS: usize = 256;
const MOST_KEPT_TOKENS: usize = 1 << 16;

/// What a sweep keeps of a chunk until its softmax is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kept {
    Nothing,
    /// In f32. They are then overwritten by G.
    Logits,
    /// In bf16. Without smoothing they are G but for a factor for each token, which X and dX can carry.
    ///
    /// A tile's logits lie in the part of the rows that is still free, and its exponentials overwrite their
    /// first half. So tiles shrink towards the end, and the rows need little slack:
    ///
    /// ```text
    /// |LLLLLLLLLLLLLLLLLL|  ->  |eeeeeeeeeLLLLLLLL |  ->  |eeeeeeeeeeeeeLLLL |  ->  |eeeeeeeeeeeeeee   |
    /// ```
    Exponentials,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Sweep {
    pub kept: Kept,
    /// In a chunk.
    pub tokens: usize,
    classes: usize,
    multiprocessors: usize,
    /// Bytes from one token's logits to the next's.
    pub pitch: usize,
    /// Whether the chunk's rows of dX stand in for the two regions below.
    pub borrows_dx: bool,
    /// Rows of X that were gathered or scaled.
    pub staged_bytes: usize,
    /// f32 rows of dX or dW.
    sum_bytes: usize,
}

pub(super) fn matrix_bytes(format: Format, rows: usize, columns: usize) -> usize {
    rows * format.row_bytes(columns.next_multiple_of(STEP))
}

impl Sweep {
    pub fn bytes(&self) -> usize {
        self.tokens * self.pitch + self.staged_bytes + self.sum_bytes
    }

    /// Where in its rows a tile's logits start.
    pub fn offset(&self, first_class: usize) -> usize {
        if self.kept == Kept::Exponentials { Format::Bf16.row_bytes(first_class) } else { 0 }
    }

    /// The classes of each tile.
    pub fn tiles(self) -> impl Iterator<Item = Range<usize>> {
        let tile = move |first: usize| {
            let most = (self.pitch - self.offset(first)) / 4 / STEP * STEP;
            first..if first + most >= self.classes { self.classes } else { first + self.whole_waves(most) }
        };
        iter::successors(Some(tile(0)), move |last| (last.end < self.classes).then(|| tile(last.end)))
    }

    fn widest_tile(self) -> usize {
        self.tiles().next().map_or(0, |tile| tile.len())
    }

    /// The most classes, up to `most`, whose blocks leave few multiprocessors idle at the end of a product.
    fn whole_waves(&self, most: usize) -> usize {
        let rows = self.tokens.div_ceil(BLOCK[0]);
        let waves = ((most / BLOCK[1] + 1) * rows - 1) / self.multiprocessors;
        match waves * self.multiprocessors / rows {
            0 => most,
            columns => columns * BLOCK[1],
        }
    }
}

impl fmt::Display for Sweep {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (tiles, widest) = (self.tiles().count(), self.widest_tile());
        write!(formatter, "{tiles} tiles of up to {} x {widest}", self.tokens)?;
        match self.kept {
            Kept::Nothing => Ok(()),
            Kept::Logits => write!(formatter, " kept as logits"),
            Kept::Exponentials => write!(formatter, " kept as exponentials"),
        }
    }
}

/// The size of the fewest equal chunks of at most `most` tokens, in whole blocks where that adds no chunk.
fn even_chunk(tokens: usize, most: usize) -> usize {
    let even = tokens.div_ceil(tokens.div_ceil(most));
    let rounded = [BLOCK[0], 8].map(|step| even.next_multiple_of(step).min(tokens));
    rounded.into_iter().find(|&rounded| rounded <= most).unwrap_or(even)
}

/// The largest count up to `most` that fits, or else 1.
fn largest(most: usize, fits: impl Fn(usize) -> bool) -> usize {
    let with_bit = |count: usize, bit: u32| Some(count | 1 << bit).filter(|&more| more <= most && fits(more));
    (0..=most.ilog2()).rev().fold(0, |count, bit| with_bit(count, bit).unwrap_or(count)).max(1)
}

/// Makes the sweeps of a call. They take turns, so each may use the whole room.
pub(super) struct Sweeps<'a> {
    pub problem: &'a CheckedCrossEntropy,
    pub format: Format,
    pub room: usize,
    pub multiprocessors: usize,
}

impl Sweeps<'_> {
    fn sweep(&self, kept: Kept, tokens: usize, pitch: usize, scales_x: bool, sum_rows: usize) -> Sweep {
        let [_, classes, hidden] = self.problem.shape();
        // bf16 has the range for sums that are not yet scaled.
        let borrows_dx = kept != Kept::Nothing
            && self.format == Format::Bf16
            && self.problem.dx_matrix().is_some_and(|dx| dx.layout.format == Format::Bf16);
        let staged_rows = if scales_x || self.problem.x_matrix().is_none() { tokens } else { 0 };
        let bytes = |format, rows| if borrows_dx { 0 } else { matrix_bytes(format, rows, hidden) };
        let (staged_bytes, sum_bytes) = (bytes(self.format, staged_rows), bytes(Format::F32, sum_rows));
        Sweep {
            kept,
            tokens,
            classes,
            multiprocessors: self.multiprocessors,
            pitch,
            borrows_dx,
            staged_bytes,
            sum_bytes,
        }
    }

    /// A sweep that keeps nothing, or the smallest one if none fits. `sum_rows` chooses from a tile's shape.
    pub fn tiled(&self, scales_x: bool, sum_rows: impl Fn([usize; 2]) -> usize) -> Sweep {
        let [all_tokens, all_classes, _] = self.problem.shape().map(|size| size.max(1));
        let sweep = |tokens: usize, classes: usize| {
            let tile = [tokens.min(all_tokens), classes.min(all_classes)];
            self.sweep(
                Kept::Nothing,
                tile[0],
                matrix_bytes(Format::F32, 1, tile[1]),
                scales_x,
                sum_rows(tile),
            )
        };
        let fits = |sweep: Sweep| sweep.tokens * sweep.pitch <= 4 * TILE_VALUES && sweep.bytes() <= self.room;
        // A square tile reads X and W least often.
        let side = STEP * largest(TILE_TOKENS / STEP, |steps| fits(sweep(steps * STEP, steps * STEP)));
        let tokens = even_chunk(all_tokens, side);
        let steps = largest(all_classes.div_ceil(STEP), |steps| fits(sweep(tokens, steps * STEP)));
        sweep(tokens, sweep(tokens, steps * STEP).widest_tile())
    }

    /// A token sweep that keeps whole rows, if enough of them fit.
    pub fn keeping(&self) -> Option<Sweep> {
        let (problem, [all_tokens, classes, _]) =
            (self.problem, self.problem.shape().map(|size| size.max(1)));
        let (kept, [least_pitch, best_pitch]) =
            if self.format == Format::Bf16 && problem.options.smoothing == 0.0 {
                // These slacks give about 7 and 2 tiles.
                let pitch = |slack: usize| matrix_bytes(Format::Bf16, 1, classes + slack.max(STEP));
                (Kept::Exponentials, [pitch(classes / 64), pitch(classes / 2)])
            } else {
                (Kept::Logits, [matrix_bytes(Format::F32, 1, classes); 2])
            };
        let sweep = |tokens, pitch| {
            self.sweep(kept, tokens, pitch, problem.dw.is_some(), problem.dx.map_or(0, |_| tokens))
        };
        let fits = |tokens| sweep(tokens, least_pitch).bytes() <= self.room;
        if !fits(all_tokens.min(LEAST_KEPT_TOKENS)) {
            return None;
        }
        let tokens = even_chunk(all_tokens, largest(MOST_KEPT_TOKENS, fits));
        // The other half of what is spare is left for cuBLAS.
        let spare = self.room.saturating_sub(sweep(tokens, least_pitch).bytes()) / 2 / tokens;
        Some(sweep(tokens, best_pitch.min(least_pitch + spare / (2 * STEP) * (2 * STEP))))
    }
}
