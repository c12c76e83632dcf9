//! Gives a call allocations of exactly the stated sizes, and checks what it did to them.

use std::alloc::{Layout, alloc, dealloc};
use std::ffi::CStr;
use std::ops::{Deref, DerefMut};
use std::sync::LazyLock;
use std::{array, ptr, slice};

use crate::c::*;
use crate::choices::Choices;

/// A larger operand gets no memory, so that its call is refused and not slow.
const MOST_BYTES: usize = 1 << 20;

/// Patterns that memory is filled with: numbers that are moderate in every format, noise, zeros, and the extremes
/// of f16 and of the wider formats.
static FILLS: LazyLock<[Vec<u8>; 7]> = LazyLock::new(|| {
    let mut random = fastrand::Rng::with_seed(0);
    [(0x83ff, 0x3c00), (!0, 0), (0, 0), (0, 0xfc00), (0x8000, 0x7bff), (0x8000, 0x7f7f), (0, 0xff80)]
        .map(|(free, set)| (0..8198).flat_map(|_| (random.u16(..) & free | set).to_le_bytes()).collect())
});

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
}

struct Block {
    start: *mut u8,
    layout: Layout,
    given: tfa_memory,
    access: Access,
}

impl Block {
    /// A copy of `contents` that ends where its allocation does.
    fn new(access: Access, contents: &[u8], offset: usize) -> Self {
        // Nothing can be allocated without bytes, so an empty block starts at the end of some.
        let offset = if contents.is_empty() { offset + 16 } else { offset };
        let layout = Layout::from_size_align(offset + contents.len(), 16).unwrap();
        // SAFETY: the layout has bytes, and room for the contents after the offset.
        let (start, given) = unsafe {
            let start = alloc(layout);
            assert!(!start.is_null());
            start.add(offset).copy_from_nonoverlapping(contents.as_ptr(), contents.len());
            (start, tfa_memory { data: start.add(offset).cast(), bytes: contents.len() })
        };
        Self { start, layout, given, access }
    }

    fn contents(&self) -> &[u8] {
        // SAFETY: the block owns these bytes, which were all written.
        unsafe { slice::from_raw_parts(self.given.data.cast(), self.given.bytes) }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: it was allocated with this layout.
        unsafe { dealloc(self.start, self.layout) }
    }
}

pub struct Caller<'a> {
    choices: Choices<'a>,
    blocks: Vec<Block>,
    /// Kept apart, so that no output is placed over their pointers.
    structs: Vec<Block>,
}

impl<'a> Deref for Caller<'a> {
    type Target = Choices<'a>;

    fn deref(&self) -> &Self::Target {
        &self.choices
    }
}

impl DerefMut for Caller<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.choices
    }
}

