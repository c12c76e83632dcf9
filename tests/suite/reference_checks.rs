//! The reference's short cuts against the plain definitions, and the judge against outputs known to be wrong.

use fastrand::Rng;
use turbo_fattn::{Format, Path};

use crate::harness::{Case, HOST, Outcome, Suite, Target, judge, noise};
use crate::reference::{self, Options, relative_error, widen};

pub fn register(suite: &mut Suite) {
    tests!(
        suite,
        HOST,
        [rotation_is_a_signed_hadamard_matrix, formats_round_trip, rotated_basis_changes_nothing]
    );
    tests!(suite, HOST, [worked_example, wrong_outputs_are_caught]);
}

fn rotation_is_a_signed_hadamard_matrix(target: &Target) -> Outcome {
    let unit = |j: usize| (0..128).map(|i| f64::from(i == j)).collect::<Vec<_>>();
    let columns: Vec<_> = (0..128).map(|j| reference::rotate(&unit(j))).collect();
    for (j, column) in columns.iter().enumerate() {
        // Row 0 and column 0 of H are all ones, so they give the signs.
        let entry =
            |i: usize| (-1f64).powi((i & j).count_ones() as i32) * columns[0][i] * column[0] / columns[0][0];
        target.expect_close(
            column,
            &(0..128).map(entry).collect::<Vec<_>>(),
            1e-14,
            format_args!("column {j}"),
        );
        target.expect_close(
            &reference::unrotate(column),
            &unit(j),
            1e-14,
            format_args!("inverse of column {j}"),
        );
    }
    Ok(())
}

/// The limits are a little above each format's known loss on bell-shaped values.
fn formats_round_trip(target: &Target) -> Outcome {
    let values = noise(&mut Rng::with_seed(1), 4096, 1.0);
    for (format, limit) in Format::ALL.into_iter().zip([0.0, 3e-4, 2e-3, 6e-3, 0.1, 0.37, 0.2, 0.11]) {
        let decoded = reference::decode(format, &reference::encode(format, &values), values.len());
        target.expect_close(&decoded, &widen(&values), limit, format);
    }
    Ok(())
}

fn rotated_basis_changes_nothing(target: &Target) -> Outcome {
    for pair in target.pairs() {
        let case =
            Case { keys: 9, kv_heads: 1, group: 1, scale: Some(0.125), ..Case::new(pair) }.dims(192, 64);
        let problem = target.problem(&case);
        let (q, k, v) = (problem.q.values(), problem.k.rows(), problem.v.rows());
        let options = Options { scale: 0.125, ..Options::default() };
        let plain = reference::attend(&q, 9, |j| k.decode([0, j, 0]), |j| v.decode([0, j, 0]), 64, &options);
        target.expect_close(&reference::attend_cache(&q, k, v, 0, 0, &options), &plain, 1e-13, &case);
        target.expect_close(&problem.expected(), &plain, 1e-13, &case);
    }
    Ok(())
}

/// Key j has the weight j + 1 and the value 10^j.
fn worked_example(target: &Target) -> Outcome {
    let base = Options { scale: 1.0, position: 1, ..Options::default() };
    for (options, expected) in [
        (base, 321.0 / 6.0),
        (Options { causal: true, ..base }, 21.0 / 3.0),
        (Options { window: Some(1), ..base }, 320.0 / 5.0),
        (Options { sink: Some(4f64.ln()), ..base }, 321.0 / 10.0),
        (Options { slope: Some(2f64.ln()), ..base }, 170.5 / 4.0),
        (Options { mask: Some(&[2f64.ln(), f64::NEG_INFINITY, 0.0]), ..base }, 302.0 / 5.0),
        (Options { causal: true, position: -1, ..base }, 0.0),
    ] {
        let out = reference::attend(
            &[1.0],
            3,
            |j| [(j as f64 + 1.0).ln()],
            |j| [10f64.powi(j as i32)],
            1,
            &options,
        );
        target.expect_close(&out, &[expected], 1e-14, format_args!("{options:?}"));
    }
    Ok(())
}

fn wrong_outputs_are_caught(target: &Target) -> Outcome {
    target.expect(relative_error(&[f64::NAN], &[f64::NAN]) == f64::INFINITY, "NaN never passes");
    let case = Case::new((Format::F16, Format::F16));
    let mut expected = vec![1.0; 8 * 128];
    expected[..128].fill(0.0);
    expected[128..256].fill(0.001);
    target.note("the right output", judge(&case, Path::Mma, &expected, &expected));
    for (place, value) in [(0, 1e-30), (128, 0.002), (500, f64::NAN), (500, 1.08)] {
        let mut actual = expected.clone();
        actual[place] = value;
        target.expect(
            judge(&case, Path::Mma, &actual, &expected).is_err(),
            format_args!("{value} at {place} is caught"),
        );
    }
    Ok(())
}
