//! Plans for the MMA path.

mod layout;
mod memory;

pub(crate) use memory::{SharedMemory, Side};

use super::Kernel;
use super::gpu::{Grid, Request};
use crate::error::{Result, ensure, error};
use crate::ops::CheckedAttention;
use crate::spec::kernels::{MMA_SHAPES, MmaShape, TILE_COLUMNS, TILE_KEYS, has_fragment_decoder};
use crate::{Format, MmaLayout};

/// Tensor cores truncate as they accumulate, so a warp's error grows with the tiles that it adds up. This
/// many keep it under half of the limit.
const LONGEST_RUN: usize = 8192;
const MOST_SLOTS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MmaPlan {
    /// Indices into the GPU's `mma_pairs` and into `MMA_SHAPES`.
    pub pair: usize,
    pub shape: usize,
    pub layout: MmaLayout,
    pub memory: SharedMemory,
    pub lead: usize,
    pub early_tiles: usize,
}

fn refuse<T>(reason: std::fmt::Arguments<'_>) -> Result<T> {
    Err(error!(Unsupported, "settings: the mma path cannot serve this call: {reason}"))
}

pub(super) fn plan(request: &Request<'_>, forced: Option<MmaLayout>) -> Result<(Kernel, Grid)> {
    let pair = check_formats(request)?;
    let block = match forced {
        Some(layout) => forced_block(request, layout)?,
        None => match layout::choose(request) {
            Some(block) => block,
            None => refuse(format_args!(
                "no layout fits {} bytes of shared memory and gives a warp at most {} keys",
                request.shared_bytes,
                LONGEST_RUN * TILE_KEYS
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
    Ok((Kernel::Mma(MmaPlan { pair, shape, layout, memory, lead, early_tiles }), grid))
}

fn check_formats(request: &Request<'_>) -> Result<usize> {
    let (k, v) = (request.problem.k.layout, request.problem.v.layout);
    for side in [k, v] {
        let (format, dim) = (side.format, side.dim());
        if !has_fragment_decoder(format) {
            return refuse(format_args!("tensor cores do not give {format} accuracy"));
        }
        if format == Format::Bf16 && request.gpu.architecture < 80 {
            return refuse(format_args!("code for sm_75 has no bf16 tensor cores"));
        }
        if format.is_plain() && !dim.is_multiple_of(16) {
            return refuse(format_args!("an {format} head must be a multiple of 16, not {dim}"));
        }
    }
    match request.gpu.mma_pairs.iter().position(|&pair| pair == (k.format, v.format)) {
        Some(pair) => Ok(pair),
        None => refuse(format_args!(
            "this build has no kernel for {0}/{1}; build with TURBO_FATTN_MMA_PAIRS=default,{0}/{1}",
            k.format, v.format
        )),
    }
}

/// The compiled shapes that suit the problem's heads best, with their indices.
fn shapes_for(problem: &CheckedAttention) -> impl DoubleEndedIterator<Item = (usize, MmaShape)> + use<> {
    let dims = |shape: &MmaShape| [shape.key_dim, shape.value_dim];
    let heads = [problem.k.layout.dim(), problem.v.layout.dim()];
    let serves = |shape: &&MmaShape| {
        dims(shape).into_iter().zip(heads).all(|(most, dim)| dim <= most && most - dim < shape.slack)
    };
    let best = MMA_SHAPES.iter().find(serves).map(dims);
    MMA_SHAPES.into_iter().enumerate().filter(move |(_, shape)| Some(dims(shape)) == best)
}

/// Each of a multiprocessor's four schedulers has registers for 512 of each lane.
fn most_warps(shape: MmaShape) -> usize {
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
        None => refuse(format_args!("{layout:?} does not fit its heads, registers or shared memory")),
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
        // A window can start in the middle of a tile.
        let tiles = request.keys().div_ceil(TILE_KEYS) + usize::from(problem.window.is_some());
        let rounds = tiles.div_ceil(layout.teams);
        let splits = layout::splits(grid.blocks(problem), rounds, request.gpu.multiprocessors);
        grid.splits = request.clamp_splits(splits.max(rounds.div_ceil(LONGEST_RUN)));
        let memory = SharedMemory::new(request, MMA_SHAPES[shape], layout, rounds.div_ceil(grid.splits));
        grid.shared_bytes = memory.total;
        let fits = memory.total <= request.shared_bytes && rounds.div_ceil(grid.splits) <= LONGEST_RUN;
        fits.then_some(Self { shape, layout, memory, grid })
    }
}
