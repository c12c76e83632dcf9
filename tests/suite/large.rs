//! Long contexts, and offsets that do not fit in 32 bits.

use fastrand::Rng;
use turbo_fattn::{Append, Buffer, Format, Layout, RowIndices};

use crate::harness::{
    Batch, BatchProblem, Case, DeviceTensor, HostTensor, Mask, Outcome, PATHS, POISON, Pages, Placement,
    StagedBatch, Suite, Target, Workspace, judge, noise,
};

pub fn register(suite: &mut Suite) {
    tests!(
        suite,
        PATHS,
        [one_workspace_serves_a_growing_context, long_context, equal_scores_do_not_overflow]
    );
    tests!(suite, PATHS, [many_batch_entries, mask_past_4_gib, cache_past_4_gib, pages_past_4_gib]);
}

fn long_context(target: &Target) -> Outcome {
    for pair in target.main_pairs() {
        target.check(&Case { keys: 40_001, kv_heads: 1, q_size: 2.0, ..Case::new(pair) });
        target.check(&Case { keys: 4099, kv_heads: 8, q_size: 2.0, mask: Mask::Runs, ..Case::new(pair) });
    }
    Ok(())
}

/// The sum of 65,536 rows of values near 100 is far past f16's range.
fn equal_scores_do_not_overflow(target: &Target) -> Outcome {
    let row: Vec<_> = noise(&mut Rng::with_seed(1), 128, 2.0).iter().map(|value| 100.0 + value).collect();
    for pair in target.main_pairs() {
        let mut problem = target.problem(&Case { keys: 65_536, kv_heads: 1, q_size: 0.0, ..Case::new(pair) });
        problem.v.repeat(&row);
        let expected = problem.v.rows().decode([0; 3]).repeat(problem.case.q_heads());
        for splits in [None, Some(1)] {
            problem.settings.splits = splits;
            target.compare(&problem.case, target.run(&problem), &expected);
        }
    }
    Ok(())
}

/// The window keeps the work small; the workspace is asked for without it.
fn one_workspace_serves_a_growing_context(target: &Target) -> Outcome {
    let pair = target.main_pairs()[0];
    let largest =
        Case { queries: 512, keys: 221_000, kv_heads: 1, group: 1, causal: true, ..Case::new(pair) };
    let mut workspace = Workspace::new(&target.stream, target.plan(&largest)?.workspace_bytes(), POISON)?;
    for (queries, keys) in [(512, 4096), (1, 50_000), (33, 100_000), (512, largest.keys)] {
        let case = Case { queries, keys, window: Some(100), ..largest.clone() };
        let problem = target.problem(&case);
        let mut out = problem.blank_output(&target.stream)?;
        problem.stage(&target.stream)?.attention().run(
            &target.stream,
            out.tensor_mut(),
            &mut workspace.buffer,
        )?;
        target.note(&case, judge(&case, target.path, &out.download()?.values(), &problem.expected()));
    }
    target.expect(workspace.guard_is_intact()?, "nothing is written after the workspace");
    Ok(())
}

/// More entries than the second or third axis of a CUDA grid can hold.
fn many_batch_entries(target: &Target) -> Outcome {
    let case = Case { batch: 66_000, keys: 2, kv_heads: 1, group: 1, ..Case::new(target.main_pairs()[0]) };
    let mut problem = target.problem(&Case { broadcast: [true; 2], ..case }.dims(32, 32));
    let run = target.run(&problem);
    // One batch of queries is the same sum, and the reference decodes the keys once for it.
    let case = problem.case.clone();
    problem.case = Case { batch: 1, queries: case.batch, ..case.clone() };
    problem.q.layout = Layout::packed(case.q, problem.case.q_shape());
    target.compare(&case, run, &problem.expected());
    Ok(())
}

/// Zeroed memory for a packed tensor's rows, with one axis stretched to `stride`.
fn stretched(target: &Target, mut layout: Layout, axis: usize, stride: usize) -> Outcome<DeviceTensor> {
    layout.strides[axis] = stride;
    Ok(DeviceTensor { buffer: Buffer::zeroed(&target.stream, layout.bytes())?, offset: 0, layout })
}

fn byte_offset(layout: Layout, index: [usize; 3]) -> usize {
    index.iter().zip(layout.strides).map(|(index, stride)| index * stride).sum()
}

