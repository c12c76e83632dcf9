//! Matrix products through cuBLASLt, which is loaded on first use so that nothing else depends on it.

use std::collections::{BTreeMap, btree_map::Entry};
use std::ffi::{CStr, c_char, c_void};
use std::mem::{ManuallyDrop, offset_of};
use std::ptr::{self, null_mut};
use std::sync::{LazyLock, Mutex, PoisonError};

use super::params::pointer;
use super::{ffi, queue::CudaQueue};
use crate::error::{Result, error};
use crate::ops::View;
use crate::plan::{LIBRARY_ALIGNMENT, Product};
use crate::{Error, ErrorKind, Format};

type Raw = *mut c_void;

/// Declares the functions that are used. Each returns a `cublasStatus_t`.
macro_rules! functions {
    ($($field:ident = $symbol:literal ($($argument:ty),+);)+) => {
        pub(super) struct Library {
            $(pub $field: unsafe extern "C" fn($($argument),+) -> i32,)+
            status_name: unsafe extern "C" fn(i32) -> *const c_char,
        }

        impl Library {
            /// # Safety
            /// The file is cuBLASLt, if it exists.
            unsafe fn open(file: &str) -> std::result::Result<Self, libloading::Error> {
                // SAFETY: the types are those of cublasLt.h, and the library is never unloaded.
                unsafe {
                    let library = ManuallyDrop::new(libloading::Library::new(file)?);
                    Ok(Self {
                        $($field: *library.get($symbol)?,)+
                        status_name: *library.get("cublasLtGetStatusName")?,
                    })
                }
            }

            /// Functions that succeed and do nothing.
            #[cfg(test)]
            pub fn inert() -> Self {
                $(extern "C" fn $field($(_: $argument),+) -> i32 { 0 })+
                extern "C" fn status_name(_: i32) -> *const c_char { c"".as_ptr() }
                Self { $($field,)+ status_name }
            }
        }
    };
}

functions! {
    create = "cublasLtCreate" (*mut Raw);
    create_operation = "cublasLtMatmulDescCreate" (*mut Raw, i32, i32);
    set_operation = "cublasLtMatmulDescSetAttribute" (Raw, i32, *const c_void, usize);
    destroy_operation = "cublasLtMatmulDescDestroy" (Raw);
    create_layout = "cublasLtMatrixLayoutCreate" (*mut Raw, i32, u64, u64, i64);
    destroy_layout = "cublasLtMatrixLayoutDestroy" (Raw);
    create_preference = "cublasLtMatmulPreferenceCreate" (*mut Raw);
    set_preference = "cublasLtMatmulPreferenceSetAttribute" (Raw, i32, *const c_void, usize);
    destroy_preference = "cublasLtMatmulPreferenceDestroy" (Raw);
    choose = "cublasLtMatmulAlgoGetHeuristic" (
        Raw, Raw, Raw, Raw, Raw, Raw, Raw, i32, *mut Choice, *mut i32
    );
    get_choice = "cublasLtMatmulAlgoConfigGetAttribute" (*const Choice, i32, *mut c_void, usize, *mut usize);
    multiply = "cublasLtMatmul" (
        Raw, Raw, Raw, Raw, Raw, Raw, Raw, Raw, Raw, Raw, Raw, Raw, *const Choice, Raw, usize, Raw
    );
}

/// A `cublasLtMatmulHeuristicResult_t`, which starts with its algorithm.
pub(super) type Choice = [u64; 12];

const ALLOCATION_FAILED: i32 = 3;
const NOT_SUPPORTED: i32 = 15;
const COMPUTE_F32: i32 = 68;
/// No setting can turn this into TF32.
const COMPUTE_F32_PEDANTIC: i32 = 69;
const OPERATION_POINTER_MODE: i32 = 2;
const OPERATION_TRANSPOSES: [i32; 2] = [3, 4];
const PREFERENCE_WORKSPACE: i32 = 1;
const PREFERENCE_REDUCTIONS: i32 = 3;
const PREFERENCE_ALIGNMENTS: [i32; 4] = [5, 6, 7, 8];
/// Split sums are joined in f32 and in a fixed order.
const REDUCE_IN_COMPUTE_TYPE: u32 = 2;
const NO_REDUCTION: u32 = 0;
const CHOICE_SPLITS: i32 = 2;

fn data_type(format: Format) -> i32 {
    match format {
        Format::F16 => 2,
        Format::Bf16 => 14,
        _ => 0,
    }
}

/// From 12.6.3 until CUDA 13.4 Update 1, cuBLAS can get a sum wrong if its parts are uneven and, rounded down,
/// whole pipeline stages (NVIDIA's bug 6580689).
fn splits_wrongly(terms: usize, splits: usize) -> bool {
    const SHORTEST_STAGE: usize = 8;
    splits > 1 && !terms.is_multiple_of(splits) && (terms / splits).is_multiple_of(SHORTEST_STAGE)
}

