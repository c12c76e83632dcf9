//! Arguments as a C host gives them, so that a test can break one rule at a time.

use std::ffi::c_void;

use turbo_fattn::{Buffer, Format, Layout, Memory, MemoryMut, Stream, Tensor, TensorMut};

use super::Outcome;

#[derive(Clone, Copy)]
pub struct Argument {
    pub pointer: *mut c_void,
    pub len: usize,
    pub layout: Layout,
}

impl Argument {
    /// Moves the start, and keeps the end.
    pub fn advance(&mut self, bytes: usize) {
        (self.pointer, self.len) = (self.pointer.wrapping_byte_add(bytes), self.len - bytes);
    }

    pub fn shorten(&mut self) {
        self.len = self.layout.bytes() - 1;
    }

    pub fn nullify(&mut self) {
        self.pointer = std::ptr::null_mut();
    }

    pub fn alias(&mut self, other: Self) {
        (self.pointer, self.len) = (other.pointer, other.len);
    }

    /// # Safety
    /// The [`Arena`] that it came from must outlive the work that uses the result.
    pub unsafe fn memory(self) -> Memory<'static> {
        // SAFETY: the methods above only narrow the range, or swap it for another of the arena's.
        unsafe { Memory::from_raw(self.pointer, self.len) }
    }

    /// # Safety
    /// As for [`memory`](Self::memory).
    pub unsafe fn memory_mut(self) -> MemoryMut<'static> {
        // SAFETY: as in `memory`.
        unsafe { MemoryMut::from_raw(self.pointer, self.len) }
    }

    /// # Safety
    /// As for [`memory`](Self::memory).
    pub unsafe fn tensor(self) -> Tensor<'static> {
        // SAFETY: passed on to the caller.
        Tensor::new(unsafe { self.memory() }, self.layout)
    }

    /// # Safety
    /// As for [`memory`](Self::memory).
    pub unsafe fn tensor_mut(self) -> TensorMut<'static> {
        // SAFETY: passed on to the caller.
        TensorMut::new(unsafe { self.memory_mut() }, self.layout)
    }
}

/// One allocation that holds all the arguments of a call, so that one comparison shows any write.
pub struct Arena {
    buffer: Buffer,
    used: usize,
}

impl Arena {
    /// More than any argument needs, so that a changed shape breaks no other rule.
    const SLOT: usize = 1 << 16;
    /// A small, finite value in every format.
    const FILL: u8 = 0x11;

    pub fn new(stream: &Stream, arguments: usize) -> Outcome<Self> {
        Ok(Self { buffer: Buffer::from_slice(stream, &vec![Self::FILL; arguments * Self::SLOT])?, used: 0 })
    }

    pub fn argument(&mut self, format: Format, shape: [usize; 4]) -> Argument {
        let pointer = self.buffer.as_ptr().wrapping_byte_add(self.used);
        self.used += Self::SLOT;
        assert!(self.used <= self.buffer.len(), "the arena is full");
        Argument { pointer, len: Self::SLOT, layout: Layout::packed(format, shape) }
    }

    pub fn is_untouched(&self) -> Outcome<bool> {
        Ok(self.buffer.to_vec::<u8>()?.iter().all(|&byte| byte == Self::FILL))
    }
}
