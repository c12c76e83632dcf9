//! Stands in for the CUDA back end in a build without the `cuda` feature: there is no GPU.

use std::{ffi::c_void, sync::Arc};

use crate::backend::{Place, Queue};
use crate::error::{Result, error};
use crate::plan::Gpu;

fn absent<T>() -> Result<T> {
    Err(error!(NoDevice, "no GPU: turbo-fattn was built without its `cuda` feature"))
}

pub(crate) fn gpu(_ordinal: usize) -> Result<&'static Gpu> {
    absent()
}

pub(crate) fn current_device() -> Result<usize> {
    absent()
}

pub(crate) fn require_cublas() -> Result<()> {
    absent()
}

pub(crate) fn locate(_address: usize) -> Result<Option<Place>> {
    Ok(None)
}

pub(crate) fn create_stream(_ordinal: usize) -> Result<(usize, Arc<dyn Queue>)> {
    absent()
}

pub(crate) fn borrow_stream(_ordinal: usize, _stream: usize) -> Result<Arc<dyn Queue>> {
    absent()
}

#[derive(Debug)]
pub(crate) enum Graph {}

impl Graph {
    pub unsafe fn capture(_: usize, _: *mut c_void, _: impl FnOnce() -> Result<()>) -> Result<Self> {
        absent()
    }

    pub unsafe fn launch(&mut self, _stream: *mut c_void) -> Result<()> {
        match *self {}
    }
}
