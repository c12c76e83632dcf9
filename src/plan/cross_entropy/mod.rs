//! Cuts a cross-entropy call into chunks of tokens and tiles of classes that fit the workspace limit.
//!
//! The *token sweep* takes one chunk at a time through every class. It gives the loss and dX. If the chunk's rows
//! can be kept whole, dW and db are summed there too. Otherwise a *class sweep* follows, which computes the
//! logits again and finishes one tile of dW at a time.

mod steps;
#[cfg(test)]
mod tests;

pub(crate) use steps::{Product, RowScale, RowsAt, Shared, Step};

use std::fmt;

use super::{Target, WORKSPACE_ALIGNMENT};
use crate::Format;
use crate::error::{Result, ensure};
use crate::ops::CheckedCrossEntropy;

const MIB: usize = 1 << 20;
/// Room for what a back end keeps for the whole call, and for each token.
pub(crate) const TOTALS_BYTES: usize = WORKSPACE_ALIGNMENT;
pub(crate) const TOKEN_BYTES: usize = 44;
/// cuBLAS wants its workspace aligned to this.
pub(crate) const LIBRARY_ALIGNMENT: usize = 256;
/// Tiles start at a multiple of this many classes, and rows in the workspace are padded to one.
const STEP: usize = 64;
/// The rows of one of cuBLAS's tiles.
const PRODUCT_ROWS: usize = 128;
/// With fewer tokens in a chunk, reading W for each costs more than computing the logits again.
const LEAST_KEPT_TOKENS: usize = 256;
/// Each rounding of a bf16 sum adds an error of about 0.0017, and at worst twice that.
const MOST_ROUNDINGS: usize = 8;

pub(crate) fn knob(name: &str) -> Option<usize> {
    std::env::var(name).ok()?.parse().ok()
}

/// What the token sweep keeps of a chunk until its softmax is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kept {
    Nothing,
    /// In f32. They are then overwritten by G.
    Logits,
    /// In bf16. Without smoothing they are G but for a factor for each token, which X and dX can carry.
    Exponentials,
}

/// One sweep's tile of logits, and the sizes of its regions in the workspace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Sweep {
    tokens: usize,
    classes: usize,
    kept_bytes: usize,
    logit_bytes: usize,
    /// Rows of X that were gathered or scaled.
    staged_bytes: usize,
    /// f32 rows of dX or dW.
    sum_bytes: usize,
}

impl Sweep {
    fn bytes(&self) -> usize {
        self.kept_bytes + self.logit_bytes + self.staged_bytes + self.sum_bytes
    }
}

/// How a [`CrossEntropy`](crate::CrossEntropy) call will run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LossPlan {
    /// Of G, and of the rows of X that it is multiplied with.
    format: Format,
    kept: Kept,
    token_sweep: Sweep,
    class_sweep: Option<Sweep>,
    library_bytes: usize,
    chunks: usize,
    products: usize,
    workspace_bytes: usize,
}

fn padded(values: usize) -> usize {
    values.next_multiple_of(STEP)
}

fn matrix_bytes(format: Format, rows: usize, columns: usize) -> usize {
    rows * format.row_bytes(padded(columns))
}

/// The size of the fewest equal parts of at most `most`, in whole steps where those fit.
fn even_part(total: usize, most: usize, step: usize) -> usize {
    let most = if most >= total || most < step { most } else { most / step * step };
    total.div_ceil(total.div_ceil(most)).next_multiple_of(step).min(most).min(total)
}

/// The largest count up to `most` that fits, or else 1.
fn largest(most: usize, fits: impl Fn(usize) -> bool) -> usize {
    let bits = (0..=most.ilog2()).rev();
    bits.fold(0, |count, bit| {
        Some(count | 1 << bit).filter(|&more| more <= most && fits(more)).unwrap_or(count)
    })
    .max(1)
}