fn mask_past_4_gib(target: &Target) -> Outcome {
    let case = Case::new(target.main_pairs()[0]);
    let case = Case { batch: 3, queries: 3, kv_heads: 1, group: 3, mask: Mask::Holes, ..case };
    let problem = target.problem(&Case { mask_per_head: true, mask_per_stream: true, ..case });
    let (mask, mut staged) = (problem.mask.as_ref().ok_or("no mask")?, problem.stage(&target.stream)?);
    for axis in 0..3 {
        staged.mask = None;
        let far = staged.mask.insert(stretched(target, mask.layout, axis, 1 << 31)?);
        for index in mask.indices() {
            far.buffer.write(byte_offset(far.layout, index), mask.row(index))?;
        }
        target.compare(
            &problem.case,
            target.run_call(&problem, staged.attention(), POISON),
            &problem.expected(),
        );
    }
    Ok(())
}

/// Appends to, and then reads, a K or V whose last batch entry, token or head lies past 4 GiB.
fn cache_past_4_gib(target: &Target) -> Outcome {
    let case = Case { batch: 3, keys: 19, kv_heads: 3, ..Case::new(target.main_pairs()[0]) };
    let rng = &mut Rng::with_seed(1);
    for (side, axis) in [0, 1].into_iter().flat_map(|side| [0, 1, 2].map(|axis| (side, axis))) {
        let mut problem = target.problem(&case);
        let mut source = HostTensor::new(Format::F32, case.cache_shapes()[side], Placement::default());
        source.fill(|_| noise(rng, 128, 1.0));
        let (near, _) = target.encode(&source, case.sides()[side].0, Placement::default())?;

        let stride = ((1 << 32) / (near.layout.shape[axis] - 1) + 4096).next_multiple_of(16);
        let mut far = stretched(target, near.layout, axis, stride)?;
        Append::at(0, source.upload(&target.stream)?.tensor(), far.tensor_mut()).run(&target.stream)?;
        let (last, mut row) = ([2, 18, 2], vec![0u8; near.layout.row_bytes()]);
        far.buffer.read(byte_offset(far.layout, last), &mut row)?;
        target.expect(
            row == near.row(last),
            format_args!("append reaches the last row with strides {:?}", far.layout.strides),
        );

        *[&mut problem.k, &mut problem.v][side] = near;
        let mut staged = problem.stage(&target.stream)?;
        *[&mut staged.k, &mut staged.v][side] = far;
        target.compare(&case, target.run_call(&problem, staged.attention(), POISON), &problem.expected());
    }
    Ok(())
}

/// Appends to, and then reads, a pool whose page 3 lies past 2 GiB and whose page 5 lies past 4 GiB.
fn pages_past_4_gib(target: &Target) -> Outcome {
    let (stream, rng) = (&target.stream, &mut Rng::with_seed(1));
    let slots = Buffer::from_slice(stream, &(0..6 * 16).collect::<Vec<i64>>())?;
    for pair in [target.main_pairs()[0], (Format::F16, Format::F16)] {
        for side in [0, 1] {
            let batch = Batch::new(&Case { queries: 2, ..Case::new(pair) }, &[75]).paged(Pages::of(16));
            let mut source = BatchProblem::new(target, &batch);
            source.table = vec![vec![5, 0, 3, 2, 4]];
            let mut new = HostTensor::new(Format::F32, source.problem.k.layout.shape, Placement::default());
            new.fill(|_| noise(rng, 128, 1.0));
            for pool in [&mut source.problem.k, &mut source.problem.v] {
                (*pool, _) = target.encode(&new, pool.layout.format, Placement::default())?;
            }

            let near = [&source.problem.k, &source.problem.v][side];
            let mut far =
                stretched(target, near.layout, 0, ((1usize << 32) / 5 + 4096).next_multiple_of(16))?;
            let listed = RowIndices::I64((&slots).into());
            Append::paged(listed, new.upload(stream)?.tensor(), far.tensor_mut()).run(stream)?;
            for page in [3, 5] {
                let (index, mut row) = ([page, 15, 1], vec![0u8; near.layout.row_bytes()]);
                far.buffer.read(byte_offset(far.layout, index), &mut row)?;
                target.expect(
                    row == near.row(index),
                    format_args!("append reaches page {page} of {:?}", far.layout),
                );
            }

            let mut on_device = StagedBatch::new(stream, &source)?;
            *[&mut on_device.staged.k, &mut on_device.staged.v][side] = far;
            target.check_staged_batch(format_args!(" with side {side} past 4 GiB"), &on_device);
        }
    }
    Ok(())
}
