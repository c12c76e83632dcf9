//! The word in which operators set status bits.

use turbo_fattn::{Buffer, Stream};

use super::Outcome;

/// A bit that no operator sets, and so none may clear.
const CALLERS_BIT: u32 = 1 << 20;

pub struct StatusWord(pub Buffer);

impl StatusWord {
    pub fn new(stream: &Stream) -> Outcome<Self> {
        Ok(Self(Buffer::from_slice(stream, &[CALLERS_BIT])?))
    }

    /// The bits that have changed.
    pub fn bits(&self) -> Outcome<u32> {
        Ok(self.0.to_vec::<u32>()?[0] ^ CALLERS_BIT)
    }
}
