//! What attention and merge write.

use super::View;
use crate::error::{Result, ensure};
use crate::{Format, Layout, MemoryMut, Tensor, TensorMut};

/// The output of [`Attention`](crate::Attention), and what else the call should report. A [`TensorMut`]
/// converts to the output alone.
#[derive(Debug)]
#[must_use]
pub struct Outputs<'a> {
    pub(crate) out: TensorMut<'a>,
    pub(crate) log_sum_exp: Option<TensorMut<'a>>,
    pub(crate) status: Option<MemoryMut<'a>>,
}

impl<'a> Outputs<'a> {
    /// `out` is `[batch, queries, q heads, dv]` in f32, f16 or bf16.
    pub fn new(out: TensorMut<'a>) -> Self {
        Self { out, log_sum_exp: None, status: None }
    }

    /// Also writes each row's log-sum-exp, in base e and with its sink, as f32 `[batch, queries, q heads, 1]`.
    /// It lets [`merge`](crate::merge) combine calls over different keys.
    pub fn log_sum_exp(self, log_sum_exp: TensorMut<'a>) -> Self {
        Self { log_sum_exp: Some(log_sum_exp), ..self }
    }

    /// A `u32` beside the cache, in which the call sets [`status`](crate::status) bits.
    pub fn status(self, status: impl Into<MemoryMut<'a>>) -> Self {
        Self { status: Some(status.into()), ..self }
    }
}

impl<'a> From<TensorMut<'a>> for Outputs<'a> {
    fn from(out: TensorMut<'a>) -> Self {
        Self::new(out)
    }
}

/// One f32 for each of `rows`.
pub(super) fn check_log_sum_exp(name: &'static str, tensor: Tensor<'_>, rows: Layout) -> Result<View> {
    let Layout { format, shape, .. } = tensor.layout;
    let expected = [rows.batch(), rows.tokens(), rows.heads(), 1];
    ensure!(format == Format::F32, Invalid, "{name}: the format must be f32, not {format}");
    ensure!(shape == expected, Invalid, "{name}: the shape must be {expected:?}, not {shape:?}");
    View::new(name, tensor)
}
