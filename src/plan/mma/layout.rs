//! Chooses the block layout and the splits of the MMA path.

use super::{Block, Request, heads_are_adjacent, most_warps, shapes_for};
use crate::MmaLayout;
use crate::spec::kernels::TILE_COLUMNS;

/// Starting and ending a block takes about as long as this many rounds of tiles.
const BLOCK_OVERHEAD: usize = 4;

/// The splits that finish soonest, when `blocks` blocks each have `rounds` rounds of tiles to get through.
pub(super) fn splits(blocks: usize, rounds: usize, multiprocessors: usize) -> usize {
    let blocks = blocks.max(1);
    let fewest_waves = blocks.div_ceil(multiprocessors);
    (fewest_waves..fewest_waves + 4)
        .map(|waves| (waves, (waves * multiprocessors / blocks).min(rounds).max(1)))
        .min_by_key(|&(waves, splits)| waves * (rounds.div_ceil(splits) + BLOCK_OVERHEAD))
        .map_or(1, |(_, splits)| splits)
}

pub(super) fn choose(request: &Request<'_>) -> Option<Block> {
    let problem = request.problem;
    let tiles = problem.columns().div_ceil(TILE_COLUMNS).max(1);
    let (index, shape) =
        shapes_for(problem).rfind(|(_, shape)| shape.column_tiles <= tiles.next_power_of_two())?;
    let most_heads = if heads_are_adjacent(problem) { problem.k.layout.heads() } else { 1 };
    (1..=if shape.registers > 128 { 8 } else { most_warps(shape) }).rev().find_map(|warps| {
        let column_groups = tiles.div_ceil(shape.column_tiles).min(warps);
        let room = warps / column_groups;
        let heads =
            (1..=most_heads.min(room).min(8)).rfind(|heads| most_heads % heads == 0 && room % heads == 0)?;
        (2..=3).rev().find_map(|slots| {
            let layout = MmaLayout {
                column_tiles: shape.column_tiles,
                column_groups,
                heads,
                teams: room / heads,
                slots,
            };
            Block::new(request, index, layout)
        })
    })
}
