//! Every option, reduction, subset of outputs, size and stride, against the reference.

use turbo_fattn::Format::{Bf16, F16, F32};
use turbo_fattn::Reduction;

use super::formats;
use super::problem::{Case, Given, Problem, Room};
use super::reference::evaluate;
use super::run::{check, check_rooms};
use crate::harness::{DEVICES, HOST, Need, Outcome, Placement, Suite, Target};

const REDUCTIONS: [Reduction; 3] = [Reduction::Mean, Reduction::Sum, Reduction::None];

pub fn register(suite: &mut Suite) {
    tests!(
        suite,
        DEVICES,
        Need::Cublas,
        [each_option, all_options, subsets_of_gradients, other_formats_of_gradients, odd_sizes, strides,]
    );
    tests!(suite, HOST, [reference_gradients_are_the_slopes_of_its_loss]);
}

fn each_option(target: &Target) -> Outcome {
    for format in formats(target) {
        for (reduction, room) in REDUCTIONS.into_iter().zip([Room::Chunks, Room::Default, Room::Chunks]) {
            let base = Case { reduction, room, gradient_scale: 64.0, ..Case::new(format) };
            let upstream = if reduction == Reduction::None { Given::PerToken } else { Given::Scalar };
            for case in [
                base,
                Case { bias: Some(F32), ..base },
                Case { has_class_weights: true, ..base },
                Case { ignore_index: 0, ..base },
                Case { smoothing: 0.2, ..base },
                Case { smoothing: 1.0, ..base },
                Case { softcap: 5.0, ..base },
                Case { z_loss: 0.05, ..base },
                Case { upstream, ..base },
                Case { scales_by_probability: true, ..base },
                Case { accumulates_in_f32: true, ..base },
                Case { predicts: true, ..base },
                Case { spread: 0.05, ..base },
                Case { spread: 10.0, ..base },
            ] {
                check(target, &Problem::new(case));
            }
        }
    }
    Ok(())
}

fn all_options(target: &Target) -> Outcome {
    for format in formats(target) {
        for (reduction, smoothing) in
            REDUCTIONS.into_iter().flat_map(|reduction| [(reduction, 0.0), (reduction, 0.1)])
        {
            let case =
                Case { reduction, smoothing, gradient_scale: 64.0, ..Case::new(format).with_every_option() };
            let case = Case { scales_by_probability: reduction != Reduction::Sum, ..case };
            let runs = check_rooms(target, &Problem::new(case));
            let cuts: Vec<_> =
                runs.iter().map(|run| (run.plan.chunks().min(3), run.plan.products())).collect();
            target.expect(
                cuts == [(1, 3), (2, 3), (3, 5)],
                format_args!("the rooms give three cuts: {cuts:?}"),
            );
        }
    }
    Ok(())
}

fn subsets_of_gradients(target: &Target) -> Outcome {
    for format in formats(target) {
        for subset in 0..8 {
            let gradients = [1, 2, 4].map(|bit| (subset & bit != 0).then_some(format));
            let runs = check_rooms(
                target,
                &Problem::new(Case { gradients, ..Case::new(format).sized(270, 201, 13) }),
            );
            let least = 1 + gradients[..2].iter().flatten().count();
            let is_least = runs.first().is_some_and(|run| run.plan.products() == least);
            target.expect(is_least, format_args!("{gradients:?} take {least} products"));
        }
    }
    Ok(())
}

fn other_formats_of_gradients(target: &Target) -> Outcome {
    for format in formats(target) {
        for (other, dw) in [(F32, F32), (F16, format), (Bf16, F32)] {
            let gradients = [Some(other), Some(dw), Some(other)];
            check_rooms(target, &Problem::new(Case { gradients, bias: Some(other), ..Case::new(format) }));
        }
    }
    Ok(())
}

fn odd_sizes(target: &Target) -> Outcome {
    for format in formats(target) {
        for [tokens, classes, hidden] in [
            [1, 1, 1],
            [2, 2, 1],
            [1, 63, 3],
            [5, 64, 8],
            [65, 65, 7],
            [257, 127, 257],
            [3, 2049, 33],
            [2, 8191, 8],
            [3, 16_389, 5],
            [2, 5, 2051],
        ] {
            let case = Case::new(format).sized(tokens, classes, hidden);
            check_rooms(target, &Problem::new(Case { predicts: true, spread: 1.0, ..case }));
            check(target, &Problem::new(case.with_every_option()));
        }
        // So many tokens get the smallest thread blocks.
        check(target, &Problem::new(Case { predicts: true, ..Case::new(format).sized(2200, 1100, 3) }));
        check(target, &Problem::new(Case::new(format).with_every_option().sized(0, 70, 9)));
        check(
            target,
            &Problem::new(Case { reduction: Reduction::None, ..Case::new(format).sized(0, 70, 9) }),
        );
    }
    Ok(())
}

fn strides(target: &Target) -> Outcome {
    let gapped = |offset, gaps| Placement { offset, gaps, head_major: false };
    for format in formats(target) {
        for (rows, placements) in [
            ([1, 300, 1], [gapped(8, [0, 8, 0]), gapped(16, [0, 40, 0])]),
            ([1, 300, 1], [gapped(1, [0, 3, 0]), gapped(3, [0, 1, 0])]),
            ([3, 100, 1], [Placement::default(); 2]),
            // All but the last token of each sequence, as for predicting the next.
            ([3, 99, 1], [gapped(0, [24, 0, 0]), Placement::default()]),
            ([2, 50, 3], [Placement { head_major: true, ..gapped(1, [5, 2, 1]) }, gapped(2, [0, 2, 0])]),
        ] {
            let case = Case { rows, placements, bias: Some(format), ..Case::new(format) };
            check_rooms(target, &Problem::new(case));
            check(target, &Problem::new(Case { gradients: [None; 3], ..case }));
        }
    }
    Ok(())
}

fn reference_gradients_are_the_slopes_of_its_loss(target: &Target) -> Outcome {
    const STEP: f32 = 1.0 / 1024.0;
    let case =
        Case { reduction: Reduction::Mean, upstream: Given::Nothing, ..Case::new(F32).with_every_option() };
    let problem = Problem::new(case.sized(6, 5, 3));
    let expected = evaluate(&problem);
    for (like, gradient) in [expected.dx, expected.dw, expected.db].into_iter().enumerate() {
        let loss_at = |entry: usize, step: f32| {
            let mut moved = problem.clone();
            let tensor =
                [Some(&mut moved.x), Some(&mut moved.w), moved.bias.as_mut()].into_iter().flatten().nth(like);
            let bytes = &mut tensor.expect("the case has a bias").bytes[4 * entry..][..4];
            let value = bytemuck::pod_read_unaligned::<f32>(bytes) + step;
            bytes.copy_from_slice(&value.to_le_bytes());
            (evaluate(&moved).loss[0], f64::from(value))
        };
        let slope = |entry| {
            let (above, below) = (loss_at(entry, STEP), loss_at(entry, -STEP));
            (above.0 - below.0) / (above.1 - below.1)
        };
        target.expect_close(&gradient, &(0..gradient.len()).map(slope).collect::<Vec<_>>(), 1e-5, like);
    }
    Ok(())
}
