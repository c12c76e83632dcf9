//! Puts a problem on a device, runs it, and judges the result.

use bytemuck::NoUninit;
use turbo_fattn::{Buffer, CrossEntropy, Device, Format, LossOutputs, LossPlan, Reduction, Stream, Upstream};

use super::problem::{Given, Problem, Room};
use super::reference::{Values, evaluate};
use crate::harness::{DeviceTensor, HostTensor, Outcome, POISON, StatusWord, Target, Workspace};
use crate::reference::{relative_error, widen};

pub struct Inputs<'a> {
    problem: &'a Problem,
    x: DeviceTensor,
    w: DeviceTensor,
    bias: Option<DeviceTensor>,
    pub targets: Buffer,
    class_weights: Option<Buffer>,
    pub upstream: Option<Buffer>,
}

/// Every output starts as poison.
pub struct Outputs {
    loss: Buffer,
    gradients: [Option<DeviceTensor>; 3],
    predictions: Option<[Buffer; 2]>,
    pub status: StatusWord,
}

fn optional<T: NoUninit>(stream: &Stream, values: &Option<Vec<T>>) -> Outcome<Option<Buffer>> {
    Ok(values.as_ref().map(|values| Buffer::from_slice(stream, values)).transpose()?)
}

impl<'a> Inputs<'a> {
    pub fn new(stream: &Stream, problem: &'a Problem) -> Outcome<Self> {
        Ok(Self {
            problem,
            x: problem.x.upload(stream)?,
            w: problem.w.upload(stream)?,
            bias: problem.bias.as_ref().map(|bias| bias.upload(stream)).transpose()?,
            targets: Buffer::from_slice(stream, &problem.targets)?,
            class_weights: optional(stream, &problem.class_weights)?,
            upstream: optional(stream, &problem.upstream)?,
        })
    }

    /// The call with the default workspace limit.
    pub fn call(&self) -> CrossEntropy<'_> {
        let case = &self.problem.case;
        let mut call = CrossEntropy::new(self.x.tensor(), self.w.tensor(), &self.targets)
            .reduction(case.reduction)
            .ignore_index(case.ignore_index)
            .label_smoothing(case.smoothing)
            .softcap(case.softcap)
            .z_loss(case.z_loss)
            .gradient_scale(case.gradient_scale)
            .scale_by_probability(case.scales_by_probability)
            .accumulate_in_f32(case.accumulates_in_f32);
        if let Some(bias) = &self.bias {
            call = call.bias(bias.tensor());
        }
        if let Some(weights) = &self.class_weights {
            call = call.class_weights(weights);
        }
        match (&self.upstream, case.upstream) {
            (None, _) => call,
            (Some(values), Given::PerToken) => call.upstream(Upstream::PerToken(values.into())),
            (Some(value), _) => call.upstream(Upstream::Scalar(value.into())),
        }
    }

    /// The call with the limit that the case's room stands for, and its plan.
    pub fn planned(&self, device: Device, outputs: &mut Outputs) -> Outcome<(CrossEntropy<'_>, LossPlan)> {
        let (call, outputs) = (self.call(), outputs.borrow());
        let roomy = call.plan(device, &outputs)?;
        let least_for = |most_products: usize| {
            let (mut refused, mut enough) = (0, 1 << 29);
            while enough - refused > 1 {
                let limit = usize::midpoint(refused, enough);
                let plan = call.workspace_limit(limit).plan(device, &outputs);
                *(if plan.is_ok_and(|plan| plan.products() <= most_products) {
                    &mut enough
                } else {
                    &mut refused
                }) = limit;
            }
            enough
        };
        let call = match self.problem.case.room {
            Room::Default => call,
            Room::Chunks => call.workspace_limit(least_for(roomy.products())),
            Room::Least => call.workspace_limit(least_for(usize::MAX)),
            Room::Products(products) => call.workspace_limit(least_for(products)),
        };
        Ok((call, call.plan(device, &outputs)?))
    }
}

impl Outputs {
    pub fn new(stream: &Stream, problem: &Problem) -> Outcome<Self> {
        let case = &problem.case;
        let poisoned = |bytes| Buffer::from_slice(stream, &vec![POISON; bytes]);
        let result_bytes = if case.reduction == Reduction::None { 4 * case.tokens() } else { 4 };
        let gradient = |like: usize| {
            case.gradients[like]
                .map(|format| case.blank(like, format, HostTensor::guarded).upload(stream))
                .transpose()
        };
        Ok(Self {
            loss: poisoned(result_bytes)?,
            gradients: [gradient(0)?, gradient(1)?, gradient(2)?],
            predictions: if case.predicts {
                Some([poisoned(8 * case.tokens())?, poisoned(result_bytes)?])
            } else {
                None
            },
            status: StatusWord::new(stream)?,
        })
    }

