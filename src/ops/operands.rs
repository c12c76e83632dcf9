//! The rules that every argument of every operator must meet.

use std::ops::Range;

use crate::error::{Result, ensure};
use crate::limits::{MAX_EXTENT, MAX_PAGE_SIZE};
use crate::tensor::Region;
use crate::{Format, Layout, Memory, MemoryMut, Tensor};

/// A tensor whose layout has passed [`View::new`].
///
/// The stride of an axis with one entry is zero, so that any index on it reads that entry.
#[derive(Clone, Copy, Debug)]
pub(crate) struct View {
    pub name: &'static str,
    pub layout: Layout,
    pub region: Region,
    /// Whether its batch entries are pages, which any sequence may use.
    pub is_pool: bool,
}

impl View {
    pub fn new(name: &'static str, tensor: Tensor<'_>) -> Result<Self> {
        let mut layout = tensor.layout;
        let Layout { format, shape, .. } = layout;
        for (stride, extent) in layout.strides.iter_mut().zip(shape) {
            if extent <= 1 {
                *stride = 0;
            }
        }
        ensure!(
            layout.bytes() <= isize::MAX as usize,
            Invalid,
            "{name}: shape {shape:?} with strides {:?} overflows the address space",
            tensor.layout.strides
        );
        ensure!(
            shape.iter().all(|&extent| extent <= MAX_EXTENT),
            Unsupported,
            "{name}: shape {shape:?} passes the limit of {MAX_EXTENT} entries on an axis"
        );
        ensure!(
            format.is_turbo() || layout.dim().is_multiple_of(format.block_values()),
            Invalid,
            "{name}: {format} needs a head size that is a multiple of {}, not {}",
            format.block_values(),
            layout.dim()
        );
        let view = Self { name, layout, region: tensor.memory.region, is_pool: false };
        ensure!(
            view.is_aligned(format.alignment()),
            Invalid,
            "{name}: address {:#x} and strides {:?} must be aligned to {} bytes for {format}",
            view.address(),
            tensor.layout.strides,
            format.alignment()
        );
        Ok(view)
    }

    /// A pool of pages.
    pub fn pool(name: &'static str, tensor: Tensor<'_>) -> Result<Self> {
        let [pages, page_size, ..] = tensor.layout.shape;
        ensure!(pages > 0, Invalid, "{name}: a pool must have at least one page");
        ensure!(
            page_size.is_power_of_two() && page_size <= MAX_PAGE_SIZE,
            Unsupported,
            "{name}: the page size must be a power of two up to {MAX_PAGE_SIZE}, not {page_size}"
        );
        Ok(Self { is_pool: true, ..Self::new(name, tensor)? })
    }

    /// A view that must be in f32, f16 or bf16.
    pub fn plain(name: &'static str, tensor: Tensor<'_>) -> Result<Self> {
        let format = tensor.layout.format;
        ensure!(format.is_plain(), Invalid, "{name}: the format must be f32, f16 or bf16, not {format}");
        Self::new(name, tensor)
    }

    /// `count` adjacent words of four bytes.
    pub fn words(name: &'static str, memory: Memory<'_>, count: usize) -> Result<Self> {
        Self::word_rows(name, memory, 1, count)
    }

    /// The scratch memory of a call whose plan needs this many bytes.
    pub fn workspace(memory: Memory<'_>, bytes: usize) -> Result<Self> {
        let view = Self::words("workspace", memory, bytes / 4)?;
        view.require_alignment(16)?;
        Ok(view)
    }

    /// The word in which a call sets status bits, if it has one.
    pub fn status(status: &Option<MemoryMut<'_>>) -> Result<Option<Self>> {
        status.as_ref().map(|status| Self::words("status", status.as_memory(), 1)).transpose()
    }