struct Planner<'a> {
    problem: &'a CheckedCrossEntropy,
    format: Format,
    /// What the sweeps may use. They take turns.
    room: usize,
    /// The logits in a tile that suits the device.
    tile_values: usize,
}

impl Planner<'_> {
    /// A sweep that keeps nothing. `sum_rows` chooses the rows of its f32 sums from its tile.
    fn tiled(&self, scales_x: bool, sum_rows: impl Fn([usize; 2]) -> usize) -> Sweep {
        let [all_tokens, all_classes, hidden] = self.problem.shape();
        let stages = scales_x || self.problem.x_matrix().is_none();
        let sweep = |tokens, classes| Sweep {
            tokens,
            classes,
            kept_bytes: 0,
            logit_bytes: matrix_bytes(Format::F32, tokens, classes),
            staged_bytes: if stages { matrix_bytes(self.format, tokens, hidden) } else { 0 },
            sum_bytes: matrix_bytes(Format::F32, sum_rows([tokens, classes]), hidden),
        };
        let fits = |tokens, classes: usize| {
            let classes = classes.min(all_classes);
            tokens * classes <= self.tile_values && sweep(tokens, classes).bytes() <= self.room
        };
        // A square tile reads X and W least often.
        let side =
            largest(all_tokens.clamp(1, 2048).div_ceil(STEP), |steps| fits(steps * STEP, steps * STEP));
        let tokens = knob("CE_C").unwrap_or(even_part(all_tokens.max(1), side * STEP, PRODUCT_ROWS));
        let steps = largest(all_classes.div_ceil(STEP), |steps| fits(tokens, steps * STEP));
        sweep(tokens, knob("CE_T").unwrap_or(steps * STEP).min(all_classes))
    }

    /// A token sweep that keeps whole rows, if enough of them fit.
    fn keeping(&self, kept: Kept) -> Option<Sweep> {
        let [all_tokens, all_classes, hidden] = self.problem.shape();
        let stages = self.problem.dw.is_some() || self.problem.x_matrix().is_none();
        let sweep = |tokens, classes| {
            let sum_bytes = self.problem.dx.map_or(0, |_| matrix_bytes(Format::F32, tokens, hidden));
            let kept_bytes =
                if kept == Kept::Exponentials { matrix_bytes(Format::Bf16, tokens, all_classes) } else { 0 };
            let logit_bytes = matrix_bytes(Format::F32, tokens, classes);
            Sweep {
                tokens,
                classes,
                kept_bytes,
                logit_bytes,
                staged_bytes: if stages { matrix_bytes(self.format, tokens, hidden) } else { 0 },
                // Beside exponentials the logits are done with by then, so the sums start there.
                sum_bytes: if kept_bytes == 0 { sum_bytes } else { sum_bytes.saturating_sub(logit_bytes) },
            }
        };
        let least_classes =
            if kept == Kept::Logits { all_classes } else { padded(all_classes / 32 + 1).min(all_classes) };
        let fits = |tokens, classes| sweep(tokens, classes).bytes() <= self.room;
        let most = largest(all_tokens.clamp(1, 16384), |tokens| fits(tokens, least_classes));
        if most < all_tokens.min(LEAST_KEPT_TOKENS) || !fits(most, least_classes) {
            return None;
        }
        let tokens = knob("CE_C").unwrap_or(even_part(all_tokens.max(1), most, PRODUCT_ROWS));
        let steps = largest(all_classes.div_ceil(STEP), |steps| {
            tokens * steps * STEP <= self.tile_values && fits(tokens, steps * STEP)
        });
        Some(sweep(tokens, knob("CE_T").unwrap_or((steps * STEP).max(least_classes)).min(all_classes)))
    }

    /// What is kept, the token sweep, and whether a class sweep follows.
    fn choose(&self) -> (Kept, Sweep, bool) {
        let CheckedCrossEntropy { dx, dw, db, options, .. } = self.problem;
        let folds = self.format == Format::Bf16 && options.smoothing == 0.0;
        let kept = if folds { Kept::Exponentials } else { Kept::Logits };
        if let Some(sweep) = self.keeping(kept).filter(|_| self.problem.has_gradients()) {
            let most_chunks = match dw.map(|dw| dw.layout.format) {
                None | Some(Format::F32) => usize::MAX,
                _ if options.accumulates_in_f32 => 1,
                _ => MOST_ROUNDINGS,
            };
            let needs_class_sweep = self.problem.shape()[0].div_ceil(sweep.tokens) > most_chunks;
            if !needs_class_sweep || dx.is_some() {
                return (kept, sweep, needs_class_sweep);
            }
        }
        (Kept::Nothing, self.tiled(false, |[tokens, _]| dx.map_or(0, |_| tokens)), dw.or(*db).is_some())
    }
}

