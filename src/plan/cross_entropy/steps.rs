//! Spells a plan out as the steps that a back end runs in order.
//!
//! A *matrix* is a view of shape `[1, rows, 1, columns]`. A stored row of G is the true one over its token's
//! scale.

use std::ops::Range;

use super::{Kept, LIBRARY_ALIGNMENT, LossPlan, Sweep, TOKEN_BYTES, TOTALS_BYTES, matrix_bytes, padded};
use crate::ops::{CheckedCrossEntropy, View};
use crate::plan::WORKSPACE_ALIGNMENT;
use crate::{Format, Layout, Result};

const ROWS: usize = 1;
const COLUMNS: usize = 3;

/// `out = a . b`, or `out += a . b`, over matrices.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Product {
    pub a: View,
    pub b: View,
    /// Whether each is taken transposed.
    pub transposed: [bool; 2],
    pub out: View,
    pub accumulates: bool,
    /// Whether to multiply by the common scale, which `b` was divided by.
    pub has_common_scale: bool,
}

/// A view's rows from one on, counted over its first three axes.
pub(crate) type RowsAt = (View, usize);

/// What a copy multiplies its rows by. Each names the token of the first row.
#[derive(Clone, Copy, Debug)]
pub(crate) enum RowScale {
    One,
    OfToken(usize),
    /// The same over the common scale, so that the rows stay in range.
    Relative(usize),
}

#[derive(Clone, Debug)]
pub(crate) enum Step {
    /// Finds the divisors of the mean, and targets that are out of range.
    CountTargets,
    /// Without a source it writes zeros. So it does for a token whose scale is zero.
    CopyRows {
        source: Option<RowsAt>,
        destination: RowsAt,
        rows: usize,
        scale: RowScale,
    },
    Multiply(Product),
    /// Adds a tile to its tokens' softmaxes. `first` is its first token and class.
    Score {
        logits: View,
        first: [usize; 2],
        exponentials: Option<View>,
    },
    /// Works out each token's loss and scale. It turns exponentials into rows of G.
    Finish {
        tokens: Range<usize>,
        exponentials: Option<View>,
    },
    /// Writes G over the logits.
    Differentiate {
        logits: View,
        first: [usize; 2],
        gradients: View,
    },
    /// Sums the columns of the true G.
    SumColumns {
        gradients: View,
        first_token: usize,
        sums: View,
        accumulates: bool,
    },
    ReduceLoss,
}

/// Hands out the workspace from its start.
#[derive(Clone, Copy)]
struct Carver(View);

impl Carver {
    /// A matrix at the next free byte, which stays free.
    fn matrix(&self, format: Format, rows: usize, columns: usize) -> View {
        let strides = [0, matrix_bytes(format, 1, columns), 0];
        View { layout: Layout { format, shape: [1, rows, 1, columns], strides }, ..self.0 }
    }

    fn take(&mut self, bytes: usize) -> Self {
        let taken = *self;
        self.0.region = self.0.region.skip(bytes);
        taken
    }
}

/// The part of the workspace that lasts for the whole call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shared {
    pub totals: usize,
    pub states: usize,
    /// Copies of the caller's, in f32 and padded.
    pub bias: Option<View>,
    pub class_weights: Option<View>,
    bias_sums: Option<View>,
    /// The address and the size of cuBLAS's workspace.
    pub library: [usize; 2],
}

impl Shared {
    fn sizes(problem: &CheckedCrossEntropy, library_bytes: usize) -> [usize; 6] {
        let [tokens, classes, _] = problem.shape();
        let vector = |view: Option<View>| view.map_or(0, |_| 4 * padded(classes));
        [
            library_bytes,
            TOTALS_BYTES,
            (tokens * TOKEN_BYTES).next_multiple_of(WORKSPACE_ALIGNMENT),
            vector(problem.bias),
            vector(problem.class_weights),
            vector(problem.db),
        ]
    }

    /// With room to align the start.
    pub(super) fn bytes(problem: &CheckedCrossEntropy, library_bytes: usize) -> usize {
        Self::sizes(problem, library_bytes).iter().sum::<usize>() + LIBRARY_ALIGNMENT
    }
}

