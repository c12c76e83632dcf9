//! Calls that a cache refuses, after which it is as it was.

use turbo_fattn::ErrorKind::{Invalid, OutOfMemory, Unsupported};
use turbo_fattn::Format::{F32, Q8_0, Turbo4};
use turbo_fattn::{Buffer, Device, KvCache, Layout, Path, Rope, RopeStyle, Settings, Tensor, TensorMut};

use super::model::{Model, case};
use crate::harness::{Case, DEVICES, Outcome, Suite, Target};

pub fn register(suite: &mut Suite) {
    tests!(suite, DEVICES, [bad_descriptions, bad_calls]);
}

fn bad_descriptions(target: &Target) -> Outcome {
    let sized = |heads, dim| KvCache::builder(heads, dim).capacity(100);
    let path = Some(if target.stream.device() == Device::Cpu { Path::Mma } else { Path::Cpu });
    let elsewhere = Settings { path, ..Settings::default() };
    for (builder, kind, words) in [
        (KvCache::builder(2, 128), Invalid, "capacity"),
        (sized(2, 128).capacity(0), Invalid, "capacity"),
        (sized(2, 128).capacity(usize::MAX), Unsupported, "capacity"),
        (sized(1024, 512).capacity(1 << 30), OutOfMemory, "bytes"),
        (sized(0, 128), Invalid, "no values"),
        (sized(5000, 128), Unsupported, "kv_heads"),
        (sized(2, 80), Invalid, "q8_0 needs a head size"),
        (sized(2, 1024), Unsupported, "head size"),
        (sized(2, 128).value_dim(12), Unsupported, "head size"),
        (sized(2, 128).scale(f32::NAN), Invalid, "scale"),
        (sized(2, 128).formats(F32, Turbo4), Unsupported, "f32"),
        (sized(2, 128).window(0), Invalid, "window"),
        (sized(2, 128).softcap(-1.0), Invalid, "softcap"),
        (sized(2, 128).sinks(&[]), Invalid, "sinks"),
        (sized(2, 128).sinks(&[0.0; 3]), Invalid, "sinks"),
        (sized(2, 128).settings(&elsewhere), Unsupported, "path is forced"),
    ] {
        target.expect_error(builder.build(&target.stream), kind, &[words]);
    }
    Ok(())
}

fn bad_calls(target: &Target) -> Outcome {
    let mut model = Model::new(target, Case { sinks: true, ..case((Q8_0, Turbo4), 400) })?;
    model.append(390)?;
    let (input, mut output) =
        (Buffer::zeroed(&target.stream, 1 << 21)?, Buffer::zeroed(&target.stream, 1 << 21)?);
    let (rows, cache) = (|shape| Tensor::new(&input, Layout::packed(F32, shape)), &mut model.cache);
    let one = [1, 1, 2, 128];
    for (k, v, words) in [
        (rows([1, 11, 2, 128]), rows([1, 11, 2, 128]), "full: 11 more tokens do not fit beside 390"),
        (rows([2, 1, 2, 128]), rows(one), "k: the shape"),
        (rows([1, 1, 3, 128]), rows(one), "k: the shape"),
        (rows(one), rows([1, 2, 2, 128]), "v: the shape"),
        (rows(one), Tensor::new(&input, Layout::packed(Turbo4, one)), "v: the format"),
        (Tensor::placeholder(Layout::packed(F32, one)), rows(one), "k: the pointer is null"),
    ] {
        target.expect_error(cache.append(k, v), Invalid, &[words]);
    }
    for (q, out, words) in [
        ([2, 1, 8, 128], [2, 1, 8, 128], "batch"),
        ([1, 391, 8, 128], [1, 391, 8, 128], "append them first"),
        ([1, 1, 7, 128], [1, 1, 7, 128], "multiple"),
        ([1, 1, 4, 128], [1, 1, 4, 128], "sinks for 8"),
        ([1, 1, 8, 64], [1, 1, 8, 128], "head size"),
        ([1, 1, 8, 128], [1, 2, 8, 128], "out: the shape"),
        ([1, 9000, 8, 128], [1, 9000, 8, 128], "too short"),
    ] {
        target.expect_error(
            cache.attend(rows(q), TensorMut::new(&mut output, Layout::packed(F32, out))),
            Invalid,
            &[words],
        );
    }
    let few = Buffer::zeroed(&target.stream, 8)?;
    for ([start, end], size, frequencies, words) in [
        ([4, 391], 128, &input, "discarded"),
        ([9, 4], 128, &input, "discarded"),
        ([4, 9], 130, &input, "rope"),
        ([4, 9], 128, &few, "frequencies"),
    ] {
        target.expect_error(
            cache.shift(start..end, Rope::new(RopeStyle::Neox, size, frequencies)),
            Invalid,
            &[words],
        );
    }
    target.expect(output.to_vec::<u8>()?.iter().all(|&byte| byte == 0), "no output was written");
    model.settle("refusals".into(), usize::MAX)?;
    model.append(10)?;
    model.attend(1)
}
