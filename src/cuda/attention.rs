//! Launches attention: one kernel, and the merge if the keys are split.

use super::kernels::{self, Launch};
use super::params::{divisor, optional_pointer, pointer, tensor};
use super::{ffi, queue::CudaQueue};
use crate::Result;
use crate::ops::{CheckedAttention, View};
use crate::plan::{Grid, Kernel, MmaPlan, Side};
use crate::spec::kernels::{MERGE_BATCH, MERGE_WARPS, PARTIAL_STATE_BYTES};

/// # Safety
/// As for `Queue::attend`, with the queue's GPU current.
pub(super) unsafe fn launch(
    queue: &CudaQueue,
    problem: &CheckedAttention,
    (kernel, grid): &(Kernel, Grid),
    workspace: usize,
) -> Result<()> {
    let params = attention_params(problem, grid, workspace);
    let main = Launch {
        blocks: [grid.blocks(problem), 1],
        warps: grid.warps,
        shared_bytes: grid.shared_bytes,
        awaits_previous: true,
    };
    let merge = Launch {
        blocks: [problem.q.layout.rows(), problem.value_runs()],
        warps: if grid.splits <= MERGE_BATCH { 1 } else { MERGE_WARPS },
        shared_bytes: 0,
        awaits_previous: true,
    };
    // SAFETY: each kernel gets its own parameter type, and the caller vouches for the addresses.
    unsafe {
        match kernel {
            Kernel::Vec => {
                kernels::vec(problem.k.layout.format, problem.v.layout.format).launch(queue, main, &params)
            }
            Kernel::Mma(plan) => kernels::mma(plan).launch(queue, main, &mma_params(problem, plan, params)),
        }?;
        let merger = if *kernel == Kernel::Vec { &kernels::MERGE_F32 } else { &kernels::MERGE_F16 };
        if grid.splits > 1 { merger.launch(queue, merge, &params) } else { Ok(()) }
    }
}

fn attention_params(problem: &CheckedAttention, grid: &Grid, workspace: usize) -> ffi::AttentionParams {
    let [_, queries, q_heads, _] = problem.q.layout.shape;
    let [_, keys, kv_heads, _] = problem.k.layout.shape;
    let state_bytes = problem.q.layout.rows() * problem.value_runs() * grid.splits * PARTIAL_STATE_BYTES;
    let slope_heads = 1 << q_heads.ilog2();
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
        partial_values: pointer(workspace.wrapping_add(state_bytes.next_multiple_of(128))),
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
        slope_heads,
        slope_step: -problem.max_bias / (2 * slope_heads) as f32,
        visible_start: bounded(problem.window.map_or(i64::MIN, |window| after_first - window as i64)),
        visible_end: bounded(if problem.causal { after_first } else { i64::MAX }),
        first_position: problem.first_position as i32,
        rotate_query: problem.rotate_query.into(),
        unrotate_output: problem.unrotate_output.into(),
    }
}

fn mma_params(problem: &CheckedAttention, plan: &MmaPlan, attention: ffi::AttentionParams) -> ffi::MmaParams {
    let (layout, memory) = (plan.layout, plan.memory);
    let side = |view: &View, side: Side| ffi::TileSide {
        end: pointer(view.address() + view.layout.bytes()),
        offset: side.offset as i32,
        pitch: side.pitch as i32,
        row_bytes: view.layout.row_bytes() as i32,
        copies: side.copies as i32,
    };
    ffi::MmaParams {
        attention,
        k: side(&problem.k, memory.k),
        v: side(&problem.v, memory.v),
        heads: layout.heads as i32,
        teams: divisor(layout.teams),
        lead: plan.lead as i32,
        slots: layout.slots as i32,
        column_groups: divisor(layout.column_groups),
        team_warps: divisor(layout.heads * layout.column_groups),
        paired_tokens: memory.paired_tokens.into(),
        early_tiles: plan.early_tiles as i32,
        summarised_turns: memory.summarised_turns as i32,
        k_table: memory.k_table as i32,
        v_table: memory.v_table as i32,
        copy_table: memory.copy_table as i32,
        barriers: memory.barriers as i32,
        list_lengths: memory.list_lengths as i32,
        summaries: memory.summaries as i32,
        ring: memory.ring as i32,
        query_rows: memory.query_rows as i32,
        query_scales: memory.query_scales as i32,
        result_rows: memory.result_rows as i32,
        result_states: memory.result_states as i32,
        block_columns: divisor(memory.block_columns),
        queries_in_ring: memory.queries_in_ring.into(),
        slot_bytes: memory.slot_bytes as i32,
        query_pitch: memory.query_pitch as i32,
        result_pitch: memory.result_pitch as i32,
    }
}
