//! The context shift.

use std::ffi::c_void;

use super::device::borrow_stream;
use super::encoder::encoder;
use super::failure::{Outcome, invalid, status_of};
use super::indices::indices;
use super::sized::{self, SizedStruct};
use super::status_word::status_word;
use super::tensor::{optional_size, size, tfa_memory, tfa_tensor};
use crate::{Rope, RopeStyle, Shift};

/// RoPE style: values i and i + rope_size / 2 turn together, as in GPT-NeoX and in Hugging Face's Llama.
pub const TFA_ROPE_NEOX: i32 = 0;
/// RoPE style: values 2i and 2i + 1 turn together, as in GPT-J and in ggml's normal mode.
pub const TFA_ROPE_INTERLEAVED: i32 = 1;

/// Moves stored keys to other positions, by applying RoPE to them again in place.
///
/// A key with an offset of zero keeps its bytes, and so does each block that has no rotary value.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tfa_shift_params {
    /// sizeof(tfa_shift_params).
    pub struct_size: usize,
    /// A cudaStream_t of the device. Null is the legacy default stream.
    pub stream: *mut c_void,
    /// A TFA_DEVICE_ value.
    pub device: i32,
    /// The TFA_INDEX_ value that describes `slots`.
    pub index_type: i32,
    /// [batch, tokens, heads, dim], or a pool [pages, page size, heads, dim], in any format.
    pub k_cache: tfa_tensor,
    /// int32_t on the device: each key's new position less its old one. It is packed [batch, tokens], or has
    /// one value for each of `slots`.
    pub offsets: tfa_memory,
    /// rope_size / 2 floats on the device: the radians that each pair turns from one position to the next.
    pub frequencies: tfa_memory,
    /// A TFA_ROPE_ value.
    pub rope_style: i32,
    /// A TFA_ENCODER_ value.
    pub encoder: i32,
    /// The first rotary value of a head.
    pub rope_start: i64,
    /// The rotary values of a head. Zero means all from `rope_start` on.
    pub rope_size: i64,
    /// With indices: the entries in `slots`.
    pub count: i64,
    /// With indices: the only keys to shift, on the device, each as batch entry * tokens + token. A negative
    /// slot is skipped. One past the cache's end is too, and sets TFA_ROW_OUT_OF_RANGE.
    pub slots: tfa_memory,
    /// Optional: a word on the device in which the operator sets status word bits. It never clears any.
    pub status_word: *mut u32,
}

// SAFETY: it holds only numbers and raw pointers, and its 32-bit fields come in pairs.
unsafe impl SizedStruct for tfa_shift_params {}

/// The embedding of the `rope_` fields, in a head of `dim` values.
///
/// # Safety
/// `frequencies` is valid until the stream has passed the call.
pub(super) unsafe fn rope(
    style: i32,
    [start, rotary]: [i64; 2],
    frequencies: &tfa_memory,
    dim: usize,
) -> Outcome<Rope<'_>> {
    let style = match style {
        TFA_ROPE_NEOX => RopeStyle::Neox,
        TFA_ROPE_INTERLEAVED => RopeStyle::Interleaved,
        unknown => return Err(invalid!("rope_style: it must be a TFA_ROPE_ value, not {unknown}")),
    };
    let start = size("rope_start", start)?;
    let size = optional_size("rope_size", rotary)?.unwrap_or(dim.saturating_sub(start));
    // SAFETY: the caller's promise.
    Ok(Rope::new(style, size, unsafe { frequencies.input() }).starting_at(start))
}

/// Queues a shift on the stream. It neither allocates device memory nor waits, and can be captured in a graph.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfa_shift(params: *const tfa_shift_params) -> i32 {
    // SAFETY: the caller vouches for its struct, its stream and its memory.
    status_of(|| unsafe {
        let params = sized::read("params", params)?;
        let k_cache = params.k_cache.output("k_cache")?;
        let rope = rope(
            params.rope_style,
            [params.rope_start, params.rope_size],
            &params.frequencies,
            k_cache.as_tensor().layout().dim(),
        )?;
        let mut shift = Shift::new(k_cache, params.offsets.input(), rope).encoder(encoder(params.encoder)?);
        if let Some(slots) = indices("slots", &params.slots, params.index_type)? {
            shift = shift.slots(size("count", params.count)?, slots);
        } else if params.count != 0 {
            return Err(invalid!("count: it must be zero without slots, not {}", params.count));
        }
        if let Some(word) = status_word(params.status_word) {
            shift = shift.status(word);
        }
        Ok(shift.run(&borrow_stream(params.device, params.stream, &[("k_cache", &params.k_cache)])?)?)
    })
}
