//! The compiled kernels, and how one is launched.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering};

use super::queue::CudaQueue;
use super::{check, ffi};
use crate::plan::{NarrowPlan, WidePlan};
use crate::spec::kernels::WIDE_FORMATS;
use crate::{Format, Result};

include!(concat!(env!("OUT_DIR"), "/generated/instances.rs"));

pub(super) static MERGE_F32: Kernel = Kernel::new(ffi::turbo_fattn_merge_f32_kernel);
pub(super) static MERGE_F16: Kernel = Kernel::new(ffi::turbo_fattn_merge_f16_kernel);
pub(super) static MERGE_OUTPUTS: Kernel = Kernel::new(ffi::turbo_fattn_merge_outputs_kernel);
pub(super) static LIST: Kernel = Kernel::new(ffi::turbo_fattn_list_kernel);
pub(super) static SHIFT: Kernel = Kernel::new(ffi::turbo_fattn_shift_kernel);
pub(super) static COPY: Kernel = Kernel::new(ffi::turbo_fattn_copy_kernel);
pub(super) static WRITE: Kernel = Kernel::new(ffi::turbo_fattn_write_kernel);
pub(super) static READ: Kernel = Kernel::new(ffi::turbo_fattn_read_kernel);

pub(super) fn narrow(plan: &NarrowPlan) -> &'static Kernel {
    &NARROW[plan.pair][plan.shape]
}

pub(super) fn wide(plan: &WidePlan, formats: [Format; 2]) -> &'static Kernel {
    let tiles = formats.map(|format| if format == Format::Bf16 { format } else { Format::F16 });
    let row = WIDE_FORMATS.iter().position(|&formats| formats == tiles);
    &WIDE[row.expect("bf16 keys beside other values are expanded")][plan.shape]
}

pub(super) fn vec(key: Format, value: Format) -> &'static Kernel {
    &VEC[key as usize - 1][value as usize - 1]
}

pub(super) struct Kernel {
    address: unsafe extern "C" fn() -> *const c_void,
    /// A bit for each GPU on which it has been allowed all the shared memory.
    prepared: AtomicU64,
}

pub(super) struct Launch {
    pub blocks: [usize; 2],
    pub warps: usize,
    pub shared_bytes: usize,
    /// Whether the kernel waits for the one before it by itself, where its code has the instruction.
    pub awaits_previous: bool,
}

impl Kernel {
    pub const fn new(address: unsafe extern "C" fn() -> *const c_void) -> Self {
        Self { address, prepared: AtomicU64::new(0) }
    }

    /// # Safety
    /// The queue's GPU is current, and `params` is this kernel's parameter, with valid addresses.
    pub unsafe fn launch<P>(&self, queue: &CudaQueue, launch: Launch, params: &P) -> Result<()> {
        // SAFETY: it only returns an address.
        let kernel = unsafe { (self.address)() };
        let bit = 1u64.checked_shl(queue.ordinal as u32).unwrap_or(0);
        if launch.shared_bytes > 0 && self.prepared.load(Ordering::Acquire) & bit == 0 {
            let bytes = queue.gpu.shared_bytes_per_block as i32;
            // SAFETY: `kernel` is a kernel.
            check(unsafe { ffi::turbo_fattn_allow_shared_bytes(kernel, bytes) }, "loading a kernel")?;
            self.prepared.fetch_or(bit, Ordering::Release);
        }
        let launch = ffi::Launch {
            kernel,
            blocks_x: launch.blocks[0] as u32,
            blocks_y: launch.blocks[1] as u32,
            threads: 32 * launch.warps as u32,
            shared_bytes: launch.shared_bytes as u32,
            overlaps: (launch.awaits_previous && queue.gpu.has_hopper_features()).into(),
        };
        // SAFETY: the caller vouches for `params`.
        let code =
            unsafe { ffi::turbo_fattn_launch(&launch, std::ptr::from_ref(params).cast(), queue.raw()) };
        check(code, "launching a kernel")
    }
}
