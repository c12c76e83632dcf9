//! The page copy.

use std::ffi::c_void;

use super::device::borrow_stream;
use super::failure::status_of;
use super::sized::{self, SizedStruct};
use super::status_word::status_word;
use super::tensor::{size, tfa_memory, tfa_tensor};
use crate::CopyPages;

/// Copies pages within a pool, as a sequence that forks needs for its last one.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tfa_copy_pages_params {
    /// sizeof(tfa_copy_pages_params).
    pub struct_size: usize,
    /// A cudaStream_t of the device. Null is the legacy default stream.
    pub stream: *mut c_void,
    /// A TFA_DEVICE_ value.
    pub device: i32,
    /// Must be zero.
    pub reserved: u32,
    /// [pages, page size, heads, dk] in any format.
    pub k_pool: tfa_tensor,
    /// Optional: a second pool, in which the same pages are copied.
    pub v_pool: tfa_tensor,
    /// The pages to copy.
    pub count: i64,
    /// int32_t [count, 2] on the device: a source page, then its destination. A pair with a negative page is
    /// skipped. One with a page past the pool's end is too, and sets TFA_PAGE_OUT_OF_RANGE. If one pair writes
    /// a page that another reads or writes, their destinations get unspecified bytes.
    pub pairs: tfa_memory,
    /// Optional: a word on the device in which the operator sets status word bits. It never clears any.
    pub status_word: *mut u32,
}

// SAFETY: it holds only numbers and raw pointers, and its 32-bit fields come in pairs.
unsafe impl SizedStruct for tfa_copy_pages_params {}

/// Queues a page copy on the stream. It neither allocates device memory nor waits, and can be captured in a
/// graph.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfa_copy_pages(params: *const tfa_copy_pages_params) -> i32 {
    // SAFETY: the caller vouches for its struct, its stream and its memory.
    status_of(|| unsafe {
        let params = sized::read("params", params)?;
        sized::check_reserved(params.reserved)?;
        let mut copy = CopyPages::new(
            size("count", params.count)?,
            params.pairs.input(),
            params.k_pool.output("k_pool")?,
        );
        if let Some(v_pool) = params.v_pool.optional_output("v_pool")? {
            copy = copy.values(v_pool);
        }
        if let Some(word) = status_word(params.status_word) {
            copy = copy.status(word);
        }
        Ok(copy.run(&borrow_stream(params.device, params.stream, &[("k_pool", &params.k_pool)])?)?)
    })
}
