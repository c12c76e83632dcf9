//! Turns errors and panics into a status and a thread-local message.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::{Error, ErrorKind};

/// Status: the call is done or, on a GPU, queued.
pub const TFA_OK: i32 = 0;
/// Status: an argument or setting breaks a rule. Nothing was written.
pub const TFA_INVALID: i32 = 1;
/// Status: the call is well formed, but this build or device cannot serve it. Nothing was written, so a
/// host can fall back to its own code.
pub const TFA_UNSUPPORTED: i32 = 2;
/// Status: there is no such GPU, no driver, or no CUDA support in this build.
pub const TFA_NO_DEVICE: i32 = 3;
/// Status: an allocation failed.
pub const TFA_OUT_OF_MEMORY: i32 = 4;
/// Status: the CUDA runtime reported a failure.
pub const TFA_CUDA_ERROR: i32 = 5;
/// Status: a bug in the library.
pub const TFA_INTERNAL_ERROR: i32 = 6;
/// Status: a file could not be read or written.
pub const TFA_IO_ERROR: i32 = 7;

#[derive(Debug)]
pub(super) struct Failure {
    pub status: i32,
    pub message: String,
}

pub(super) type Outcome<T> = Result<T, Failure>;

/// A [`Failure`] with the status `TFA_INVALID` and a formatted message.
macro_rules! invalid {
    ($($message:tt)+) => {
        super::failure::Failure { status: super::failure::TFA_INVALID, message: format!($($message)+) }
    };
}

pub(super) use invalid;

pub(super) fn null_pointer(name: &str) -> Failure {
    invalid!("{name}: the pointer is null")
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Invalid => TFA_INVALID,
            ErrorKind::Unsupported => TFA_UNSUPPORTED,
            ErrorKind::NoDevice => TFA_NO_DEVICE,
            ErrorKind::OutOfMemory => TFA_OUT_OF_MEMORY,
            ErrorKind::Cuda => TFA_CUDA_ERROR,
            ErrorKind::Io => TFA_IO_ERROR,
        };
        Self { status, message: error.to_string() }
    }
}

impl Failure {
    fn from_panic(payload: &(dyn Any + Send)) -> Self {
        let formatted = payload.downcast_ref::<String>().map(String::as_str);
        let text = formatted.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        Self { status: TFA_INTERNAL_ERROR, message: format!("internal error: {text}") }
    }
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Runs the body of an entry point that returns a value. A failure leaves its message and gives its status.
pub(super) fn attempt<T>(body: impl FnOnce() -> Outcome<T>) -> Result<T, i32> {
    let outcome =
        catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| Err(Failure::from_panic(&*panic)));
    outcome.map_err(|Failure { status, message }| {
        // The slot is gone while the thread's destructors run. The status still tells of the failure.
        let _ = LAST_ERROR.try_with(|slot| slot.replace(CString::new(message).unwrap_or_default()));
        status
    })
}

/// Runs the body of an entry point that returns a status.
pub(super) fn status_of(body: impl FnOnce() -> Outcome<()>) -> i32 {
    attempt(body).err().unwrap_or(TFA_OK)
}

/// Why this thread's last failed call failed, or "". It names the argument and the rule. The text is valid
/// until another call fails on this thread.
#[unsafe(no_mangle)]
pub extern "C" fn tfa_last_error() -> *const c_char {
    LAST_ERROR.try_with(|slot| slot.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    fn last_error() -> String {
        // SAFETY: the text is copied before another call can fail.
        unsafe { CStr::from_ptr(tfa_last_error()) }.to_string_lossy().into_owned()
    }

    #[test]
    fn a_panic_becomes_a_status_and_a_message_on_its_own_thread_only() {
        assert_eq!(status_of(|| panic!("tile {} is missing", std::hint::black_box(3))), TFA_INTERNAL_ERROR);
        assert_eq!(last_error(), "internal error: tile 3 is missing");
        assert_eq!(std::thread::spawn(last_error).join().unwrap(), "");
    }
}
