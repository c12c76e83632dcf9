//! Softmaxes from flat to one-hot, and values at both ends of f16's range.

use fastrand::Rng;
use turbo_fattn::{Format, MmaKernel, f16};

use crate::harness::{Case, HostTensor, Outcome, PATHS, Suite, Target};

pub fn register(suite: &mut Suite) {
    tests!(
        suite,
        PATHS,
        [huge_keys, flat_and_peaked, one_hot, drifting_scores, tiny_and_huge_queries, value_norms]
    );
}

fn flat_and_peaked(target: &Target) -> Outcome {
    for pair in target.sample_pairs() {
        for q_size in [0.0, 0.05, 4.0] {
            target.check(&Case { q_size, keys: 300, queries: 4, ..Case::new(pair) });
        }
    }
    Ok(())
}

fn scaled(values: &[f64], factor: f64) -> Vec<f32> {
    values.iter().map(|value| (value * factor) as f32).collect()
}

/// Each query points along one key, whose score is hundreds or thousands above the rest.
fn one_hot(target: &Target) -> Outcome {
    for pair in target.sample_pairs() {
        for (factor, splits) in [(30.0, 1), (1000.0, 3)] {
            let mut problem = target.problem(&Case { keys: 150, splits: Some(splits), ..Case::new(pair) });
            let k = problem.k.rows();
            problem.q.fill(|[_, _, head]| scaled(&k.decode([0, head * 149 / 7, head / 4]), factor));
            target.check_problem(&problem);
        }
    }
    Ok(())
}

/// Scores that climb by hundreds move the running maximum at every tile; falling ones underflow.
fn drifting_scores(target: &Target) -> Outcome {
    for pair in target.main_pairs() {
        for (first_position, splits) in [(0, 1), (0, 4), (599, 1), (599, 4)] {
            let first_position = Some(first_position);
            target.check(&Case {
                keys: 600,
                max_bias: 2.0,
                first_position,
                splits: Some(splits),
                ..Case::new(pair)
            });
        }
    }
    Ok(())
}

/// Q lies outside f16's range, while the scale or K keeps the scores ordinary.
fn tiny_and_huge_queries(target: &Target) -> Outcome {
    for pair in target.sample_pairs() {
        let base = Case { queries: 2, keys: 40, ..Case::new(pair) };
        target.check(&Case { q_size: 1e-30, ..base.clone() });
        for q_size in [1e-12, 1e-6, 1e6, 1e12] {
            target.check(&Case { q_size, scale: Some(0.09 / q_size), ..base.clone() });
        }
        for (q_size, k_size, scale) in
            [(1e-3, 1e3, 0.09), (1e3, 1e-3, 0.09), (1e-6, 1e3, 90.0), (1e3, 1e3, 9e-8)]
        {
            target.check(&Case { q_size, k_size, scale: Some(scale), ..base.clone() });
        }
    }
    Ok(())
}

/// Sets the stored scale of every block, or the bound of every plain value, to that of its token.
fn set_norms(cache: &mut HostTensor, norm: impl Fn(usize) -> f32) {
    let (format, dim, mut rng) = (cache.layout.format, cache.layout.dim(), Rng::with_seed(1));
    for index in cache.indices() {
        let norm = norm(index[1]);
        if format.is_plain() {
            cache.set_row(index, &(0..dim).map(|_| norm * (2.0 * rng.f32() - 1.0)).collect::<Vec<_>>());
        } else {
            for block in cache.row_mut(index).chunks_mut(format.block_bytes()) {
                block[..2].copy_from_slice(&f16::from_f32(norm).to_le_bytes());
            }
        }
    }
}

/// The wide kernel takes q8_0 values up to 520,000, and past that limit it must give NaN and not a number.
const LARGEST_WIDE_Q8_0_SCALE: f32 = 4092.0;

/// Q is tiny, so the scores are ordinary. Past the wide kernel's limit the result must not be a number.
fn huge_keys(target: &Target) -> Outcome {
    let pair = (Format::Q8_0, Format::Turbo4);
    let case = Case { q_size: 1e-6, softcap: 30.0, ..Case::new(pair) };
    let mut problem = target.problem(&case);
    problem.k.fill(|[_, key, _]| (0..128).map(|index| if index == key { 2e6 } else { 0.0 }).collect());
    if target.has_pair(pair) && matches!(target.kernel, Some(MmaKernel::Wide | MmaKernel::Slabs)) {
        let values = target.run(&problem)?.out.values();
        target.expect(values.iter().all(|value| value.is_nan()), format_args!("{case}: all is NaN"));
    } else {
        target.check_problem(&problem);
    }
    Ok(())
}

fn value_norms(target: &Target) -> Outcome {
    const KEYS: usize = 100;
    fn rising(key: usize) -> f32 {
        (1e-4 * 6.55e8f32.powf(key as f32 / (KEYS - 1) as f32)).min(65_504.0)
    }
    let profiles: [fn(usize) -> f32; 6] =
        [|_| 1e-4, |_| 0.01, |_| 300.0, |_| 65_504.0, rising, |key| rising(KEYS - 1 - key)];
    for pair in target.sample_pairs() {
        for (seed, profile) in (0..).zip(profiles) {
            // The seed names the profile in a failure.
            let case =
                Case { keys: KEYS, queries: 2, splits: Some(1 + seed as usize % 2), seed, ..Case::new(pair) };
            let mut problem = target.problem(&case);
            let is_wide = matches!(target.kernel, Some(MmaKernel::Wide | MmaKernel::Slabs));
            let largest = if is_wide && pair.1 == Format::Q8_0 { LARGEST_WIDE_Q8_0_SCALE } else { f32::MAX };
            if (0..KEYS).any(|key| profile(key) > 2.0 * largest) {
                set_norms(&mut problem.v, profile);
                let values = target.run(&problem)?.out.values();
                target.expect(values.iter().all(|value| value.is_nan()), format_args!("{case}: all is NaN"));
            }
            set_norms(&mut problem.v, |key| profile(key).min(largest));
            target.check_problem(&problem);
        }
    }
    Ok(())
}