impl<'a> Caller<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { choices: Choices::new(bytes), blocks: Vec::new(), structs: Vec::new() }
    }

    /// Frees the last call's memory.
    pub fn begin_call(&mut self) {
        self.blocks.clear();
        self.structs.clear();
        self.choices.begin_call();
    }

    /// Makes a call, which must not panic, write an input, or write anything if it fails. Says whether it succeeded.
    pub fn succeeds(&self, call: impl FnOnce() -> i32) -> bool {
        let all = || self.blocks.iter().chain(&self.structs);
        let before: Vec<_> = all().map(|block| block.contents().to_vec()).collect();
        let status = call();
        // SAFETY: the text is a C string until the next call.
        let message = unsafe { CStr::from_ptr(tfa_last_error()) };
        assert_ne!(status, TFA_INTERNAL_ERROR, "{message:?}");
        for (block, before) in all().zip(before) {
            let may_change = status == TFA_OK && block.access == Access::Write;
            assert!(
                may_change || block.contents() == before,
                "a stray write with status {status}: {message:?}"
            );
        }
        status == TFA_OK
    }

    pub fn filler(&mut self, bytes: usize) -> Vec<u8> {
        let fill = &FILLS[self.pick(&[0, 0, 0, 0, 0, 0, 1, 1, 2, 3, 4, 5, 6])];
        let mut filled = fill[..bytes.min(fill.len())].repeat(bytes.div_ceil(fill.len()));
        filled.truncate(bytes);
        filled
    }

    fn allocate(&mut self, access: Access, contents: &[u8], offset: usize) -> tfa_memory {
        self.blocks.push(Block::new(access, contents, offset));
        self.blocks[self.blocks.len() - 1].given
    }

    /// Usually `contents`. Otherwise memory that is absent, misaligned, short, or part of another operand.
    fn place(&mut self, access: Access, contents: &[u8]) -> tfa_memory {
        let Some(how) = self.change().map(usize::from) else { return self.allocate(access, contents, 0) };
        let (amount, count) = (how / 4, self.blocks.len());
        match how % 4 {
            0 => self.allocate(access, contents, 1 << (amount % 4)),
            1 => self.allocate(access, &contents[..contents.len().saturating_sub(1 + amount)], 0),
            2 if count > 0 => {
                let skipped = self.pick(&[0, 0, 2, 16, 256]);
                let other = &mut self.blocks[amount % count];
                if access == Access::Write {
                    other.access = access;
                }
                let skipped = other.given.bytes.min(skipped);
                tfa_memory {
                    data: other.given.data.wrapping_byte_add(skipped),
                    bytes: other.given.bytes - skipped,
                }
            }
            _ => tfa_memory::default(),
        }
    }

    pub fn memory(&mut self, access: Access, bytes: usize) -> tfa_memory {
        let contents = self.filler(if bytes <= MOST_BYTES { bytes } else { 0 });
        self.place(access, &contents)
    }

    pub fn words(&mut self, access: Access, count: i64) -> tfa_memory {
        self.memory(access, (count as usize).saturating_mul(4))
    }

    /// `count` integers of `width` bytes. One of them counts as a field.
    pub fn list(
        &mut self,
        width: usize,
        count: i64,
        mut entry: impl FnMut(&mut Self, i64) -> i64,
    ) -> tfa_memory {
        let count = if count <= 4096 { count } else { 0 };
        let mut entries: Vec<_> = (0..count).map(|index| entry(self, index)).collect();
        let place = usize::from(self.byte()) % entries.len().max(1);
        if let Some(entry) = entries.get_mut(place) {
            *entry = self.int(*entry);
        }
        let bytes: Vec<_> =
            entries.iter().flat_map(|entry| entry.to_le_bytes().into_iter().take(width)).collect();
        self.place(Access::Read, &bytes)
    }

    /// Indices below `end`, and some that are negative or just past it.
    pub fn indices(&mut self, width: usize, count: i64, end: i64) -> tfa_memory {
        let mut random = fastrand::Rng::with_seed(self.byte().into());
        let margin = self.pick(&[0, 0, 1]);
        self.list(width, count, |_, _| random.i64(-margin..end.clamp(1, 600) + margin))
    }

    /// Where each of `count` sequences starts among the tokens, and where the last ends.
    pub fn starts(&mut self, count: i64, tokens: i64) -> tfa_memory {
        let mut start = self.within(0..=1);
        self.list(4, count.saturating_add(1), |caller, _| {
            let entry = start.min(tokens);
            start += caller.within(0..=tokens.clamp(0, 255));
            entry
        })
    }

    /// Packed, or with its axes in another order and gaps between its rows.
    pub fn tensor(&mut self, access: Access, format: i32, shape: [i64; 4]) -> tfa_tensor {
        let (format, shape) = (self.int(format.into()), shape.map(|extent| self.int(extent)));
        // SAFETY: it takes any numbers.
        let row = unsafe { tfa_row_bytes(format as i32, shape[3]) } as i64;
        let nested = |order: [usize; 3], mut stride: i64| {
            let mut strides = [0; 3];
            for axis in order {
                (strides[axis], stride) = (stride, stride.saturating_mul(shape[axis]));
            }
            strides
        };
        let packed = nested([2, 1, 0], row);
        let (order, gap) = self.pick(&[([2, 1, 0], 0), ([1, 2, 0], 0), ([2, 1, 0], 4), ([0, 2, 1], 16)]);
        let strides = nested(order, row + gap).map(|stride| self.int(stride));
        let meant = if strides == [0; 3] { packed } else { strides };
        let reach: [_; 3] = array::from_fn(|axis| meant[axis].saturating_mul(shape[axis].saturating_sub(1)));
        let bytes = match shape.into_iter().fold(1, i64::saturating_mul) as usize {
            1..=MOST_BYTES => reach.into_iter().fold(row, i64::saturating_add) as usize,
            _ => 0,
        };
        let tfa_memory { data, bytes } = self.memory(access, bytes);
        let strides = if strides == packed && self.flag() { [0; 3] } else { strides };
        tfa_tensor { data, bytes, format, shape, strides }
    }

    /// A tensor in f32, f16 or bf16.
    pub fn plain(&mut self, access: Access, shape: [i64; 4]) -> tfa_tensor {
        let format = self.plain_format();
        self.tensor(access, format, shape)
    }

    /// An optional field, which is absent when it is all zero.
    pub fn maybe<T: Default>(&mut self, make: impl FnOnce(&mut Self) -> T) -> T {
        if self.flag() { make(self) } else { T::default() }
    }

    pub fn status_word(&mut self) -> *mut u32 {
        let word = self.maybe(|caller| caller.words(Access::Write, 1));
        if word.bytes >= 4 { word.data.cast() } else { ptr::null_mut() }
    }

    /// Sets the `struct_size` that `value` starts with, and copies it to that many bytes: usually its own size, or
    /// else that of an older or a newer header.
    pub fn sized<T>(&mut self, access: Access, value: T) -> *mut T {
        let Ok(size @ ..5000) = usize::try_from(self.int(size_of::<T>() as i64)) else {
            return ptr::null_mut();
        };
        // SAFETY: the header's structs have no padding.
        let mut bytes = unsafe { slice::from_raw_parts((&raw const value).cast(), size_of::<T>()) }.to_vec();
        bytes.resize(size.max(8), 0);
        bytes[..8].copy_from_slice(&size.to_ne_bytes());
        let block = Block::new(access, &bytes, 0);
        let pointer = block.given.data.cast();
        self.structs.push(block);
        pointer
    }

    pub fn settings(&mut self) -> *const tfa_settings {
        self.maybe(|caller| {
            let settings = tfa_settings {
                path: caller.code(TFA_PATH_AUTO..=TFA_PATH_CPU),
                splits: caller.code(0..=5),
                avoid_mma: caller.code(0..=1),
                shared_memory_limit: caller.int(0),
                workspace_limit: caller.one_of(&[0, 1, 4096]),
                ..Default::default()
            };
            caller.sized(Access::Read, settings).cast_const()
        })
    }
}
