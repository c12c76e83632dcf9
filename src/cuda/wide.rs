//! Launches a wide kernel over each part of a call, and over each slab of a part.

use std::ops::Range;

use super::attention::{attention_params, main_launch, merge, tile_lists, tile_side};
use super::{check, ffi, kernels, params::pointer, queue::CudaQueue, write};
use crate::ops::{CheckedAttention, CheckedWrite, Rotation, Rows, Transfer, View};
use crate::plan::{Grid, WidePlan, expanded_sides};
use crate::spec::kernels::WIDE_SHAPES;
use crate::tensor::Region;
use crate::{Format, Layout, Result};

/// Fits a format's values to f16. Turbo's centroids are below a quarter, so 4 keeps small norms precise and
/// cannot overflow. The others can hold values past f16's range, and give up precision below 1e-4 for some.
fn slab_gain(format: Format) -> f32 {
    if format.is_turbo() { 4.0 } else { 0.125 }
}

/// An empty range has one chunk.
fn chunks(range: Range<usize>, size: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    let Range { start, end } = range;
    (start..end.max(start + 1)).step_by(size).map(move |first| first..(first + size).min(end))
}

/// # Safety
/// As for `Queue::attend`, with the queue's GPU current.
pub(super) unsafe fn launch(
    queue: &CudaQueue,
    problem: &CheckedAttention,
    plan: &WidePlan,
    grid: &Grid,
    workspace: usize,
) -> Result<()> {
    for batch in chunks(0..problem.q.layout.batch(), plan.part[0]) {
        for queries in chunks(0..problem.q.layout.tokens(), plan.part[1]) {
            for heads in chunks(0..problem.k.layout.heads(), plan.part[2]) {
                let part = problem.part([batch.clone(), queries.clone(), heads]);
                let column_blocks = part.columns().div_ceil(plan.block_columns());
                let grid = Grid { column_blocks, head_blocks: part.k.layout.heads(), ..*grid };
                // SAFETY: a part lies within the whole, and the plan sized it for the workspace.
                unsafe { launch_part(queue, &part, plan, &grid, workspace)? };
            }
        }
    }
    Ok(())
}

unsafe fn launch_part(
    queue: &CudaQueue,
    part: &CheckedAttention,
    plan: &WidePlan,
    grid: &Grid,
    workspace: usize,
) -> Result<()> {
    let all_keys = 0..part.k.layout.tokens();
    let slabs =
        plan.slab_keys.map_or(chunks(all_keys.clone(), all_keys.end), |keys| chunks(part.key_span(), keys));
    let entries = slabs.len() * grid.splits;
    for (index, keys) in slabs.enumerate() {
        let mut slab = part.with_keys(&keys);
        let mut units = [1.0; 2];
        if plan.slab_keys.is_some() {
            // SAFETY: the plan left room for this slab.
            units = unsafe { expand(queue, &mut slab, workspace + plan.slab_offset)? };
        }
        let first_entry = (index * grid.splits) as i32;
        let attention =
            ffi::AttentionParams { first_entry, ..attention_params(&slab, grid, entries, workspace) };
        let params = params(&slab, plan, attention, units)?;
        // SAFETY: these are the kernel's parameters, and the caller vouches for the addresses.
        unsafe {
            kernels::wide(plan, [slab.k.layout.format, slab.v.layout.format]).launch(
                queue,
                main_launch(&slab, grid),
                &params,
            )?
        };
    }
    // SAFETY: the launches above fill every entry.
    unsafe { merge(queue, &kernels::MERGE_F16, part, &attention_params(part, grid, entries, workspace)) }
}

/// Decodes the sides that need it into f16 at `address`, in the basis that they are stored in, and points the
/// problem there. Returns what a 1 stands for on each side.
unsafe fn expand(queue: &CudaQueue, problem: &mut CheckedAttention, mut address: usize) -> Result<[f32; 2]> {
    let expanded = expanded_sides(problem);
    let formats = [problem.k.layout.format, problem.v.layout.format];
    let units = [0, 1].map(|side| if expanded[side] { slab_gain(formats[side]).recip() } else { 1.0 });
    let mut transfers =
        [&mut problem.k, &mut problem.v].into_iter().zip(expanded).filter_map(|(view, expanded)| {
            let Layout { format, shape: [batch, keys, heads, dim], .. } = view.layout;
            if !expanded {
                return None;
            }
            let layout = Layout::packed(Format::F16, [batch, keys, heads, format.stored_dim(dim)]);
            let source = *view;
            *view =
                View { layout, region: Region { address, len: layout.bytes(), ..source.region }, ..source };
            address += layout.bytes();
            Some(Transfer { source, destination: *view, rotation: Rotation::None })
        });
    let (first, second) = (transfers.next(), transfers.next());
    if let Some(first) = first.filter(|first| first.runs() > 0) {
        let problem = CheckedWrite { first, second, rows: Rows::From(0), saturate: false, status: None };
        // SAFETY: the caller vouches for both sides.
        unsafe { write::launch(queue, &problem, slab_gain)? };
    }
    Ok(units)
}

fn params(
    problem: &CheckedAttention,
    plan: &WidePlan,
    attention: ffi::AttentionParams,
    units: [f32; 2],
) -> Result<ffi::WideParams> {
    let (shape, layout, memory) = (WIDE_SHAPES[plan.shape], plan.layout, plan.memory);
    let side = |index: usize, view: &View| -> Result<ffi::WideSide> {
        let is_mapped = shape.hopper && view.layout.format.is_plain() && view.layout.bytes() > 0;
        Ok(ffi::WideSide {
            map: if is_mapped { tensor_map(view, shape.tile_keys / 4)? } else { Default::default() },
            packed: tile_side(view, memory.sides[index]),
            table: memory.tables[index] as i32,
            unit: units[index],
        })
    };
    Ok(ffi::WideParams {
        sides: [side(0, &problem.k)?, side(1, &problem.v)?],
        attention,
        lists: tile_lists(memory.lists),
        row_warps: layout.row_warps as i32,
        slots: layout.slots as i32,
        packed_slots: layout.packed_slots as i32,
        packed_bytes: memory.packed_bytes as i32,
        query_rows: memory.query_rows as i32,
        query_scales: memory.query_scales as i32,
        tiles: memory.tiles as i32,
        packed: memory.packed as i32,
        copy_table: memory.copy_table as i32,
        barriers: memory.barriers as i32,
        bad_rows: memory.bad_rows as i32,
    })
}

fn tensor_map(view: &View, box_rows: usize) -> Result<ffi::TensorMap> {
    let Layout {
        shape: [batch, keys, heads, dim], strides: [batch_stride, token_stride, head_stride], ..
    } = view.layout;
    let unless_broadcast = |extent: usize, stride: usize| if stride == 0 { 1 } else { extent };
    let extents = [dim, keys, unless_broadcast(heads, head_stride), unless_broadcast(batch, batch_stride)];
    let (extents, strides) = (
        extents.map(|extent| extent as u64),
        [token_stride, head_stride, batch_stride].map(|stride| stride as u64),
    );
    let mut map = ffi::TensorMap::default();
    // SAFETY: the arrays have the lengths that it reads, and `map` is valid for writes.
    let code = unsafe {
        ffi::turbo_fattn_tensor_map(
            &mut map,
            pointer(view.address()),
            extents.as_ptr(),
            strides.as_ptr(),
            box_rows as u32,
        )
    };
    check(code, "describing a cache for bulk copies").map(|()| map)
}
