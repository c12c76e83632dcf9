//! What the planner knows about a GPU, and the choice between its two paths.

use super::{Allowance, Kernel, mma, vec};
use crate::error::{Result, ensure, error};
use crate::ops::CheckedAttention;
use crate::spec::{kernels::PARTIAL_STATE_BYTES, turbo::BLOCK};
use crate::{Format, Path, Settings};

#[derive(Clone, Debug)]
pub(crate) struct Gpu {
    pub name: String,
    pub multiprocessors: usize,
    pub shared_bytes_per_block: usize,
    pub shared_bytes_per_multiprocessor: usize,
    /// What the code that runs on it was compiled for, such as 80. It may be older than the card.
    pub architecture: usize,
    /// The K and V formats that this build has MMA kernels for.
    pub mma_pairs: &'static [(Format, Format)],
}

impl Gpu {
    /// Bulk copies, and kernels that start before the previous one ends.
    pub fn has_hopper_features(&self) -> bool {
        self.architecture >= 90
    }

    pub(super) fn shared_bytes(&self, settings: &Settings) -> usize {
        self.shared_bytes_per_block.min(settings.shared_memory_limit.unwrap_or(usize::MAX))
    }

    pub(super) fn allowance(&self, problem: &CheckedAttention) -> Allowance {
        Allowance {
            splits: 2 * self.multiprocessors,
            partial_rows: 256 * self.multiprocessors,
            row_bytes: problem.value_runs() * (BLOCK * size_of::<f32>() + PARTIAL_STATE_BYTES),
        }
    }

    /// The kernel for the problem, with at most `most_splits` splits unless the settings force more.
    pub(super) fn choose(
        &self,
        problem: &CheckedAttention,
        settings: &Settings,
        most_splits: usize,
    ) -> Result<(Kernel, Grid)> {
        for view in [&problem.k, &problem.v] {
            let (name, format) = (view.name, view.layout.format);
            ensure!(
                !format.is_plain() || view.is_aligned(16),
                Unsupported,
                "{name}: on a GPU, the address and strides of an {format} cache must be aligned to 16 bytes"
            );
        }
        let splits = settings.splits.map_or(1..=most_splits, |splits| splits..=splits);
        let request = Request { problem, gpu: self, shared_bytes: self.shared_bytes(settings), splits };
        let mma = || mma::plan(&request, settings.mma_layout);
        let (kernel, grid) = match settings.path {
            Some(Path::Cpu) => {
                Err(error!(Unsupported, "settings: the cpu path is forced, but cannot run on a GPU"))
            }
            Some(Path::Mma) => mma(),
            Some(Path::Vec) => vec::plan(&request),
            None if settings.avoid_mma => vec::plan(&request),
            None => mma().or_else(|_| vec::plan(&request)),
        }?;
        let blocks = grid.blocks(problem);
        ensure!(
            blocks <= i32::MAX as usize,
            Unsupported,
            "settings: {} splits make {blocks} thread blocks, which passes the limit of {}",
            grid.splits,
            i32::MAX
        );
        Ok((kernel, grid))
    }
}

/// What a path is asked to plan.
pub(super) struct Request<'a> {
    pub problem: &'a CheckedAttention,
    pub gpu: &'a Gpu,
    pub shared_bytes: usize,
    pub splits: std::ops::RangeInclusive<usize>,
}

impl Request<'_> {
    pub fn clamp_splits(&self, splits: usize) -> usize {
        splits.clamp(*self.splits.start(), *self.splits.end())
    }

    /// From the first key that any query sees to the last.
    pub fn keys(&self) -> usize {
        let last_query = self.problem.q.layout.tokens().saturating_sub(1);
        self.problem.visible_keys(last_query).end.saturating_sub(self.problem.visible_keys(0).start)
    }
}

/// The thread blocks of an attention kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grid {
    pub column_blocks: usize,
    pub head_blocks: usize,
    pub splits: usize,
    pub warps: usize,
    pub shared_bytes: usize,
}

impl Grid {
    pub fn blocks(&self, problem: &CheckedAttention) -> usize {
        self.column_blocks * self.head_blocks * self.splits * problem.q.layout.batch()
    }
}