    /// Packed rows of such words, one in each batch entry.
    pub fn word_rows(name: &'static str, memory: Memory<'_>, rows: usize, width: usize) -> Result<Self> {
        let strides = [if rows > 1 { 4 * width } else { 0 }, 0, 0];
        let layout = Layout { format: Format::F32, shape: [rows, 1, 1, width], strides };
        let view = Self { name, layout, region: memory.region, is_pool: false };
        view.require_alignment(4)?;
        Ok(view)
    }

    /// Some entries of an axis. The last axis must be plain.
    pub fn slice(mut self, axis: usize, entries: &Range<usize>) -> Self {
        let stride = self.layout.strides.get(axis).copied().unwrap_or(self.layout.format.block_bytes());
        self.layout.shape[axis] = entries.len();
        self.region = self.region.skip(entries.start * stride);
        self
    }

    pub fn address(&self) -> usize {
        self.region.address
    }

    /// Whether every row starts at a multiple of `bytes`.
    pub fn is_aligned(&self, bytes: usize) -> bool {
        let starts = self.layout.strides.iter().fold(self.address(), |bits, stride| bits | stride);
        self.layout.bytes() == 0 || starts.is_multiple_of(bytes)
    }

    pub fn require_alignment(&self, bytes: usize) -> Result<()> {
        let (name, address) = (self.name, self.address());
        ensure!(
            self.is_aligned(bytes),
            Invalid,
            "{name}: address {address:#x} must be aligned to {bytes} bytes"
        );
        Ok(())
    }

    fn check_memory(&self) -> Result<()> {
        let (name, Region { address, len, .. }, needed) = (self.name, self.region, self.layout.bytes());
        ensure!(
            needed == 0 || address != 0,
            Invalid,
            "{name}: the pointer is null, but {needed} bytes are needed"
        );
        ensure!(
            len >= needed,
            Invalid,
            "{name}: the buffer is too short: {len} bytes, but {needed} are needed"
        );
        ensure!(
            address.checked_add(needed).is_some(),
            Invalid,
            "{name}: its end overflows the address space"
        );
        Ok(())
    }

    /// Whether the two may share a byte. Views that interleave, such as K and V in one pool, do not.
    fn may_overlap(&self, other: &Self) -> bool {
        let (low, high) = if self.address() <= other.address() { (self, other) } else { (other, self) };
        let distance = high.address() - low.address();
        let apart_modulo = |period: usize| {
            let span = |view: &Self| view.layout.span(|stride| !stride.is_multiple_of(period));
            period != 0 && span(low) <= distance % period && span(high) <= period - distance % period
        };
        distance < low.layout.bytes()
            && high.layout.bytes() != 0
            && !low.layout.strides.into_iter().chain(high.layout.strides).any(apart_modulo)
    }
}

/// Everything that one call reads and writes.
pub(crate) struct Operands<'a> {
    pub inputs: &'a [Option<&'a View>],
    pub outputs: &'a [Option<&'a View>],
}

impl Operands<'_> {
    /// Checks that every view has its memory, and that no written byte is used for anything else.
    pub fn check(&self) -> Result<()> {
        self.all().try_for_each(View::check_memory)?;
        for (index, output) in self.outputs.iter().enumerate() {
            let Some(output) = output.filter(|view| view.layout.bytes() != 0) else { continue };
            let (name, Layout { shape, strides, .. }) = (output.name, output.layout);
            ensure!(
                !output.layout.rows_may_overlap(),
                Invalid,
                "{name}: rows that are written must not overlap, but shape {shape:?} has strides {strides:?}"
            );
            for other in self.inputs.iter().chain(&self.outputs[..index]).flatten() {
                ensure!(!output.may_overlap(other), Invalid, "{name}: it must not overlap {}", other.name);
            }
        }
        Ok(())
    }

    /// The views that have any bytes.
    pub fn all(&self) -> impl Iterator<Item = &View> {
        self.inputs.iter().chain(self.outputs).flatten().copied().filter(|view| view.layout.bytes() != 0)
    }
}
