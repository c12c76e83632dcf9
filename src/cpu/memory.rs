//! Borrows the caller's memory one row at a time, since the rows of two views may interleave.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::slice::{from_raw_parts, from_raw_parts_mut};

use bytemuck::Zeroable;

use crate::Format;
use crate::ops::View;
use crate::spec::turbo::BLOCK;

/// The address of the row at `[batch, token, head]`.
#[inline(always)]
pub fn row_address(view: &View, [batch, token, head]: [usize; 3]) -> usize {
    let strides = view.layout.strides;
    view.address() + batch * strides[0] + token * strides[1] + head * strides[2]
}

/// # Safety
/// `len` aligned values must be at `address`, and nothing may write them during the borrow.
#[inline(always)]
pub unsafe fn slice<'a, T>(address: usize, len: usize) -> &'a [T] {
    // SAFETY: the caller vouches for it.
    unsafe { from_raw_parts(with_exposed_provenance(address), len) }
}

/// # Safety
/// `len` aligned values must be at `address`, and nothing else may access them during the borrow.
#[inline(always)]
pub unsafe fn slice_mut<'a, T>(address: usize, len: usize) -> &'a mut [T] {
    // SAFETY: the caller vouches for it.
    unsafe { from_raw_parts_mut(with_exposed_provenance_mut(address), len) }
}

/// # Safety
/// `view` must be an admitted input that has a row at `index`.
#[inline(always)]
pub unsafe fn row(view: &View, index: [usize; 3]) -> &[u8] {
    // SAFETY: the caller vouches for it.
    unsafe { slice(row_address(view, index), view.layout.row_bytes()) }
}

/// # Safety
/// `view` must be an admitted output that has a row at `index`, which nothing else borrows.
#[inline(always)]
pub unsafe fn row_mut<'a>(view: &View, index: [usize; 3]) -> &'a mut [u8] {
    // SAFETY: the caller vouches for it.
    unsafe { slice_mut(row_address(view, index), view.layout.row_bytes()) }
}

/// The bytes of each run of 128 values in a row. The last run may be shorter.
#[inline(always)]
pub fn runs(format: Format, dim: usize) -> impl Iterator<Item = Range<usize>> {
    let (step, end) = (format.row_bytes(BLOCK), format.row_bytes(dim));
    (0..dim.div_ceil(BLOCK)).map(move |run| run * step..end.min((run + 1) * step))
}

/// Room on the stack, of which a call clears only what it uses.
#[repr(align(64))]
pub struct Scratch<T, const CAPACITY: usize>(MaybeUninit<[T; CAPACITY]>);

impl<T: Zeroable, const CAPACITY: usize> Scratch<T, CAPACITY> {
    #[inline(always)]
    pub const fn new() -> Self {
        Self(MaybeUninit::uninit())
    }

    #[inline(always)]
    pub fn zeroed(&mut self, len: usize) -> &mut [T] {
        assert!(len <= CAPACITY);
        let start = self.0.as_mut_ptr().cast::<T>();
        // SAFETY: `len` values fit, and zero bytes are a valid `T`.
        unsafe {
            start.write_bytes(0, len);
            from_raw_parts_mut(start, len)
        }
    }
}
