//! The path that a test runs on, and the record of its failed cases.

use std::{cell::RefCell, fmt::Display};

use turbo_fattn::Format::{self, Bf16, F16, F32, Q4_0, Q8_0, Turbo2, Turbo3, Turbo4};
use turbo_fattn::{
    Attention, Buffer, Device, Encoder, ErrorKind, Layout, MemoryMut, MmaKernel, Path, Plan, Settings,
    Stream, Tensor,
};

use super::{Case, HostTensor, Outcome, POISON, Placement, Problem};
use crate::reference::{error_limit, log_sum_exps_agree, relative_error};

const SHOWN_FAILURES: usize = 5;

/// One row may be this many times further off than the whole output may. The bound finds a wrong row that is
/// too small, or one of too many, to show in the whole.
const ROW_ALLOWANCE: f64 = 4.0;

/// Scratch memory, filled with one byte and followed by a guard.
pub struct Workspace {
    pub buffer: Buffer,
    fill: u8,
}

impl Workspace {
    const GUARD: usize = 1024;

    pub fn new(stream: &Stream, bytes: usize, fill: u8) -> Outcome<Self> {
        Ok(Self { buffer: Buffer::from_slice(stream, &vec![fill; bytes + Self::GUARD])?, fill })
    }

    pub fn guard_is_intact(&self) -> Outcome<bool> {
        let mut guard = [0u8; Self::GUARD];
        self.buffer.read(self.buffer.len() - Self::GUARD, &mut guard)?;
        Ok(guard == [self.fill; Self::GUARD])
    }
}

/// What a call gave.
pub struct Run {
    pub plan: Plan,
    pub out: HostTensor,
}

/// Says how `actual`, the packed output of `case` on `path`, misses `expected`.
pub fn judge(case: &Case, path: Path, actual: &[f64], expected: &[f64]) -> Result<(), String> {
    let [_, queries, heads, dim] = case.out_shape();
    let limit = error_limit(path, case.k, case.v, case.out, case.keys);
    // Below its least normal number, a format has no relative precision.
    let least = if case.out == F16 { 6.2e-5 } else { 1e-30 };
    let is_wrong = |actual: &[f64], expected: &[f64]| {
        let has_precision =
            expected.iter().all(|&x| x == 0.0) || expected.iter().any(|x| x.abs() > 8.0 * least);
        let error = relative_error(actual, expected);
        error == f64::INFINITY || (has_precision && error > ROW_ALLOWANCE * limit)
    };
    let rows = || actual.chunks(dim).zip(expected.chunks(dim));
    let wrong: Vec<_> =
        rows().enumerate().filter(|(_, (actual, expected))| is_wrong(actual, expected)).collect();
    let error = relative_error(actual, expected);
    let summary = format!("error {error:.2e} (limit {limit:.0e})");
    match wrong.first() {
        None if error <= limit => Ok(()),
        None => Err(summary),
        Some((row, (actual, expected))) => Err(format!(
            "{summary}, {} of {} rows wrong; the first, {:?}, is off by {:.1e}: {:.3e}.. for {:.3e}..",
            wrong.len(),
            rows().len(),
            [row / heads / queries, row / heads % queries, row % heads],
            relative_error(actual, expected),
            actual[0],
            expected[0]
        )),
    }
}

/// The same for the log-sum-exps. Each is held to the limit of one row.
pub fn judge_log_sum_exps(case: &Case, path: Path, actual: &[f64], expected: &[f64]) -> Result<(), String> {
    let [_, queries, heads, _] = case.out_shape();
    let limit = ROW_ALLOWANCE * error_limit(path, case.k, case.v, F32, case.keys);
    let wrong: Vec<_> =
        (0..expected.len()).filter(|&row| !log_sum_exps_agree(actual[row], expected[row], limit)).collect();
    let Some(&row) = wrong.first() else { return Ok(()) };
    Err(format!(
        "{} of {} log-sum-exps wrong (limit {limit:.0e}); the first, {:?}, is {} for {}",
        wrong.len(),
        expected.len(),
        [row / heads / queries, row / heads % queries, row % heads],
        actual[row],
        expected[row]
    ))
}

pub struct Target {
    pub path: Path,
    pub kernel: Option<MmaKernel>,
    pub stream: Stream,
    /// For each case so far, why it failed.
    verdicts: RefCell<Vec<Option<String>>>,
}

impl Target {
    pub fn new(path: Path) -> Outcome<Self> {
        Self::on(path, if path == Path::Cpu { Device::Cpu } else { Device::Cuda(0) })
    }

    pub fn on(path: Path, device: Device) -> Outcome<Self> {
        Ok(Self { path, kernel: None, stream: Stream::new(device)?, verdicts: RefCell::default() })
    }

    pub fn forcing(self, kernel: Option<MmaKernel>) -> Self {
        Self { kernel, ..self }
    }

    pub fn settings(&self, case: &Case) -> Settings {
        Settings { mma_kernel: self.kernel.or(case.mma_kernel), ..case.settings(self.path) }
    }

