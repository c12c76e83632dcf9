//! Appends to a cache and decodes from it on cudarc's stream and in cudarc's buffers, without a copy.
//!
//!     cargo run --release --example cudarc

mod support;

use std::{ffi::c_void, process::ExitCode};

use anyhow::{Context, Result, ensure};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};
use turbo_fattn::{Append, Attention, Device, Format, Layout, Memory, MemoryMut, Stream, Tensor, TensorMut};

use support::Inputs;
use support::reference::{Rows, error_limit};

const FORMAT: Format = Format::Turbo4;
const KEYS: usize = 4096;

/// Lends cudarc's slices to operators on one stream. When it is dropped, it tells cudarc of their work,
/// which cudarc then orders its other streams and its frees after.
struct Loans<'a> {
    stream: &'a CudaStream,
    guards: Vec<SyncOnDrop<'a>>,
}

impl<'a> Loans<'a> {
    fn new(stream: &'a CudaStream) -> Self {
        Self { stream, guards: Vec::new() }
    }

    /// # Safety
    /// Only operators that are queued on this stream before `self` is dropped may use the result.
    unsafe fn read<T>(&mut self, slice: &'a CudaSlice<T>) -> Memory<'a> {
        let (address, guard) = slice.device_ptr(self.stream);
        self.guards.push(guard);
        // SAFETY: the borrow keeps the slice alive and unwritten, and the guard extends that to the GPU.
        unsafe { Memory::from_raw(address as *const c_void, slice.num_bytes()) }
    }

    /// # Safety
    /// As for [`read`](Self::read).
    unsafe fn write<T>(&mut self, slice: &'a mut CudaSlice<T>) -> MemoryMut<'a> {
        let bytes = slice.num_bytes();
        let (address, guard) = slice.device_ptr_mut(self.stream);
        self.guards.push(guard);
        // SAFETY: the borrow keeps the slice alive and unshared, and the guard extends that to the GPU.
        unsafe { MemoryMut::from_raw(address as *mut c_void, bytes) }
    }
}

fn run() -> Result<()> {
    // Asked first, because cudarc panics when there is no driver.
    let name = Device::Cuda(0).name().context("this example needs a GPU")?;
    let context = CudaContext::new(0)?;
    let host_stream = context.new_stream()?;
    // SAFETY: cudarc works in the primary context, and `host_stream` is dropped after `stream`.
    let stream = unsafe { Stream::from_raw(context.ordinal(), host_stream.cu_stream().cast())? };

    let inputs = Inputs::random(1, KEYS);
    let (q_layout, new_layout, out_layout) = (inputs.q.layout, inputs.k.layout, inputs.out_layout());
    let cache_layout = Layout::packed(FORMAT, new_layout.shape);
    let [q, k, v] = [q_layout, cache_layout, cache_layout].map(Tensor::placeholder);
    let plan = Attention::new(q, k, v).plan(stream.device(), out_layout)?;

    let q = host_stream.clone_htod(&inputs.q.values)?;
    let new_k = host_stream.clone_htod(&inputs.k.values)?;
    let new_v = host_stream.clone_htod(&inputs.v.values)?;
    let mut k_cache = host_stream.alloc_zeros::<u8>(cache_layout.bytes())?;
    let mut v_cache = host_stream.alloc_zeros::<u8>(cache_layout.bytes())?;
    let mut out = host_stream.alloc_zeros::<f32>(out_layout.rows() * out_layout.dim())?;
    // CUDA refuses an allocation of no bytes.
    let mut workspace = host_stream.alloc_zeros::<u8>(plan.workspace_bytes().max(1))?;

    // SAFETY: the operator is queued on the stream of `loans`, which is dropped after that.
    unsafe {
        let mut loans = Loans::new(&host_stream);
        let k = Tensor::new(loans.read(&new_k), new_layout);
        let v = Tensor::new(loans.read(&new_v), new_layout);
        Append::at(0, k, TensorMut::new(loans.write(&mut k_cache), cache_layout))
            .values(v, TensorMut::new(loans.write(&mut v_cache), cache_layout))
            .run(&stream)?;
    }
    // SAFETY: as above.
    unsafe {
        let mut loans = Loans::new(&host_stream);
        let q = Tensor::new(loans.read(&q), q_layout);
        let k = Tensor::new(loans.read(&k_cache), cache_layout);
        let v = Tensor::new(loans.read(&v_cache), cache_layout);
        let out = TensorMut::new(loans.write(&mut out), out_layout);
        Attention::new(q, k, v).run(&stream, out, loans.write(&mut workspace))?;
    }

    let (k_bytes, v_bytes) = (host_stream.clone_dtoh(&k_cache)?, host_stream.clone_dtoh(&v_cache)?);
    let out = host_stream.clone_dtoh(&out)?;
    host_stream.synchronize()?;
    let stored = |bytes| Rows { bytes, layout: cache_layout };
    let error = inputs.error(&out, stored(&k_bytes), stored(&v_bytes));
    println!("{name}: {KEYS} keys in {FORMAT}, {plan}, error {error:.1e} against f64");
    // An empty cache would give zeros, and so would the reference.
    ensure!(out.iter().any(|&value| value != 0.0), "the output is all zeros");
    let limit = error_limit(plan.path(), FORMAT, FORMAT, out_layout.format, KEYS);
    ensure!(error <= limit, "the error passes the limit of {limit:.0e}");
    Ok(())
}

fn main() -> ExitCode {
    support::exit_code("cudarc", run())
}
