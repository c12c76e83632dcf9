//! Cuts a cross-entropy call into chunks of tokens and tiles of classes that fit the workspace limit.
//!
//! The *token sweep* takes one chunk at a time through every class. It gives the loss and dX. If the chunk's
//! rows can be kept whole, dW and db are summed there too. Otherwise a *class sweep* follows, which computes
//! the logits again and finishes one tile of dW at a time.

mod steps;
mod sweep;
#[cfg(test)]
mod tests;

pub(crate) use steps::{Product, RowScale, RowsAt, Shared, Step};

use std::fmt;

use super::{Target, WORKSPACE_ALIGNMENT};
use crate::Format;
use crate::error::{Result, ensure};
use crate::ops::CheckedCrossEntropy;
use sweep::{Kept, Sweep, Sweeps, matrix_bytes};

const MIB: usize = 1 << 20;
/// Room for what a back end keeps for the whole call, and for each token.
pub(crate) const TOTALS_BYTES: usize = WORKSPACE_ALIGNMENT;
pub(crate) const TOKEN_BYTES: usize = 44;
/// cuBLAS wants its workspace aligned to this.
pub(crate) const LIBRARY_ALIGNMENT: usize = 256;

/// How a [`CrossEntropy`](crate::CrossEntropy) call will run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LossPlan {
    /// Of G, and of the rows of X that it is multiplied with.
    format: Format,
    token_sweep: Sweep,
    class_sweep: Option<Sweep>,
    library_bytes: usize,
    chunks: usize,
    products: usize,
    workspace_bytes: usize,
}

/// The chunks that may be added to dW in its own format. Each rounds it again, by up to 2^-8 in bf16.
fn most_chunks(problem: &CheckedCrossEntropy) -> usize {
    match problem.dw.map(|dw| dw.layout.format) {
        None | Some(Format::F32) => usize::MAX,
        _ if problem.options.accumulates_in_f32 => 1,
        Some(Format::Bf16) => 8,
        _ => 16,
    }
}

/// The token sweep, and the class sweep if one is needed.
fn choose(sweeps: &Sweeps<'_>) -> (Sweep, Option<Sweep>) {
    let problem = sweeps.problem;
    let CheckedCrossEntropy { dx, dw, db, .. } = problem;
    let class_sweep = || sweeps.tiled(dw.is_some(), |[_, classes]| dw.map_or(0, |_| classes));
    match sweeps.keeping().filter(|_| problem.has_gradients()) {
        Some(sweep) if problem.shape()[0].div_ceil(sweep.tokens) <= most_chunks(problem) => (sweep, None),
        Some(sweep) if dx.is_some() => (sweep, Some(class_sweep())),
        _ => (sweeps.tiled(false, |[tokens, _]| dx.map_or(0, |_| tokens)), dw.or(*db).map(|_| class_sweep())),
    }
}

impl LossPlan {
    pub(crate) fn new(problem: &CheckedCrossEntropy, target: Target<'_>) -> Result<Self> {
        let [tokens, _, hidden] = problem.shape();
        let (has_dx, has_dw) = (problem.dx.is_some(), problem.dw.is_some());
        let default_limit = if problem.has_gradients() { 512 * MIB } else { 64 * MIB };
        let limit = problem.options.workspace_limit.unwrap_or(default_limit);
        let (format, multiprocessors, most_library_bytes) = match target {
            Target::Cpu { .. } => (Format::F32, 1, 0),
            Target::Gpu(gpu) => {
                let (format, architecture) = (problem.w.layout.format, gpu.architecture);
                ensure!(
                    format != Format::Bf16 || architecture >= 80,
                    Unsupported,
                    "w: products in bf16 need sm_80 or later, but the {} runs code for sm_{architecture}",
                    gpu.name
                );
                // With few tokens, cuBLAS fills the GPU by splitting the long sums of dX, and needs room for
                // the parts.
                let parts_bytes = matrix_bytes(Format::F32, 16 * tokens, hidden).min(32 * MIB);
                (format, gpu.multiprocessors, if has_dx { parts_bytes } else { 0 })
            }
        };
        let fixed_bytes = Shared::bytes(problem);
        let room = limit.saturating_sub(fixed_bytes);
        let (token_sweep, class_sweep) = choose(&Sweeps { problem, format, room, multiprocessors });
        let needed = fixed_bytes + token_sweep.bytes().max(class_sweep.map_or(0, |sweep| sweep.bytes()));
        ensure!(
            needed <= limit,
            Invalid,
            "workspace_limit: it is {limit} bytes, but this call needs {needed}"
        );
        let library_bytes = most_library_bytes.min(limit - needed) / LIBRARY_ALIGNMENT * LIBRARY_ALIGNMENT;
        let more_products =
            [has_dx, has_dx && token_sweep.kept == Kept::Nothing, has_dw, class_sweep.is_some()];
        Ok(Self {
            format,
            token_sweep,
            class_sweep,
            library_bytes,
            chunks: tokens.div_ceil(token_sweep.tokens),
            products: 1 + more_products.into_iter().filter(|&is_needed| is_needed).count(),
            workspace_bytes: needed + library_bytes,
        })
    }

    /// The scratch memory that the call needs. It is never above the limit, so a workspace of that size
    /// serves every call.
    pub fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    /// The parts that the tokens are cut into.
    pub fn chunks(&self) -> usize {
        self.chunks
    }

    /// The time that the call takes, in matrix products the size of `x . w^T`. The least is one, and one more
    /// for each of dX and dW. If it is more, a higher limit would be faster.
    pub fn products(&self) -> usize {
        self.products
    }
}

impl fmt::Display for LossPlan {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} products, {} chunks, {}", self.products, self.chunks, self.token_sweep)?;
        self.class_sweep.map_or(Ok(()), |sweep| write!(formatter, ", then {sweep}"))
    }
}
