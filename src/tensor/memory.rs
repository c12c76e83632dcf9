//! Borrowed bytes on the host or on a GPU.

use std::{ffi::c_void, marker::PhantomData};

use bytemuck::{NoUninit, Pod};

/// Who vouches for a region, which decides the streams that may use it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Owner {
    /// A Rust borrow of host memory.
    Host,
    /// A GPU buffer, which is freed in the order of the stream with this identity.
    Stream(usize),
    /// The caller. The driver is asked where the pointer lives.
    Foreign,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Region {
    pub address: usize,
    pub len: usize,
    pub owner: Owner,
}

impl Region {
    pub fn skip(self, bytes: usize) -> Self {
        let bytes = bytes.min(self.len);
        // Null stays null, so that it is still refused as such.
        let address = if self.address == 0 { 0 } else { self.address.saturating_add(bytes) };
        Self { address, len: self.len - bytes, ..self }
    }
}

/// Bytes that an operator reads. Made from a `&`[`Buffer`](crate::Buffer), a host slice or a pointer.
#[derive(Clone, Copy, Debug)]
pub struct Memory<'a> {
    pub(crate) region: Region,
    borrow: PhantomData<&'a [u8]>,
}

impl Memory<'_> {
    pub(crate) fn from_region(region: Region) -> Self {
        Self { region, borrow: PhantomData }
    }

    /// Borrows memory that another library owns, on the host or on a GPU.
    ///
    /// # Safety
    /// Unless `pointer` is null, its `len` bytes must stay allocated, and must not be written, while
    /// any operator that was given them runs. On a GPU that lasts until its stream has passed it.
    pub unsafe fn from_raw(pointer: *const c_void, len: usize) -> Self {
        Self::from_region(Region { address: pointer.expose_provenance(), len, owner: Owner::Foreign })
    }

    /// What is left after the first `bytes`; nothing if there are fewer.
    #[must_use]
    pub fn skip(self, bytes: usize) -> Self {
        Self::from_region(self.region.skip(bytes))
    }
}

impl<'a, T: NoUninit> From<&'a [T]> for Memory<'a> {
    fn from(values: &'a [T]) -> Self {
        let address = values.as_ptr().expose_provenance();
        Self::from_region(Region { address, len: size_of_val(values), owner: Owner::Host })
    }
}

impl<'a> From<MemoryMut<'a>> for Memory<'a> {
    fn from(memory: MemoryMut<'a>) -> Self {
        Self::from_region(memory.region)
    }
}

/// Bytes that an operator writes. Made from a `&mut` [`Buffer`](crate::Buffer), a host slice or a pointer.
#[derive(Debug)]
pub struct MemoryMut<'a> {
    pub(crate) region: Region,
    borrow: PhantomData<&'a mut [u8]>,
}

impl MemoryMut<'_> {
    pub(crate) fn from_region(region: Region) -> Self {
        Self { region, borrow: PhantomData }
    }

    /// No memory, for a plan that needs no workspace.
    pub fn none() -> Self {
        Self::from_region(Region { address: 0, len: 0, owner: Owner::Foreign })
    }

    /// Borrows memory that another library owns, on the host or on a GPU.
    ///
    /// # Safety
    /// Unless `pointer` is null, its `len` bytes must stay allocated, and nothing else may access those
    /// that an operator writes while it runs. On a GPU that lasts until its stream has passed it.
    pub unsafe fn from_raw(pointer: *mut c_void, len: usize) -> Self {
        Self::from_region(Region { address: pointer.expose_provenance(), len, owner: Owner::Foreign })
    }

    /// What is left after the first `bytes`; nothing if there are fewer.
    #[must_use]
    pub fn skip(self, bytes: usize) -> Self {
        Self::from_region(self.region.skip(bytes))
    }

    /// The same bytes, for reading.
    pub fn as_memory(&self) -> Memory<'_> {
        Memory::from_region(self.region)
    }
}

impl<'a, T: Pod> From<&'a mut [T]> for MemoryMut<'a> {
    fn from(values: &'a mut [T]) -> Self {
        let address = values.as_mut_ptr().expose_provenance();
        Self::from_region(Region { address, len: size_of_val(values), owner: Owner::Host })
    }
}
