//! Small inputs of the kinds that have broken other attention libraries.

use fastrand::Rng;
use turbo_fattn::{Append, Buffer, ErrorKind, Format, MemoryMut};

use crate::harness::{
    Case, HostTensor, Mask, Outcome, PATHS, POISON, Placement, Problem, Suite, Target, UNFORCED, judge, noise,
};

pub fn register(suite: &mut Suite) {
    tests!(
        suite,
        PATHS,
        [non_finite_row_stays_local, fully_masked_rows, fully_masked_split, unused_bytes_do_not_matter]
    );
    tests!(
        suite,
        PATHS,
        [sink_takes_half, guards_round_the_output, view_ends_with_its_allocation, unequal_blocks]
    );
    tests!(suite, PATHS, [workspace_one_byte_short]);
    tests!(suite, UNFORCED, [workspace_grows_evenly]);
}

/// The bad row is the second last key of KV head 0, so two of four causal queries see it.
fn non_finite_row_stays_local(target: &Target) -> Outcome {
    for pair in target.sample_pairs() {
        for (splits, mask) in [(1, Mask::None), (2, Mask::Biases)] {
            let case = Case {
                queries: 4,
                keys: 45,
                causal: mask == Mask::None,
                mask,
                splits: Some(splits),
                ..Case::new(pair)
            };
            let mut problem = target.problem(&case);
            if mask != Mask::None {
                problem.show_only(|[_, query, _], key| key <= 41 + query);
            }
            for (side, bad) in
                [("k", f32::NAN), ("k", f32::INFINITY), ("v", f32::NAN), ("v", f32::NEG_INFINITY)]
            {
                target.note(
                    format_args!("{case}, {bad} in {side}"),
                    append_bad_row(target, &problem, side, bad),
                );
            }
        }
    }
    Ok(())
}

fn append_bad_row(target: &Target, problem: &Problem, side: &str, bad: f32) -> Outcome {
    let mut staged = problem.stage(&target.stream)?;
    let cache = if side == "k" { &mut staged.k } else { &mut staged.v };
    // An infinite score of the right sign only hides its key.
    let must_show = !(side == "k" && bad.is_infinite() && cache.layout.format.is_plain());
    let mut values = [1.0; 128];
    values[70] = bad;
    let row = HostTensor::packed(Format::F32, [1, 1, 1, 128], bytemuck::cast_slice(&values))
        .upload(&target.stream)?;
    cache.layout.shape[2] = 1;
    Append::at(43, row.tensor(), cache.tensor_mut()).run(&target.stream)?;
    cache.layout.shape[2] = problem.case.kv_heads;

    let run = target.run_call(problem, staged.attention(), POISON)?;
    let (mut actual, expected) = (run.out.values(), problem.expected());
    for ((index, actual), expected) in run.out.indices().zip(actual.chunks_mut(128)).zip(expected.chunks(128))
    {
        if index[1] >= 2 && index[2] < problem.case.group {
            if must_show && actual.iter().all(|value| value.is_finite()) {
                return Err(format!("[{}] row {index:?} sees the key, but is finite", run.plan).into());
            }
            actual.copy_from_slice(expected);
        }
    }
    Ok(judge(&problem.case, target.path, &actual, &expected)
        .map_err(|miss| format!("[{}] {miss}", run.plan))?)
}

/// Rows that the reference makes zero must be exactly zero.
fn fully_masked_rows(target: &Target) -> Outcome {
    for pair in target.main_pairs() {
        for (sinks, splits) in [(false, 1), (false, 3), (true, 1), (true, 3)] {
            let case = Case {
                queries: 32,
                group: 2,
                mask: Mask::Biases,
                sinks,
                splits: Some(splits),
                ..Case::new(pair)
            };
            let mut problem = target.problem(&case);
            problem.show_only(|[_, query, _], _| query >= 14);
            target.check_problem(&problem);
            problem.show_only(|_, _| false);
            target.check_problem(&problem);
        }
    }
    Ok(())
}

