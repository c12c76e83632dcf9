//! The fused linear cross entropy.

mod bad_input;
mod barriers;
mod hard_cases;
mod options;
mod problem;
mod reference;
mod run;
mod streams;

pub use streams::{FIRST_CALL, WITHOUT_CUBLAS};

use turbo_fattn::{CrossEntropy, Device, Format, Layout, LossOutputs, MemoryMut, Tensor};

use crate::harness::Suite;

pub fn register(suite: &mut Suite) {
    for register in
        [hard_cases::register, options::register, streams::register, barriers::register, bad_input::register]
    {
        register(suite);
    }
}

/// Why a GPU cannot serve the smallest call, if it cannot.
pub fn refusal(device: Device) -> Option<turbo_fattn::Error> {
    let one = Tensor::placeholder(Layout::packed(Format::F32, [1; 4]));
    CrossEntropy::new(one, one, MemoryMut::none()).plan(device, &LossOutputs::new(MemoryMut::none())).err()
}

/// The formats that the device multiplies.
fn formats(target: &crate::harness::Target) -> Vec<Format> {
    let has_bf16 = !target.is_built_for_sm_75();
    [Format::Bf16, Format::F16, Format::F32]
        .into_iter()
        .filter(|&format| has_bf16 || format != Format::Bf16)
        .collect()
}
