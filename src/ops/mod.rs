//! What each operator takes, and its validation. A back end accepts only the checked types made here.

mod attention;
mod operands;
mod write;

pub use attention::Attention;
pub(crate) use attention::CheckedAttention;
pub(crate) use operands::{Operands, View};
pub use write::{Append, RowIndices};
pub(crate) use write::{CheckedWrite, Rotation, Rows, Transfer, Transform};
