//! Describes a call, and makes random inputs for it.

use fastrand::Rng;
use turbo_fattn::{Format, Reduction};

use crate::harness::{HostTensor, Placement, noise};

/// How much workspace a call gets, which decides how it is cut.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Room {
    Default,
    /// The least in which it computes each logit once.
    Chunks,
    /// The least that is accepted, so that no row is kept whole.
    Least,
    /// The least in which it takes this many products.
    Products(usize),
}

pub const ROOMS: [Room; 3] = [Room::Default, Room::Chunks, Room::Least];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Given {
    Nothing,
    Scalar,
    PerToken,
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub format: Format,
    /// The first three axes of X.
    pub rows: [usize; 3],
    pub classes: usize,
    pub hidden: usize,
    /// About the standard deviation of the logits.
    pub spread: f32,
    pub bias: Option<Format>,
    pub has_class_weights: bool,
    pub ignore_index: i64,
    pub reduction: Reduction,
    pub smoothing: f32,
    pub softcap: f32,
    pub z_loss: f32,
    pub upstream: Given,
    pub gradient_scale: f32,
    pub scales_by_probability: bool,
    pub accumulates_in_f32: bool,
    /// The formats of dX, dW and db, where they are wanted.
    pub gradients: [Option<Format>; 3],
    pub predicts: bool,
    /// In values. Those of X and dX, and those of the rest.
    pub placements: [Placement; 2],
    pub room: Room,
}

impl Case {
    /// A sum, whose gradients are in f16's range.
    pub fn new(format: Format) -> Self {
        Self {
            format,
            rows: [1, 300, 1],
            classes: 333,
            hidden: 24,
            spread: 3.0,
            bias: None,
            has_class_weights: false,
            ignore_index: -100,
            reduction: Reduction::Sum,
            smoothing: 0.0,
            softcap: 0.0,
            z_loss: 0.0,
            upstream: Given::Nothing,
            gradient_scale: 1.0,
            scales_by_probability: false,
            accumulates_in_f32: false,
            gradients: [Some(format); 3],
            predicts: false,
            placements: [Placement::default(); 2],
            room: Room::Default,
        }
    }

    pub fn with_every_option(self) -> Self {
        let (bias, upstream) = (Some(self.format), Given::Scalar);
        Self {
            bias,
            upstream,
            has_class_weights: true,
            smoothing: 0.1,
            softcap: 8.0,
            z_loss: 0.01,
            predicts: true,
            ..self
        }
    }

    pub fn sized(self, tokens: usize, classes: usize, hidden: usize) -> Self {
        Self { rows: [1, tokens, 1], classes, hidden, ..self }
    }

    pub fn tokens(&self) -> usize {
        self.rows.iter().product()
    }

    /// A poisoned tensor like X (0), W (1) or the bias (2).
    pub fn blank(
        &self,
        like: usize,
        format: Format,
        make: fn(Format, [usize; 4], Placement) -> HostTensor,
    ) -> HostTensor {
        let [batch, tokens, heads] = self.rows;
        let shapes =
            [[batch, tokens, heads, self.hidden], [1, self.classes, 1, self.hidden], [1, 1, 1, self.classes]];
        make(format, shapes[like], self.placements[like.min(1)].times(format.alignment()))
    }
}

#[derive(Clone)]
pub struct Problem {
    pub case: Case,
    pub x: HostTensor,
    pub w: HostTensor,
    pub bias: Option<HostTensor>,
    pub targets: Vec<i64>,
    pub class_weights: Option<Vec<f32>>,
    pub upstream: Option<Vec<f32>>,
}

impl Problem {
    /// One token in seven is ignored, and the others lean towards their targets by varying amounts.
    pub fn new(case: Case) -> Self {
        let rng = &mut Rng::with_seed((case.tokens() + case.classes) as u64);
        let (hidden, size) = (case.hidden, case.spread / (case.hidden as f32).sqrt());
        let mut w = case.blank(1, case.format, HostTensor::new);
        w.fill(|_| noise(rng, hidden, size));
        let (mut x, mut targets) = (case.blank(0, case.format, HostTensor::new), Vec::new());
        x.fill(|_| {
            let (target, lean) = (rng.usize(..case.classes), 4.0 * rng.f32() / case.spread);
            targets.push(if targets.len() % 7 == 3 { case.ignore_index } else { target as i64 });
            let row = noise(rng, hidden, 1.0).into_iter().zip(w.rows().decode([0, target, 0]));
            row.map(|(value, towards)| value + lean * towards as f32).collect()
        });
        let bias = case.bias.map(|format| {
            let mut bias = case.blank(2, format, HostTensor::new);
            bias.fill(|_| noise(rng, case.classes, 1.0));
            bias
        });
        let class_weights =
            case.has_class_weights.then(|| (0..case.classes).map(|_| 0.2 + 2.0 * rng.f32()).collect());
        let upstream = match case.upstream {
            Given::Nothing => None,
            Given::Scalar => Some(vec![-1.7]),
            Given::PerToken => Some(noise(rng, case.tokens(), 1.0)),
        };
        Self { case, x, w, bias, targets, class_weights, upstream }
    }

    pub fn set_bias(&mut self, of_class: impl FnMut(usize) -> f32) {
        let mut bias = self.case.blank(2, Format::F32, HostTensor::new);
        bias.set_row([0; 3], &(0..self.case.classes).map(of_class).collect::<Vec<_>>());
        self.bias = Some(bias);
    }
}
