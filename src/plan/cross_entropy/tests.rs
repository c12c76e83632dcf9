//! Plans calls of real sizes for made-up GPUs, and follows their steps without any memory.

use super::{Kept, LossPlan, MIB, Step};
use crate::Format::{self, Bf16, F16, F32};
use crate::ops::{CheckedCrossEntropy, View};
use crate::plan::tests::{card, cards};
use crate::plan::{Gpu, Target};
use crate::{CrossEntropy, ErrorKind, Layout, LossOutputs, Memory, MemoryMut, Tensor, TensorMut};

const LLAMA: [usize; 2] = [128_256, 4096];

/// `gradients` has a bit for each of dX, dW and db.
fn problem(
    format: Format,
    tokens: usize,
    [classes, hidden]: [usize; 2],
    gradients: u8,
) -> CheckedCrossEntropy {
    let [x, w, bias] = [[1, tokens, 1, hidden], [1, classes, 1, hidden], [1, 1, 1, classes]]
        .map(|shape| Layout::packed(format, shape));
    let gradient =
        |bit: u8, layout| (gradients & bit != 0).then(|| TensorMut::new(MemoryMut::none(), layout));
    let outputs = LossOutputs {
        dx: gradient(1, x),
        dw: gradient(2, w),
        db: gradient(4, bias),
        ..LossOutputs::new(MemoryMut::none())
    };
    CrossEntropy::new(Tensor::placeholder(x), Tensor::placeholder(w), MemoryMut::none())
        .check(&outputs)
        .unwrap()
}

fn plan(problem: &CheckedCrossEntropy, gpu: &Gpu) -> LossPlan {
    LossPlan::new(problem, Target::Gpu(gpu)).unwrap()
}

/// Checks that each product stays in the workspace and apart from its operands, that they add up to the
/// plan's count, and how often dW is rounded.
fn follow(problem: &CheckedCrossEntropy, plan: &LossPlan) {
    const START: usize = (1 << 50) + 16;
    // SAFETY: no step is run.
    let memory = unsafe { Memory::from_raw(std::ptr::without_provenance(START), plan.workspace_bytes()) };
    let workspace = View::words("workspace", memory, plan.workspace_bytes() / 4).unwrap();
    let span = |view: &View| view.address()..view.address() + view.layout.bytes();
    let (mut work, mut roundings) = (0, 0);
    let mut visit = |step| {
        if let Step::Multiply(product) = step {
            for view in [product.a, product.b, product.out].iter().filter(|view| view.name == "workspace") {
                assert!(
                    view.layout.bytes() <= view.region.len && view.is_aligned(128),
                    "{plan}: {product:?}"
                );
            }
            let out = span(&product.out);
            let is_apart = |input: &View| span(input).end <= out.start || out.end <= span(input).start;
            assert!(
                out.start < START || (is_apart(&product.a) && is_apart(&product.b)),
                "{plan}: {product:?}"
            );
            work += product.a.layout.rows() * product.a.layout.dim() * product.out.layout.dim();
            roundings += usize::from(product.out.name == "dw" && product.out.layout.format != F32);
        }
        Ok(())
    };
    plan.for_each_step(problem, workspace, &mut visit).unwrap();
    assert_eq!(work, plan.products() * problem.shape().iter().product::<usize>(), "{plan}");
    assert!(roundings <= if plan.format == Bf16 { 8 } else { 16 }, "{plan}");
}

#[test]
fn plans_keep_to_the_limit_and_to_their_workspace() {
    let gpu = card("H100");
    for (format, gradients) in
        [Bf16, F16, F32].into_iter().flat_map(|format| (0..8).map(move |bits| (format, bits)))
    {
        for shape in [[7, 3], [32_000, 576], [50_257, 769], LLAMA, [262_144, 8192]] {
            for tokens in [0, 1, 255, 1000, 8192, 65_537] {
                for limit in [40 * MIB + 4, 512 * MIB, usize::MAX] {
                    let mut problem = problem(format, tokens, shape, gradients);
                    problem.options.workspace_limit = Some(limit);
                    let plan = plan(&problem, &gpu);
                    assert!(plan.workspace_bytes() <= limit, "{plan}");
                    follow(&problem, &plan);
                }
            }
        }
    }
}

#[test]
fn the_default_limits_need_no_extra_products_at_common_sizes() {
    for gpu in cards().iter().filter(|gpu| gpu.architecture >= 80) {
        for tokens in [1, 1024, 8192] {
            let (scoring, training) =
                (plan(&problem(Bf16, tokens, LLAMA, 0), gpu), plan(&problem(Bf16, tokens, LLAMA, 7), gpu));
            assert!(scoring.products() == 1 && scoring.workspace_bytes() <= 64 * MIB, "{scoring}");
            assert!(training.products() == 3 && training.workspace_bytes() <= 512 * MIB, "{training}");
            assert_eq!(training.token_sweep.kept, Kept::Exponentials);
        }
    }
}

#[test]
fn an_f32_dw_is_summed_over_any_number_of_chunks() {
    let mut problem = problem(Bf16, 65_536, LLAMA, 3);
    assert_eq!(plan(&problem, &card("H100")).products(), 4);
    problem.dw.as_mut().unwrap().layout.format = F32;
    assert_eq!(plan(&problem, &card("H100")).products(), 3);
}

#[test]
fn a_limit_that_is_too_low_is_refused_with_one_that_works() {
    let gpu = card("RTX 4090");
    for gradients in 0..8 {
        let mut problem = problem(F16, 5000, LLAMA, gradients);
        problem.options.workspace_limit = Some(1000);
        let error = LossPlan::new(&problem, Target::Gpu(&gpu)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid);
        let least = error.to_string().rsplit(' ').next().unwrap().parse().unwrap();
        problem.options.workspace_limit = Some(least);
        assert_eq!(plan(&problem, &gpu).workspace_bytes(), least);
    }
}
