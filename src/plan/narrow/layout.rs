//! Chooses the block layout of the narrow kernel: of those that fit, the one with the least estimated time.

use std::iter::{once, successors};

use super::estimate::Estimate;
use super::memory::{self, SharedMemory};
use super::recent::recall_or;
use super::{Block, Request, heads_can_share, most_warps, shapes_for};
use crate::MmaLayout;
use crate::plan::{CopyUnit, Side};
use crate::spec::kernels::{NARROW_SHAPES, TILE_COLUMNS, TILE_KEYS};

/// A copy of one token's heads that is at least this long costs little to issue.
const LONG_COPY_BYTES: usize = 512;
const MOST_HEADS: usize = 16;
/// Between this many and enough for long copies, nothing is gained.
const MOST_HEADS_OF_SHORT_COPIES: usize = 4;
/// Up to this many, a block may take them all. Bulk copies of a quantised cache are fastest without gaps.
const MOST_HEADS_WITHOUT_GAPS: usize = 8;
const MOST_COLUMN_GROUPS: usize = 4;
/// More than this in flight makes the memory slower, so it is not worth more than the usual warps.
const MOST_ROUND_BYTES: usize = 70_000;
const USUAL_WARPS: usize = 8;
const MOST_LEAD: usize = 4;

#[derive(Clone, Copy)]
pub(super) struct Choice {
    /// The index of its shape, and the layout with the fewest slots.
    shape: usize,
    layout: MmaLayout,
    copies_tokens: bool,
}

pub(super) fn choose(request: &Request<'_>) -> Option<Block> {
    let block = |choice @ Choice { shape, layout, .. }: Choice| {
        let mut slots = (layout.slots..=lead(request, choice) + lag(request)).rev();
        slots.find_map(|slots| Block::new(request, shape, MmaLayout { slots, ..layout }))
    };
    let may_fit = |Choice { shape, layout, .. }, sides| {
        SharedMemory::new(request, NARROW_SHAPES[shape], layout, sides, 1).total <= request.shared_bytes
    };
    // A long list of tiles or a lack of splits can still rule that one out.
    block(recall_or(request, || search(request, &may_fit))?)
        .or_else(|| block(search(request, &|choice, _| block(choice).is_some())?))
}

/// The fastest that fits, from the first list of block sizes that has one.
fn search(request: &Request<'_>, fits: &impl Fn(Choice, [Side; 2]) -> bool) -> Option<Choice> {
    // A small block starts soonest, which counts only where that does not overlap the previous kernel.
    let usual: &[usize] = if request.gpu.has_hopper_features() { &[8, 12, 16] } else { &[8, 12, 16, 6, 4] };
    [usual, &[6, 4], &[2, 1], &[3, 5, 7, 9, 10, 11, 13, 14, 15]].into_iter().find_map(|warps| {
        let (mut best, mut least_time) = (None, f32::INFINITY);
        for heads in head_counts(request) {
            let sides = memory::sides(request.problem, heads);
            let copies_tokens = sides.iter().any(|side| side.unit == CopyUnit::Token);
            for (shape, layout) in layouts(request, heads, sides[0].bytes + sides[1].bytes, warps) {
                let choice = Choice { shape, layout, copies_tokens };
                let time = Estimate::new(request, NARROW_SHAPES[shape], layout, &sides)
                    .least_time(request.forced_splits);
                if time < least_time && fits(choice, sides) {
                    (best, least_time) = (Some(choice), time);
                }
            }
        }
        best
    })
}

/// Those that are worth an estimate, each with the index of its shape.
fn layouts(
    request: &Request<'_>,
    heads: usize,
    slot_bytes: usize,
    warps: &[usize],
) -> impl Iterator<Item = (usize, MmaLayout)> {
    let tiles = request.columns().div_ceil(TILE_COLUMNS).max(1);
    let shapes = shapes_for(request.problem).filter(move |(_, shape)| shape.column_tiles / 2 < tiles);
    shapes.flat_map(move |(index, shape)| {
        let (column_tiles, groups) = (shape.column_tiles, tiles.div_ceil(shape.column_tiles));
        let even_groups = groups.div_ceil(groups.div_ceil(MOST_COLUMN_GROUPS));
        once(1).chain((groups > 1).then_some(even_groups)).flat_map(move |column_groups| {
            warps.iter().filter_map(move |&warps| {
                let teams = warps / (heads * column_groups);
                let floods = warps > USUAL_WARPS && teams * slot_bytes > MOST_ROUND_BYTES;
                let layout =
                    MmaLayout { column_tiles, column_groups, heads, teams, slots: fewest_slots(request) };
                (teams > 0 && warps <= most_warps(shape, request.gpu) && !floods).then_some((index, layout))
            })
        })
    })
}

/// The KV heads that a block might have, from the most. Each divides their number.
fn head_counts(request: &Request<'_>) -> impl Iterator<Item = usize> {
    let (k, v) = (request.problem.k.layout, request.problem.v.layout);
    let for_long_copies = LONG_COPY_BYTES.div_ceil(k.row_bytes().max(v.row_bytes())).next_power_of_two();
    let can_share = heads_can_share(request.problem);
    let most = if can_share { for_long_copies.min(MOST_HEADS) } else { 1 };
    let avoids_gaps =
        can_share && request.gpu.has_hopper_features() && !(k.format.is_plain() && v.format.is_plain());
    let all = Some(k.heads()).filter(|&all| avoids_gaps && all > most && all <= MOST_HEADS_WITHOUT_GAPS);
    let divisor_up_to = move |most: usize| (1..=most).rfind(|&heads| k.heads().is_multiple_of(heads));
    let fewer = move |&heads: &usize| divisor_up_to((heads - 1).min(MOST_HEADS_OF_SHORT_COPIES));
    all.into_iter().chain(successors(divisor_up_to(most), fewer))
}

/// Tiles that a team fetches ahead, to keep its multiprocessor's share of the memory busy. Cards before sm_90 have
/// smaller shares, and their loader makes a block start later for each such tile.
fn lead(request: &Request<'_>, Choice { layout, copies_tokens, .. }: Choice) -> usize {
    let (k, v) = (request.problem.k.layout, request.problem.v.layout);
    let bytes_in_flight: usize = match (request.gpu.has_hopper_features(), copies_tokens) {
        (true, false) => 30_000,
        // A copy for each token takes long to issue.
        (true, true) => 60_000,
        (false, _) if layout.slots == 1 => 0,
        (false, _) => 12_000,
    };
    let round_bytes = layout.teams * layout.heads * TILE_KEYS * (k.row_bytes() + v.row_bytes());
    bytes_in_flight.div_ceil(round_bytes).min(MOST_LEAD)
}

/// sm_75's copies block, so it loses little by filling the slot that it is about to read.
pub(super) fn fewest_slots(request: &Request<'_>) -> usize {
    if request.gpu.architecture < 80 { 1 } else { 2 }
}

/// Slots that are not being filled. With one to spare, the warp that issues a bulk copy need not wait for
/// the slowest of its team.
pub(super) fn lag(request: &Request<'_>) -> usize {
    if request.gpu.has_hopper_features() { 2 } else { 1 }
}

/// Prefetches delay the previous kernel's merge, which only a long block wins back.
pub(super) fn early_tiles(rounds: usize) -> usize {
    (rounds / 4).clamp(1, 3)
}
