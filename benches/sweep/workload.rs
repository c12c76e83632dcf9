//! The device memory of one case, and the calls that are timed on it.

use turbo_fattn::{Attention, Buffer, Format, Layout, Plan, Result, Settings, Stream, Tensor, f16};

use crate::cases::Case;
use crate::support::pool::{Noise, Pool};
use crate::support::timer::{Effort, Rotation, Timer};

/// Which keys a query sees, and how the call is told.
#[derive(Clone, Copy, Default)]
pub struct Masking {
    /// The `causal` and `window` options stand in for the mask tensor.
    pub by_options: bool,
    /// A query sees only its latest keys: this part of the cache.
    pub visible_fraction: Option<f64>,
}

impl Masking {
    fn window(self, case: &Case) -> Option<usize> {
        self.visible_fraction.map(|fraction| (fraction * case.k.tokens() as f64).ceil() as usize)
    }

    pub fn visible_keys(self, case: &Case, query: usize) -> std::ops::Range<usize> {
        let end = (case.k.tokens() + query + 1).saturating_sub(case.q.tokens());
        self.window(case).map_or(0, |window| end.saturating_sub(window))..end
    }

    /// How many keys at least one query sees.
    pub fn keys_read(self, case: &Case) -> usize {
        case.k.tokens() - self.visible_keys(case, 0).start
    }

    fn apply<'a>(self, case: &Case, call: Attention<'a>, mask: Tensor<'a>) -> Attention<'a> {
        match (self.by_options, self.window(case)) {
            (false, _) => call.mask(mask),
            (true, None) => call.causal(true),
            (true, Some(window)) => call.causal(true).window(window),
        }
    }

    fn upload(self, stream: &Stream, case: &Case) -> Result<Buffer> {
        if self.by_options {
            return Buffer::zeroed(stream, 0);
        }
        let layout = mask_layout(case);
        let mut mask = Buffer::zeroed(stream, layout.bytes())?;
        let mut row = vec![f16::ZERO; layout.dim()];
        for index in 0..layout.rows() {
            row.fill(f16::NEG_INFINITY);
            row[self.visible_keys(case, index % layout.tokens())].fill(f16::ZERO);
            mask.write(index * layout.row_bytes(), &row)?;
        }
        Ok(mask)
    }
}

fn mask_layout(case: &Case) -> Layout {
    Layout::packed(Format::F16, [case.q.batch(), case.q.tokens(), 1, case.k.tokens()])
}

/// What every case of a run shares.
pub struct Rig {
    pub timer: Timer,
    pub masking: Masking,
    /// For Q, K and V.
    noise: [Noise; 3],
}

impl Rig {
    pub fn new(timer: Timer, masking: Masking) -> Result<Self> {
        let stream = &timer.stream;
        let noise = [Noise::new(stream, 1)?, Noise::new(stream, 2)?, Noise::new(stream, 3)?];
        Ok(Self { timer, masking, noise })
    }

    pub fn plan(&self, case: &Case, settings: &Settings) -> Result<Plan> {
        let [q, k, v, mask] = [case.q, case.k, case.v, mask_layout(case)].map(Tensor::placeholder);
        let call = self.masking.apply(case, Attention::new(q, k, v), mask);
        call.settings(settings).plan(self.timer.stream.device(), case.out)
    }
}

pub struct Workload<'a> {
    pub rig: &'a Rig,
    pub case: &'a Case,
    pub q: Pool,
    pub k: Pool,
    pub v: Pool,
    pub out: Pool,
    mask: Buffer,
    rotation: Rotation,
}

impl<'a> Workload<'a> {
    /// `case` must have been [planned](Rig::plan), which checks its shapes.
    pub fn new(rig: &'a Rig, case: &'a Case) -> Result<Self> {
        let (stream, [q_noise, k_noise, v_noise]) = (&rig.timer.stream, &rig.noise);
        let stored_bytes = case.k.bytes() + case.v.bytes();
        let read_bytes = stored_bytes / case.k.tokens() * rig.masking.keys_read(case);
        let rotation = Rotation::new(read_bytes, stored_bytes);
        Ok(Self {
            q: Pool::random(stream, case.q, 1, q_noise)?,
            k: Pool::random(stream, case.k, rotation.copies, k_noise)?,
            v: Pool::random(stream, case.v, rotation.copies, v_noise)?,
            out: Pool::zeroed(stream, case.out, 1)?,
            mask: rig.masking.upload(stream, case)?,
            rig,
            case,
            rotation,
        })
    }

    /// Leaves attention over the first cache in `out`.
    pub fn attend_once(&mut self, settings: &Settings) -> Result<()> {
        self.attend(0, settings, &mut self.workspace(settings)?)
    }

    pub fn attention_us(&mut self, settings: &Settings, effort: Effort) -> Result<f64> {
        let (timer, rotation, mut workspace) = (&self.rig.timer, self.rotation, self.workspace(settings)?);
        // SAFETY: the closure runs one operator, over buffers that outlive the timing.
        unsafe { timer.microseconds(rotation, effort, |copy| self.attend(copy, settings, &mut workspace)) }
    }

    pub fn read_us(&self) -> Result<f64> {
        let (timer, keys) = (&self.rig.timer, self.rig.masking.keys_read(self.case));
        let read = |copy| timer.stream.read_through(self.k.tail(copy, keys), self.v.tail(copy, keys));
        // SAFETY: `read` runs one operator, over buffers that outlive the timing.
        unsafe { timer.microseconds(self.rotation, Effort::FULL, read) }
    }

    fn workspace(&self, settings: &Settings) -> Result<Buffer> {
        Buffer::zeroed(&self.rig.timer.stream, self.rig.plan(self.case, settings)?.workspace_bytes())
    }

    fn attend(&mut self, copy: usize, settings: &Settings, workspace: &mut Buffer) -> Result<()> {
        let call = Attention::new(self.q.tensor(0), self.k.tensor(copy), self.v.tensor(copy));
        let call = self.rig.masking.apply(self.case, call, Tensor::new(&self.mask, mask_layout(self.case)));
        call.settings(settings).run(&self.rig.timer.stream, self.out.tensor_mut(0), workspace)
    }
}
