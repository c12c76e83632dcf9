//! Launches the kernels of the cache type.

use super::attention::call_params;
use super::device::on_device;
use super::kernels::{Kernel, Launch};
use super::params::{divisor, optional_tensor, pointer, tensor};
use super::write::{code_search, has_aligned_runs};
use super::{ffi, queue::CudaQueue};
use crate::backend::{CacheQueue, Queue};
use crate::ops::{CacheAppend, CacheAttention, CacheLength, CacheSide, CheckedAttention, View};
use crate::plan::ExactPlan;
use crate::spec::cache::{FIRST_TOKENS, RING_TOKENS, RUN_TOKENS};
use crate::spec::kernels::{CACHE_WARPS, COMPRESS_BYTES};
use crate::spec::turbo::BLOCK;
use crate::{Plan, Result};

const _: () = assert!(size_of::<ffi::CacheLength>() == size_of::<CacheLength>());

static COMPRESS: Kernel = Kernel::new(ffi::turbo_fattn_compress_kernel);
static KEEP: Kernel = Kernel::new(ffi::turbo_fattn_keep_kernel);
static TRUNCATE: Kernel = Kernel::new(ffi::turbo_fattn_truncate_kernel);
static ADD_MEANS: Kernel = Kernel::new(ffi::turbo_fattn_add_means_kernel);
static BEGIN_ATTENTION: Kernel = Kernel::new(ffi::turbo_fattn_begin_attention_kernel).leaving_room();

impl CudaQueue {
    /// # Safety
    /// `params` is the kernel's parameter, with valid addresses.
    unsafe fn launch<P>(
        &self,
        kernel: &Kernel,
        blocks: [usize; 2],
        shared_bytes: usize,
        params: &P,
    ) -> Result<()> {
        let launch = Launch { blocks, warps: CACHE_WARPS, shared_bytes, awaits_previous: true };
        // SAFETY: the caller's promise.
        on_device(self.ordinal, || unsafe { kernel.launch(self, launch, params) })
    }
}

impl CacheQueue for CudaQueue {
    unsafe fn append_to_cache(&self, append: &CacheAppend) -> Result<()> {
        let (tokens, heads) = (append.tokens(), append.keys.source.layout.heads());
        let row_runs =
            append.sides().map(|side| side.source.layout.dim().div_ceil(BLOCK)).fold(1, usize::max);
        let side = |side: &CacheSide| {
            let stored = side.compressed.layout;
            ffi::CacheSide {
                source: tensor(&side.source),
                exact: tensor(&side.exact),
                compressed: tensor(&side.compressed),
                means: optional_tensor(side.means.as_ref()),
                run_bytes: stored.format.row_bytes(BLOCK) as i32,
                row_bytes: stored.row_bytes() as i32,
                aligned_runs: has_aligned_runs(&side.compressed).into(),
                search: code_search(append.encoder.search(&stored)),
            }
        };
        let params = ffi::CacheAppendParams {
            sides: [side(&append.keys), append.values.as_ref().map(side).unwrap_or_default()],
            lengths: pointer(append.lengths.address()),
            status: pointer(append.status.address()),
            tokens: tokens as i32,
            capacity: append.capacity as i32,
            heads: divisor(heads),
            row_runs: divisor(row_runs),
            moves_keys: append.values.is_none().into(),
        };
        // Moved keys may start and end within a run.
        let runs = tokens.div_ceil(RUN_TOKENS) + usize::from(append.values.is_none());
        let kept_rows = tokens.min(FIRST_TOKENS + RING_TOKENS) * heads;
        // SAFETY: these are the kernels' parameters, and the caller vouches for the addresses.
        unsafe {
            self.launch(
                &COMPRESS,
                [runs * heads * row_runs, append.sides().count()],
                COMPRESS_BYTES,
                &params,
            )?;
            self.launch(&KEEP, [kept_rows.div_ceil(CACHE_WARPS), 1], 0, &params)
        }
    }

    unsafe fn truncate_cache(&self, length: &View, tokens: usize) -> Result<()> {
        let params = ffi::TruncateParams { length: pointer(length.address()), tokens: tokens as i32 };
        // SAFETY: these are the kernel's parameters, and the caller vouches for the address.
        unsafe { self.launch(&TRUNCATE, [1, 1], 0, &params) }
    }

    unsafe fn add_means(&self, keys: &View, means: &View, first_key: usize) -> Result<()> {
        let rows = keys.layout.rows();
        let params = ffi::AddMeansParams {
            keys: tensor(keys),
            means: tensor(means),
            heads: divisor(keys.layout.heads()),
            first_key: first_key as i32,
            rows: rows as i32,
        };
        // SAFETY: these are the kernel's parameters, and the caller vouches for the addresses.
        unsafe { self.launch(&ADD_MEANS, [rows.div_ceil(CACHE_WARPS), 1], 0, &params) }
    }

    unsafe fn attend_cache(&self, call: &CacheAttention, plan: &Plan, workspace: usize) -> Result<()> {
        let CheckedAttention { run_scores, joined, .. } = call.compressed;
        let attention = call_params(&CheckedAttention { run_scores, joined, ..call.exact });
        let splits = attention.joined_entries as usize;
        let means = call.means.map_or(0, |means| means.layout.tokens());
        let exact = ExactPlan::new(&call.exact, splits, means, self.gpu);
        let params = ffi::CacheAttendParams {
            attention,
            means: optional_tensor(call.means.as_ref()),
            length: pointer(call.length.address()),
            exact_splits: divisor(splits),
            query_pitch: exact.query_pitch as i32,
            key_runs: divisor(exact.key_runs),
            queries: exact.queries as i32,
            peaks: exact.peaks as i32,
            weights: exact.weights as i32,
            values: exact.values as i32,
        };
        // SAFETY: these are the kernel's parameters, and the caller vouches for the addresses and the plan.
        unsafe {
            self.launch(&BEGIN_ATTENTION, exact.blocks, exact.shared_bytes, &params)?;
            self.attend(&call.compressed, plan, workspace)
        }
    }
}
