//! Spells a plan out as the steps that a back end runs in order.
//!
//! A *matrix* is a view of shape `[1, rows, 1, columns]`. A stored row of G is the true one over its token's
//! scale.

use std::ops::Range;

use super::sweep::{Kept, Sweep, matrix_bytes};
use super::{LIBRARY_ALIGNMENT, LossPlan, TOKEN_BYTES, TOTALS_BYTES};
use crate::ops::{CheckedCrossEntropy, View};
use crate::plan::WORKSPACE_ALIGNMENT;
use crate::{Format, Layout, Reduction, Result};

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
    /// It writes zeros without a source, and for a token whose scale is zero. The two may be the same rows.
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

    fn after(&self, bytes: usize) -> Self {
        Self(View { region: self.0.region.skip(bytes), ..self.0 })
    }

    fn take(&mut self, bytes: usize) -> Self {
        std::mem::replace(self, self.after(bytes))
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
    fn sizes(problem: &CheckedCrossEntropy) -> [usize; 5] {
        let [tokens, classes, _] = problem.shape();
        let vector = |view: Option<View>| view.map_or(0, |_| matrix_bytes(Format::F32, 1, classes));
        [
            TOTALS_BYTES,
            (tokens * TOKEN_BYTES).next_multiple_of(WORKSPACE_ALIGNMENT),
            vector(problem.bias),
            vector(problem.class_weights),
            vector(problem.db),
        ]
    }

    /// With room to align the start.
    pub(super) fn bytes(problem: &CheckedCrossEntropy) -> usize {
        Self::sizes(problem).iter().sum::<usize>() + LIBRARY_ALIGNMENT
    }
}

impl LossPlan {
    /// Returns the rest of the workspace too.
    fn carve(&self, problem: &CheckedCrossEntropy, workspace: View) -> (Shared, Carver) {
        let mut rest = Carver(workspace);
        rest.take(workspace.address().wrapping_neg() % LIBRARY_ALIGNMENT);
        let library = rest.take(self.library_bytes);
        let [totals, states, bias, class_weights, bias_sums] =
            Shared::sizes(problem).map(|bytes| rest.take(bytes));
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
        let mut walk = Walk { problem, format: self.format, shared, sweep: self.token_sweep, room, run };
        for (source, copy) in [(problem.bias, shared.bias), (problem.class_weights, shared.class_weights)] {
            copy.map_or(Ok(()), |copy| walk.copy(source, copy))?;
        }
        (walk.run)(Step::CountTargets)?;
        walk.chunks().try_for_each(|tokens| walk.token_chunk(&tokens, self.class_sweep.is_none()))?;
        if problem.options.reduction != Reduction::None {
            (walk.run)(Step::ReduceLoss)?;
        }
        if self.chunks == 0 {
            return [problem.dw, problem.db].into_iter().flatten().try_for_each(|view| walk.copy(None, view));
        }
        if let Some(sweep) = self.class_sweep {
            if walk.sweep.kept == Kept::Exponentials {
                (walk.run)(Step::Finish { tokens: 0..problem.shape()[0], exponentials: None })?;
            }
            walk.sweep = sweep;
            sweep.tiles().try_for_each(|classes| walk.class_tile(&classes))?;
        }
        problem.db.map_or(Ok(()), |db| walk.copy(shared.bias_sums, db))
    }
}

struct Walk<'a> {
    problem: &'a CheckedCrossEntropy,
    format: Format,
    shared: Shared,
    sweep: Sweep,
    /// The sweep's rows of logits, then its staged rows of X, then its sums.
    room: Carver,
    run: &'a mut dyn FnMut(Step) -> Result<()>,
}

