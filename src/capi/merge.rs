//! The merge of attention over disjoint keys.

use std::ffi::c_void;

use super::device::borrow_stream;
use super::failure::status_of;
use super::sized::{self, SizedStruct};
use super::tensor::tfa_tensor;

/// Combines the results of attention over disjoint keys into attention over all of them. Give the sinks to
/// one part only.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tfa_merge_params {
    /// sizeof(tfa_merge_params).
    pub struct_size: usize,
    /// A cudaStream_t of the device. Null is the legacy default stream.
    pub stream: *mut c_void,
    /// A TFA_DEVICE_ value.
    pub device: i32,
    /// Must be zero.
    pub reserved: u32,
    /// The outputs one after another: [parts * batch, queries, heads, dv] in f32, f16 or bf16.
    pub parts: tfa_tensor,
    /// f32 [parts * batch, queries, heads, 1]. A part with minus infinity here is empty, whatever its values.
    pub part_log_sum_exps: tfa_tensor,
    /// [batch, queries, heads, dv] in f32, f16 or bf16.
    pub out: tfa_tensor,
    /// Optional: f32 [batch, queries, heads, 1], with which the result can be merged again.
    pub log_sum_exp: tfa_tensor,
}

// SAFETY: it holds only numbers and raw pointers, and its 32-bit fields come in pairs.
unsafe impl SizedStruct for tfa_merge_params {}

/// Queues a merge on the stream. It neither allocates device memory nor waits, and can be captured in a graph.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfa_merge(params: *const tfa_merge_params) -> i32 {
    // SAFETY: the caller vouches for its struct, its stream and its memory.
    status_of(|| unsafe {
        let params = sized::read("params", params)?;
        sized::check_reserved(params.reserved)?;
        let parts = params.parts.input("parts")?;
        let part_log_sum_exps = params.part_log_sum_exps.input("part_log_sum_exps")?;
        let (out, log_sum_exp) =
            (params.out.output("out")?, params.log_sum_exp.optional_output("log_sum_exp")?);
        let stream =
            borrow_stream(params.device, params.stream, &[("parts", &params.parts), ("out", &params.out)])?;
        Ok(crate::merge(&stream, parts, part_log_sum_exps, out, log_sum_exp)?)
    })
}
