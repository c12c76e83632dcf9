//! Each option of attention, alone and with those that it interacts with.

use crate::harness::{Case, Mask, Outcome, PATHS, Suite, Target};

pub fn register(suite: &mut Suite) {
    tests!(
        suite,
        PATHS,
        [masks, long_hidden_runs, one_visible_key, finite_mask_extremes, causal_positions, windows]
    );
    tests!(
        suite,
        PATHS,
        [distant_alibi, largest_softcap, scales, softcap, sinks, alibi, rotation_flags, everything_at_once]
    );
}

/// Three queries on the main pairs, whole and split.
fn bases(target: &Target) -> impl Iterator<Item = Case> {
    let split = |pair| [1, 3].map(|splits| Case { queries: 3, splits: Some(splits), ..Case::new(pair) });
    target.main_pairs().into_iter().flat_map(split)
}

fn masks(target: &Target) -> Outcome {
    for base in bases(target) {
        for (mask_per_head, mask_per_stream) in [(false, false), (true, false), (false, true), (true, true)] {
            for (mask, mask_spare) in [(Mask::Biases, 0), (Mask::Holes, 19)] {
                target.check(&Case {
                    batch: 2,
                    mask,
                    mask_spare,
                    mask_per_head,
                    mask_per_stream,
                    ..base.clone()
                });
            }
        }
    }
    Ok(())
}

fn long_hidden_runs(target: &Target) -> Outcome {
    for base in bases(target) {
        let case =
            Case { batch: 2, keys: 1300, kv_heads: 1, mask: Mask::Runs, mask_per_stream: true, ..base };
        target.check(&case);
        target.check(&Case { splits: None, mask_per_head: true, ..case });
    }
    Ok(())
}

/// A tile may be skipped only if it is hidden from every query and head that shares it.
fn one_visible_key(target: &Target) -> Outcome {
    for base in bases(target) {
        let mut problem =
            target.problem(&Case { keys: 700, mask: Mask::Biases, mask_per_head: true, ..base });
        problem.show_only(|[_, query, head], key| key == (699 + 191 * query + 47 * head) % 700);
        target.check_problem(&problem);
    }
    Ok(())
}

/// Hosts that mask with the lowest finite f16 must get the same answer, and a large bias must win.
fn finite_mask_extremes(target: &Target) -> Outcome {
    for base in bases(target) {
        let mut problem = target.problem(&Case { mask: Mask::Biases, ..base });
        let entry = |query, key| match (query, key) {
            (0, 60) => 60_000.0,
            (_, ..50) => -65_504.0,
            _ => 0.0,
        };
        let mask = problem.mask.as_mut().ok_or("no mask")?;
        mask.fill(|[_, query, _]| (0..base.keys).map(|key| entry(query, key)).collect());
        target.check_problem(&problem);
    }
    Ok(())
}

fn causal_positions(target: &Target) -> Outcome {
    for base in bases(target) {
        let base = Case { causal: true, ..base };
        for first_position in [-(1 << 30), -3, -1, 0, 14, 31, 75, 200, 1 << 30] {
            target.check(&Case { first_position: Some(first_position), ..base.clone() });
        }
        target.check(&Case { queries: 9, keys: 5, ..base.clone() });
        target.check(&Case { mask: Mask::Holes, ..base });
    }
    Ok(())
}

fn windows(target: &Target) -> Outcome {
    for base in bases(target) {
        for window in [1, 2, 16, 33, 76, 77, usize::MAX] {
            target.check(&Case { window: Some(window), causal: window != 2, ..base.clone() });
        }
        for first_position in [-2, 30, 84, 1 << 30] {
            target.check(&Case { window: Some(10), first_position: Some(first_position), ..base.clone() });
        }
        target.check(&Case { keys: 900, kv_heads: 1, window: Some(130), causal: true, ..base });
    }
    Ok(())
}

fn scales(target: &Target) -> Outcome {
    for base in bases(target) {
        for scale in [0.0, 0.03, -0.1] {
            target.check(&Case { scale: Some(scale), mask: Mask::Holes, ..base.clone() });
        }
    }
    Ok(())
}

/// A cap far above the scores needs a tanh that is accurate near zero.
fn softcap(target: &Target) -> Outcome {
    for base in bases(target) {
        for (softcap, q_size) in [(0.5, 1.0), (2.0, 4.0), (1.0, 15.0), (50.0, 2.0), (10_000.0, 1.0)] {
            target.check(&Case { softcap, q_size, mask: Mask::Holes, ..base.clone() });
        }
    }
    Ok(())
}

fn sinks(target: &Target) -> Outcome {
    for base in bases(target) {
        target.check(&Case { sinks: true, softcap: 1.0, ..base.clone() });
        let mut problem = target.problem(&Case { sinks: true, batch: 2, ..base });
        target.check_problem(&problem);
        problem.sinks = Some(vec![f32::NEG_INFINITY, -1000.0, -20.0, 0.0, 5.0, 12.0, 20.0, 1000.0]);
        target.check_problem(&problem);
    }
    Ok(())
}

/// Head counts that are not a power of two take both branches of the slope.
/// A shard of a longer context: the biases are huge, and only their differences may count.
fn distant_alibi(target: &Target) -> Outcome {
    for pair in target.sample_pairs() {
        for (position, sinks) in
            [(100_000, false), (1 << 25, false), (-(1 << 25), false), (130, true), (-50, true)]
        {
            let case =
                Case { queries: 2, max_bias: 8.0, first_position: Some(position), sinks, ..Case::new(pair) };
            target.check(&case);
        }
    }
    Ok(())
}

fn largest_softcap(target: &Target) -> Outcome {
    target.check(&Case { softcap: f32::MAX, ..Case::new(target.main_pairs()[0]) });
    Ok(())
}

fn alibi(target: &Target) -> Outcome {
    for base in bases(target) {
        for (kv_heads, group) in [(1, 1), (2, 4), (3, 2), (2, 7)] {
            let case = Case { kv_heads, group, max_bias: 8.0, ..base.clone() };
            target.check(&Case { mask: Mask::Holes, ..case.clone() });
            target.check(&Case { causal: group == 4, first_position: (group == 2).then_some(30), ..case });
        }
    }
    Ok(())
}

fn rotation_flags(target: &Target) -> Outcome {
    for pair in target.sample_pairs() {
        for (query_rotated, output_rotated) in [(true, false), (false, true), (true, true)] {
            for (dim, splits) in [(64, 1), (128, 2), (192, 1), (192, 2)] {
                let case =
                    Case { query_rotated, output_rotated, keys: 35, splits: Some(splits), ..Case::new(pair) };
                target.check(&case.dims(dim, dim));
            }
        }
    }
    Ok(())
}

fn everything_at_once(target: &Target) -> Outcome {
    for pair in target.pairs() {
        target.check(&Case {
            batch: 2,
            queries: 3,
            group: 3,
            keys: 45,
            mask: Mask::Holes,
            mask_per_head: true,
            mask_per_stream: true,
            causal: true,
            window: Some(30),
            first_position: Some(40),
            softcap: 3.0,
            max_bias: 4.0,
            sinks: true,
            splits: Some(2),
            ..Case::new(pair)
        });
    }
    Ok(())
}
