//! Append writes the bytes that the CPU's `encode` gives, into the named rows and nowhere else.

use fastrand::Rng;
use turbo_fattn::Format::{self, Bf16, F16, F32, Q8_0, Turbo3, Turbo4};
use turbo_fattn::status::{NON_FINITE, ROW_OUT_OF_RANGE, SATURATED};
use turbo_fattn::{Append, Buffer, MemoryMut, Path, RowIndices, TensorMut};

use crate::codec::random_rows;
use crate::harness::{Case, DEVICES, HostTensor, Outcome, Pages, Placement, StatusWord, Suite, Target};
use crate::properties::random_placement;

pub fn register(suite: &mut Suite) {
    tests!(
        suite,
        DEVICES,
        [every_pair, keys_alone, no_tokens, many_tokens, scattered_rows, rows_out_of_range, status_bits]
    );
    tests!(suite, DEVICES, [paged_slots, many_slots, interleaved_pools, slots_out_of_range]);
}

/// Where the new tokens go.
#[derive(Debug)]
enum Rows {
    From(usize),
    I32(Vec<i32>),
    I64(Vec<i64>),
}

/// New rows, and the cache before they are written.
struct Side {
    new: HostTensor,
    cache: HostTensor,
    is_pool: bool,
}

impl Side {
    fn new(rng: &mut Rng, source: Format, format: Format, shape: [usize; 4], capacity: usize) -> Self {
        let place = random_placement(rng, format.alignment());
        let cache = HostTensor::guarded(format, [shape[0], capacity, shape[2], shape[3]], place);
        Self { new: random_rows(rng, source, shape), cache, is_pool: false }
    }

    fn pool(rng: &mut Rng, format: Format, shape: [usize; 4], [pages, page_size]: [usize; 2]) -> Self {
        let place = Placement { head_major: rng.bool(), ..random_placement(rng, format.alignment()) };
        let cache = HostTensor::guarded(format, [pages, page_size, shape[2], shape[3]], place);
        Self { new: random_rows(rng, F16, shape), cache, is_pool: true }
    }

    fn expected(&self, rows: &Rows) -> Outcome<HostTensor> {
        let (encoded, _) =
            Target::new(Path::Cpu)?.encode(&self.new, self.cache.layout.format, Placement::default())?;
        let mut cache = self.cache.clone();
        for index @ [batch, token, head] in self.new.indices() {
            let entry = batch * self.new.layout.tokens() + token;
            let row = match rows {
                Rows::From(first) => (first + token) as i64,
                Rows::I32(rows) => rows[entry].into(),
                Rows::I64(rows) => rows[entry],
            };
            let [pages, tokens, ..] = cache.layout.shape;
            let (first_entry, entries) = if self.is_pool { (0, pages) } else { (batch, 1) };
            if let Some(row) = usize::try_from(row).ok().filter(|&row| row < entries * tokens) {
                cache
                    .row_mut([first_entry + row / tokens, row % tokens, head])
                    .copy_from_slice(encoded.row(index));
            }
        }
        Ok(cache)
    }
}

