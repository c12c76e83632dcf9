//! A few small calls that reach each kernel and each of its barriers, for racecheck.

use turbo_fattn::Format::{Bf16, F16};
use turbo_fattn::Path;

use super::case::{Case, DIMS};
use super::judge::check;
use super::problem::Problem;
use crate::harness::{Outcome, Suite, Target, UNFORCED};

pub fn register(suite: &mut Suite) {
    tests!(suite, &UNFORCED[1..], [each_kernel]);
}

/// The first call's segments are long enough to come round the ring.
fn each_kernel(target: &Target) -> Outcome {
    let case = |format, dims, tokens| Case { format, dims, rates: vec![0.01], ..Case::ragged(&[tokens]) };
    let cut = case(Bf16, DIMS[0], 650).split(2).crowded();
    check(target, &cut);
    if target.path == Path::Mma {
        let plan = Problem::new(&cut.on_each_kernel(target)[0]).stage(&target.stream)?.plan.to_string();
        target.expect(
            plan.contains("2 splits") && plan.contains("128 rows"),
            format_args!("[{plan}] is cut and has all of V"),
        );
    }
    for (format, dims) in [(F16, DIMS[0]), (Bf16, DIMS[1]), (F16, DIMS[3])] {
        check(target, &case(format, dims, 70));
    }
    for dims in &DIMS[..2] {
        check(target, &case(Bf16, *dims, 2));
    }
    Ok(())
}
