//! Plans for the wide kernels.
//!
//! A call that needs more workspace than there is runs in parts: some batch entries, queries and KV heads
//! at a time. A part's keys may in turn be expanded a slab at a time, each slab leaving its own partial
//! results for one merge.

mod memory;

use std::ops::RangeInclusive;

use memory::{WideLayout, WideMemory};

use super::Kernel;
use super::gpu::{Gpu, Grid, Request};
use super::mma::{LONGEST_SUM, balanced_splits};
use crate::ops::CheckedAttention;
use crate::spec::kernels::{HOPPER_WARPS, WIDE_SHAPES, WideShape};
use crate::{Format, Result};

/// A smaller slab would spend its time on launches.
const LEAST_SLAB_KEYS: usize = 256;
/// Warps of the portable kernel that a multiprocessor has registers for.
const PORTABLE_WARPS: usize = 8;
/// Shared memory that the driver keeps for each block.
const RESERVED_BYTES: usize = 1024;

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

/// Whether K and V must become f16 before the tensor cores can take them. That includes bf16 keys unless Q and
/// V are bf16 too, since rounding Q to bf16 can cost a real model several percent.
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

/// The head size of the smallest tiles that hold both sides.
pub(super) fn tile_dim(problem: &CheckedAttention) -> Option<usize> {
    let k = problem.k.layout;
    let dim = k.format.stored_dim(k.dim()).max(problem.stored_value_dim());
    WIDE_SHAPES.iter().map(|shape| shape.dim).find(|&most| most >= dim)
}

/// How a call is cut to fit the workspace.
struct Cut {
    part: [usize; 3],
    /// The most keys of one launch, and its splits.
    keys: usize,
    splits: RangeInclusive<usize>,
}

impl Cut {
    /// `key_bytes` is what a key of one head takes in a slab, or zero for no slabs.
    fn new(request: &Request<'_>, key_bytes: usize) -> Result<Self> {
        let problem = request.problem;
        let [mut batch, mut queries, ..] = problem.q.layout.shape;
        let (mut heads, mut keys) = (problem.k.layout.heads(), request.keys());
        if let Some(room) = request.room.slab_bytes.checked_div(key_bytes) {
            if room < keys.min(LEAST_SLAB_KEYS) {
                return request.refuse(format_args!("the workspace limit leaves no room for a slab"));
            }
            keys = even_part(keys, room);
            heads = even_part(heads, room / keys);
            batch = even_part(batch, room / keys / heads);
        }

        let least_splits = request.forced_splits.unwrap_or(keys.div_ceil(LONGEST_SUM));
        if keys.div_ceil(least_splits) > LONGEST_SUM {
            return request.refuse(format_args!("a split may have at most {LONGEST_SUM} keys"));
        }
        // Query tokens of one KV head, times splits, whose partial results fit.
        let slabs = request.keys().div_ceil(keys);
        let entries = request.room.partial_rows / slabs / problem.group();
        if slabs * least_splits > 1 {
            let room = entries / least_splits;
            if room == 0 {
                return request
                    .refuse(format_args!("the workspace limit leaves no room for partial results"));
            }
            queries = even_part(queries, room);
            heads = even_part(heads, room / queries);
            batch = even_part(batch, room / queries / heads);
        }
        let most_splits = request.forced_splits.unwrap_or(entries / (batch * queries * heads));
        Ok(Self { part: [batch, queries, heads], keys, splits: least_splits..=most_splits.max(least_splits) })
    }
}

pub(super) fn plan(request: &Request<'_>, in_slabs: bool) -> Result<(Kernel, Grid)> {
    let (problem, gpu) = (request.problem, request.gpu);
    let key_bytes = expanded_bytes(problem);
    let (expands, decodes) = (in_slabs && key_bytes > 0, !in_slabs && key_bytes > 0);
    if decodes && !can_decode(problem, gpu) {
        let (k, v) = (problem.k.layout.format, problem.v.layout.format);
        return request.refuse(format_args!("the wide kernel of this build takes {k}/{v} only in slabs"));
    }
    if request.keys() == 0 || problem.q.layout.rows() == 0 {
        return request.refuse(format_args!("the wide kernel needs a query that sees a key"));
    }
    let Some(dim) = tile_dim(problem) else {
        return request.refuse(format_args!("no wide kernel takes heads this large"));
    };
    let Cut { part, keys, splits } = Cut::new(request, if expands { key_bytes } else { 0 })?;
    let [batch, queries, heads] = part;
    let columns = queries * problem.group();

    // With whether enough such blocks fit a multiprocessor to use its registers.
    let launch = |index: usize, shape: WideShape, layout: WideLayout| {
        let column_blocks = columns.div_ceil(layout.row_warps * shape.warp_rows);
        let tiles = request.tiles(keys, shape.tile_keys);
        let side_by_side = if shape.hopper { 1 } else { PORTABLE_WARPS / layout.row_warps };
        let balanced =
            balanced_splits(batch * heads * column_blocks, tiles, gpu.multiprocessors * side_by_side);
        let splits = balanced.clamp(*splits.start(), *splits.end());
        let memory = WideMemory::new(problem, shape, layout, tiles.div_ceil(splits));
        let warps = if shape.hopper { HOPPER_WARPS } else { layout.row_warps };
        let grid = Grid { column_blocks, head_blocks: heads, splits, warps, shared_bytes: memory.total };
        let (slab_keys, slab_offset) = (expands.then_some(keys), request.room.partial_bytes);
        let plan = WidePlan { shape: index, layout, memory, part, slab_keys, slab_offset };
        let fills = side_by_side == 1
            || side_by_side * (memory.total + RESERVED_BYTES) <= request.shared_bytes_per_multiprocessor();
        (memory.total <= request.shared_bytes).then_some((fills, (Kernel::Wide(plan), grid)))
    };
    let fitting = || {
        let shapes = WIDE_SHAPES.into_iter().enumerate();
        shapes
            .filter(|(_, shape)| shape.dim == dim && if shape.hopper { gpu.has_warpgroups } else { !decodes })
            .flat_map(|(index, shape)| {
                layouts(shape, columns, decodes).filter_map(move |layout| launch(index, shape, layout))
            })
    };
    match fitting().find(|&(fills, _)| fills).or_else(|| fitting().next()) {
        Some((_, launch)) => Ok(launch),
        None => request
            .refuse(format_args!("no wide layout fits {} bytes of shared memory", request.shared_bytes)),
    }
}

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
