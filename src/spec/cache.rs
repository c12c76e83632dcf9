//! Which tokens a `KvCache` keeps unquantised. Saved caches depend on these numbers.

/// Tokens at the start that are never compressed.
pub const FIRST_TOKENS: usize = 4;
/// Later tokens are compressed in runs of this many, which share a mean key.
pub const RUN_TOKENS: usize = 128;
/// A run waits until this many tokens follow it: a window of 128, and 32 that may be rolled back.
pub const RECENT_TOKENS: usize = 160;
/// Rows of the ring that holds the tokens after the compressed ones.
pub const RING_TOKENS: usize = RECENT_TOKENS + RUN_TOKENS;