fn fully_masked_split(target: &Target) -> Outcome {
    for pair in target.main_pairs() {
        let mut problem =
            target.problem(&Case { keys: 384, mask: Mask::Biases, splits: Some(3), ..Case::new(pair) });
        for hidden in 0..3 {
            problem.show_only(|_, key| key / 128 != hidden);
            target.check_problem(&problem);
        }
    }
    Ok(())
}

/// 13 keys in a cache of 64, some hidden by a mask or by position. 0x7B makes scales near f16's largest.
fn unused_bytes_do_not_matter(target: &Target) -> Outcome {
    for pair in target.sample_pairs() {
        let base = Case { keys: 13, queries: 2, batch: 2, ..Case::new(pair) };
        let masked = Case { mask: Mask::Biases, ..base.clone() };
        let windowed = Case { causal: true, window: Some(6), first_position: Some(8), ..base };
        for (case, hidden) in [(masked, [0, 5, 6, 12].as_slice()), (windowed, &[0, 1, 2, 10, 11, 12])] {
            for splits in [1, 2] {
                let spare = |format: Format| Placement {
                    gaps: [51 * 2 * format.row_bytes(128), 0, 0],
                    ..Placement::default()
                };
                let case = Case {
                    splits: Some(splits),
                    k_place: spare(case.k),
                    v_place: spare(case.v),
                    ..case.clone()
                };
                let mut problem = target.problem(&case);
                if case.mask != Mask::None {
                    problem.show_only(|_, key| !hidden.contains(&key));
                }
                let run = |fill| {
                    let filled = fill_unused(&problem, hidden, fill);
                    target.run_call(&filled, filled.stage(&target.stream)?.attention(), fill)
                };
                let Some(clean) = target.compare(&case, run(0), &problem.expected()) else { continue };
                for fill in [POISON, 0x7B] {
                    let is_same = run(fill)?.out == clean.out;
                    target.expect(
                        is_same,
                        format_args!("{case} [{}] gives the same bits with {fill:#x}", clean.plan),
                    );
                }
            }
        }
    }
    Ok(())
}

fn fill_unused(problem: &Problem, hidden_keys: &[usize], fill: u8) -> Problem {
    let refill = |cache: &HostTensor| {
        let mut filled = HostTensor { bytes: vec![fill; cache.bytes.len() + 4096], ..*cache };
        for index in cache.indices().filter(|index| !hidden_keys.contains(&index[1])) {
            filled.row_mut(index).copy_from_slice(cache.row(index));
        }
        filled
    };
    Problem { k: refill(&problem.k), v: refill(&problem.v), ..problem.clone() }
}

/// With Q = 0 and a sink of ln(visible keys), the output is half of V. The first split sees no key.
fn sink_takes_half(target: &Target) -> Outcome {
    for pair in target.sample_pairs() {
        for splits in [1, 2, 7] {
            let case =
                Case { keys: 256, q_size: 0.0, mask: Mask::Biases, splits: Some(splits), ..Case::new(pair) };
            let mut problem = target.problem(&case);
            problem.show_only(|_, key| key >= 156);
            problem.sinks = Some(vec![100f32.ln(); case.q_heads()]);
            problem.v.repeat(&noise(&mut Rng::with_seed(1), 128, 1.0));
            let half: Vec<_> = problem.v.rows().decode([0; 3]).iter().map(|value| value / 2.0).collect();
            target.compare(&case, target.run(&problem), &half.repeat(case.q_heads()));
        }
    }
    Ok(())
}

fn guards_round_the_output(target: &Target) -> Outcome {
    for pair in target.sample_pairs() {
        for (splits, out) in [(1, Format::F32), (1, Format::F16), (3, Format::F32)] {
            let out_place = Placement { offset: 1024, ..Placement::default() };
            target.check(
                &Case { group: 7, out, out_place, splits: Some(splits), ..Case::new(pair) }.dims(64, 64),
            );
        }
    }
    Ok(())
}

