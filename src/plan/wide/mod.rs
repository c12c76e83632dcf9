//! Plans for the wide kernels.
//!
//! A call that needs more workspace than there is runs in parts: some batch entries, queries and KV heads
//! at a time. A part's keys may in turn be expanded a slab at a time, each slab leaving its own partial
//! results for one merge.

mod memory;

use memory::{WideLayout, WideMemory};

use super::Kernel;
use super::gpu::{Gpu, Grid, Request};
use super::mma::{LONGEST_SUM, balanced_splits, refuse};
use crate::ops::CheckedAttention;
use crate::spec::kernels::{HOPPER_WARPS, WIDE_SHAPES, WideShape};
use crate::{Format, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WidePlan {
    /// An index into `WIDE_SHAPES`.
    pub shape: usize,
    pub layout: WideLayout,
    pub memory: WideMemory,
    /// The most batch entries, queries and KV heads in a part.
    pub part: [usize; 3],
    /// The most keys in a slab, if quantised sides are expanded.
    pub slab_keys: Option<usize>,
    /// Where the slab is in the workspace.
    pub slab_offset: usize,
}

impl WidePlan {
    pub fn block_columns(&self) -> usize {
        self.layout.row_warps * WIDE_SHAPES[self.shape].warp_rows
    }
}

/// Whether K and V must become f16 before the tensor cores can take them. That includes bf16 keys unless Q is
/// bf16 too, since rounding Q to bf16 can cost a real model several percent.
pub(crate) fn expanded_sides(problem: &CheckedAttention) -> [bool; 2] {
    let [q, k, v] = [problem.q, problem.k, problem.v].map(|view| view.layout.format);
    [k != Format::F16 && [q, k, v] != [Format::Bf16; 3], !v.is_plain()]
}

/// Whether the kernel can do that by itself.
pub(super) fn can_decode(problem: &CheckedAttention, gpu: &Gpu) -> bool {
    gpu.has_warpgroups && problem.k.layout.format != Format::Bf16
}

/// The bytes that one key of one head takes in a slab.
pub(super) fn expanded_bytes(problem: &CheckedAttention) -> usize {
    let sides = [problem.k.layout, problem.v.layout].into_iter().zip(expanded_sides(problem));
    sides.map(|(side, expanded)| if expanded { 2 * side.format.stored_dim(side.dim()) } else { 0 }).sum()
}

/// Cuts `total` into the fewest even parts of at most `most`.
fn even_part(total: usize, most: usize) -> usize {
    total.div_ceil(total.div_ceil(most).max(1)).max(1)
}

pub(super) fn plan(request: &Request<'_>, expands: bool) -> Result<(Kernel, Grid)> {
    let problem = request.problem;
    let (k, v) = (problem.k.layout, problem.v.layout);
    let dim = k.format.stored_dim(k.dim()).max(problem.stored_value_dim());
    let key_bytes = expanded_bytes(problem);
    let (expands, decodes) = (expands && key_bytes > 0, !expands && key_bytes > 0);
    if decodes && !can_decode(problem, request.gpu) {
        return refuse(format_args!(
            "the wide kernel of this build takes {}/{} only in slabs",
            k.format, v.format
        ));
    }
    if request.keys() == 0 || problem.q.layout.rows() == 0 {
        return refuse(format_args!("the wide kernel needs a query that sees a key"));
    }
    let Some(least_dim) = WIDE_SHAPES.iter().map(|shape| shape.dim).find(|&most| most >= dim) else {
        return refuse(format_args!("no wide kernel takes heads of {dim}"));
    };

    let mut part = [problem.q.layout.batch(), problem.q.layout.tokens(), k.heads()];
    let mut keys = request.keys();
    if expands {
        let room = request.slab_bytes / key_bytes;
        if room < keys.min(LEAST_SLAB_KEYS) {
            return refuse(format_args!("the workspace limit leaves no room for a slab"));
        }
        keys = even_part(keys, room);
        part[2] = even_part(part[2], room / keys);
        part[0] = even_part(part[0], room / keys / part[2]);
    }
    let slabs = request.keys().div_ceil(keys);
    let least_splits = request.forced_splits.unwrap_or(keys.div_ceil(LONGEST_SUM));
    if slabs * least_splits > 1 {
        let room = request.partial_rows / (slabs * least_splits) / problem.group();
        if room == 0 {
            return refuse(format_args!("the workspace limit leaves no room for partial results"));
        }
        part[1] = even_part(part[1], room);
        part[2] = even_part(part[2], room / part[1]);
        part[0] = even_part(part[0], room / part[1] / part[2]);
    }

    let columns = part[1] * problem.group();
    let most_splits = request.partial_rows / (part[0] * columns * part[2] * slabs);
    let shapes = WIDE_SHAPES.into_iter().enumerate().filter(|(_, shape)| {
        shape.dim == least_dim && if shape.hopper { request.gpu.has_warpgroups } else { !decodes }
    });
    let candidates = shapes.flat_map(|(index, shape)| {
        layouts(shape, columns, decodes).map(move |layout| (index, shape, layout))
    });
    let fitting = candidates.filter_map(|(index, shape, layout)| {
        let column_blocks = columns.div_ceil(layout.row_warps * shape.warp_rows);
        // A window can start in the middle of a tile.
        let tiles = keys.div_ceil(shape.tile_keys) + usize::from(problem.window.is_some());
        let side_by_side = if shape.hopper { 1 } else { 8 / layout.row_warps };
        let balanced = balanced_splits(
            part[0] * part[2] * column_blocks,
            tiles,
            request.gpu.multiprocessors * side_by_side,
        );
        let splits = request.forced_splits.unwrap_or(balanced.min(most_splits).max(least_splits));
        let memory = WideMemory::new(problem, shape, layout, tiles.div_ceil(splits));
        let warps = if shape.hopper { HOPPER_WARPS } else { layout.row_warps };
        let grid = Grid { column_blocks, head_blocks: part[2], splits, warps, shared_bytes: memory.total };
        let slab_keys = expands.then_some(keys);
        let plan =
            WidePlan { shape: index, layout, memory, part, slab_keys, slab_offset: request.slab_offset };
        let resident = (request.shared_bytes_per_multiprocessor() / (memory.total + 1024)).min(side_by_side);
        (memory.total <= request.shared_bytes)
            .then_some((resident == side_by_side, (Kernel::Wide(plan), grid)))
    });
    // The first that fills a multiprocessor's registers, or else the first that fits.
    let mut fallback = None;
    for (fills, launch) in fitting {
        if fills {
            return Ok(launch);
        }
        fallback = fallback.or(Some(launch));
    }
    fallback.map_or_else(
        || refuse(format_args!("no wide layout fits {} bytes of shared memory", request.shared_bytes)),
        Ok,
    )
}

/// A smaller slab would spend its time on launches.
const LEAST_SLAB_KEYS: usize = 256;

/// Best first.
fn layouts(shape: WideShape, columns: usize, decodes: bool) -> impl Iterator<Item = WideLayout> {
    let (row_warps, rings): (&[usize], &[(usize, usize)]) = match (shape.hopper, decodes) {
        (true, true) => (&[8, 4], &[(4, 3), (4, 2), (3, 3), (3, 2)]),
        (true, false) => (&[8, 4], &[(5, 0), (4, 0)]),
        (false, _) => (&[4, 8, 2], &[(2, 0)]),
    };
    let needed = move |&warps: &usize| !shape.hopper || warps == 4 || columns > 4 * shape.warp_rows;
    row_warps.iter().copied().filter(needed).flat_map(move |row_warps| {
        rings.iter().map(move |&(slots, packed_slots)| WideLayout { row_warps, slots, packed_slots })
    })
}
