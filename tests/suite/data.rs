//! The conformance vectors that a llama.cpp fork wrote, and tensors recorded from a real model.

use turbo_fattn::Encoder;
use turbo_fattn::Format::{self, F16, F32, Q4_0, Q8_0, Turbo2, Turbo3, Turbo4};

use crate::codec::transform;
use crate::harness::{
    Case, DEVICES, HOST, HostTensor, Need, Outcome, PATHS, Placement, Problem, Suite, Target, data_folder,
};
use crate::reference::{self, widen};
use crate::tensor_file::{FileTensor, TensorFile};

pub fn register(suite: &mut Suite) {
    tests!(suite, PATHS, Need::Data, [captures, attention_vectors]);
    tests!(suite, DEVICES, Need::Data, [block_vectors]);
    tests!(suite, HOST, Need::Data, [reference_matches_the_vectors]);
}

const QUANTISED: [Format; 5] = [Q8_0, Q4_0, Turbo2, Turbo3, Turbo4];

/// Every file of a folder, with its name.
fn files(folder: &str) -> Outcome<Vec<(String, TensorFile)>> {
    let folder = data_folder().ok_or("TURBO_FATTN_TEST_DATA is not set")?.join(folder);
    let mut files = Vec::new();
    for entry in folder.read_dir().map_err(|error| format!("cannot list {}: {error}", folder.display()))? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "safetensors") {
            files.push((path.display().to_string(), TensorFile::read(&path)?));
        }
    }
    Ok(files)
}

/// The files of blocks, which have an `x`, or all the other vectors.
fn vectors(of_blocks: bool) -> Outcome<impl Iterator<Item = (String, TensorFile)>> {
    Ok(files("vectors")?.into_iter().filter(move |(_, file)| file.tensors.contains_key("x") == of_blocks))
}

/// A float tensor, with axes of one entry put in front to make four.
fn plain(tensor: &FileTensor) -> Outcome<HostTensor> {
    let mut shape = [1; 4];
    shape[4 - tensor.shape.len()..].copy_from_slice(&tensor.shape);
    Ok(HostTensor::packed(tensor.format()?, shape, &tensor.bytes))
}

fn vector_problem(file: &TensorFile, target: &Target) -> Outcome<Problem> {
    let format = |name| file.setting::<Format>(name)?.ok_or(format!("the metadata has no {name}"));
    let (q, k, v) = (plain(file.tensor("q")?)?, file.tensor("k")?, file.tensor("v")?);
    let [batch, queries, q_heads, key_dim] = q.layout.shape;
    let case = Case {
        batch,
        queries,
        keys: k.shape[1],
        kv_heads: k.shape[2],
        group: q_heads / k.shape[2],
        scale: file.setting("scale")?,
        softcap: file.setting("softcap")?.unwrap_or(0.0),
        max_bias: file.setting("max_bias")?.unwrap_or(0.0),
        ..Case::new((format("k_format")?, format("v_format")?))
            .dims(key_dim, file.tensor("expected")?.shape[3])
    };
    let [k_shape, v_shape] = case.cache_shapes();
    Ok(Problem {
        settings: target.settings(&case),
        q,
        k: HostTensor::packed(case.k, k_shape, &k.bytes),
        v: HostTensor::packed(case.v, v_shape, &v.bytes),
        mask: Some(HostTensor::packed(F16, [batch, queries, 1, case.keys], &file.tensor("mask")?.bytes)),
        sinks: file.tensors.get("sinks").map(FileTensor::values).transpose()?,
        case,
    })
}

fn attention_vectors(target: &Target) -> Outcome {
    for (_, file) in vectors(false)? {
        let mut problem = vector_problem(&file, target)?;
        if !target.has_pair((problem.case.k, problem.case.v)) {
            target.note(&problem.case, target.check_refusal(&problem));
            continue;
        }
        let expected = widen(&file.tensor("expected")?.values()?);
        for splits in [None, Some(1), Some(3)] {
            problem.settings.splits = splits;
            target.compare(&problem.case, target.run(&problem), &expected);
        }
    }
    Ok(())
}

fn captures(target: &Target) -> Outcome {
    for (seed, (_, file)) in (0..).zip(files("captures")?) {
        let (q, k, v) = (plain(file.tensor("q")?)?, plain(file.tensor("k")?)?, plain(file.tensor("v")?)?);
        let ([_, queries, q_heads, key_dim], [_, keys, kv_heads, value_dim]) =
            (q.layout.shape, v.layout.shape);
        for pair in target.sample_pairs() {
            // The seed tells the files apart in a failure.
            let case = Case { queries, keys, kv_heads, group: q_heads / kv_heads, seed, ..Case::new(pair) };
            let case = Case { q: q.layout.format, causal: true, scale: file.setting("scale")?, ..case };
            target.check_problem(&Problem {
                settings: target.settings(&case),
                q: q.clone(),
                k: target.encode(&k, case.k, Placement::default())?.0,
                v: target.encode(&v, case.v, Placement::default())?.0,
                mask: None,
                sinks: None,
                case: case.dims(key_dim, value_dim),
            });
        }
    }
    Ok(())
}

fn block_vectors(target: &Target) -> Outcome {
    for (name, file) in vectors(true)? {
        let (x, rotated) = (plain(file.tensor("x")?)?, plain(file.tensor("rotated")?)?);
        let dim = x.layout.dim();
        let forward = transform(target, turbo_fattn::rotate, &x, F32, dim, Placement::default())?;
        target.expect_close(&forward.values(), &rotated.values(), 1e-6, format_args!("{name}: rotate"));
        let back = transform(target, turbo_fattn::unrotate, &rotated, F32, dim, Placement::default())?;
        target.expect_close(&back.values(), &x.values(), 1e-6, format_args!("{name}: unrotate"));
        for format in QUANTISED {
            let stored = HostTensor::packed(format, x.layout.shape, &file.tensor(format.name())?.bytes);
            let (encoded, _) = target.encode_with(Encoder::Nearest, &x, format, Placement::default())?;
            let differing: Vec<_> = x.indices().filter(|&row| encoded.row(row) != stored.row(row)).collect();
            let (count, first) = (differing.len(), differing.first());
            target.expect(
                count == 0,
                format_args!("{name}: {format} matches ({count} rows differ, from {first:?})"),
            );
            let decoded = transform(target, turbo_fattn::decode, &stored, F32, dim, Placement::default())?;
            target.expect_close(
                &decoded.values(),
                &stored.values(),
                1e-6,
                format_args!("{name}: decode {format}"),
            );
        }
    }
    Ok(())
}

fn reference_matches_the_vectors(target: &Target) -> Outcome {
    for (name, file) in vectors(false)? {
        let expected = widen(&file.tensor("expected")?.values()?);
        target.expect_close(&vector_problem(&file, target)?.expected(), &expected, 1e-6, name);
    }
    for (name, file) in vectors(true)? {
        let x = file.tensor("x")?.values()?;
        target.expect_close(
            &reference::rotate(&widen(&x)),
            &widen(&file.tensor("rotated")?.values()?),
            1e-6,
            &name,
        );
        for format in QUANTISED {
            let is_same = reference::encode(format, &x) == file.tensor(format.name())?.bytes;
            target.expect(is_same, format_args!("{name}: the reference gives the {format} bytes"));
        }
    }
    Ok(())
}