/// A stray read here changes no value, but a sanitizer reports it.
fn view_ends_with_its_allocation(target: &Target) -> Outcome {
    for pair @ (k, v) in target.pairs() {
        let [k_place, v_place] =
            [k, v].map(|format| Placement { offset: format.row_bytes(128), ..Placement::default() });
        target.check(&Case { kv_heads: 1, keys: 3, k_place, v_place, ..Case::new(pair) });
    }
    Ok(())
}

/// The two blocks of a head have norms 1 and 50, and each half of the output must be right.
fn unequal_blocks(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(1);
    for pair in target.sample_pairs() {
        for norms in [[1.0, 50.0], [50.0, 1.0]] {
            let case = Case { q_size: 0.3, ..Case::new(pair) }.dims(256, 256);
            let mut problem = target.problem(&case);
            let mut row = |_| norms.map(|norm| noise(rng, 128, norm / 128f32.sqrt())).concat();
            problem.k.fill(&mut row);
            problem.v.fill(&mut row);
            let Some(run) = target.check_problem(&problem) else { continue };
            let small_half = |values: Vec<f64>| -> Vec<f64> {
                values.chunks(128).skip(usize::from(norms[0] > 1.0)).step_by(2).flatten().copied().collect()
            };
            let (actual, expected) = (small_half(run.out.values()), small_half(problem.expected()));
            target.note(&case, judge(&case.clone().dims(256, 128), target.path, &actual, &expected));
        }
    }
    Ok(())
}

/// It never shrinks, and never grows faster than the queries do.
fn workspace_grows_evenly(target: &Target) -> Outcome {
    for pair in target.main_pairs() {
        let size = |batch, queries, keys| {
            target
                .plan(&Case { batch, queries, keys, kv_heads: 8, ..Case::new(pair) })
                .map(|plan| plan.workspace_bytes())
        };
        for keys in [1, 100, 4096, 32_768, 221_000] {
            let least = size(1, 1, keys)?;
            for queries in (1..=33).chain([512]) {
                let here = size(1, queries, keys)?;
                let larger =
                    [size(2, queries, keys)?, size(1, queries + 1, keys)?, size(1, queries, 2 * keys)?];
                // A prompt may add a slab.
                let most = if queries <= 33 { queries * least } else { 128 << 20 };
                target.expect(
                    here <= most && larger.iter().all(|&bytes| bytes >= here),
                    format_args!(
                        "{pair:?} q{queries} n{keys}: {here} bytes is at most {most} and {larger:?}"
                    ),
                );
            }
        }
    }
    Ok(())
}

fn workspace_one_byte_short(target: &Target) -> Outcome {
    let problem = target.problem(&Case { splits: Some(3), ..Case::new(target.main_pairs()[0]) });
    let (staged, mut out) = (problem.stage(&target.stream)?, problem.blank_output(&target.stream)?);
    let needed = target.plan(&problem.case)?.workspace_bytes();
    let mut short = Buffer::zeroed(&target.stream, needed - 1)?;
    for workspace in [MemoryMut::from(&mut short), MemoryMut::none()] {
        let result = staged.attention().run(&target.stream, out.tensor_mut(), workspace);
        target.expect_error(result, ErrorKind::Invalid, &["workspace:", &needed.to_string()]);
    }
    target.expect(out.download()?.bytes.iter().all(|&byte| byte == POISON), "the output is untouched");

    let mut exact = Buffer::zeroed(&target.stream, needed)?;
    staged.attention().run(&target.stream, out.tensor_mut(), &mut exact)?;
    target.note(
        &problem.case,
        judge(&problem.case, target.path, &out.download()?.values(), &problem.expected()),
    );
    Ok(())
}
