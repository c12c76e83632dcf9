//! What each operator takes, and its validation. A back end accepts only the checked types made here.

mod attention;
mod cache;
mod copy;
mod cross_entropy;
mod encoder;
mod indices;
mod lightning;
mod merge;
mod operands;
mod outputs;
mod problem;
mod sequences;
mod shift;
mod write;

pub use attention::Attention;
pub(crate) use cache::{CacheAppend, CacheAttention, CacheLength, CacheSide, exact_row};
pub use copy::CopyPages;
pub(crate) use copy::{CheckedCopy, RowCopy};
pub(crate) use cross_entropy::CheckedCrossEntropy;
pub use cross_entropy::{CrossEntropy, LossOutputs, Reduction, Upstream};
pub(crate) use encoder::CodeSearch;
pub use encoder::Encoder;
pub(crate) use indices::Indices;
pub use indices::RowIndices;
pub(crate) use lightning::CheckedLightning;
pub use lightning::Lightning;
pub(crate) use merge::CheckedMerge;
pub(crate) use operands::{Operands, View};
pub use outputs::Outputs;
pub(crate) use problem::{CheckedAttention, chunks};
pub(crate) use sequences::CheckedSequences;
pub use sequences::Sequences;
pub(crate) use shift::CheckedShift;
pub use shift::{Rope, RopeStyle, Shift};
pub use write::Append;
pub(crate) use write::{CheckedWrite, Rotation, Rows, Transfer, Transform};