    /// Runs a test, and fails if any case did or if it had none.
    pub fn conclude(self, test: impl FnOnce(&Self) -> Outcome) -> Outcome {
        let stopped = test(&self).err().map(|error| format!("stopped: {error}"));
        let verdicts = self.verdicts.into_inner();
        let failures: Vec<_> = verdicts.iter().flatten().cloned().collect();
        if stopped.is_none() && failures.is_empty() && !verdicts.is_empty() {
            return Ok(());
        }
        let mut lines = vec![format!("{} of {} cases failed", failures.len(), verdicts.len())];
        // A spread of the failures tells more than the first few, which tend to be alike.
        lines.extend(failures.iter().step_by(failures.len().div_ceil(SHOWN_FAILURES).max(1)).cloned());
        lines.extend(stopped);
        Err(lines.join("\n").into())
    }

    /// Notes a case, and lets the test go on.
    pub fn note<T>(&self, what: impl Display, result: Result<T, impl Display>) -> Option<T> {
        self.verdicts.borrow_mut().push(result.as_ref().err().map(|error| format!("{what}: {error}")));
        result.ok()
    }

    pub fn expect(&self, holds: bool, claim: impl Display) {
        self.note(claim, if holds { Ok(()) } else { Err("not so") });
    }

    pub fn expect_close(&self, actual: &[f64], expected: &[f64], limit: f64, what: impl Display) {
        let error = relative_error(actual, expected);
        self.expect(error <= limit, format_args!("{what}: error {error:.2e} is within {limit:.0e}"));
    }

    /// Notes whether `result` is an error of this kind whose message has all of `words`.
    pub fn expect_error<T>(&self, result: turbo_fattn::Result<T>, kind: ErrorKind, words: &[&str]) {
        let verdict = match result {
            Ok(_) => Err("the call succeeded".into()),
            Err(error)
                if error.kind() == kind && words.iter().all(|word| error.to_string().contains(word)) =>
            {
                Ok(())
            }
            Err(error) => Err(format!("got {:?} \"{error}\"", error.kind())),
        };
        self.note(format_args!("wanted {kind:?} with {words:?}"), verdict);
    }

    /// The plan for the shape and settings of a case, without its options or any memory.
    pub fn plan(&self, case: &Case) -> turbo_fattn::Result<Plan> {
        self.plan_with(case, &self.settings(case))
    }

    fn plan_with(&self, case: &Case, settings: &Settings) -> turbo_fattn::Result<Plan> {
        let tensor = |format, shape| Tensor::placeholder(Layout::packed(format, shape));
        let [k_shape, v_shape] = case.cache_shapes();
        Attention::new(tensor(case.q, case.q_shape()), tensor(case.k, k_shape), tensor(case.v, v_shape))
            .settings(settings)
            .plan(self.stream.device(), Layout::packed(case.out, case.out_shape()))
    }

    /// Only the MMA path may lack a pair.
    pub fn has_pair(&self, pair: (Format, Format)) -> bool {
        self.path != Path::Mma
            || !self.plan(&Case::new(pair)).is_err_and(|error| error.kind() == ErrorKind::Unsupported)
    }

    pub fn is_built_for_sm_75(&self) -> bool {
        self.plan_with(&Case::new((Bf16, Bf16)), &Settings { path: Some(Path::Mma), ..Settings::default() })
            .is_err_and(|error| error.to_string().contains("sm_75"))
    }

    /// Every pair of formats that this path has.
    pub fn pairs(&self) -> Vec<(Format, Format)> {
        let all = Format::ALL.into_iter().flat_map(|k| Format::ALL.map(|v| (k, v)));
        all.filter(|&pair| self.has_pair(pair)).collect()
    }

    /// A few of those, with each format on each side.
    pub fn sample_pairs(&self) -> Vec<(Format, Format)> {
        let mut pairs = vec![(Turbo4, Turbo4), (Q8_0, Turbo3), (F16, F16), (Turbo3, Turbo2), (Q4_0, Q4_0)];
        pairs.extend([(Turbo2, Q8_0), (Turbo2, Turbo2), (Q8_0, Q8_0), (Bf16, Bf16), (F32, F32)]);
        pairs.retain(|&pair| self.has_pair(pair));
        if pairs.is_empty() { self.pairs() } else { pairs }
    }

    /// The first three of the sample, for tests with many cases or large ones.
    pub fn main_pairs(&self) -> Vec<(Format, Format)> {
        self.sample_pairs().into_iter().take(3).collect()
    }

    /// What the address and strides of a cache must be multiples of.
    pub fn cache_alignment(&self, format: Format) -> usize {
        if format.is_plain() && self.path != Path::Cpu { 16 } else { format.alignment() }
    }