impl LossPlan {
    /// Returns the rest of the workspace too.
    fn carve(&self, problem: &CheckedCrossEntropy, workspace: View) -> (Shared, Carver) {
        let mut rest = Carver(workspace);
        rest.take(workspace.address().wrapping_neg() % LIBRARY_ALIGNMENT);
        let [library, totals, states, bias, class_weights, bias_sums] =
            Shared::sizes(problem, self.library_bytes).map(|bytes| rest.take(bytes));
        let vector = |place: Carver, view: Option<View>| {
            view.map(|view| place.matrix(Format::F32, 1, view.layout.dim()))
        };
        let shared = Shared {
            totals: totals.0.address(),
            states: states.0.address(),
            bias: vector(bias, problem.bias),
            class_weights: vector(class_weights, problem.class_weights),
            bias_sums: vector(bias_sums, problem.db),
            library: [library.0.address(), self.library_bytes],
        };
        (shared, rest)
    }

    pub(crate) fn shared(&self, problem: &CheckedCrossEntropy, workspace: View) -> Shared {
        self.carve(problem, workspace).0
    }

    pub(crate) fn for_each_step(
        &self,
        problem: &CheckedCrossEntropy,
        workspace: View,
        run: &mut dyn FnMut(Step) -> Result<()>,
    ) -> Result<()> {
        let (shared, room) = self.carve(problem, workspace);
        let mut walk =
            Walk { plan: self, problem, shared, run, places: Places::new(room, &self.token_sweep) };
        let [tokens, classes, _] = problem.shape();
        for (source, copy) in [(problem.bias, shared.bias), (problem.class_weights, shared.class_weights)] {
            copy.map_or(Ok(()), |copy| walk.copy(source, copy))?;
        }
        (walk.run)(Step::CountTargets)?;
        parts(tokens, self.token_sweep.tokens).try_for_each(|tokens| walk.chunk(&tokens))?;
        if problem.options.reduction != crate::Reduction::None {
            (walk.run)(Step::ReduceLoss)?;
        }
        if tokens == 0 {
            return [problem.dw, problem.db].into_iter().flatten().try_for_each(|view| walk.copy(None, view));
        }
        if let Some(sweep) = &self.class_sweep {
            walk.places = Places::new(room, sweep);
            if self.kept == Kept::Exponentials {
                (walk.run)(Step::Finish { tokens: 0..tokens, exponentials: None })?;
            }
            parts(classes, sweep.classes).try_for_each(|classes| walk.class_tile(&classes, sweep.tokens))?;
        }
        problem.db.map_or(Ok(()), |db| walk.copy(shared.bias_sums, db))
    }
}

fn parts(total: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..total).step_by(size).map(move |first| first..total.min(first + size))
}

/// Where a sweep's regions start.
#[derive(Clone, Copy)]
struct Places {
    kept: Carver,
    staged: Carver,
    logits: Carver,
    sums: Carver,
}

impl Places {
    fn new(mut room: Carver, sweep: &Sweep) -> Self {
        let [kept, staged, logits] =
            [sweep.kept_bytes, sweep.staged_bytes, sweep.logit_bytes].map(|bytes| room.take(bytes));
        Self { kept, staged, logits, sums: if sweep.kept_bytes == 0 { room } else { logits } }
    }
}

struct Walk<'a> {
    plan: &'a LossPlan,
    problem: &'a CheckedCrossEntropy,
    shared: Shared,
    places: Places,
    run: &'a mut dyn FnMut(Step) -> Result<()>,
}

