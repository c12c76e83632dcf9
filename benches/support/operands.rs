//! The tensors of an attention call on the device, with enough copies of the cache to stay out of the L2.

use turbo_fattn::{Layout, Result, Stream};

use super::pool::{Noise, Pool};
use super::timer::{Effort, Rotation, Timer};

/// Different values for each of Q, K and V.
pub struct Sources {
    pub q: Noise,
    pub k: Noise,
    pub v: Noise,
}

impl Sources {
    pub fn new(stream: &Stream) -> Result<Self> {
        Ok(Self { q: Noise::new(stream, 1)?, k: Noise::new(stream, 2)?, v: Noise::new(stream, 3)? })
    }
}

pub struct Operands {
    pub q: Pool,
    pub k: Pool,
    pub v: Pool,
    pub out: Pool,
    pub rotation: Rotation,
    /// Of K and of V.
    read_bytes: [usize; 2],
}

impl Operands {
    /// `keys_read` is how many of the cache's tokens the call must read, over all its sequences.
    pub fn new(stream: &Stream, sources: &Sources, layouts: [Layout; 4], keys_read: usize) -> Result<Self> {
        let [q, k, v, out] = layouts;
        let read_bytes = [k, v].map(|cache| keys_read * cache.heads() * cache.row_bytes());
        let rotation = Rotation::new(read_bytes.iter().sum(), k.bytes() + v.bytes());
        Ok(Self {
            q: Pool::random(stream, q, 1, &sources.q)?,
            k: Pool::random(stream, k, rotation.copies, &sources.k)?,
            v: Pool::random(stream, v, rotation.copies, &sources.v)?,
            out: Pool::zeroed(stream, out, 1)?,
            rotation,
            read_bytes,
        })
    }

    /// The time to read as many adjacent bytes as the call must.
    pub fn read_us(&self, timer: &Timer) -> Result<f64> {
        let [k_bytes, v_bytes] = self.read_bytes;
        let read = |copy| timer.stream.read_through(self.k.tail(copy, k_bytes), self.v.tail(copy, v_bytes));
        // SAFETY: `read` runs one operator, over buffers that outlive the timing.
        unsafe { timer.microseconds(self.rotation, Effort::FULL, read) }
    }
}
