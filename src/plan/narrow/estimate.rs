//! Estimates the time of the narrow kernel in one layout, well enough to rank layouts.
//!
//! The constants are fitted to `sweep --layouts` on Hopper cards.

use super::{Request, block_columns, tile_columns};
use crate::MmaLayout;
use crate::plan::mma::split_choices;
use crate::plan::shared_memory::{CopyUnit, Side};
use crate::spec::kernels::{MERGE_BATCH, NarrowShape, TILE_KEYS};
use crate::spec::turbo::BLOCK;

/// Microseconds that depend on the loader.
struct Costs {
    /// What a warp adds to a round of its block: for decoding a run of K and one of V, and in any case.
    decoding: f32,
    loading: f32,
    /// Waiting for latencies makes a round as slow as this many more warps would.
    idle_warps: f32,
    /// Issuing a team's copies, and what each side that needs one for every token adds to a round.
    copies: f32,
    token_copies: f32,
    /// What that side adds besides if its copies skip other heads.
    gaps: f32,
    /// What such a copy costs beyond its length, in bytes.
    token_copy_bytes: f32,
    /// A byte, for each block that is fetching.
    fetching: f32,
    /// Starting a block, and staging a run of one of its query rows.
    start: f32,
    staging: f32,
    /// Launching the merge, and merging a run of one split.
    merge: f32,
    merging: f32,
}

const BULK: Costs = Costs {
    decoding: 0.022,
    loading: 0.0,
    idle_warps: 11.0,
    copies: 0.13,
    token_copies: 0.1,
    gaps: 0.09,
    token_copy_bytes: 150.0,
    fetching: 0.2e-6,
    start: 3.0,
    staging: 0.005,
    merge: 1.6,
    merging: 1.6e-4,
};

const PORTABLE: Costs = Costs {
    decoding: 0.013,
    loading: 0.029,
    idle_warps: 12.0,
    copies: 0.047,
    token_copies: 0.0,
    gaps: 0.0,
    token_copy_bytes: 68.0,
    fetching: 0.25e-6,
    start: 2.0,
    staging: 0.019,
    merge: 2.2,
    merging: 0.55e-4,
};

/// What a tile of columns adds to a round, for each warp.
const COLUMN_TILE: f32 = 0.012;
/// Handing over a warp's run of such a tile at the end, and each turn of the block's warps at writing them.
const STORING: f32 = 0.05;
const WRITING: f32 = 0.78;
/// Runs that a warp writes in one turn.
const WARP_RUNS: usize = 4;
/// What a run costs if it has so many splits that a whole block merges it.
const SHARED_MERGING: f32 = 0.002;
/// The least share of the multiprocessors that can keep the memory busy.
const SATURATING_SHARE: f32 = 0.75;

/// The time of a launch, as a function of its splits.
#[derive(Clone, Copy)]
pub(super) struct Estimate {
    costs: &'static Costs,
    multiprocessors: usize,
    /// For one split. Blocks of other columns fetch the same bytes.
    blocks: usize,
    column_blocks: usize,
    rounds: usize,
    /// The runs of the output.
    runs: usize,
    /// Of one block: its start and end, and the three things that a round waits for.
    overhead: f32,
    arithmetic: f32,
    copies: f32,
    fetching: f32,
}

impl Estimate {
    pub fn new(request: &Request<'_>, shape: NarrowShape, layout: MmaLayout, sides: &[Side; 2]) -> Self {
        let costs = if request.gpu.has_hopper_features() { &BULK } else { &PORTABLE };
        let (problem, columns) = (request.problem, request.columns().max(1));
        let MmaLayout { column_tiles, heads, teams, .. } = layout;
        let (warps, value_runs) = (layout.warps(), shape.value_dim / BLOCK);
        let block_columns = block_columns(request, layout);
        let column_blocks = columns.div_ceil(block_columns);

        let (mut decoded, mut bytes, mut token_sides) = (0.0, 0.0, 0.0);
        for (side, rows) in sides.iter().zip([problem.k.layout, problem.v.layout]) {
            if !rows.format.is_plain() {
                decoded += rows.format.stored_dim(rows.dim()) as f32 / (2 * BLOCK) as f32;
            }
            bytes += side.bytes as f32;
            token_sides += f32::from(side.unit == CopyUnit::Token);
        }
        bytes += token_sides * TILE_KEYS as f32 * costs.token_copy_bytes;
        let token_side = costs.token_copies + if heads < problem.k.layout.heads() { costs.gaps } else { 0.0 };
        let warp_work = decoded * costs.decoding + column_tiles as f32 * COLUMN_TILE + costs.loading;
        let tile_runs = heads * tile_columns(request, layout) * value_runs;
        let tile_end =
            (warps * value_runs) as f32 * STORING + tile_runs.div_ceil(WARP_RUNS * warps) as f32 * WRITING;
        let staged_runs = heads * block_columns * shape.key_dim / BLOCK;
        Self {
            costs,
            multiprocessors: request.gpu.multiprocessors,
            blocks: (request.sequences() * column_blocks * problem.k.layout.heads().div_ceil(heads)).max(1),
            column_blocks,
            rounds: request.tiles(request.keys(), TILE_KEYS).div_ceil(teams).max(1),
            runs: request.sequences() * columns * problem.k.layout.heads() * value_runs,
            overhead: costs.start + staged_runs as f32 * costs.staging + column_tiles as f32 * tile_end,
            arithmetic: warp_work * (warps as f32 + costs.idle_warps) + token_sides * token_side,
            copies: teams as f32 * costs.copies,
            fetching: teams as f32 * bytes * costs.fetching,
        }
    }

    /// The same for a part of the call, which has these many blocks for each split.
    pub fn with_blocks(self, blocks: usize) -> Self {
        Self { blocks, ..self }
    }

    pub fn time(&self, splits: usize) -> f32 {
        let blocks = self.blocks.saturating_mul(splits);
        let fetchers = blocks.min(self.multiprocessors) as f32 / self.column_blocks as f32;
        let fetching = self.fetching * fetchers.max(SATURATING_SHARE * self.multiprocessors as f32);
        // They overlap, but not perfectly.
        let round = (self.arithmetic.powi(2) + self.copies.powi(2) + fetching.powi(2)).sqrt();
        let block = self.overhead + self.rounds.div_ceil(splits) as f32 * round;
        let run =
            splits as f32 * self.costs.merging + if splits > MERGE_BATCH { SHARED_MERGING } else { 0.0 };
        let merge = if splits > 1 { self.costs.merge + self.runs as f32 * run } else { 0.0 };
        blocks.div_ceil(self.multiprocessors) as f32 * block + merge
    }

    /// Unless splits are forced, the better of the fewest waves and a few more. Trying all would take too long.
    pub fn least_time(&self, forced_splits: Option<usize>) -> f32 {
        let choices = split_choices(self.blocks, self.rounds, self.multiprocessors).step_by(3).take(2);
        let least = || choices.map(|splits| self.time(splits)).fold(f32::INFINITY, f32::min);
        forced_splits.map_or_else(least, |splits| self.time(splits))
    }
}
