//! The CUDA back end.

mod attention;
mod cache;
mod copy;
mod cross_entropy;
mod cublas;
mod device;
#[cfg(not(test))]
#[allow(non_upper_case_globals, clippy::all, clippy::undocumented_unsafe_blocks, reason = "bindgen writes it")]
#[rustfmt::skip]
mod ffi;
mod graph;
mod kernels;
mod lightning;
mod listing;
#[cfg(test)]
pub(crate) mod made_up;
mod merge;
mod narrow;
mod params;
mod queue;
mod shift;
mod slab;
mod wide;
mod write;

pub(crate) use cublas::require_cublas;
pub(crate) use device::{current_device, gpu, locate};
pub(crate) use graph::Graph;
pub(crate) use queue::{borrow_stream, create_stream};

use std::ffi::CStr;

#[cfg(test)]
use made_up as ffi;

use crate::{Error, ErrorKind, Result};

const OUT_OF_MEMORY: i32 = 2;

/// Turns a `cudaError_t` into an error that says what was being done.
fn check(code: i32, action: &str) -> Result<()> {
    if code == 0 {
        return Ok(());
    }
    // SAFETY: the runtime returns a static string for every code.
    let text = unsafe { CStr::from_ptr(ffi::turbo_fattn_error_text(code)) }.to_string_lossy();
    let kind = if code == OUT_OF_MEMORY { ErrorKind::OutOfMemory } else { ErrorKind::Cuda };
    Err(Error::new(kind, format!("{action}: {text} (CUDA error {code})")))
}
