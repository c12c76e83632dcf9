//! Structs that start with `struct_size`, so that a caller may have an older or a newer header.

use std::{mem, ptr, slice};

use super::failure::{Failure, Outcome, TFA_UNSUPPORTED, invalid, null_pointer};

/// Far above any real struct, so that an uninitialised `struct_size` is refused and not followed.
const MOST_BYTES: usize = 4096;

/// # Safety
/// The type is `repr(C)`, starts with a `usize`, has no padding, and every bit pattern is a valid value.
pub(super) unsafe trait SizedStruct: Copy {}

/// Copies the caller's struct. Fields that it lacks are zero; those that this version lacks must be.
///
/// # Safety
/// Unless it is null, `pointer` is readable for as many bytes as its `struct_size` says.
pub(super) unsafe fn read<T: SizedStruct>(name: &str, pointer: *const T) -> Outcome<T> {
    // SAFETY: the caller vouches for the pointer, and `SizedStruct` for any bytes making a value.
    unsafe {
        let bytes = slice::from_raw_parts(pointer.cast::<u8>(), stated_size(name, pointer)?);
        let (known, unknown) = bytes.split_at(bytes.len().min(size_of::<T>()));
        if unknown.iter().any(|&byte| byte != 0) {
            let message = format!(
                "{name}: it sets a field past the {} bytes that version {} knows",
                known.len(),
                env!("CARGO_PKG_VERSION")
            );
            return Err(Failure { status: TFA_UNSUPPORTED, message });
        }
        let mut value: T = mem::zeroed();
        ptr::copy_nonoverlapping(known.as_ptr(), (&raw mut value).cast(), known.len());
        Ok(value)
    }
}

/// The same for a struct that the caller may leave out.
///
/// # Safety
/// As for [`read`].
pub(super) unsafe fn read_optional<T: SizedStruct>(name: &str, pointer: *const T) -> Outcome<Option<T>> {
    // SAFETY: the caller's promise.
    (!pointer.is_null()).then(|| unsafe { read(name, pointer) }).transpose()
}

/// A field that only fills a gap must be zero, so that a later version can give it a meaning.
pub(super) fn check_reserved(reserved: u32) -> Outcome<()> {
    if reserved == 0 { Ok(()) } else { Err(invalid!("reserved: it must be zero, not {reserved}")) }
}

/// The same holds for the bits of `flags` that are not `known`.
pub(super) fn check_flags(flags: u32, known: u32) -> Outcome<()> {
    let unknown = flags & !known;
    if unknown == 0 { Ok(()) } else { Err(invalid!("flags: the bits {unknown:#x} are unknown")) }
}

/// Fills the caller's struct but for its `struct_size`. Fields that this version lacks become zero.
///
/// # Safety
/// Unless it is null, `pointer` is writable for as many bytes as its `struct_size` says.
pub(super) unsafe fn write<T: SizedStruct>(name: &str, pointer: *mut T, value: T) -> Outcome<()> {
    // SAFETY: the caller vouches for the pointer, and no more is copied than both structs have.
    unsafe {
        let size = stated_size(name, pointer)?;
        pointer.cast::<u8>().write_bytes(0, size);
        ptr::copy_nonoverlapping((&raw const value).cast(), pointer.cast::<u8>(), size.min(size_of::<T>()));
        pointer.cast::<usize>().write_unaligned(size);
    }
    Ok(())
}

unsafe fn stated_size<T: SizedStruct>(name: &str, pointer: *const T) -> Outcome<usize> {
    if pointer.is_null() {
        return Err(null_pointer(name));
    }
    // SAFETY: every version of the struct starts with its size.
    let size = unsafe { pointer.cast::<usize>().read_unaligned() };
    // Whole words, so that no pointer is cut in two.
    if size == 0 || size > MOST_BYTES || !size.is_multiple_of(size_of::<usize>()) {
        return Err(invalid!(
            "{name}: struct_size is {size}, but must be the size of the struct ({} in this version)",
            size_of::<T>()
        ));
    }
    Ok(size)
}
