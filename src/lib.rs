//! Attention read directly from TurboQuant-compressed KV caches.

mod backend;
mod capi;
mod cpu;
#[cfg_attr(not(feature = "cuda"), path = "cuda/absent.rs")]
mod cuda;
mod error;
mod ops;
#[cfg_attr(not(feature = "cuda"), allow(dead_code, unused_imports, reason = "only CUDA reads GPU plans"))]
mod plan;
mod runtime;
mod settings;
#[cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "only CUDA launches kernels"))]
mod spec;
mod tensor;

pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
pub use ops::{Append, Attention, RowIndices};
pub use plan::Plan;
pub use runtime::{Buffer, Device, Graph, Stream, decode, encode, rotate, unrotate};
pub use settings::{MmaKernel, MmaLayout, Path, Settings};
pub use spec::{Format, limits, status};
pub use tensor::{Layout, Memory, MemoryMut, Tensor, TensorMut};
