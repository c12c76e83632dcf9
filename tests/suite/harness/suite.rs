//! Names the tests, and decides which of them this machine can run.

use std::{env, path::PathBuf, process::ExitCode};

use libtest_mimic::{Arguments, Trial};
use turbo_fattn::{Device, ErrorKind, MmaKernel, Path};

use super::{Outcome, Target};

/// The prefixes that a test is run under, and the path and forced kernel of each.
pub type Places = &'static [(&'static str, Path, Option<MmaKernel>)];

pub const PATHS: Places = &[
    ("cpu", Path::Cpu, None),
    ("vec", Path::Vec, None),
    ("mma", Path::Mma, None),
    ("narrow", Path::Mma, Some(MmaKernel::Narrow)),
    ("wide", Path::Mma, Some(MmaKernel::Wide)),
    ("slabs", Path::Mma, Some(MmaKernel::Slabs)),
];
/// Each path with the planner's own choice of kernel.
pub const UNFORCED: Places = PATHS.split_at(3).0;
pub const GPU_PATHS: Places = PATHS.split_at(1).1;
/// Each GPU kernel by itself.
pub const KERNELS: Places = &[PATHS[1], PATHS[3], PATHS[4], PATHS[5]];
pub const MMA: Places = UNFORCED.split_at(2).1;
pub const DEVICES: Places = &[("cpu", Path::Cpu, None), ("gpu", Path::Vec, None)];
pub const GPU: Places = DEVICES.split_at(1).1;
pub const HOST: Places = &[("host", Path::Cpu, None)];

/// What a test needs besides its device.
#[derive(Clone, Copy)]
pub enum Need {
    Nothing,
    Data,
    SecondGpu,
    /// On a GPU, cuBLAS.
    Cublas,
}

/// Registers functions under the name of their module and their own.
macro_rules! tests {
    ($suite:ident, $places:expr, [$($test:ident),+ $(,)?]) => {
        tests!($suite, $places, $crate::harness::Need::Nothing, [$($test),+])
    };
    ($suite:ident, $places:expr, $need:expr, [$($test:ident),+ $(,)?]) => {
        $($suite.add($places, $need, module_path!(), stringify!($test), $test);)+
    };
}

pub fn data_folder() -> Option<PathBuf> {
    env::var_os("TURBO_FATTN_TEST_DATA").filter(|folder| !folder.is_empty()).map(PathBuf::from)
}

/// A GPU that is there but cannot be used is not absent: its tests must fail.
fn is_absent(ordinal: usize) -> bool {
    Device::Cuda(ordinal).name().is_err_and(|error| error.kind() == ErrorKind::NoDevice)
}

#[derive(Default)]
pub struct Suite {
    trials: Vec<Trial>,
}

impl Suite {
    pub fn add(
        &mut self,
        places: Places,
        need: Need,
        module: &str,
        name: &str,
        test: impl Fn(&Target) -> Outcome + Copy + Send + 'static,
    ) {
        let topic = module.trim_start_matches("suite::");
        let gpu_required =
            env::var("TURBO_FATTN_REQUIRE_GPU").is_ok_and(|text| !["", "0"].contains(&text.trim()));
        let unmet = match need {
            Need::Nothing | Need::Cublas => false,
            Need::Data => data_folder().is_none(),
            Need::SecondGpu => is_absent(1),
        };
        let lacks_cublas = || {
            let refusal = || crate::cross_entropy::refusal(Device::Cuda(0));
            matches!(need, Need::Cublas)
                && refusal().is_some_and(|error| error.to_string().contains("needs cuBLAS"))
        };
        for &(prefix, path, kernel) in places {
            let ignored = unmet || (path != Path::Cpu && !gpu_required && (is_absent(0) || lacks_cublas()));
            let run = move || Ok(Target::new(path)?.forcing(kernel).conclude(test)?);
            self.trials
                .push(Trial::test(format!("{prefix}::{topic}::{name}"), run).with_ignored_flag(ignored));
        }
    }

    pub fn run(self) -> ExitCode {
        libtest_mimic::run(&Arguments::from_args(), self.trials).exit_code()
    }
}