    pub fn borrow(&mut self) -> LossOutputs<'_> {
        let mut outputs = LossOutputs::new(&mut self.loss).status(&mut self.status.0);
        for (tensor, add) in
            self.gradients.iter_mut().zip([LossOutputs::dx, LossOutputs::dw, LossOutputs::db])
        {
            if let Some(tensor) = tensor {
                outputs = add(outputs, tensor.tensor_mut());
            }
        }
        match &mut self.predictions {
            Some([predictions, accuracy]) => outputs.predictions(predictions).accuracy(accuracy),
            None => outputs,
        }
    }

    /// What was not asked for is empty.
    pub fn download(&self) -> Outcome<Values> {
        let gradient = |like: usize| -> Outcome<Vec<f64>> {
            let Some(tensor) = &self.gradients[like] else { return Ok(Vec::new()) };
            let tensor = tensor.download()?;
            if tensor.guards_are_intact() {
                Ok(tensor.values())
            } else {
                Err("bytes outside a gradient's rows were written".into())
            }
        };
        let (predictions, accuracy) = match &self.predictions {
            Some([predictions, accuracy]) => (predictions.to_vec()?, widen(&accuracy.to_vec::<f32>()?)),
            None => Default::default(),
        };
        let loss = widen(&self.loss.to_vec::<f32>()?);
        Ok(Values { loss, dx: gradient(0)?, dw: gradient(1)?, db: gradient(2)?, predictions, accuracy })
    }
}

pub struct Run {
    pub plan: LossPlan,
    pub values: Values,
    pub status: u32,
}

pub fn run(stream: &Stream, problem: &Problem, workspace_fill: u8) -> Outcome<Run> {
    let (inputs, mut outputs) = (Inputs::new(stream, problem)?, Outputs::new(stream, problem)?);
    let (call, plan) = inputs.planned(stream.device(), &mut outputs)?;
    let mut workspace = Workspace::new(stream, plan.workspace_bytes(), workspace_fill)?;
    call.run(stream, outputs.borrow(), &mut workspace.buffer)?;
    if !workspace.guard_is_intact()? {
        return Err(format!("[{plan}] bytes after the workspace were written").into());
    }
    Ok(Run { plan, values: outputs.download()?, status: outputs.status.bits()? })
}

/// The most relative error of a gradient that is stored in `stored`.
pub fn gradient_limit(device: Device, problem: &Problem, stored: Format) -> f64 {
    let formats = [stored, if device == Device::Cpu { Format::F32 } else { problem.case.format }];
    match formats {
        _ if formats.contains(&Format::Bf16) => 1e-2,
        _ if formats.contains(&Format::F16) => 2e-3,
        _ => 1e-5,
    }
}

/// Says how `actual` misses `expected`. The loss is in f32 whatever the inputs, and so has f32's limit.
pub fn judge(device: Device, problem: &Problem, actual: &Values, expected: &Values) -> Result<(), String> {
    let case = &problem.case;
    let limit = |like: usize| case.gradients[like].map(|stored| gradient_limit(device, problem, stored));
    let misses: Vec<_> = [
        ("loss", &actual.loss, &expected.loss, Some(1e-5)),
        ("dx", &actual.dx, &expected.dx, limit(0)),
        ("dw", &actual.dw, &expected.dw, limit(1)),
        ("db", &actual.db, &expected.db, limit(2)),
        ("accuracy", &actual.accuracy, &expected.accuracy, case.predicts.then_some(1e-7)),
    ]
    .into_iter()
    .filter_map(|(name, actual, expected, limit)| {
        let (limit, error) = (limit?, relative_error(actual, expected));
        (error > limit).then(|| format!("{name} is off by {error:.2e} (limit {limit:.0e})"))
    })
    .chain((case.predicts && actual.predictions != expected.predictions).then(|| "predictions differ".into()))
    .collect();
    if misses.is_empty() { Ok(()) } else { Err(misses.join(", ")) }
}

/// Notes whether a problem gives `expected`, and no status bit.
pub fn check_against(target: &Target, problem: &Problem, expected: &Values) -> Option<Run> {
    let verdict = run(&target.stream, problem, POISON).and_then(|run| {
        judge(target.stream.device(), problem, &run.values, expected)
            .map_err(|miss| format!("[{}] {miss}", run.plan))?;
        if run.status == 0 { Ok(run) } else { Err(format!("the status is {}", run.status).into()) }
    });
    target.note(format_args!("{:?}", problem.case), verdict)
}

pub fn check(target: &Target, problem: &Problem) -> Option<Run> {
    check_against(target, problem, &evaluate(problem))
}

/// Checks a problem in each way that it can be cut.
pub fn check_rooms(target: &Target, problem: &Problem) -> Vec<Run> {
    let (expected, mut problem) = (evaluate(problem), problem.clone());
    let in_room = |room| {
        problem.case.room = room;
        check_against(target, &problem, &expected)
    };
    super::problem::ROOMS.into_iter().filter_map(in_room).collect()
}
