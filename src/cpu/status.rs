//! Collects the status bits of a call's tasks.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::memory::slice_mut;
use crate::ops::View;

#[derive(Default)]
pub struct Status(AtomicU32);

impl Status {
    pub fn set(&self, bits: u32) {
        if bits != 0 {
            self.0.fetch_or(bits, Relaxed);
        }
    }

    /// Adds the bits to the caller's word.
    ///
    /// # Safety
    /// `word` must be an admitted output.
    pub unsafe fn report(self, word: Option<&View>) {
        if let Some(word) = word {
            // SAFETY: it is an admitted, aligned word.
            unsafe { slice_mut::<u32>(word.address(), 1)[0] |= self.0.into_inner() };
        }
    }
}
