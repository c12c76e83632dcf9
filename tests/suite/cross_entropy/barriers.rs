//! Few enough launches for racecheck, which reach each kernel and each of its barriers.

use turbo_fattn::Format::F32;

use super::formats;
use super::problem::{Case, Problem};
use super::run::check;
use crate::harness::{GPU, Need, Outcome, Suite, Target};

pub fn register(suite: &mut Suite) {
    tests!(suite, GPU, Need::Cublas, [each_kernel]);
}

/// Rows are longer than a block holds, and their largest logit keeps rising.
fn each_kernel(target: &Target) -> Outcome {
    for format in formats(target).into_iter().take(2) {
        let case = Case {
            smoothing: 0.0,
            softcap: 0.0,
            ..Case::new(format).with_every_option().sized(5, 17_001, 8)
        };
        let mut problem = Problem::new(case);
        problem.set_bias(|class| (class / 6000 * 30) as f32);
        check(target, &problem);
    }
    check(target, &Problem::new(Case::new(F32).with_every_option().sized(5, 130, 8)));
    Ok(())
}
