//! Memory that the crate owns.

use std::ffi::c_void;

use bytemuck::{NoUninit, Pod};

use crate::error::{Result, ensure};
use crate::tensor::Region;
use crate::{Memory, MemoryMut, Stream};

/// Bytes on a stream's device, for use on that stream.
///
/// It keeps the stream alive and is freed in stream order, so it may be dropped while work that uses
/// it is still queued.
#[derive(Debug)]
pub struct Buffer {
    stream: Stream,
    address: usize,
    len: usize,
}

impl Buffer {
    /// `len` bytes of zeros.
    pub fn zeroed(stream: &Stream, len: usize) -> Result<Self> {
        Self::allocate(stream, len, true)
    }

    /// For a workspace, whose old bytes reach no caller.
    pub(crate) fn uninitialised(stream: &Stream, len: usize) -> Result<Self> {
        Self::allocate(stream, len, false)
    }

    fn allocate(stream: &Stream, len: usize, zeroed: bool) -> Result<Self> {
        ensure!(len <= isize::MAX as usize, Invalid, "len: {len} bytes overflow the address space");
        let address = if len == 0 { 0 } else { stream.queue.allocate(len, zeroed)? };
        Ok(Self { stream: stream.clone(), address, len })
    }

    /// A copy of `values`.
    pub fn from_slice<T: NoUninit>(stream: &Stream, values: &[T]) -> Result<Self> {
        let mut buffer = Self::zeroed(stream, size_of_val(values))?;
        buffer.write(0, values)?;
        Ok(buffer)
    }

    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Its first byte, in the device's address space.
    pub fn as_ptr(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    /// Copies `values` to byte `offset`, after the work already on the stream.
    pub fn write<T: NoUninit>(&mut self, offset: usize, values: &[T]) -> Result<()> {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        let Some(address) = self.locate(offset, bytes.len())? else { return Ok(()) };
        // SAFETY: the range lies in this buffer, which is borrowed exclusively.
        unsafe { self.stream.queue.upload(address, bytes) }
    }

    /// Fills `values` from byte `offset`, once the work already on the stream is done.
    pub fn read<T: Pod>(&self, offset: usize, values: &mut [T]) -> Result<()> {
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(values);
        let Some(address) = self.locate(offset, bytes.len())? else { return Ok(()) };
        // SAFETY: the range lies in this buffer.
        unsafe { self.stream.queue.download(address, bytes) }
    }

    /// As many whole values as it holds, once the work already on the stream is done.
    pub fn to_vec<T: Pod>(&self) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); self.len.checked_div(size_of::<T>()).unwrap_or(0)];
        self.read(0, &mut values)?;
        Ok(values)
    }

    /// The address of a range, unless it is empty.
    fn locate(&self, offset: usize, bytes: usize) -> Result<Option<usize>> {
        ensure!(
            offset.saturating_add(bytes) <= self.len,
            Invalid,
            "values: {bytes} bytes at offset {offset} do not fit in a buffer of {}",
            self.len
        );
        Ok((bytes != 0).then_some(self.address + offset))
    }

    fn region(&self) -> Region {
        Region { address: self.address, len: self.len, owner: self.stream.owner() }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.len != 0 {
            // SAFETY: this queue allocated it, and no other queue was allowed to use it.
            unsafe { self.stream.queue.free(self.address, self.len) }
        }
    }
}

impl<'a> From<&'a Buffer> for Memory<'a> {
    fn from(buffer: &'a Buffer) -> Self {
        Self::from_region(buffer.region())
    }
}

impl<'a> From<&'a mut Buffer> for MemoryMut<'a> {
    fn from(buffer: &'a mut Buffer) -> Self {
        Self::from_region(buffer.region())
    }
}
