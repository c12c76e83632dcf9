//! Runs each operator: check, plan, admit the memory, then call the stream's back end.

use crate::ops::{CheckedWrite, Operands, Transform, View};
use crate::{Append, Attention, Device, Layout, MemoryMut, Plan, Result, Stream, Tensor, TensorMut};

impl Attention<'_> {
    /// Says whether `device` can serve this call, and how. No memory is looked at, so the tensors may be
    /// [placeholders](Tensor::placeholder).
    pub fn plan(&self, device: Device, out: Layout) -> Result<Plan> {
        Plan::new(&self.check(Tensor::placeholder(out))?, device.target()?, self.checked_settings()?)
    }

    /// Queues the call on `stream`. It neither allocates nor waits, and can be captured in a graph.
    ///
    /// `out` is `[batch, queries, q heads, dv]` in f32, f16 or bf16. `workspace` is 16-byte aligned, has
    /// at least [`Plan::workspace_bytes`], and may hold anything.
    pub fn run<'w>(
        &self,
        stream: &Stream,
        out: TensorMut<'_>,
        workspace: impl Into<MemoryMut<'w>>,
    ) -> Result<()> {
        let (problem, settings) = (self.check(out.as_tensor())?, self.checked_settings()?);
        let plan = Plan::new(&problem, stream.device().target()?, settings)?;
        let workspace = View::words("workspace", workspace.into().into(), plan.workspace_bytes() / 4)?;
        workspace.require_alignment(16)?;
        let (mask, sinks) = (problem.mask.as_ref(), problem.sinks.as_ref());
        stream.admit(&Operands {
            inputs: &[Some(&problem.q), Some(&problem.k), Some(&problem.v), mask, sinks],
            outputs: &[Some(&problem.out), Some(&workspace)],
        })?;
        if settings.log {
            plan.log_once(&problem);
        }
        if problem.q.layout.rows() == 0 {
            return Ok(());
        }
        // SAFETY: every operand was admitted, and the plan was made for this problem and device.
        unsafe { stream.queue.attend(&problem, &plan, workspace.address()) }
    }
}

impl Append<'_> {
    /// Queues the call on `stream`. It neither allocates nor waits, and can be captured in a graph.
    pub fn run(self, stream: &Stream) -> Result<()> {
        write(stream, &self.check()?)
    }
}

/// Stores f32, f16 or bf16 rows in the format of `destination`, which has the same shape. `status` is a
/// `u32` in which it sets [`status`](crate::status) bits.
pub fn encode(
    stream: &Stream,
    source: Tensor<'_>,
    destination: TensorMut<'_>,
    status: Option<MemoryMut<'_>>,
) -> Result<()> {
    write(stream, &Transform::Encode { status }.check(source, &destination)?)
}

/// Expands rows of any format to f32, f16 or bf16 rows of the same shape. Turbo's rotation is undone.
pub fn decode(stream: &Stream, source: Tensor<'_>, destination: TensorMut<'_>) -> Result<()> {
    write(stream, &Transform::Decode.check(source, &destination)?)
}

/// Applies turbo's rotation to f32, f16 or bf16 rows. The head size of `destination` is the source's,
/// padded to a multiple of 128.
pub fn rotate(stream: &Stream, source: Tensor<'_>, destination: TensorMut<'_>) -> Result<()> {
    write(stream, &Transform::Rotate.check(source, &destination)?)
}

/// Undoes [`rotate`]. `destination` may have the head size from before the padding.
pub fn unrotate(stream: &Stream, source: Tensor<'_>, destination: TensorMut<'_>) -> Result<()> {
    write(stream, &Transform::Unrotate.check(source, &destination)?)
}

fn write(stream: &Stream, problem: &CheckedWrite) -> Result<()> {
    let (first, second) = (&problem.first, problem.second.as_ref());
    stream.admit(&Operands {
        inputs: &[Some(&first.source), second.map(|second| &second.source), problem.indices()],
        outputs: &[
            Some(&first.destination),
            second.map(|second| &second.destination),
            problem.status.as_ref(),
        ],
    })?;
    if first.runs() == 0 {
        return Ok(());
    }
    // SAFETY: every operand was admitted.
    unsafe { stream.queue.write(problem) }
}
