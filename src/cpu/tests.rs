//! What the shared suite cannot reach: it runs only this CPU's best instructions, on the global pool.

use bytemuck::cast_slice;
use half::f16;

use super::simd::{Portable, Simd, with_best_simd};
use super::{attention::attend, math, write::write};
use crate::ops::Transform;
use crate::{Append, Attention, Encoder, Format, Layout, RowIndices, Tensor, TensorMut};

fn random(len: usize, seed: u64) -> Vec<f32> {
    let mut generator = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| 4.0 * generator.f32() - 2.0).collect()
}

/// Words and not bytes, so that every format is aligned.
fn room(layout: Layout) -> Vec<u32> {
    vec![0; layout.bytes().div_ceil(4)]
}

fn transformed(simd: impl Simd, transform: Transform<'_>, source: Tensor<'_>, format: Format) -> Vec<u32> {
    let layout = Layout::packed(format, source.layout.shape);
    let mut words = room(layout);
    let problem = transform.check(source, &TensorMut::new(&mut words[..], layout)).unwrap();
    // SAFETY: both tensors are host memory of their layouts' sizes.
    unsafe { write(simd, &problem) };
    words
}

fn encoded(simd: impl Simd, layout: Layout, seed: u64) -> Vec<u32> {
    let values = random(layout.rows() * layout.dim(), seed);
    let source = Tensor::new(&values[..], Layout::packed(Format::F32, layout.shape));
    transformed(simd, Transform::Encode { encoder: Encoder::Search, status: None }, source, layout.format)
}

/// A masked and capped call in three splits, with enough work to be shared among threads.
fn attended(simd: impl Simd, format: Format) -> Vec<f32> {
    const SPLITS: usize = 3;
    let (rows, cache) =
        (Layout::packed(Format::F32, [1, 3, 10, 160]), Layout::packed(format, [1, 333, 2, 160]));
    let (q, k, v) = (random(rows.rows() * rows.dim(), 1), encoded(simd, cache, 2), encoded(simd, cache, 3));
    let entry = |x: f32| if x < -1.0 { f16::NEG_INFINITY } else { f16::from_f32(x) };
    let mask: Vec<_> = random(3 * 333, 4).into_iter().map(entry).collect();
    let mut out = vec![0f32; q.len()];
    let problem =
        Attention::new(Tensor::new(&q[..], rows), Tensor::new(&k[..], cache), Tensor::new(&v[..], cache))
            .mask(Tensor::new(&mask[..], Layout::packed(Format::F16, [1, 3, 1, 333])))
            .softcap(5.0)
            .check(TensorMut::new(&mut out[..], rows).as_tensor())
            .unwrap();
    let mut workspace = vec![0f32; rows.rows() * SPLITS * (problem.stored_value_dim() + 2)];
    let settings = crate::Settings { splits: Some(SPLITS), ..Default::default() };
    let plan = crate::Plan::new(&problem, crate::plan::Target::Cpu { threads: 1 }, &settings).unwrap();
    // SAFETY: every operand is host memory of its layout's size.
    unsafe { attend(simd, &problem, &plan, workspace.as_mut_ptr().expose_provenance()) };
    out
}

fn on_threads<T: Send>(threads: usize, body: impl FnOnce() -> T + Send) -> T {
    rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(body)
}

#[test]
fn portable_code_encodes_and_decodes_to_the_same_bits() {
    for (format, dim) in Format::ALL.into_iter().flat_map(|format| [(format, 64), (format, 160)]) {
        let layout = Layout::packed(format, [1, 50, 2, if format.is_plain() { dim + 3 } else { dim }]);
        let stored = encoded(Portable, layout, 1);
        assert!(stored == with_best_simd!(simd => encoded(simd, layout, 1)), "encoding {format}");
        let source = Tensor::new(&stored[..], layout);
        let best = with_best_simd!(simd => transformed(simd, Transform::Decode, source, Format::F32));
        assert!(transformed(Portable, Transform::Decode, source, Format::F32) == best, "decoding {format}");
    }
}

#[test]
fn portable_code_widens_every_f16() {
    for half in (0..=u16::MAX).map(f16::from_bits) {
        let [value, ..] = Portable.splat_f16(half.to_le_bytes());
        assert!(value.to_bits() == half.to_f32().to_bits() || (value.is_nan() && half.is_nan()), "{half}");
    }
}

#[test]
fn portable_attention_agrees_with_the_best_instructions() {
    for format in Format::ALL {
        let (portable, best) = (attended(Portable, format), with_best_simd!(simd => attended(simd, format)));
        let difference: f32 = portable.iter().zip(&best).map(|(a, b)| (a - b).powi(2)).sum();
        let error = (difference / best.iter().map(|x| x * x).sum::<f32>()).sqrt();
        assert!(error < 2e-6, "{format}: {error}");
    }
}

#[test]
fn attention_gives_the_same_bits_on_any_number_of_threads() {
    let run = || with_best_simd!(simd => attended(simd, Format::Turbo3));
    assert!(on_threads(1, run) == on_threads(5, run));
}

#[test]
fn a_scatter_on_several_threads_leaves_whole_rows_where_indices_repeat() {
    const CAPACITY: usize = 100;
    let new = Layout::packed(Format::F32, [1, 40 * CAPACITY, 1, 128]);
    let (values, cache) = (random(new.rows() * new.dim(), 1), new.with_tokens(CAPACITY));
    let indices: Vec<i32> = (0..CAPACITY as i32).cycle().take(new.tokens()).collect();
    let mut words = room(cache);
    let rows = RowIndices::I32(indices[..].into());
    let problem =
        Append::scatter(rows, Tensor::new(&values[..], new), TensorMut::new(&mut words[..], cache)).check();
    // SAFETY: every operand is host memory of its layout's size.
    on_threads(5, || unsafe { write(Portable, &problem.unwrap()) });
    assert!(cast_slice::<_, f32>(&words) == &values[values.len() - words.len()..]);
}

fn check_math<S: Simd>(_: S) {
    let error = |actual: f32, expected: f64| (f64::from(actual) / expected - 1.0).abs();
    // From 1e-20 to 86, in steps of 0.1%.
    for x in std::iter::successors(Some(1e-20f32), |x| Some(x * 1.001)).take_while(|&x| x < 86.0) {
        assert!(error(math::exp::<S>(-x), f64::from(-x).exp()) < 2e-7, "exp of -{x}");
        for x in [x, -x] {
            assert!(error(math::tanh::<S>(x), f64::from(x).tanh()) < 4e-7, "tanh of {x}");
        }
    }
    assert_eq!([0.0, -200.0, f32::NEG_INFINITY].map(math::exp::<S>), [1.0, 0.0, 0.0]);
    assert_eq!([0.0, f32::MAX, f32::NEG_INFINITY].map(math::tanh::<S>), [0.0, 1.0, -1.0]);
    assert!(math::exp::<S>(f32::NAN).is_nan() && math::tanh::<S>(f32::NAN).is_nan());
}

#[test]
fn exp_and_tanh_are_accurate_and_keep_nan() {
    check_math(Portable);
    with_best_simd!(simd => check_math(simd));
}