impl Walk<'_> {
    fn chunks(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let (all, size) = (self.problem.shape()[0], self.sweep.tokens);
        (0..all).step_by(size).map(move |first| first..all.min(first + size))
    }

    fn token_chunk(&mut self, tokens: &Range<usize>, adds_to_weights: bool) -> Result<()> {
        let (problem, sweep, all_classes) = (self.problem, self.sweep, 0..self.problem.shape()[1]);
        let exponentials =
            (sweep.kept == Kept::Exponentials).then(|| self.tile(Format::Bf16, tokens.len(), &all_classes));
        let x = self.rows_of_x(tokens)?;
        for classes in sweep.tiles() {
            let logits = self.logits(x, &classes)?;
            (self.run)(Step::Score { logits, first: [tokens.start, classes.start], exponentials })?;
        }
        (self.run)(Step::Finish { tokens: tokens.clone(), exponentials })?;

        let sums = self.borrowed_rows(tokens).unwrap_or(self.sums(tokens.len()));
        if sweep.kept != Kept::Nothing {
            let logits = self.tile(Format::F32, tokens.len(), &all_classes);
            let gradients = exponentials.map_or_else(|| self.differentiate(logits, [tokens.start, 0]), Ok)?;
            if adds_to_weights {
                self.add_to_weights(gradients, tokens, &all_classes, problem.dw)?;
            }
            problem.dx.map_or(Ok(()), |_| self.add_to_inputs(gradients, &all_classes, sums))?;
        } else if problem.dx.is_some() {
            for classes in sweep.tiles() {
                let gradients = self.recompute(x, tokens, &classes)?;
                self.add_to_inputs(gradients, &classes, sums)?;
            }
        }
        problem.dx.map_or(Ok(()), |dx| {
            let (destination, scale) = ((dx, tokens.start), RowScale::OfToken(tokens.start));
            (self.run)(Step::CopyRows { source: Some((sums, 0)), destination, rows: tokens.len(), scale })
        })
    }

    fn class_tile(&mut self, classes: &Range<usize>) -> Result<()> {
        let dw = self.problem.dw;
        let sums = dw.map(|_| self.sums(classes.len()));
        for tokens in self.chunks() {
            let x = self.rows_of_x(&tokens)?;
            let gradients = self.recompute(x, &tokens, classes)?;
            self.add_to_weights(gradients, &tokens, classes, sums)?;
        }
        dw.map_or(Ok(()), |dw| self.copy(sums, dw.slice(ROWS, classes)))
    }

    fn tile(&self, format: Format, rows: usize, classes: &Range<usize>) -> View {
        let mut tile = self.room.after(self.sweep.offset(classes.start)).matrix(format, rows, classes.len());
        tile.layout.strides[ROWS] = self.sweep.pitch;
        tile
    }

    fn sums(&self, rows: usize) -> View {
        let place = self.room.after(self.sweep.tokens * self.sweep.pitch + self.sweep.staged_bytes);
        place.matrix(Format::F32, rows, self.problem.shape()[2])
    }

    fn borrowed_rows(&self, tokens: &Range<usize>) -> Option<View> {
        self.problem.dx_matrix().filter(|_| self.sweep.borrows_dx).map(|dx| dx.slice(ROWS, tokens))
    }

    fn copy(&mut self, source: Option<View>, destination: View) -> Result<()> {
        let (source, rows) = (source.map(|source| (source, 0)), destination.layout.rows());
        (self.run)(Step::CopyRows { source, destination: (destination, 0), rows, scale: RowScale::One })
    }

    fn stage_x(&mut self, tokens: &Range<usize>, scale: RowScale) -> Result<View> {
        let (x, rows, place) =
            (self.problem.x, tokens.len(), self.room.after(self.sweep.tokens * self.sweep.pitch));
        let staged = self.borrowed_rows(tokens).unwrap_or(place.matrix(self.format, rows, x.layout.dim()));
        (self.run)(Step::CopyRows {
            source: Some((x, tokens.start)),
            destination: (staged, 0),
            rows,
            scale,
        })?;
        Ok(staged)
    }

    fn rows_of_x(&mut self, tokens: &Range<usize>) -> Result<View> {
        self.problem
            .x_matrix()
            .map_or_else(|| self.stage_x(tokens, RowScale::One), |x| Ok(x.slice(ROWS, tokens)))
    }

    fn logits(&mut self, x: View, classes: &Range<usize>) -> Result<View> {
        let (b, out) =
            (self.problem.w.slice(ROWS, classes), self.tile(Format::F32, x.layout.rows(), classes));
        let product =
            Product { a: x, b, transposed: [false, true], out, accumulates: false, has_common_scale: false };
        (self.run)(Step::Multiply(product)).map(|()| out)
    }

    fn differentiate(&mut self, logits: View, first: [usize; 2]) -> Result<View> {
        let gradients = View { layout: Layout { format: self.format, ..logits.layout }, ..logits };
        (self.run)(Step::Differentiate { logits, first, gradients }).map(|()| gradients)
    }

    /// A tile of G, for tokens that are finished.
    fn recompute(&mut self, x: View, tokens: &Range<usize>, classes: &Range<usize>) -> Result<View> {
        let logits = self.logits(x, classes)?;
        self.differentiate(logits, [tokens.start, classes.start])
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
        // Only f16 lacks the range for X times a scale.
        let has_common_scale = self.format == Format::F16;
        let b = self.stage_x(
            tokens,
            if has_common_scale { RowScale::Relative } else { RowScale::OfToken }(first_token),
        )?;
        let product =
            Product { a: gradients, b, transposed: [true, false], out, accumulates, has_common_scale };
        (self.run)(Step::Multiply(product))
    }
}