impl Walk<'_> {
    /// One chunk of the token sweep.
    fn chunk(&mut self, tokens: &Range<usize>) -> Result<()> {
        let (plan, problem, [_, all_classes, hidden]) = (self.plan, self.problem, self.problem.shape());
        let tiles = || parts(all_classes, plan.token_sweep.classes);
        let exponentials = (plan.kept == Kept::Exponentials)
            .then(|| self.places.kept.matrix(Format::Bf16, tokens.len(), all_classes));
        let x = self.rows_of_x(tokens)?;
        for classes in tiles() {
            let logits = self.logits(x, &classes)?;
            (self.run)(Step::Score { logits, first: [tokens.start, classes.start], exponentials })?;
        }
        (self.run)(Step::Finish { tokens: tokens.clone(), exponentials })?;

        let sums = self.places.sums.matrix(Format::F32, tokens.len(), hidden);
        if plan.kept != Kept::Nothing {
            let logits = self.places.logits.matrix(Format::F32, tokens.len(), all_classes);
            let gradients = exponentials.map_or_else(|| self.differentiate(logits, [tokens.start, 0]), Ok)?;
            if plan.class_sweep.is_none() {
                self.add_to_weights(gradients, tokens, &(0..all_classes), problem.dw)?;
            }
            problem.dx.map_or(Ok(()), |_| self.add_to_inputs(gradients, &(0..all_classes), sums))?;
        } else if problem.dx.is_some() {
            for classes in tiles() {
                let logits = self.logits(x, &classes)?;
                let gradients = self.differentiate(logits, [tokens.start, classes.start])?;
                self.add_to_inputs(gradients, &classes, sums)?;
            }
        }
        problem.dx.map_or(Ok(()), |dx| {
            let (destination, scale) = ((dx, tokens.start), RowScale::OfToken(tokens.start));
            (self.run)(Step::CopyRows { source: Some((sums, 0)), destination, rows: tokens.len(), scale })
        })
    }

    /// One tile of the class sweep.
    fn class_tile(&mut self, classes: &Range<usize>, chunk_tokens: usize) -> Result<()> {
        let (dw, [all_tokens, _, hidden]) = (self.problem.dw, self.problem.shape());
        let sums = dw.map(|_| self.places.sums.matrix(Format::F32, classes.len(), hidden));
        for tokens in parts(all_tokens, chunk_tokens) {
            let x = self.rows_of_x(&tokens)?;
            let logits = self.logits(x, classes)?;
            let gradients = self.differentiate(logits, [tokens.start, classes.start])?;
            self.add_to_weights(gradients, &tokens, classes, sums)?;
        }
        dw.map_or(Ok(()), |dw| self.copy(sums, dw.slice(ROWS, classes)))
    }

    fn copy(&mut self, source: Option<View>, destination: View) -> Result<()> {
        let (source, rows) = (source.map(|source| (source, 0)), destination.layout.rows());
        (self.run)(Step::CopyRows { source, destination: (destination, 0), rows, scale: RowScale::One })
    }

    fn stage_x(&mut self, tokens: &Range<usize>, scale: RowScale) -> Result<View> {
        let x = self.problem.x;
        let staged = self.places.staged.matrix(self.plan.format, tokens.len(), x.layout.dim());
        let source = Some((x, tokens.start));
        (self.run)(Step::CopyRows { source, destination: (staged, 0), rows: tokens.len(), scale })?;
        Ok(staged)
    }

    fn rows_of_x(&mut self, tokens: &Range<usize>) -> Result<View> {
        self.problem
            .x_matrix()
            .map_or_else(|| self.stage_x(tokens, RowScale::One), |x| Ok(x.slice(ROWS, tokens)))
    }

    fn logits(&mut self, x: View, classes: &Range<usize>) -> Result<View> {
        let (b, out) = (
            self.problem.w.slice(ROWS, classes),
            self.places.logits.matrix(Format::F32, x.layout.rows(), classes.len()),
        );
        let product =
            Product { a: x, b, transposed: [false, true], out, accumulates: false, has_common_scale: false };
        (self.run)(Step::Multiply(product)).map(|()| out)
    }

    fn differentiate(&mut self, logits: View, first: [usize; 2]) -> Result<View> {
        let gradients = View { layout: Layout { format: self.plan.format, ..logits.layout }, ..logits };
        (self.run)(Step::Differentiate { logits, first, gradients }).map(|()| gradients)
    }

    fn add_to_inputs(&mut self, gradients: View, classes: &Range<usize>, out: View) -> Result<()> {
        let (b, accumulates) = (self.problem.w.slice(ROWS, classes), classes.start != 0);
        let product =
            Product { a: gradients, b, transposed: [false; 2], out, accumulates, has_common_scale: false };
        (self.run)(Step::Multiply(product))
    }

    /// Adds these tokens' share to db, and to the rows of dW in `out`.
    fn add_to_weights(
        &mut self,
        gradients: View,
        tokens: &Range<usize>,
        classes: &Range<usize>,
        out: Option<View>,
    ) -> Result<()> {
        let (first_token, accumulates) = (tokens.start, tokens.start != 0);
        if let Some(sums) = self.shared.bias_sums {
            (self.run)(Step::SumColumns {
                gradients,
                first_token,
                sums: sums.slice(COLUMNS, classes),
                accumulates,
            })?;
        }
        let Some(out) = out else { return Ok(()) };
        let b = self.stage_x(tokens, RowScale::Relative(first_token))?;
        let product =
            Product { a: gradients, b, transposed: [true, false], out, accumulates, has_common_scale: true };
        (self.run)(Step::Multiply(product))
    }
}
