//! Merging results over disjoint keys gives the result over all of them.

use fastrand::Rng;
use turbo_fattn::Format::{self, Bf16, F16, F32};
use turbo_fattn::{Layout, Path, merge};

use crate::harness::{
    Batch, BatchProblem, Case, DEVICES, HostTensor, Observed, Outcome, PATHS, Placement, Suite, Target, noise,
};
use crate::properties::random_placement;
use crate::reference::{self, error_limit};
use crate::sequences::small_case;

pub fn register(suite: &mut Suite) {
    tests!(suite, DEVICES, [formats_and_sizes, empty_parts, distant_log_sum_exps, nan_log_sum_exp]);
    tests!(suite, PATHS, [shards_equal_the_whole]);
}

struct Parts {
    count: usize,
    /// Of the merged output.
    shape: [usize; 4],
    values: HostTensor,
    log_sum_exps: HostTensor,
}

impl Parts {
    fn random(rng: &mut Rng, format: Format, count: usize, shape: [usize; 4]) -> Self {
        let mut stacked = |format: Format, dim, size| {
            let place = random_placement(rng, format.alignment());
            let mut tensor = HostTensor::new(format, [count * shape[0], shape[1], shape[2], dim], place);
            tensor.fill(|_| noise(rng, dim, size));
            tensor
        };
        Self { count, shape, values: stacked(format, shape[3], 1.0), log_sum_exps: stacked(F32, 1, 2.0) }
    }

    /// Gives a row of a part no keys, and values that must not be used.
    fn empty(&mut self, index: [usize; 3]) {
        self.log_sum_exps.set_row(index, &[f32::NEG_INFINITY]);
        self.values.set_row(index, &vec![f32::NAN; self.shape[3]]);
    }

    fn merge(
        &self,
        target: &Target,
        format: Format,
        places: [Placement; 2],
        reports: bool,
    ) -> Outcome<Observed> {
        let (stream, [batch, tokens, heads, _]) = (&target.stream, self.shape);
        let mut out = HostTensor::guarded(format, self.shape, places[0]).upload(stream)?;
        let mut sums = HostTensor::guarded(F32, [batch, tokens, heads, 1], places[1]).upload(stream)?;
        let (values, log_sum_exps) = (self.values.upload(stream)?, self.log_sum_exps.upload(stream)?);
        merge(
            stream,
            values.tensor(),
            log_sum_exps.tensor(),
            out.tensor_mut(),
            reports.then(|| sums.tensor_mut()),
        )?;
        Ok(Observed { out: out.download()?, log_sum_exp: sums.download()?, status: 0 })
    }

    fn expected(&self, [batch, token, head]: [usize; 3]) -> (Vec<f64>, f64) {
        let indices = (0..self.count).map(|part| [part * self.shape[0] + batch, token, head]);
        let part = |index| (self.values.rows().decode(index), self.log_sum_exps.rows().decode(index)[0]);
        reference::merge(&indices.map(part).collect::<Vec<_>>(), self.shape[3])
    }

    fn check(&self, target: &Target, rng: &mut Rng, format: Format, reports: bool) -> Outcome {
        let places = [format, F32].map(|format| random_placement(rng, format.alignment()));
        let Observed { out, log_sum_exp, .. } = self.merge(target, format, places, reports)?;
        let what = format!("{} parts of {:?} into {:?}", self.count, self.values.layout, out.layout);
        let limit = error_limit(Path::Cpu, F32, F32, format, 0);
        let is_right = |index| {
            let (row, sum) = (out.rows().decode(index), log_sum_exp.rows().decode(index)[0]);
            let (expected_row, expected_sum) = self.expected(index);
            if expected_sum.is_nan() {
                return row.iter().all(|value| value.is_nan()) && sum.is_nan();
            }
            reference::relative_error(&row, &expected_row) <= limit
                && (!reports || reference::log_sum_exps_agree(sum, expected_sum, 1e-5))
        };
        let wrong: Vec<_> = out.indices().filter(|&index| !is_right(index)).collect();
        target.expect(wrong.is_empty(), format_args!("{what}: no rows are wrong, such as {wrong:?}"));
        let is_contained = out.guards_are_intact() && log_sum_exp.guards_are_intact();
        target.expect(is_contained, format_args!("{what}: only rows are written"));
        Ok(())
    }
}

