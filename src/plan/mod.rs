//! Chooses the path, the splits and the workspace. It is a pure function of the checked problem, the
//! device's facts and the settings, so it is tested without a GPU.

mod cache;
mod cpu;
mod cross_entropy;
mod cut;
mod gpu;
pub(crate) mod lightning;
mod listing;
mod mma;
mod narrow;
mod request;
mod shared_memory;
#[cfg(test)]
mod tests;
mod vec;
mod wide;
mod workspace;

pub(crate) use cache::ExactPlan;
pub use cross_entropy::LossPlan;
pub(crate) use cross_entropy::{
    LIBRARY_ALIGNMENT, Product, RowScale, RowsAt, Shared, Step, TOKEN_BYTES, TOTALS_BYTES,
};
pub(crate) use gpu::Gpu;
pub(crate) use listing::Listing;
pub(crate) use narrow::NarrowPlan;
pub(crate) use shared_memory::{CopyUnit, Side, TileLists};
pub(crate) use wide::{WidePlan, expanded_sides};
pub(crate) use workspace::ALIGNMENT as WORKSPACE_ALIGNMENT;

use std::fmt;

use crate::error::Result;
use crate::ops::CheckedAttention;
use crate::{Path, Settings};
use workspace::Room;

/// The GPU kernel that serves a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(clippy::large_enum_variant, reason = "planning must not allocate")]
pub(crate) enum Kernel {
    Vec,
    Narrow(NarrowPlan),
    Wide(WidePlan),
}

/// The thread blocks of an attention kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grid {
    pub block_columns: usize,
    pub block_heads: usize,
    /// In a list, what they would be if every sequence had the most keys.
    pub splits: usize,
    pub warps: usize,
    pub shared_bytes: usize,
}

/// One kernel's share of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pass {
    pub kernel: Kernel,
    pub grid: Grid,
    /// The first of Q's tokens that it serves, and the one after its last.
    pub tokens: [usize; 2],
    /// The most batch entries, queries and KV heads in a part.
    pub part: [usize; 3],
    pub listing: Option<Listing>,
}

impl Pass {
    /// The thread blocks for a part of this size.
    pub fn blocks(&self, [batch, queries, heads]: [usize; 3], group: usize) -> usize {
        let Grid { block_columns, block_heads, splits, .. } = self.grid;
        let unlisted = || ((queries * group).div_ceil(block_columns) * splits).saturating_mul(batch);
        self.listing
            .map_or_else(unlisted, |listing| listing.items)
            .saturating_mul(heads.div_ceil(block_heads))
    }
}

/// A ragged batch with prompts in it has a pass for each range of query counts, and a prompt may have one for its
/// last few queries. Most calls have only the last.
type Passes = [Option<Pass>; 3];

#[derive(Clone, Copy, Debug)]
pub(crate) enum Target<'a> {
    Cpu { threads: usize },
    Gpu(&'a Gpu),
}

/// How an attention call will run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    passes: Passes,
    /// Where a slab or a list starts in the workspace.
    pub(crate) scratch_offset: usize,
    splits: usize,
    /// Whether every sequence gets that many.
    pub(crate) forces_splits: bool,
    workspace_bytes: usize,
}

impl Plan {
    pub(crate) fn new(problem: &CheckedAttention, target: Target<'_>, settings: &Settings) -> Result<Self> {
        let forces_splits = settings.splits.is_some();
        match target {
            Target::Cpu { threads } => {
                settings.check_path(true, "the CPU")?;
                let allowance = cpu::allowance(problem, threads);
                let room = Room::new(problem, &allowance, settings);
                let fitting = room.partial_rows(allowance.row_bytes).checked_div(problem.q.layout.rows());
                let splits =
                    settings.splits.unwrap_or(cpu::splits(problem, threads).min(fitting.unwrap_or(0)).max(1));
                Ok(Self {
                    passes: [None; 3],
                    scratch_offset: 0,
                    splits,
                    forces_splits,
                    workspace_bytes: room.bytes(),
                })
            }
            Target::Gpu(gpu) => {
                let room = Room::new(problem, &gpu.allowance(problem, settings), settings);
                let passes = gpu.choose(problem, settings, &room)?;
                let splits = passes.iter().flatten().map(|pass| pass.grid.splits).fold(1, usize::max);
                Ok(Self {
                    passes,
                    scratch_offset: room.partial_bytes,
                    splits,
                    forces_splits,
                    workspace_bytes: room.bytes(),
                })
            }
        }
    }

    /// None on the CPU.
    pub(crate) fn passes(&self) -> impl Iterator<Item = &Pass> {
        self.passes.iter().flatten()
    }

    /// The code that serves the call, or in a ragged batch its sequences with the most queries.
    pub fn path(&self) -> Path {
        match self.passes().last().map(|pass| &pass.kernel) {
            None => Path::Cpu,
            Some(Kernel::Vec) => Path::Vec,
            Some(_) => Path::Mma,
        }
    }

    /// The parts that the keys are split into. Unless they are forced, a GPU chooses them for each of several
    /// [`Sequences`](crate::Sequences) when the call runs, and this is the number for equal ones.
    pub fn splits(&self) -> usize {
        self.splits
    }

    /// The scratch memory that the call needs. It never shrinks as the batch, the queries or the keys
    /// grow, so the size for the largest shape serves all smaller ones.
    pub fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} path, {} splits", self.path(), self.splits)?;
        self.passes().try_for_each(|pass| {
            match pass.kernel {
                Kernel::Narrow(NarrowPlan { layout, .. }) => write!(formatter, ", narrow, {layout:?}")?,
                Kernel::Wide(WidePlan { layout, slab_keys, .. }) => {
                    write!(
                        formatter,
                        ", {}, {layout:?}",
                        if slab_keys.is_some() { "slabs" } else { "wide" }
                    )?;
                }
                Kernel::Vec => {}
            }
            if pass.listing.is_some() { write!(formatter, ", listed") } else { Ok(()) }
        })
    }
}
