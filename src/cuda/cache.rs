//! Launches the kernels of the cache type.

use super::attention::call_params;
use super::device::on_device;
use super::kernels::{Kernel, Launch};
use super::params::{divisor, optional_tensor, pointer, tensor};
use super::write::{code_search, has_aligned_runs};
use super::{ffi, queue::CudaQueue};
use crate::Result;
use crate::backend::CacheQueue;
use crate::ops::{CacheAppend, CacheLength, CacheSide, CheckedAttention, ExactAttention, View};
use crate::spec::cache::{FIRST_TOKENS, RING_TOKENS, RUN_TOKENS};
use crate::spec::kernels::{CACHE_COLUMNS, CACHE_WARPS, COMPRESS_BYTES, EXACT_WEIGHT_BYTES};
use crate::spec::turbo::BLOCK;

const _: () = assert!(size_of::<ffi::CacheLength>() == size_of::<CacheLength>());

static COMPRESS: Kernel = Kernel::new(ffi::turbo_fattn_compress_kernel);
static KEEP: Kernel = Kernel::new(ffi::turbo_fattn_keep_kernel);
static TRUNCATE: Kernel = Kernel::new(ffi::turbo_fattn_truncate_kernel);
static ADD_MEANS: Kernel = Kernel::new(ffi::turbo_fattn_add_means_kernel);
static DOT_MEANS: Kernel = Kernel::new(ffi::turbo_fattn_dot_means_kernel);
static ATTEND_EXACT: Kernel = Kernel::new(ffi::turbo_fattn_attend_exact_kernel);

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

    unsafe fn dot_means(&self, call: &CheckedAttention, means: &View, length: &View) -> Result<()> {
        let (params, blocks, query_bytes) =
            attend_params(&CheckedAttention { k: *means, ..*call }, length, None);
        // Each block stages its queries, so runs are shared out only as far as that fills the GPU.
        let shares = means.layout.tokens().div_ceil(8 * CACHE_WARPS);
        let shares = shares.min((4 * self.gpu.multiprocessors).div_ceil(blocks));
        // SAFETY: these are the kernel's parameters, and the caller vouches for the addresses.
        unsafe { self.launch(&DOT_MEANS, [blocks, shares], query_bytes, &params) }
    }

    unsafe fn attend_exact(&self, exact: &ExactAttention) -> Result<()> {
        let (mut params, blocks, query_bytes) =
            attend_params(&exact.call, &exact.length, exact.earlier_log_sum_exp.as_ref());
        params.warp_states = query_bytes.max(EXACT_WEIGHT_BYTES) as i32;
        let shared_bytes = params.warp_states as usize + 2 * CACHE_WARPS * CACHE_COLUMNS * size_of::<f32>();
        // SAFETY: these are the kernel's parameters, and the caller vouches for the addresses.
        unsafe { self.launch(&ATTEND_EXACT, [blocks, exact.call.value_runs()], shared_bytes, &params) }
    }
}

/// Also returns the blocks that cover Q, and the shared memory that the queries of one take.
fn attend_params(
    call: &CheckedAttention,
    length: &View,
    earlier_log_sum_exp: Option<&View>,
) -> (ffi::CacheAttendParams, usize, usize) {
    // Two f16 for each value. The padding puts neighbouring rows in different banks.
    let query_pitch = 4 * call.q.layout.dim().next_multiple_of(32) + 64;
    let params = ffi::CacheAttendParams {
        attention: call_params(call),
        length: pointer(length.address()),
        earlier_log_sum_exp: optional_tensor(earlier_log_sum_exp),
        query_pitch: query_pitch as i32,
        warp_states: 0,
    };
    let blocks = call.columns().div_ceil(CACHE_COLUMNS) * call.k.layout.heads();
    (params, blocks, size_of::<f32>() * CACHE_COLUMNS + call.columns().min(CACHE_COLUMNS) * query_pitch)
}
