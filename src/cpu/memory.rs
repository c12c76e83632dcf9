//! Borrows the caller's memory one row at a time, since the rows of two views may interleave.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::slice::{from_raw_parts, from_raw_parts_mut};

use bytemuck::Zeroable;

use crate::ops::{Indices, View};
use crate::spec::turbo::BLOCK;
use crate::{Format, Layout};

/// The address of the row at `[batch, token, head]`.
#[inline(always)]
pub fn row_address(view: &View, [batch, token, head]: [usize; 3]) -> usize {
    let strides = view.layout.strides;
    view.address() + batch * strides[0] + token * strides[1] + head * strides[2]
}

/// The `[batch, token, head]` of a row that is counted through the whole tensor.
#[inline(always)]
pub fn row_index(layout: &Layout, row: usize) -> [usize; 3] {
    let entry = row / layout.heads();
    [entry / layout.tokens(), entry % layout.tokens(), row % layout.heads()]
}

/// The `[batch, token]` of a token that is counted through the whole tensor, if it has that many.
#[inline(always)]
pub fn locate_slot(layout: &Layout, slot: u64) -> Option<[usize; 2]> {
    let tokens = layout.tokens() as u64;
    (slot < layout.batch() as u64 * tokens).then(|| [(slot / tokens) as usize, (slot % tokens) as usize])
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

/// One batch entry of a view of four-byte words.
///
/// # Safety
/// `view` must be an admitted input that has this entry, and `T` a number of four bytes.
#[inline(always)]
pub unsafe fn words<T>(view: &View, batch: usize) -> &[T] {
    match view.layout.dim() {
        // The address may be null.
        0 => &[],
        // SAFETY: the caller vouches for it.
        len => unsafe { slice(row_address(view, [batch, 0, 0]), len) },
    }
}

/// # Safety
/// As for [`row_mut`], and the row must be one f32.
#[inline(always)]
pub unsafe fn store_word(view: &View, index: [usize; 3], value: f32) {
    // SAFETY: the caller vouches for it.
    unsafe { row_mut(view, index) }.copy_from_slice(&value.to_ne_bytes());
}

/// One entry of a list, unless it is negative.
///
/// # Safety
/// `indices` must be admitted, and have this entry.
#[inline(always)]
pub unsafe fn listed_index(indices: &Indices, entry: usize) -> Option<u64> {
    let address = indices.view.address() + entry * indices.index_bytes;
    // SAFETY: the caller vouches for it.
    let index = unsafe {
        if indices.index_bytes == 4 {
            slice::<i32>(address, 1)[0].into()
        } else {
            slice::<i64>(address, 1)[0]
        }
    };
    index.try_into().ok()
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