    /// Whether the path is allowed to refuse a valid case.
    pub fn may_refuse(&self, case: &Case) -> bool {
        let has_odd_head =
            case.sides().iter().any(|(format, dim)| format.is_plain() && !dim.is_multiple_of(16));
        let has_little_room = || case.shared_memory_limit.is_some() || self.is_built_for_sm_75();
        let has_long_rows = case.key_dim.max(case.value_dim) > 256 || [case.k, case.v].contains(&F32);
        if matches!(self.kernel, Some(MmaKernel::Wide | MmaKernel::Slabs)) {
            let hides_all = case.batch * case.queries * case.keys == 0 || case.first_position.is_some();
            let is_long = case.key_dim.max(case.value_dim) > 256;
            return is_long || hides_all || has_little_room() || !self.has_pair((case.k, case.v));
        }
        self.path == Path::Mma
            && (has_odd_head || !self.has_pair((case.k, case.v)) || (has_long_rows && has_little_room()))
    }

    pub fn problem(&self, case: &Case) -> Problem {
        Problem { settings: self.settings(case), ..Problem::new(case, self.path) }
    }

    /// Runs a call on a poisoned output, and checks the guards round it and after the workspace.
    pub fn run_call(&self, problem: &Problem, call: Attention<'_>, workspace_fill: u8) -> Outcome<Run> {
        let mut out = problem.blank_output(&self.stream)?;
        let plan = call.plan(self.stream.device(), out.layout)?;
        let mut launch = || -> Outcome<HostTensor> {
            let mut workspace = Workspace::new(&self.stream, plan.workspace_bytes(), workspace_fill)?;
            call.run(&self.stream, out.tensor_mut(), &mut workspace.buffer)?;
            let out = out.download()?;
            match (out.guards_are_intact(), workspace.guard_is_intact()?) {
                (false, _) => Err("bytes outside the output's rows were written".into()),
                (_, false) => Err("bytes after the workspace were written".into()),
                _ if problem.settings.path.is_some_and(|path| path != plan.path()) => {
                    Err("not the forced path".into())
                }
                _ => Ok(out),
            }
        };
        let out = launch().map_err(|error| format!("[{plan}] {error}"))?;
        Ok(Run { plan, out })
    }

    pub fn run(&self, problem: &Problem) -> Outcome<Run> {
        self.run_call(problem, problem.stage(&self.stream)?.attention(), POISON)
    }

    /// Notes whether a run gave `expected`.
    pub fn compare(&self, case: &Case, run: Outcome<Run>, expected: &[f64]) -> Option<Run> {
        let verdict = run.map_err(|error| error.to_string()).and_then(|run| {
            judge(case, run.plan.path(), &run.out.values(), expected)
                .map_err(|miss| format!("[{}] {miss}", run.plan))?;
            Ok(run)
        });
        self.note(case, verdict)
    }

    /// Compares a problem with the reference. Where the path may refuse and the plan does, the launch must too.
    pub fn check_problem(&self, problem: &Problem) -> Option<Run> {
        let case = &problem.case;
        if problem.settings.path.is_some() && self.may_refuse(case) && self.is_refused(problem) {
            self.note(case, self.check_refusal(problem));
            return None;
        }
        self.compare(case, self.run(problem), &problem.expected())
    }

    pub fn check(&self, case: &Case) -> Option<Run> {
        self.check_problem(&self.problem(case))
    }

    /// Whether the planner refuses a problem, given its strides and options too.
    pub fn is_refused(&self, problem: &Problem) -> bool {
        let out = Layout::packed(problem.case.out, problem.case.out_shape());
        problem
            .stage(&self.stream)
            .is_ok_and(|staged| staged.attention().plan(self.stream.device(), out).is_err())
    }

    /// Checks that the plan and the launch give the same refusal, and that nothing is written.
    pub fn check_refusal(&self, problem: &Problem) -> Outcome {
        let (staged, mut out) = (problem.stage(&self.stream)?, problem.blank_output(&self.stream)?);
        let planned = staged.attention().plan(self.stream.device(), out.layout).err();
        let launched = staged.attention().run(&self.stream, out.tensor_mut(), MemoryMut::none()).err();
        let is_unsupported = planned.as_ref().is_some_and(|error| error.kind() == ErrorKind::Unsupported);
        if !is_unsupported || planned != launched {
            return Err(
                format!("wanted Unsupported; the plan gave {planned:?}, the launch {launched:?}").into()
            );
        }
        if out.download()?.bytes.iter().any(|&byte| byte != POISON) {
            return Err("the refused call wrote to its output".into());
        }
        Ok(())
    }

    /// The product's encoding of `source`, and the status that it reports.
    pub fn encode(
        &self,
        source: &HostTensor,
        format: Format,
        place: Placement,
    ) -> Outcome<(HostTensor, u32)> {
        self.encode_with(Encoder::from_env()?, source, format, place)
    }

    pub fn encode_with(
        &self,
        encoder: Encoder,
        source: &HostTensor,
        format: Format,
        place: Placement,
    ) -> Outcome<(HostTensor, u32)> {
        let stream = &self.stream;
        let mut encoded = HostTensor::guarded(format, source.layout.shape, place).upload(stream)?;
        let mut status = Buffer::zeroed(stream, 4)?;
        encoder.encode(
            stream,
            source.upload(stream)?.tensor(),
            encoded.tensor_mut(),
            Some((&mut status).into()),
        )?;
        Ok((encoded.download()?, status.to_vec()?[0]))
    }
}
