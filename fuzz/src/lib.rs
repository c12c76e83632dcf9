//! What the fuzzers share. They make valid calls with a few fields changed, and never lie about memory.

#[allow(non_camel_case_types, clippy::undocumented_unsafe_blocks, reason = "it is generated")]
pub mod c {
    include!(concat!(env!("OUT_DIR"), "/c.rs"));
}

mod cache;
mod caller;
mod choices;

pub use cache::Cache;
pub use caller::{Access, Caller};

// Nothing names the crate, whose C functions would otherwise not be linked.
use turbo_fattn as _;
