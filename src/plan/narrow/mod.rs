//! Plans for the narrow kernel.

mod layout;
mod memory;

use memory::SharedMemory;

use super::Kernel;
use super::gpu::{Grid, Request};
use super::mma::{LONGEST_SUM, balanced_splits};
use crate::MmaLayout;
use crate::error::{Result, ensure};
use crate::ops::CheckedAttention;
use crate::spec::kernels::{NARROW_SHAPES, NarrowShape, TILE_COLUMNS, TILE_KEYS};

const LONGEST_RUN: usize = LONGEST_SUM / TILE_KEYS;
const MOST_SLOTS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct NarrowPlan {
    /// Indices into the GPU's `mma_pairs` and into `NARROW_SHAPES`.
    pub pair: usize,
    pub shape: usize,
    pub layout: MmaLayout,
    pub memory: SharedMemory,
    pub lead: usize,
    pub early_tiles: usize,
}

pub(super) fn plan(request: &Request<'_>, forced: Option<MmaLayout>) -> Result<(Kernel, Grid)> {
    let pair = find_pair(request)?;
    let block = match forced {
        Some(layout) => forced_block(request, layout)?,
        None => match layout::choose(request) {
            Some(block) => block,
            None => request.refuse(format_args!(
                "no layout fits {} bytes of shared memory and gives a warp at most {LONGEST_SUM} keys",
                request.shared_bytes
            ))?,
        },
    };
    let Block { shape, layout, memory, mut grid } = block;
    // Blocks that fit side by side could be placed so, and leave other multiprocessors idle.
    if grid.blocks(request.problem) <= request.gpu.multiprocessors {
        let more_than_half = request.gpu.shared_bytes_per_multiprocessor / 2;
        grid.shared_bytes = grid.shared_bytes.max(more_than_half.min(request.shared_bytes));
    }
    let lead = layout.slots.saturating_sub(layout::lag(request)).max(1);
    let early_tiles = layout::early_tiles(request.keys() / (TILE_KEYS * layout.teams * grid.splits));
    Ok((Kernel::Narrow(NarrowPlan { pair, shape, layout, memory, lead, early_tiles }), grid))
}

fn find_pair(request: &Request<'_>) -> Result<usize> {
    let (k, v) = (request.problem.k.layout, request.problem.v.layout);
    if let Some(side) =
        [k, v].into_iter().find(|side| side.format.is_plain() && !side.dim().is_multiple_of(16))
    {
        return request.refuse(format_args!(
            "an {} head must be a multiple of 16, not {}",
            side.format,
            side.dim()
        ));
    }
    match request.gpu.mma_pairs.iter().position(|&pair| pair == (k.format, v.format)) {
        Some(pair) => Ok(pair),
        None => request.refuse(format_args!(
            "this build has no kernel for {0}/{1}; build with TURBO_FATTN_MMA_PAIRS=default,{0}/{1}",
            k.format, v.format
        )),
    }
}

/// The compiled shapes that suit the problem's heads best, with their indices.
fn shapes_for(problem: &CheckedAttention) -> impl DoubleEndedIterator<Item = (usize, NarrowShape)> + use<> {
    let dims = |shape: &NarrowShape| [shape.key_dim, shape.value_dim];
    let heads = [problem.k.layout.dim(), problem.v.layout.dim()];
    let serves = |shape: &&NarrowShape| {
        dims(shape).into_iter().zip(heads).all(|(most, dim)| dim <= most && most - dim < shape.slack)
    };
    let best = NARROW_SHAPES.iter().find(serves).map(dims);
    NARROW_SHAPES.into_iter().enumerate().filter(move |(_, shape)| Some(dims(shape)) == best)
}

/// Each of a multiprocessor's four schedulers has registers for 512 of each lane.
fn most_warps(shape: NarrowShape) -> usize {
    4 * (512 / shape.registers.next_multiple_of(8)).min(4)
}

/// Heads of one block are copied together, so they must be close to each other in a token's row.
fn heads_are_adjacent(problem: &CheckedAttention) -> bool {
    [problem.k.layout, problem.v.layout].iter().all(|side| side.strides[2] <= 2 * side.row_bytes())
}

fn forced_block(request: &Request<'_>, layout: MmaLayout) -> Result<Block> {
    let MmaLayout { column_tiles, column_groups, heads, teams, slots } = layout;
    ensure!(
        column_groups.min(heads).min(teams) > 0 && (2..=MOST_SLOTS).contains(&slots),
        Invalid,
        "settings: {layout:?} must have positive counts and 2 to {MOST_SLOTS} slots"
    );
    let warps = column_groups.saturating_mul(heads).saturating_mul(teams);
    let shape = shapes_for(request.problem)
        .find(|&(_, shape)| shape.column_tiles == column_tiles && warps <= most_warps(shape))
        .filter(|_| heads == 1 || heads_are_adjacent(request.problem));
    match shape.and_then(|(shape, _)| Block::new(request, shape, layout)) {
        Some(block) => Ok(block),
        None => request.refuse(format_args!("{layout:?} does not fit its heads, registers or shared memory")),
    }
}

/// A layout that fits, with its splits.
struct Block {
    shape: usize,
    layout: MmaLayout,
    memory: SharedMemory,
    grid: Grid,
}

impl Block {
    fn new(request: &Request<'_>, shape: usize, layout: MmaLayout) -> Option<Self> {
        let problem = request.problem;
        let mut grid = Grid {
            column_blocks: problem
                .columns()
                .div_ceil(layout.column_groups * layout.column_tiles * TILE_COLUMNS),
            head_blocks: problem.k.layout.heads().div_ceil(layout.heads),
            splits: 1,
            warps: layout.heads * layout.column_groups * layout.teams,
            shared_bytes: 0,
        };
        let rounds = request.tiles(request.keys(), TILE_KEYS).div_ceil(layout.teams);
        let splits = balanced_splits(grid.blocks(problem), rounds, request.gpu.multiprocessors);
        grid.splits = request.clamp_splits(splits.max(rounds.div_ceil(LONGEST_RUN)));
        let memory = SharedMemory::new(request, NARROW_SHAPES[shape], layout, rounds.div_ceil(grid.splits));
        grid.shared_bytes = memory.total;
        let fits = memory.total <= request.shared_bytes && rounds.div_ceil(grid.splits) <= LONGEST_RUN;
        fits.then_some(Self { shape, layout, memory, grid })
    }
}