fn formats_and_sizes(target: &Target) -> Outcome {
    let (rng, plain) = (&mut Rng::with_seed(1), [F32, F16, Bf16]);
    for turn in 0..36 {
        let (count, dim) = ([1, 2, 8, 37][turn % 4], [8, 80, 128, 200, 512][turn % 5]);
        let parts = Parts::random(rng, plain[turn % 3], count, [1 + turn / 18, 3, 5, dim]);
        parts.check(target, rng, plain[turn / 3 % 3], turn % 7 != 0)?;
    }
    Ok(())
}

/// The bits of a head's number say which of its parts are empty.
fn empty_parts(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(2);
    for (format, count) in [(F32, 0), (F32, 1), (F32, 2), (F16, 3), (Bf16, 3)] {
        let mut parts = Parts::random(rng, format, count, [1, 2, 8, 192]);
        for index in parts.values.indices().filter(|[part, _, head]| head >> part & 1 == 1) {
            parts.empty(index);
        }
        parts.check(target, rng, format, true)?;
    }
    Ok(())
}

/// Their exponentials are far outside f32's range.
fn distant_log_sum_exps(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(3);
    let sums = [[1000.0, 1001.5], [-1000.0, -1002.0], [-1e7, 3.0], [3e38, -3e38], [-3e38, -3e38]];
    let mut parts = Parts::random(rng, F32, 2, [1, 1, sums.len(), 64]);
    parts.log_sum_exps.fill(|[part, _, head]| vec![sums[head][part]]);
    parts.check(target, rng, F32, true)
}

/// The NaN is in each part in turn, and in the second token the other parts are empty.
fn nan_log_sum_exp(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(4);
    let mut parts = Parts::random(rng, F32, 3, [1, 2, 4, 136]);
    for index @ [part, token, head] in parts.values.indices() {
        if part == head {
            parts.log_sum_exps.set_row(index, &[f32::NAN]);
        } else if token == 1 {
            parts.empty(index);
        }
    }
    parts.check(target, rng, F32, true)
}

/// The first queries see nothing of the last shard, and with a window the last see nothing of the first.
fn shards_equal_the_whole(target: &Target) -> Outcome {
    const ENDS: [usize; 4] = [0, 70, 197, 200];
    for (turn, (max_bias, window)) in [(0.0, None), (8.0, None), (0.0, Some(129))].into_iter().enumerate() {
        let case = Case { batch: 2, queries: 6, keys: 200, sinks: turn > 0, ..small_case(target, turn) };
        let whole = BatchProblem::new(target, &Batch::without_sequences(&Case { max_bias, window, ..case }));
        let (case, mut shards) = (&whole.problem.case, Vec::new());
        for keys @ &[start, end] in ENDS.array_windows() {
            let first_position = Some((case.keys - case.queries) as i64 - start as i64);
            let case = Case { keys: end - start, first_position, ..case.clone() };
            let mut shard = BatchProblem::new(target, &Batch::without_sequences(&case));
            let (part, whole) = (&mut shard.problem, &whole.problem);
            part.sinks = whole.sinks.clone().filter(|_| start == ENDS[1]);
            for (part, whole) in [(&mut part.k, &whole.k), (&mut part.v, &whole.v)] {
                let (offset, layout) = (start * whole.layout.strides[1], whole.layout.with_tokens(case.keys));
                *part = HostTensor { offset, layout, ..whole.clone() };
            }
            shards.extend(target.check_batch_problem(format_args!(" as the shard {keys:?}"), &shard));
        }
        let stack = |tensor: fn(&Observed) -> &HostTensor| {
            let Layout { format, shape: [batch, tokens, heads, dim], .. } = tensor(shards.first()?).layout;
            let bytes = shards.iter().map(tensor).flat_map(|part| &part.bytes[..part.layout.bytes()]);
            let shape = [shards.len() * batch, tokens, heads, dim];
            Some(HostTensor::packed(format, shape, &bytes.copied().collect::<Vec<_>>()))
        };
        let stacked = stack(|shard| &shard.out).zip(stack(|shard| &shard.log_sum_exp));
        let Some((values, log_sum_exps)) = stacked else { continue };
        let parts = Parts { count: shards.len(), shape: case.out_shape(), values, log_sum_exps };
        let merged = parts.merge(target, F32, [Placement::default(); 2], true)?;
        target.note(
            format_args!("{case} merged from {} shards", parts.count),
            merged.judge(&whole, target.path),
        );
    }
    Ok(())
}