fn check(target: &Target, k: &Side, v: Option<&Side>, rows: &Rows, wanted_status: u32) -> Outcome {
    let stream = &target.stream;
    let upload = |side: &Side| -> Outcome<_> { Ok((side.new.upload(stream)?, side.cache.upload(stream)?)) };
    let (mut keys, mut values) = (upload(k)?, v.map(upload).transpose()?);
    let mut status = StatusWord::new(stream)?;
    let indices = match rows {
        Rows::From(_) => Buffer::zeroed(stream, 0)?,
        Rows::I32(rows) => Buffer::from_slice(stream, rows)?,
        Rows::I64(rows) => Buffer::from_slice(stream, rows)?,
    };
    let (new, cache) = (keys.0.tensor(), keys.1.tensor_mut());
    let listed = if k.is_pool { Append::paged } else { Append::scatter };
    let mut append = match rows {
        Rows::From(first) => Append::at(*first, new, cache),
        Rows::I32(_) => listed(RowIndices::I32((&indices).into()), new, cache),
        Rows::I64(_) => listed(RowIndices::I64((&indices).into()), new, cache),
    };
    if let Some((new, cache)) = &mut values {
        append = append.values(new.tensor(), cache.tensor_mut());
    }
    append.status(&mut status.0).run(stream)?;

    for (name, side, (_, cache)) in
        [("k", k, keys)].into_iter().chain(v.zip(values).map(|(v, staged)| ("v", v, staged)))
    {
        let claim = format!(
            "{name} from {} into {:?} at {rows:?} has the right bytes",
            side.new.layout.format, cache.layout
        );
        target.expect(cache.download()? == side.expected(rows)?, claim);
    }
    let status = status.bits()?;
    target.expect(
        status == wanted_status,
        format_args!("at {rows:?}, status {status:#x} is {wanted_status:#x}"),
    );
    Ok(())
}

/// K and V differ in source format, heads and head size.
fn every_pair(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(1);
    for (turn, (k, v)) in target.pairs().into_iter().enumerate() {
        let (sources, dims) = ([F32, F16, Bf16], [64, 128, 192, 256, 576]);
        let k = Side::new(rng, sources[turn % 3], k, [2, 3, 2, dims[turn % 5]], 7);
        let v = Side::new(rng, sources[turn / 3 % 3], v, [2, 3, 1 + turn % 3, dims[turn / 5 % 5]], 7);
        check(target, &k, Some(&v), &Rows::From(turn % 5), 0)?;
    }
    Ok(())
}

fn keys_alone(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(2);
    for format in Format::ALL {
        check(target, &Side::new(rng, F32, format, [1, 1, 8, 128], 4), None, &Rows::From(3), 0)?;
    }
    Ok(())
}

fn no_tokens(target: &Target) -> Outcome {
    let side = Side::new(&mut Rng::with_seed(3), F32, Turbo4, [1, 0, 2, 128], 4);
    check(target, &side, Some(&side), &Rows::From(4), 0)?;
    check(target, &side, None, &Rows::I32(Vec::new()), 0)
}

fn many_tokens(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(4);
    let [k, v] = [Q8_0, Turbo3].map(|format| Side::new(rng, F16, format, [1, 333, 3, 128], 400));
    check(target, &k, Some(&v), &Rows::From(11), 0)
}

fn scattered_rows(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(5);
    for format in Format::ALL {
        let [k, v] = [format, Turbo3].map(|format| Side::new(rng, F32, format, [2, 4, 3, 192], 9));
        check(target, &k, Some(&v), &Rows::I32(vec![8, 0, -1, 3, 3, i32::MIN, 7, 1]), 0)?;
        // The low word of a skipped index is a valid row.
        check(target, &k, Some(&v), &Rows::I64(vec![2, -1, 5, 4, i64::MIN, 8, 0, 1 - (1 << 32)]), 0)?;
    }
    Ok(())
}

fn rows_out_of_range(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(6);
    let [k, v] = [Turbo4, F16].map(|format| Side::new(rng, F32, format, [2, 2, 2, 128], 5));
    for bad in [5, i32::MAX] {
        check(target, &k, Some(&v), &Rows::I32(vec![1, bad, 4, 2]), ROW_OUT_OF_RANGE)?;
    }
    for bad in [5, 1 << 32, i64::MAX] {
        check(target, &k, Some(&v), &Rows::I64(vec![1, 3, bad, 2]), ROW_OUT_OF_RANGE)?;
    }
    Ok(())
}