fn load(file: &str) -> Result<Library> {
    // SAFETY: the name is that of a release of cuBLASLt.
    unsafe { Library::open(file) }.map_err(|error| {
        let cause = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
        error!(
            Unsupported,
            "device: cross entropy on a GPU needs cuBLAS, but {file} did not load ({cause}); install \
             cuBLAS, or add its folder to LD_LIBRARY_PATH"
        )
    })
}

fn library() -> Result<&'static Library> {
    static LIBRARY: LazyLock<Result<Library>> = LazyLock::new(|| {
        #[cfg(test)]
        return Ok(super::made_up::cublas());
        // SAFETY: it only returns a number.
        #[cfg(not(test))]
        load(&format!("libcublasLt.so.{}", unsafe { ffi::turbo_fattn_runtime_version() } / 1000))
    });
    LIBRARY.as_ref().map_err(Clone::clone)
}

/// Fails if cuBLAS cannot be loaded.
pub(crate) fn require_cublas() -> Result<()> {
    library().map(drop)
}

/// One of the library's descriptors, and the function that destroys it.
struct Descriptor(Raw, unsafe extern "C" fn(Raw) -> i32);

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: it is alive, and a queued product does not need it.
        unsafe { self.1(self.0) };
    }
}

impl Library {
    fn check(&self, status: i32, action: &str) -> Result<()> {
        let kind = match status {
            0 => return Ok(()),
            ALLOCATION_FAILED => ErrorKind::OutOfMemory,
            _ => ErrorKind::Cuda,
        };
        // SAFETY: it returns a static string for every status.
        let name = unsafe { CStr::from_ptr((self.status_name)(status)) }.to_string_lossy();
        Err(Error::new(kind, format!("{action}: {name} (cuBLAS status {status})")))
    }

    fn describe(
        &self,
        create: impl FnOnce(*mut Raw) -> i32,
        destroy: unsafe extern "C" fn(Raw) -> i32,
    ) -> Result<Descriptor> {
        let mut raw = null_mut();
        self.check(create(&mut raw), "describing a matrix product").map(|()| Descriptor(raw, destroy))
    }

    /// # Safety
    /// `set` is the descriptor's own function, and `T` the attribute's type.
    unsafe fn set<T>(
        &self,
        set: unsafe extern "C" fn(Raw, i32, *const c_void, usize) -> i32,
        descriptor: &Descriptor,
        attribute: i32,
        value: T,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let status = unsafe { set(descriptor.0, attribute, ptr::from_ref(&value).cast(), size_of::<T>()) };
        self.check(status, "describing a matrix product")
    }

    /// cuBLAS reads a matrix by columns, and so sees it transposed.
    fn layout(&self, matrix: &View) -> Result<Descriptor> {
        let layout = matrix.layout;
        let (format, pitch) = (data_type(layout.format), layout.strides[1] / layout.format.block_bytes());
        // SAFETY: `raw` is valid for writes.
        let create = |raw| unsafe {
            (self.create_layout)(raw, format, layout.dim() as u64, layout.rows() as u64, pitch as i64)
        };
        self.describe(create, self.destroy_layout)
    }

    fn operation(
        &self,
        format: Format,
        transposed: [bool; 2],
        has_device_factors: bool,
    ) -> Result<Descriptor> {
        let compute = if format == Format::F32 { COMPUTE_F32_PEDANTIC } else { COMPUTE_F32 };
        // SAFETY: `raw` is valid for writes, and these attributes are 32-bit integers.
        unsafe {
            let create = |raw| (self.create_operation)(raw, compute, data_type(Format::F32));
            let operation = self.describe(create, self.destroy_operation)?;
            self.set(self.set_operation, &operation, OPERATION_POINTER_MODE, i32::from(has_device_factors))?;
            for (attribute, transposes) in OPERATION_TRANSPOSES.into_iter().zip(transposed) {
                self.set(self.set_operation, &operation, attribute, i32::from(transposes))?;
            }
            Ok(operation)
        }
    }

    fn preference(
        &self,
        matrices: [&View; 4],
        workspace_bytes: usize,
        reductions: u32,
    ) -> Result<Descriptor> {
        // SAFETY: `raw` is valid for writes. The size is a 64-bit attribute, and the others have 32 bits.
        unsafe {
            let preference = self.describe(|raw| (self.create_preference)(raw), self.destroy_preference)?;
            self.set(self.set_preference, &preference, PREFERENCE_WORKSPACE, workspace_bytes as u64)?;
            self.set(self.set_preference, &preference, PREFERENCE_REDUCTIONS, reductions)?;
            for (attribute, matrix) in PREFERENCE_ALIGNMENTS.into_iter().zip(matrices) {
                // No kernel needs more than 16, and so the choice and the bits do not depend on more.
                let alignment =
                    (matrix.address() | matrix.layout.strides[1] | 16).isolate_lowest_one() as u32;
                self.set(self.set_preference, &preference, attribute, alignment)?;
            }
            Ok(preference)
        }
    }

