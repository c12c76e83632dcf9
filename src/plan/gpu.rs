//! What the planner knows about a GPU, and the choice between its two paths.

use super::workspace::{Allowance, Room};
use super::{Kernel, mma, vec, wide};
use crate::error::{Result, ensure, error};
use crate::ops::CheckedAttention;
use crate::spec::{kernels::PARTIAL_STATE_BYTES, turbo::BLOCK};
use crate::{Error, ErrorKind, Format, Path, Settings};

#[derive(Clone, Debug)]
pub(crate) struct Gpu {
    pub name: String,
    pub multiprocessors: usize,
    pub shared_bytes_per_block: usize,
    pub shared_bytes_per_multiprocessor: usize,
    /// What the code that runs on it was compiled for, such as 80. It may be older than the card.
    pub architecture: usize,
    /// Whether that code was built for sm_90a, with its warpgroup products.
    pub has_warpgroups: bool,
    /// The K and V formats that this build has narrow kernels for.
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

    pub(super) fn allowance(&self, problem: &CheckedAttention, settings: &Settings) -> Allowance {
        let expands = mma::may_expand(problem, self, settings);
        let [_, keys, heads, _] = problem.k.layout.shape;
        let rows = problem.q.layout.batch().saturating_mul(heads).saturating_mul(keys);
        Allowance {
            splits: 2 * self.multiprocessors,
            partial_rows: 256 * self.multiprocessors,
            row_bytes: problem.value_runs() * (BLOCK * size_of::<f32>() + PARTIAL_STATE_BYTES),
            slab_bytes: if expands { rows.saturating_mul(wide::expanded_bytes(problem)) } else { 0 },
        }
    }

    pub(super) fn choose(
        &self,
        problem: &CheckedAttention,
        settings: &Settings,
        room: &Room,
    ) -> Result<(Kernel, Grid)> {
        for view in [&problem.k, &problem.v] {
            let (name, format) = (view.name, view.layout.format);
            ensure!(
                !format.is_plain() || view.is_aligned(16),
                Unsupported,
                "{name}: on a GPU, the address and strides of an {format} cache must be aligned to 16 bytes"
            );
        }
        let request = Request {
            problem,
            gpu: self,
            shared_bytes: self.shared_bytes(settings),
            needs_mma: settings.path == Some(Path::Mma)
                || settings.mma_kernel.is_some()
                || settings.mma_layout.is_some(),
            forced_splits: settings.splits,
            room,
        };
        let mma = || mma::plan(&request, settings);
        let (kernel, grid) = match settings.path {
            Some(Path::Cpu) => {
                Err(error!(Unsupported, "settings: the cpu path is forced, but cannot run on a GPU"))
            }
            Some(Path::Mma) => mma(),
            Some(Path::Vec) => vec::plan(&request),
            None if settings.avoid_mma => vec::plan(&request),
            None if request.needs_mma => mma(),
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
    /// Whether a refusal of the MMA path reaches the caller.
    pub needs_mma: bool,
    pub forced_splits: Option<usize>,
    pub room: &'a Room,
}

impl Request<'_> {
    pub fn refuse<T>(&self, reason: std::fmt::Arguments<'_>) -> Result<T> {
        // A refusal that only leads to another kernel is routine, and must not allocate.
        Err(if self.needs_mma {
            error!(Unsupported, "settings: the mma path cannot serve this call: {reason}")
        } else {
            Error::new(ErrorKind::Unsupported, String::new())
        })
    }

    /// The most tiles that `keys` of the call's keys touch. A window can start in the middle of one.
    pub fn tiles(&self, keys: usize, tile_keys: usize) -> usize {
        keys.div_ceil(tile_keys) + usize::from(self.problem.window.is_some())
    }

    /// The splits nearest to `wanted` that the settings and the workspace allow.
    pub fn clamp_splits(&self, wanted: usize) -> usize {
        self.forced_splits.unwrap_or(self.room.clamp_splits(self.problem, wanted))
    }

    pub fn keys(&self) -> usize {
        self.problem.key_span().len()
    }

    /// A card that is held to less for a block is planned for as if it had that much in all.
    pub fn shared_bytes_per_multiprocessor(&self) -> usize {
        self.gpu.shared_bytes_per_multiprocessor - (self.gpu.shared_bytes_per_block - self.shared_bytes)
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
        (self.column_blocks * self.head_blocks * self.splits).saturating_mul(problem.q.layout.batch())
    }
}
