//! Lists of cache rows on the device.

use super::failure::{Outcome, invalid};
use super::tensor::tfa_memory;
use crate::RowIndices;

/// Index type: there are no indices.
pub const TFA_INDEX_NONE: i32 = 0;
/// Index type: int32_t.
pub const TFA_INDEX_I32: i32 = 1;
/// Index type: int64_t.
pub const TFA_INDEX_I64: i32 = 2;

/// # Safety
/// `list` is valid until the stream has passed the call.
pub(super) unsafe fn indices<'a>(
    name: &str,
    list: &'a tfa_memory,
    index_type: i32,
) -> Outcome<Option<RowIndices<'a>>> {
    // SAFETY: the caller's promise.
    let memory = unsafe { list.input() };
    match index_type {
        TFA_INDEX_NONE if list.is_given() => {
            Err(invalid!("index_type: it must be TFA_INDEX_I32 or TFA_INDEX_I64 when {name} is given"))
        }
        TFA_INDEX_NONE => Ok(None),
        TFA_INDEX_I32 => Ok(Some(RowIndices::I32(memory))),
        TFA_INDEX_I64 => Ok(Some(RowIndices::I64(memory))),
        unknown => Err(invalid!("index_type: it must be a TFA_INDEX_ value, not {unknown}")),
    }
}
