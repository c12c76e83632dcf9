//! Launches attention: one kernel, and the merge if the keys are split.

use super::kernels::{self, Launch};
use super::params::{divisor, optional_pointer, pointer, tensor};
use super::{ffi, narrow, queue::CudaQueue, wide};
use crate::Result;
use crate::ops::{CheckedAttention, View};
use crate::plan::{Grid, Kernel, Side, TileLists, WORKSPACE_ALIGNMENT};
use crate::spec::kernels::{MERGE_BATCH, MERGE_WARPS, PARTIAL_STATE_BYTES};

/// # Safety
/// As for `Queue::attend`, with the queue's GPU current.
pub(super) unsafe fn launch(
    queue: &CudaQueue,
    problem: &CheckedAttention,
    (kernel, grid): &(Kernel, Grid),
    workspace: usize,
) -> Result<()> {
    let params = attention_params(problem, grid, grid.splits, workspace);
    let (main, k, v) = (main_launch(problem, grid), problem.k.layout.format, problem.v.layout.format);
    // SAFETY: each kernel gets its own parameter type, and the caller vouches for the addresses.
    unsafe {
        match kernel {
            Kernel::Vec => {
                kernels::vec(k, v).launch(queue, main, &params)?;
                merge(queue, &kernels::MERGE_F32, problem, &params)
            }
            Kernel::Narrow(plan) => {
                kernels::narrow(plan).launch(queue, main, &narrow::params(problem, plan, params))?;
                merge(queue, &kernels::MERGE_F16, problem, &params)
            }
            Kernel::Wide(plan) => wide::launch(queue, problem, plan, grid, workspace),
        }
    }
}

pub(super) fn main_launch(problem: &CheckedAttention, grid: &Grid) -> Launch {
    Launch {
        blocks: [grid.blocks(problem), 1],
        warps: grid.warps,
        shared_bytes: grid.shared_bytes,
        awaits_previous: true,
    }
}

/// Merges the workspace's entries, unless there is only one and the output has it already.
///
/// # Safety
/// The queue's GPU is current, and `params` has valid addresses.
pub(super) unsafe fn merge(
    queue: &CudaQueue,
    kernel: &kernels::Kernel,
    problem: &CheckedAttention,
    params: &ffi::AttentionParams,
) -> Result<()> {
    let launch = Launch {
        blocks: [problem.q.layout.rows(), problem.value_runs()],
        warps: if params.entries as usize <= MERGE_BATCH { 1 } else { MERGE_WARPS },
        shared_bytes: 0,
        awaits_previous: true,
    };
    // SAFETY: these are the kernel's parameters.
    if params.entries > 1 { unsafe { kernel.launch(queue, launch, params) } } else { Ok(()) }
}

/// The workspace has `entries` partial results for each query row.
pub(super) fn attention_params(
    problem: &CheckedAttention,
    grid: &Grid,
    entries: usize,
    workspace: usize,
) -> ffi::AttentionParams {
    let queries = problem.q.layout.tokens();
    let [_, keys, kv_heads, _] = problem.k.layout.shape;
    let state_bytes = problem.q.layout.rows() * problem.value_runs() * entries * PARTIAL_STATE_BYTES;
    let after_first = problem.first_position + 1;
    // Past these bounds every query's range is cut at the same end of the keys.
    let bounded = |key: i64| key.clamp(-(queries as i64), keys as i64) as i32;
    ffi::AttentionParams {
        q: tensor(&problem.q),
        k: tensor(&problem.k),
        v: tensor(&problem.v),
        out: tensor(&problem.out),
        mask: problem.mask.as_ref().map(tensor).unwrap_or_default(),
        sinks: optional_pointer(problem.sinks.as_ref()),
        partial_states: pointer(workspace),
        partial_values: pointer(workspace.wrapping_add(state_bytes.next_multiple_of(WORKSPACE_ALIGNMENT))),
        value_runs: problem.value_runs() as i32,
        keys: keys as i32,
        kv_heads: divisor(kv_heads),
        columns: divisor(problem.columns()),
        group: divisor(problem.group()),
        splits: divisor(grid.splits),
        column_blocks: divisor(grid.column_blocks),
        head_blocks: divisor(grid.head_blocks),
        scale: problem.scale,
        softcap: problem.softcap,
        slope_heads: problem.slope_heads as i32,
        earlier_heads: problem.earlier_heads as i32,
        entries: entries as i32,
        first_entry: 0,
        slope_step: -problem.max_bias / (2 * problem.slope_heads) as f32,
        visible_start: bounded(problem.window.map_or(i64::MIN, |window| after_first - window as i64)),
        visible_end: bounded(if problem.causal { after_first } else { i64::MAX }),
        first_position: problem.first_position as i32,
        first_key: problem.all_keys[0] as i32,
        last_key: problem.all_keys[1] as i32,
        rotate_query: problem.rotate_query.into(),
        unrotate_output: problem.unrotate_output.into(),
    }
}

pub(super) fn tile_side(view: &View, side: Side) -> ffi::TileSide {
    ffi::TileSide {
        end: pointer(view.address() + view.layout.bytes()),
        offset: side.offset as i32,
        pitch: side.pitch as i32,
        row_bytes: view.layout.row_bytes() as i32,
        copies: side.copies as i32,
    }
}

pub(super) fn tile_lists(lists: TileLists) -> ffi::TileLists {
    let [noted_turns, notes, lengths] =
        [lists.noted_turns, lists.notes, lists.lengths].map(|field| field as i32);
    ffi::TileLists { teams: divisor(lists.teams), noted_turns, notes, lengths }
}
