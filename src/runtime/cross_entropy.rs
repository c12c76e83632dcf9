//! Runs the fused linear cross entropy: check, plan, admit the memory, then call the stream's back end.

use crate::ops::{CheckedCrossEntropy, Operands, View};
use crate::{CrossEntropy, Device, LossOutputs, LossPlan, MemoryMut, Result, Stream, cuda};

impl CrossEntropy<'_> {
    /// Says whether `device` can serve this call, and how. No memory is looked at, so tensors may be
    /// [placeholders](crate::Tensor::placeholder) and the rest [`MemoryMut::none`].
    ///
    /// On a GPU it loads cuBLAS, and the call is unsupported without that.
    pub fn plan(&self, device: Device, outputs: &LossOutputs<'_>) -> Result<LossPlan> {
        plan(&self.check(outputs)?, device)
    }

    /// Queues the call on `stream`. On a GPU it neither allocates nor waits, and can be captured in a graph.
    ///
    /// `workspace` is 16-byte aligned, has at least [`LossPlan::workspace_bytes`], and may hold anything.
    pub fn run<'w>(
        &self,
        stream: &Stream,
        outputs: LossOutputs<'_>,
        workspace: impl Into<MemoryMut<'w>>,
    ) -> Result<()> {
        let problem = self.check(&outputs)?;
        let plan = plan(&problem, stream.device())?;
        let workspace = View::workspace(workspace.into().into(), plan.workspace_bytes())?;
        let CheckedCrossEntropy {
            bias,
            class_weights,
            upstream,
            dx,
            dw,
            db,
            predictions,
            accuracy,
            status,
            ..
        } = problem;
        let inputs = [Some(problem.x), Some(problem.w), Some(problem.targets), bias, class_weights, upstream];
        let outputs = [Some(problem.loss), dx, dw, db, predictions, accuracy, status, Some(workspace)];
        stream.admit(&Operands {
            inputs: &inputs.each_ref().map(Option::as_ref),
            outputs: &outputs.each_ref().map(Option::as_ref),
        })?;
        // SAFETY: every operand was admitted, and the plan was made for this problem and device.
        unsafe { stream.queue.cross_entropy(&problem, &plan, workspace) }
    }
}

fn plan(problem: &CheckedCrossEntropy, device: Device) -> Result<LossPlan> {
    let plan = LossPlan::new(problem, device.target()?)?;
    if device != Device::Cpu {
        cuda::require_cublas()?;
    }
    Ok(plan)
}
