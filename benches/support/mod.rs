//! What the benchmarks share: random data on the device, and the timing method.
#![allow(dead_code, reason = "each benchmark uses a part of this module")]

pub mod pool;
pub mod timer;