    fn splits(&self, choice: &Choice) -> Result<usize> {
        let (mut splits, mut written) = (0_i32, 0);
        // SAFETY: the attribute is a 32-bit integer.
        let status = unsafe {
            (self.get_choice)(choice, CHOICE_SPLITS, (&raw mut splits).cast(), size_of::<i32>(), &mut written)
        };
        self.check(status, "choosing a matrix product").map(|()| splits.max(1) as usize)
    }
}

/// cuBLASLt on one queue's GPU and stream.
pub(super) struct Products<'a> {
    library: &'static Library,
    handle: Raw,
    queue: &'a CudaQueue,
    workspace: [usize; 2],
}

impl<'a> Products<'a> {
    /// The queue's GPU must be current. `workspace` is an address and a size.
    pub fn new(queue: &'a CudaQueue, workspace: [usize; 2]) -> Result<Self> {
        // A handle belongs to the GPU that was current when it was made. Threads may share it.
        static HANDLES: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());
        debug_assert!(workspace[0].is_multiple_of(LIBRARY_ALIGNMENT));
        let library = library()?;
        let handle = match HANDLES.lock().unwrap_or_else(PoisonError::into_inner).entry(queue.ordinal) {
            Entry::Occupied(entry) => *entry.get(),
            Entry::Vacant(entry) => {
                let mut handle = null_mut();
                // SAFETY: `handle` is valid for writes.
                library.check(unsafe { (library.create)(&mut handle) }, "starting cuBLAS")?;
                *entry.insert(handle.expose_provenance())
            }
        };
        Ok(Self { library, handle: pointer(handle), queue, workspace })
    }

    /// `totals` is the address of the call's `LossTotals`.
    ///
    /// # Safety
    /// The queue's GPU is current, and the matrices, the totals and the workspace are its memory.
    pub unsafe fn multiply(&self, product: &Product, totals: usize) -> Result<()> {
        let (library, Product { a, b, out, accumulates, has_common_scale, .. }) = (self.library, product);
        let on_host = [1f32, f32::from(*accumulates)];
        let [alpha, beta]: [Raw; 2] = if *has_common_scale {
            let beta = if *accumulates {
                offset_of!(ffi::LossTotals, one)
            } else {
                offset_of!(ffi::LossTotals, zero)
            };
            [offset_of!(ffi::LossTotals, common_scale), beta].map(|offset| pointer(totals + offset))
        } else {
            on_host.each_ref().map(|factor| ptr::from_ref(factor).cast_mut().cast())
        };
        // Seen by columns, the product is out^T = b^T . a^T.
        let [transposes_a, transposes_b] = product.transposed;
        let operation =
            library.operation(a.layout.format, [transposes_b, transposes_a], *has_common_scale)?;
        let [workspace, workspace_bytes] = self.workspace;
        let (first, second, result) = (library.layout(b)?, library.layout(a)?, library.layout(out)?);

        let choose = |reductions| -> Result<Choice> {
            let preference = library.preference([b, a, out, out], workspace_bytes, reductions)?;
            let (mut choice, mut count) = (Choice::default(), 0);
            // SAFETY: the descriptors are alive.
            #[rustfmt::skip]
            let status = unsafe { (library.choose)(
                self.handle, operation.0, first.0, second.0, result.0, result.0, preference.0, 1, &mut choice,
                &mut count,
            ) };
            let status = if status == 0 && count == 0 { NOT_SUPPORTED } else { status };
            library.check(status, "choosing a matrix product").map(|()| choice)
        };
        let mut choice = choose(REDUCE_IN_COMPUTE_TYPE)?;
        let terms = if transposes_a { a.layout.rows() } else { a.layout.dim() };
        if splits_wrongly(terms, library.splits(&choice)?) {
            choice = choose(NO_REDUCTION)?;
        }
        // SAFETY: the descriptors are alive, and the caller vouches for the memory.
        unsafe {
            let [a, b, out] = [a, b, out].map(|matrix| pointer(matrix.address()));
            #[rustfmt::skip]
            let status = (library.multiply)(
                self.handle, operation.0, alpha, b, first.0, a, second.0, beta, out, result.0, out, result.0,
                &choice, pointer(workspace), workspace_bytes, self.queue.raw(),
            );
            library.check(status, "launching a matrix product")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_uneven_splits_of_whole_stages_are_avoided() {
        assert!([2, 4, 5, 10].iter().all(|&splits| splits_wrongly(32_001, splits)));
        assert!(
            ![(32_001, 1), (32_001, 3), (32_000, 4), (32_005, 4)].iter().any(|&(k, n)| splits_wrongly(k, n))
        );
    }

    #[test]
    fn a_missing_library_is_named_with_the_cause_and_the_fix() {
        let error = load("libcublasLt.so.0").err().expect("there is no such release");
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        for words in ["needs cuBLAS", "libcublasLt.so.0", "No such file", "LD_LIBRARY_PATH"] {
            assert!(error.to_string().contains(words), "{error}");
        }
    }
}