impl LossPlan {
    pub(crate) fn new(problem: &CheckedCrossEntropy, target: Target<'_>) -> Result<Self> {
        let [tokens, ..] = problem.shape();
        let default_limit = if problem.has_gradients() { 512 * MIB } else { 64 * MIB };
        let limit = problem.options.workspace_limit.unwrap_or(default_limit);
        let (format, library_bytes) = match target {
            Target::Cpu { .. } => (Format::F32, 0),
            Target::Gpu(gpu) => {
                let (format, architecture) = (problem.w.layout.format, gpu.architecture);
                ensure!(
                    format != Format::Bf16 || architecture >= 80,
                    Unsupported,
                    "w: products in bf16 need sm_80 or later, but the {} runs code for sm_{architecture}",
                    gpu.name
                );
                // With it, cuBLAS can split the long sums of dX among its blocks.
                (format, knob("CE_WS").unwrap_or(problem.dx.map_or(0, |_| (limit / 32 / MIB).min(32))) * MIB)
            }
        };
        let fixed_bytes = Shared::bytes(problem, library_bytes);
        let planner =
            Planner { problem, format, room: limit.saturating_sub(fixed_bytes), tile_values: 16 << 20 };
        let (kept, token_sweep, needs_class_sweep) = planner.choose();
        let class_sweep = needs_class_sweep
            .then(|| planner.tiled(problem.dw.is_some(), |[_, classes]| problem.dw.map_or(0, |_| classes)));
        let workspace_bytes =
            fixed_bytes + token_sweep.bytes().max(class_sweep.map_or(0, |sweep| sweep.bytes()));
        ensure!(
            workspace_bytes <= limit,
            Invalid,
            "workspace_limit: it is {limit} bytes, but this call needs at least {workspace_bytes}"
        );
        let (has_dx, has_dw) = (problem.dx.is_some(), problem.dw.is_some());
        let more_products = [has_dx, has_dx && kept == Kept::Nothing, has_dw, needs_class_sweep];
        Ok(Self {
            format,
            kept,
            token_sweep,
            class_sweep,
            library_bytes,
            chunks: tokens.div_ceil(token_sweep.tokens),
            products: 1 + more_products.into_iter().filter(|&is_needed| is_needed).count(),
            workspace_bytes,
        })
    }

    /// The scratch memory that the call needs. It is never above the limit, so a workspace of that size serves
    /// every call.
    pub fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    /// The parts that the tokens are cut into.
    pub fn chunks(&self) -> usize {
        self.chunks
    }

    /// The time that the call takes, in matrix products the size of `x . w^T`. The least is one, and one more for
    /// each of dX and dW. If it is more, a higher limit would be faster.
    pub fn products(&self) -> usize {
        self.products
    }
}

impl fmt::Display for LossPlan {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { products, chunks, token_sweep: Sweep { tokens, classes, .. }, kept, .. } = self;
        write!(
            formatter,
            "{products} products, {chunks} chunks, tiles of {tokens} x {classes}, keeps {kept:?}"
        )?;
        self.class_sweep.map_or(Ok(()), |Sweep { tokens, classes, .. }| {
            write!(formatter, ", then tiles of {tokens} x {classes}")
        })
    }
}