fn paged_slots(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(8);
    for (turn, size) in [1, 2, 4, 8, 16, 32, 64, 128, 256].into_iter().enumerate() {
        let [k, v] = [(turn, 192), (turn + 3, 64)]
            .map(|(format, dim)| Side::pool(rng, Format::ALL[format % 8], [2, 3, 2, dim], [7, size]));
        let size = size as i32;
        let slots = vec![7 * size - 1, 0, -1, 2 * size - 1, 2 * size, 4 * size + size / 2];
        check(target, &k, Some(&v), &Rows::I32(slots.clone()), 0)?;
        // The low word of a skipped slot is a valid one.
        let widen = |slot| if slot < 0 { 3 - (1 << 32) } else { i64::from(slot) };
        check(target, &k, None, &Rows::I64(slots.into_iter().map(widen).collect()), 0)?;
    }
    Ok(())
}

fn many_slots(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(9);
    let [k, v] = [Q8_0, Turbo3].map(|format| Side::pool(rng, format, [1, 333, 3, 128], [25, 16]));
    check(target, &k, Some(&v), &Rows::I32((0..333).map(|token| token * 7 % 400).collect()), 0)
}

fn interleaved_pools(target: &Target) -> Outcome {
    let (stream, rng, case) = (&target.stream, &mut Rng::with_seed(11), Case::new((Q8_0, Turbo3)));
    let slots = vec![11, 0, 4, 7];
    for head_major in [false, true] {
        let places = Pages { head_major, interleaved: true, ..Pages::of(4) }.placements(&case);
        let [k, v] = [(case.k, places[0]), (case.v, places[1])].map(|(format, place)| Side {
            new: random_rows(rng, F16, [1, 4, 2, 128]),
            cache: HostTensor::new(format, [3, 4, 2, 128], place),
            is_pool: true,
        });
        let (both, listed) = (v.cache.upload(stream)?.buffer, Buffer::from_slice(stream, &slots)?);
        let [k_pool, v_pool] = [&k.cache, &v.cache].map(|pool| {
            // SAFETY: nothing else uses the buffer, which is read, and so waited for, before it is dropped.
            let memory = unsafe { MemoryMut::from_raw(both.as_ptr(), both.len()) };
            TensorMut::new(memory.skip(pool.offset), pool.layout)
        });
        Append::paged(RowIndices::I32((&listed).into()), k.new.upload(stream)?.tensor(), k_pool)
            .values(v.new.upload(stream)?.tensor(), v_pool)
            .run(stream)?;
        let rows = Rows::I32(slots.clone());
        let is_right = both.to_vec::<u8>()? == v.expected(&rows)?.interleaved_with(&k.expected(&rows)?);
        target.expect(is_right, format_args!("pools at {places:?} have the right bytes"));
    }
    Ok(())
}

fn slots_out_of_range(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(10);
    let [k, v] = [Turbo4, F16].map(|format| Side::pool(rng, format, [1, 3, 2, 128], [3, 4]));
    for bad in [12, i32::MAX] {
        check(target, &k, Some(&v), &Rows::I32(vec![11, bad, 4]), ROW_OUT_OF_RANGE)?;
    }
    for bad in [12, 1 << 32, 1 << 34, i64::MAX] {
        check(target, &k, Some(&v), &Rows::I64(vec![bad, 3, 9]), ROW_OUT_OF_RANGE)?;
    }
    Ok(())
}

fn status_bits(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(7);
    for (in_k, in_v, wanted) in [
        (125_000.0, 1.0, SATURATED),
        (1.0, 125_000.0, SATURATED),
        (1.0, f32::NAN, NON_FINITE),
        (f32::INFINITY, -125_000.0, NON_FINITE | SATURATED),
    ] {
        let [k, v] = [(Turbo4, in_k), (Turbo3, in_v)].map(|(format, value)| {
            let mut side = Side::new(rng, F32, format, [1, 3, 2, 256], 3);
            side.new.set_row([0, 2, 1], &[0.0, value]);
            side
        });
        check(target, &k, Some(&v), &Rows::From(0), wanted)?;
    }
    Ok(())
}
