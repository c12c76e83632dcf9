//! Holds a call's results to the f64 recurrence, each head of each sequence by itself.

use turbo_fattn::status::{RATE_OUT_OF_RANGE, ROW_OUT_OF_RANGE};
use turbo_fattn::{Format, Path};

use super::case::{Case, States};
use super::problem::{Problem, Results};
use super::recurrence::{ERROR_LIMIT, step};
use crate::harness::{HostTensor, Target};
use crate::reference::relative_error;

/// How many times further off than the limit one token may be, beside a typical one of its sequence.
const TOKEN_ALLOWANCE: f64 = 4.0;

/// Of the output and the state. Only bf16 needs all that is allowed.
fn limits(format: Format, path: Path) -> [f64; 2] {
    let rounded = if format == Format::Bf16 { ERROR_LIMIT } else { ERROR_LIMIT / 4.0 };
    [rounded, if path == Path::Mma { rounded } else { 2e-5 }]
}

fn within(what: &str, error: f64, limit: f64) -> Result<(), String> {
    if error <= limit { Ok(()) } else { Err(format!("{what} has error {error:.2e} (limit {limit:.0e})")) }
}

fn judge_output(actual: &[f64], expected: &[f64], dim: usize, limit: f64) -> Result<(), String> {
    within("the output", relative_error(actual, expected), limit)?;
    let energy = |values: &[f64]| values.iter().map(|value| value * value).sum::<f64>();
    let typical = energy(expected) / (expected.len() / dim) as f64;
    actual.chunks(dim).zip(expected.chunks(dim)).enumerate().try_for_each(|(token, (actual, expected))| {
        let share = (energy(expected) / typical).sqrt().min(1.0);
        within(&format!("token {token}"), relative_error(actual, expected) * share, TOKEN_ALLOWANCE * limit)
    })
}

/// Decodes rows that the call had to write, and puts them in `accounted`.
fn claim(
    written: &HostTensor,
    accounted: &mut HostTensor,
    rows: impl Iterator<Item = [usize; 3]>,
) -> Vec<f64> {
    rows.flat_map(|index| {
        accounted.row_mut(index).copy_from_slice(written.row(index));
        written.rows().decode(index)
    })
    .collect()
}

impl Problem {
    /// Says how `results` are wrong, which includes any byte that changed and should not have.
    pub fn judge(&self, results: &Results, path: Path) -> Result<(), String> {
        let mut accounted = self.before();
        for (sequence, head) in self.case.heads() {
            self.judge_head(results, &mut accounted, sequence, head, path)
                .map_err(|miss| format!("sequence {sequence}, head {head}: {miss}"))?;
        }
        match accounted {
            Results { status, .. } if status != results.status => {
                Err(format!("status {}, not {status}", results.status))
            }
            Results { out, .. } if out != results.out => {
                Err("bytes outside the sequences' output changed".into())
            }
            Results { pool, .. } if pool != results.pool => {
                Err("bytes outside the named states changed".into())
            }
            _ => Ok(()),
        }
    }

    fn judge_head(
        &self,
        results: &Results,
        accounted: &mut Results,
        sequence: usize,
        head: usize,
        path: Path,
    ) -> Result<(), String> {
        let case = &self.case;
        let ([key_dim, value_dim], rate) = (case.dims, case.rates[head]);
        let out = claim(&results.out, &mut accounted.out, case.rows(sequence, head));
        let has_work = case.lengths[sequence] > 0 || case.states == States::Apart;
        let Some(slot) = usize::try_from(case.slot(sequence)).ok().filter(|_| has_work) else {
            return if out.iter().all(|&value| value == 0.0) { Ok(()) } else { Err("not zeros".into()) };
        };
        let faults = if slot < case.pool_shape()[0] { 0 } else { ROW_OUT_OF_RANGE }
            | if rate >= 0.0 { 0 } else { RATE_OUT_OF_RANGE };
        if faults != 0 {
            accounted.status |= faults;
            return if out.iter().all(|value| value.is_nan()) { Ok(()) } else { Err("not NaN".into()) };
        }

        let state_rows = || (0..value_dim).map(|row| [slot, head, row]);
        let mut state = vec![0.0; value_dim * key_dim];
        if case.states.are_read() {
            state = state_rows().flat_map(|row| self.initial.rows().decode(row)).collect();
        }
        let scale = case.scale.map_or(1.0 / (key_dim as f64).sqrt(), f64::from);
        let output = |row| {
            let [q, k, v] = self.inputs.each_ref().map(|input| input.rows().decode(row));
            step(&mut state, rate, scale, [&q, &k, &v])
        };
        let expected: Vec<_> = case.rows(sequence, head).flat_map(output).collect();
        let [output_limit, state_limit] = limits(case.format, path);
        judge_output(&out, &expected, value_dim, output_limit)?;
        if !case.states.are_written() {
            return Ok(());
        }
        within(
            "the state",
            relative_error(&claim(&results.pool, &mut accounted.pool, state_rows()), &state),
            state_limit,
        )
    }

    /// Runs it as its case says, and notes the verdict.
    pub fn check(&self, target: &Target) -> Option<Results> {
        let verdict =
            self.run(&target.stream).map_err(|error| error.to_string()).and_then(|(results, plan)| {
                if self.case.settings.path.is_some_and(|path| path != plan.path()) {
                    return Err(format!("[{plan}] is not the forced path"));
                }
                self.judge(&results, plan.path()).map_err(|miss| format!("[{plan}] {miss}"))?;
                Ok(results)
            });
        target.note(format_args!("{:.400}", format!("{:?}", self.case)), verdict)
    }
}

/// Checks a case on each kernel of the target's path.
pub fn check(target: &Target, case: &Case) {
    for case in case.on_each_kernel(target) {
        Problem::new(&case).check(target);
    }
}
