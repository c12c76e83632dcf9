//! Lightning attention. `vec` forces the recurrent kernel, `mma` runs each chunked one, and `auto` leaves the
//! choice to the planner.

mod bad_input;
mod barriers;
mod case;
mod judge;
mod large;
mod problem;
mod properties;
#[path = "../../support/lightning_reference.rs"]
mod recurrence;
mod states;
mod streams;
mod values;

pub use streams::FIRST_CALL;

use turbo_fattn::{MmaKernel, Path};

use crate::harness::{PATHS, Suite};

const PLANNED: &[(&str, Path, Option<MmaKernel>)] = &[PATHS[0], ("auto", Path::Mma, None)];

pub fn register(suite: &mut Suite) {
    for register in [
        large::register,
        properties::register,
        values::register,
        states::register,
        streams::register,
        barriers::register,
        bad_input::register,
    ] {
        register(suite);
    }
}
