//! A case's data on the host and on a device, and running it.

use fastrand::Rng;
use turbo_fattn::{Buffer, Format, Lightning, LightningPlan, MemoryMut, Stream, Tensor};

use super::case::{Case, States};
use crate::harness::{DeviceTensor, HostTensor, Outcome, POISON, Placement, StatusWord, Workspace, noise};

#[derive(Clone)]
pub struct Problem {
    pub case: Case,
    /// Q, K and V. Whatever is not a sequence's row is NaN.
    pub inputs: [HostTensor; 3],
    pub initial: HostTensor,
    pub starts: Vec<i32>,
}

/// All that a call may write.
#[derive(Clone, PartialEq)]
pub struct Results {
    pub out: HostTensor,
    pub pool: HostTensor,
    pub status: u32,
}

impl Problem {
    pub fn new(case: &Case) -> Self {
        let rng = &mut Rng::with_seed(case.seed);
        let mut random = |dim, tensor: usize| {
            let size = case.sizes[tensor];
            noise(rng, dim, size).into_iter().map(|value| value + size * case.mean).collect::<Vec<_>>()
        };
        let inputs = [0, 1, 2].map(|index| {
            let dim = case.dims[index / 2];
            let mut tensor = HostTensor::new(case.format, case.shape(dim), case.places[index]);
            for row in case.heads().flat_map(|(sequence, head)| case.rows(sequence, head)) {
                tensor.set_row(row, &random(dim, index));
            }
            tensor
        });
        let mut initial = blank_pool(case);
        if case.states.are_read() {
            initial.fill(|_| random(case.dims[0], 3));
        }
        Self { case: case.clone(), inputs, initial, starts: case.starts() }
    }

    /// What the call finds where it writes.
    pub fn before(&self) -> Results {
        let case = &self.case;
        Results {
            out: HostTensor::guarded(case.format, case.shape(case.dims[1]), case.places[3]),
            pool: if case.states == States::InPlace { self.initial.clone() } else { blank_pool(case) },
            status: 0,
        }
    }

    pub fn stage(&self, stream: &Stream) -> Outcome<Staged> {
        let (case, before, [q, k, v]) = (&self.case, self.before(), &self.inputs);
        let out = before.out.upload(stream)?;
        let inputs = Inputs {
            case: case.clone(),
            rows: [q.upload(stream)?, k.upload(stream)?, v.upload(stream)?],
            rates: Buffer::from_slice(stream, &case.rates)?,
            starts: Buffer::from_slice(stream, &self.starts)?,
            slots: Buffer::from_slice(stream, case.slots.as_ref().map_or(&[][..], |(_, slots)| slots))?,
            initial: self.initial.upload(stream)?,
        };
        let plan = inputs.call().plan(stream.device(), out.layout)?;
        let workspace = Workspace::new(stream, plan.workspace_bytes(), POISON)?;
        Ok(Staged {
            inputs,
            out,
            pool: before.pool.upload(stream)?,
            status: StatusWord::new(stream)?,
            workspace,
            plan,
        })
    }

    pub fn run(&self, stream: &Stream) -> Outcome<(Results, LightningPlan)> {
        let mut staged = self.stage(stream)?;
        staged.launch(stream)?;
        Ok((staged.results()?, staged.plan))
    }
}

fn blank_pool(case: &Case) -> HostTensor {
    let gaps = [case.pool_gaps[0], case.pool_gaps[1], 0];
    HostTensor::new(Format::F32, case.pool_shape(), Placement { gaps, ..Placement::default() })
}

pub struct Inputs {
    pub case: Case,
    pub rows: [DeviceTensor; 3],
    pub rates: Buffer,
    pub starts: Buffer,
    pub slots: Buffer,
    pub initial: DeviceTensor,
}

impl Inputs {
    /// Without its states.
    pub fn call(&self) -> Lightning<'_> {
        let (case, [q, k, v]): (_, [Tensor<'_>; 3]) =
            (&self.case, self.rows.each_ref().map(DeviceTensor::tensor));
        let mut call = Lightning::new(q, k, v, &self.rates).settings(&case.settings);
        if case.padding.is_some() {
            call = call.ragged(case.lengths.len(), &self.starts, case.most_tokens);
        }
        case.scale.into_iter().fold(call, Lightning::scale)
    }
}

pub struct Staged {
    pub inputs: Inputs,
    pub out: DeviceTensor,
    pub pool: DeviceTensor,
    pub status: StatusWord,
    pub workspace: Workspace,
    pub plan: LightningPlan,
}

impl Staged {
    pub fn launch(&mut self, stream: &Stream) -> turbo_fattn::Result<()> {
        let Inputs { case, slots, initial, .. } = &self.inputs;
        let (call, pool) = (self.inputs.call().status(&mut self.status.0), self.pool.tensor_mut());
        let call = match case.states {
            States::None => call,
            States::Initial => call.initial_state(initial.tensor()),
            States::Final => call.final_state(pool),
            States::InPlace => call.state(pool),
            States::Apart => call.initial_state(initial.tensor()).final_state(pool),
        };
        let call = if case.slots.is_some() { call.slots(slots) } else { call };
        call.run(stream, self.out.tensor_mut(), MemoryMut::from(&mut self.workspace.buffer))
    }

    pub fn results(&self) -> Outcome<Results> {
        if !self.workspace.guard_is_intact()? {
            return Err("bytes after the workspace were written".into());
        }
        Ok(Results { out: self.out.download()?, pool: self.pool.download()?, status: self.status.bits()? })
    }
}
