//! The operators that rewrite rows one by one: append, the conversions and the rotations.

use std::ffi::c_void;

use super::device::borrow_stream;
use super::encoder::encoder;
use super::failure::{Outcome, invalid, status_of};
use super::indices::indices;
use super::sized::{self, SizedStruct};
use super::status_word::status_word;
use super::tensor::{size, tfa_memory, tfa_tensor};
use crate::{Append, Encoder, MemoryMut, Stream, Tensor, TensorMut};

/// Quantises new rows into a cache: K and V in one launch, or one of them alone, given as `k`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tfa_append_params {
    /// sizeof(tfa_append_params).
    pub struct_size: usize,
    /// A cudaStream_t of the device. Null is the legacy default stream.
    pub stream: *mut c_void,
    /// A TFA_DEVICE_ value.
    pub device: i32,
    /// The TFA_INDEX_ value that describes `rows` or `slots`.
    pub index_type: i32,
    /// [batch, tokens, heads, dk] in f32, f16 or bf16.
    pub k: tfa_tensor,
    /// [batch, capacity, heads, dk] in any format.
    pub k_cache: tfa_tensor,
    /// Optional: [batch, tokens, heads, dv] in f32, f16 or bf16.
    pub v: tfa_tensor,
    /// Given with `v`: [batch, capacity, heads, dv] in any format.
    pub v_cache: tfa_tensor,
    /// Without indices: the cache row of the first token.
    pub first_row: i64,
    /// With indices: the cache row of each token, packed [batch, tokens] on the device and read when the
    /// operator runs. A negative index skips the token. One past the cache's end does too, and sets
    /// TFA_ROW_OUT_OF_RANGE. A row that is named twice gets unspecified bytes.
    pub rows: tfa_memory,
    /// Optional: a word on the device in which the operator sets status word bits. It never clears any.
    pub status_word: *mut u32,
    /// With indices, in place of `rows` and under its rules: makes the caches pools of shape [pages, page
    /// size, heads, dim]. A token's slot is page * page size + place.
    pub slots: tfa_memory,
    /// A TFA_ENCODER_ value.
    pub encoder: i32,
    /// Must be zero.
    pub reserved: u32,
}

/// Rewrites each row of a tensor into the same place in another.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tfa_convert_params {
    /// sizeof(tfa_convert_params).
    pub struct_size: usize,
    /// A cudaStream_t of the device. Null is the legacy default stream.
    pub stream: *mut c_void,
    /// A TFA_DEVICE_ value.
    pub device: i32,
    /// A TFA_ENCODER_ value, which matters only to tfa_encode and tfa_convert.
    pub encoder: i32,
    /// The rows that are read.
    pub source: tfa_tensor,
    /// The rows that are written. They must not overlap the source.
    pub destination: tfa_tensor,
    /// Optional, for tfa_encode and tfa_convert: a word on the device in which they set status word bits.
    pub status_word: *mut u32,
}

// SAFETY: it holds only numbers and raw pointers, and its 32-bit fields come in pairs.
unsafe impl SizedStruct for tfa_append_params {}
// SAFETY: it holds only numbers and raw pointers, and its 32-bit fields come in pairs.
unsafe impl SizedStruct for tfa_convert_params {}

impl tfa_append_params {
    /// # Safety
    /// The memory is valid until the stream has passed the call.
    unsafe fn append_keys(&self) -> Outcome<Append<'_>> {
        let is_paged = self.slots.is_given();
        if is_paged && self.rows.is_given() {
            return Err(invalid!("slots: it must not be given together with rows"));
        }
        let (name, list) = if is_paged { ("slots", &self.slots) } else { ("rows", &self.rows) };
        // SAFETY: the caller's promise.
        let (k, k_cache, list) = unsafe {
            (self.k.input("k")?, self.k_cache.output("k_cache")?, indices(name, list, self.index_type)?)
        };
        match list {
            None => Ok(Append::at(size("first_row", self.first_row)?, k, k_cache)),
            Some(_) if self.first_row != 0 => {
                Err(invalid!("first_row: it must be zero with indices, not {}", self.first_row))
            }
            Some(slots) if is_paged => Ok(Append::paged(slots, k, k_cache)),
            Some(rows) => Ok(Append::scatter(rows, k, k_cache)),
        }
    }
}

/// Queues an append on the stream. Like the conversions, it neither allocates device memory nor waits,
/// and can be captured in a graph.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfa_append(params: *const tfa_append_params) -> i32 {
    // SAFETY: the caller vouches for its struct, its stream and its memory.
    status_of(|| unsafe {
        let params = sized::read("params", params)?;
        sized::check_reserved(params.reserved)?;
        let mut append = params.append_keys()?.encoder(encoder(params.encoder)?);
        if params.v.is_given() || params.v_cache.is_given() {
            append = append.values(params.v.input("v")?, params.v_cache.output("v_cache")?);
        }
        if let Some(word) = status_word(params.status_word) {
            append = append.status(word);
        }
        let tensors = [("k", &params.k), ("k_cache", &params.k_cache)];
        Ok(append.run(&borrow_stream(params.device, params.stream, &tensors)?)?)
    })
}

/// # Safety
/// The caller of the entry point vouches for its struct, its stream and its memory.
unsafe fn convert(
    params: *const tfa_convert_params,
    operator: impl FnOnce(Encoder, &Stream, Tensor<'_>, TensorMut<'_>, Option<MemoryMut<'_>>) -> crate::Result<()>,
) -> i32 {
    // SAFETY: the caller's promise.
    status_of(|| unsafe {
        let params = sized::read("params", params)?;
        let encoder = encoder(params.encoder)?;
        let (source, destination) =
            (params.source.input("source")?, params.destination.output("destination")?);
        let tensors = [("source", &params.source), ("destination", &params.destination)];
        let stream = borrow_stream(params.device, params.stream, &tensors)?;
        Ok(operator(encoder, &stream, source, destination, status_word(params.status_word))?)
    })
}

/// Stores f32, f16 or bf16 rows in the format of the destination, which has the same shape.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfa_encode(params: *const tfa_convert_params) -> i32 {
    // SAFETY: the caller's promise.
    unsafe { convert(params, Encoder::encode) }
}

/// Expands rows of any format to f32, f16 or bf16 rows of the same shape. Turbo's rotation is undone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfa_decode(params: *const tfa_convert_params) -> i32 {
    // SAFETY: the caller's promise.
    unsafe { convert(params, |_, stream, source, destination, _| crate::decode(stream, source, destination)) }
}

/// Stores rows of any format in the format of the destination, which has the same shape. If the formats are
/// the same too, the bytes are copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfa_convert(params: *const tfa_convert_params) -> i32 {
    // SAFETY: the caller's promise.
    unsafe { convert(params, Encoder::convert) }
}

/// Applies turbo's rotation to f32, f16 or bf16 rows. The destination's head size is the source's, padded to
/// a multiple of 128.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfa_rotate(params: *const tfa_convert_params) -> i32 {
    // SAFETY: the caller's promise.
    unsafe { convert(params, |_, stream, source, destination, _| crate::rotate(stream, source, destination)) }
}

/// Undoes tfa_rotate. The destination may have the head size from before the padding.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfa_unrotate(params: *const tfa_convert_params) -> i32 {
    // SAFETY: the caller's promise.
    unsafe {
        convert(params, |_, stream, source, destination, _| crate::unrotate(stream, source, destination))
    }
}
