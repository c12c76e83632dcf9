//! Tensors with any strides, whose unused bytes are poisoned, on the host and on a device.

use turbo_fattn::{Buffer, Format, Layout, Memory, MemoryMut, Stream, Tensor, TensorMut};

use super::Outcome;
use crate::reference::{self, Rows};

/// A NaN in every float format, and so a NaN scale in every quantised one.
pub const POISON: u8 = 0xFF;

/// Where the rows of a tensor lie in its allocation, in bytes. The default is packed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Placement {
    pub offset: usize,
    /// After each batch entry, token and head.
    pub gaps: [usize; 3],
    pub head_major: bool,
}

impl Placement {
    pub fn times(self, unit: usize) -> Self {
        Self { offset: self.offset * unit, gaps: self.gaps.map(|gap| gap * unit), ..self }
    }

    pub fn layout(self, format: Format, shape: [usize; 4]) -> Layout {
        let mut strides = [0; 3];
        let mut size = format.row_bytes(shape[3]);
        for axis in if self.head_major { [1, 2, 0] } else { [2, 1, 0] } {
            strides[axis] = size + self.gaps[axis];
            size = strides[axis] * shape[axis];
        }
        Layout { format, shape, strides }
    }
}

#[derive(Clone, PartialEq)]
pub struct HostTensor {
    /// The whole allocation.
    pub bytes: Vec<u8>,
    pub offset: usize,
    pub layout: Layout,
}

impl HostTensor {
    /// All poison. The allocation ends with the last row, so that a sanitizer sees any read past it.
    pub fn new(format: Format, shape: [usize; 4], placement: Placement) -> Self {
        let layout = placement.layout(format, shape);
        Self { bytes: vec![POISON; placement.offset + layout.bytes()], offset: placement.offset, layout }
    }

    /// All poison, with guard bytes after the last row.
    pub fn guarded(format: Format, shape: [usize; 4], placement: Placement) -> Self {
        let mut tensor = Self::new(format, shape, placement);
        tensor.bytes.extend([POISON; 256]);
        tensor
    }

    pub fn packed(format: Format, shape: [usize; 4], bytes: &[u8]) -> Self {
        Self { bytes: bytes.to_vec(), offset: 0, layout: Layout::packed(format, shape) }
    }

    /// `[batch, token, head]` of every row, in order.
    pub fn indices(&self) -> impl Iterator<Item = [usize; 3]> + use<> {
        let [_, tokens, heads, dim] = self.layout.shape;
        let rows = if dim == 0 { 0 } else { self.layout.rows() };
        (0..rows).map(move |row| [row / heads / tokens, row / heads % tokens, row % heads])
    }

    pub fn rows(&self) -> Rows<'_> {
        Rows { bytes: &self.bytes[self.offset..], layout: self.layout }
    }

    pub fn row(&self, index: [usize; 3]) -> &[u8] {
        &self.rows().at(index)[..self.layout.row_bytes()]
    }

    pub fn row_mut(&mut self, index: [usize; 3]) -> &mut [u8] {
        let start = self.bytes.len() - self.rows().at(index).len();
        &mut self.bytes[start..][..self.layout.row_bytes()]
    }

    /// Stores the leading values of a row with the reference's encoder.
    pub fn set_row(&mut self, index: [usize; 3], values: &[f32]) {
        let bytes = reference::encode(self.layout.format, values);
        self.row_mut(index)[..bytes.len()].copy_from_slice(&bytes);
    }

    pub fn fill(&mut self, mut values: impl FnMut([usize; 3]) -> Vec<f32>) {
        self.indices().for_each(|index| self.set_row(index, &values(index)));
    }

    /// Gives every row the same values.
    pub fn repeat(&mut self, values: &[f32]) {
        let bytes = reference::encode(self.layout.format, values);
        self.indices().for_each(|index| self.row_mut(index).copy_from_slice(&bytes));
    }

    /// Every row decoded, in order.
    pub fn values(&self) -> Vec<f64> {
        self.indices().flat_map(|index| self.rows().decode(index)).collect()
    }

    /// Whether every byte outside the rows is still poison.
    pub fn guards_are_intact(&self) -> bool {
        let mut outside = self.clone();
        self.indices().for_each(|index| outside.row_mut(index).fill(POISON));
        outside.bytes.iter().all(|&byte| byte == POISON)
    }

    /// One allocation with the rows of both. Each must have poison where the other has rows.
    pub fn interleaved_with(&self, earlier: &Self) -> Vec<u8> {
        let mut both = self.bytes.clone();
        both.iter_mut().zip(&earlier.bytes).for_each(|(byte, other)| *byte &= other);
        both
    }

    pub fn upload(&self, stream: &Stream) -> Outcome<DeviceTensor> {
        let buffer = Buffer::from_slice(stream, &self.bytes)?;
        Ok(DeviceTensor { buffer, offset: self.offset, layout: self.layout })
    }
}

pub struct DeviceTensor {
    pub buffer: Buffer,
    pub offset: usize,
    pub layout: Layout,
}

impl DeviceTensor {
    pub fn tensor(&self) -> Tensor<'_> {
        self.view(self.layout)
    }

    /// The same memory under another layout.
    pub fn view(&self, layout: Layout) -> Tensor<'_> {
        Tensor::new(Memory::from(&self.buffer).skip(self.offset), layout)
    }

    pub fn tensor_mut(&mut self) -> TensorMut<'_> {
        TensorMut::new(MemoryMut::from(&mut self.buffer).skip(self.offset), self.layout)
    }

    pub fn download(&self) -> Outcome<HostTensor> {
        Ok(HostTensor { bytes: self.buffer.to_vec()?, offset: self.offset, layout: self.layout })
    }
}
