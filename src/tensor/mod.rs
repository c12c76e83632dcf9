//! How operators see the caller's memory: borrowed bytes, and a layout that gives them a shape.

mod layout;
mod memory;

pub use layout::Layout;
pub use memory::{Memory, MemoryMut};
pub(crate) use memory::{Owner, Region};

/// Rows that an operator reads. The operator checks the layout against the memory.
#[derive(Clone, Copy, Debug)]
pub struct Tensor<'a> {
    pub(crate) memory: Memory<'a>,
    pub(crate) layout: Layout,
}

impl<'a> Tensor<'a> {
    /// Views a [`Buffer`](crate::Buffer), a host slice or a [`Memory`] from its first byte.
    pub fn new(memory: impl Into<Memory<'a>>, layout: Layout) -> Self {
        Self { memory: memory.into(), layout }
    }

    /// A tensor without memory, for [planning](crate::Attention::plan) before anything is allocated.
    pub fn placeholder(layout: Layout) -> Self {
        Self { memory: MemoryMut::none().into(), layout }
    }

    /// Its format, shape and strides.
    pub fn layout(&self) -> Layout {
        self.layout
    }
}

/// Rows that an operator writes.
#[derive(Debug)]
pub struct TensorMut<'a> {
    memory: MemoryMut<'a>,
    layout: Layout,
}

impl<'a> TensorMut<'a> {
    /// Views a [`Buffer`](crate::Buffer), a host slice or a [`MemoryMut`] from its first byte.
    pub fn new(memory: impl Into<MemoryMut<'a>>, layout: Layout) -> Self {
        Self { memory: memory.into(), layout }
    }

    /// The same rows, for reading.
    pub fn as_tensor(&self) -> Tensor<'_> {
        Tensor { memory: self.memory.as_memory(), layout: self.layout }
    }
}
