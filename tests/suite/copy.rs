//! Page copy moves bytes unchanged, and conversion is decoding and then encoding.

use fastrand::Rng;
use turbo_fattn::Format::{self, F16, F32, Q8_0, Turbo3, Turbo4};
use turbo_fattn::status::{NON_FINITE, PAGE_OUT_OF_RANGE, SATURATED};
use turbo_fattn::{Buffer, CopyPages, convert, decode};

use crate::codec::random_rows;
use crate::harness::{DEVICES, HostTensor, Outcome, Placement, StatusWord, Suite, Target};
use crate::properties::random_placement;
use crate::reference::relative_error;

pub fn register(suite: &mut Suite) {
    tests!(suite, DEVICES, [pages_of_every_format, many_pages, skipped_pages, pages_named_twice]);
    tests!(suite, DEVICES, [convert_every_pair, convert_keeps_any_bytes, convert_status]);
}

/// Rows of any bytes, NaNs included.
fn random_bytes(rng: &mut Rng, format: Format, shape: [usize; 4]) -> HostTensor {
    let mut tensor = HostTensor::guarded(format, shape, random_placement(rng, format.alignment()));
    tensor.indices().for_each(|index| rng.fill(tensor.row_mut(index)));
    tensor
}

/// One pool or two after the copy, and the status.
fn copy_pages(target: &Target, pools: &[HostTensor], pairs: &[[i32; 2]]) -> Outcome<(Vec<HostTensor>, u32)> {
    let stream = &target.stream;
    let mut staged: Vec<_> = pools.iter().map(|pool| pool.upload(stream)).collect::<Outcome<_>>()?;
    let (listed, mut status) = (Buffer::from_slice(stream, pairs)?, StatusWord::new(stream)?);
    let (k_pool, others) = staged.split_first_mut().ok_or("no pool")?;
    let mut copy = CopyPages::new(pairs.len(), &listed, k_pool.tensor_mut());
    if let [v_pool] = others {
        copy = copy.values(v_pool.tensor_mut());
    }
    copy.status(&mut status.0).run(stream)?;
    Ok((staged.iter().map(|pool| pool.download()).collect::<Outcome<_>>()?, status.bits()?))
}

fn copy_page(from: &HostTensor, to: &mut HostTensor, [source, destination]: [usize; 2]) {
    for [_, token, head] in from.indices().filter(|index| index[0] == 0) {
        to.row_mut([destination, token, head]).copy_from_slice(from.row([source, token, head]));
    }
}

fn check_pages(target: &Target, pools: &[HostTensor], pairs: &[[i32; 2]], wanted_status: u32) -> Outcome {
    let (copied, status) = copy_pages(target, pools, pairs)?;
    for (pool, copied) in pools.iter().zip(copied) {
        let (mut expected, pages) = (pool.clone(), 0..pool.layout.batch() as i32);
        for pair in pairs.iter().filter(|pair| pair.iter().all(|page| pages.contains(page))) {
            copy_page(pool, &mut expected, pair.map(|page| page as usize));
        }
        target
            .expect(copied == expected, format_args!("{pairs:?} in {:?} gives the right bytes", pool.layout));
    }
    target
        .expect(status == wanted_status, format_args!("{pairs:?}: status {status:#x} is {wanted_status:#x}"));
    Ok(())
}

fn pages_of_every_format(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(1);
    for (turn, format) in Format::ALL.into_iter().enumerate() {
        for (size, heads, dim) in [(1, 1, 32), (16, 3, 128), (4, 2, 576)] {
            let k = random_bytes(rng, format, [6, size, heads, dim]);
            let v = random_bytes(rng, Format::ALL[(turn + 3) % 8], [6, size, 2, 64]);
            check_pages(target, &[k, v][..1 + usize::from(size > 1)], &[[5, 0], [2, 3], [2, 1]], 0)?;
        }
    }
    Ok(())
}

fn many_pages(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(2);
    let pools = [Turbo3, F16].map(|format| random_bytes(rng, format, [40, 256, 2, 128]));
    check_pages(target, &pools, &(0..20).map(|page| [page, 39 - page]).collect::<Vec<_>>(), 0)
}

fn skipped_pages(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(3);
    let pools = [Turbo4, F16].map(|format| random_bytes(rng, format, [5, 4, 2, 128]));
    check_pages(target, &pools, &[], 0)?;
    check_pages(target, &pools, &[[-1, 0], [1, i32::MIN], [4, 2], [3, 3]], 0)?;
    for bad in [[5, 0], [0, 5], [i32::MAX, 0], [0, i32::MAX]] {
        check_pages(target, &pools, &[bad, [4, 2]], PAGE_OUT_OF_RANGE)?;
    }
    Ok(())
}

/// Only the pages that those pairs write are unspecified.
fn pages_named_twice(target: &Target) -> Outcome {
    let pool = random_bytes(&mut Rng::with_seed(4), Q8_0, [6, 16, 2, 128]);
    let (copied, _) = copy_pages(target, std::slice::from_ref(&pool), &[[0, 1], [2, 1], [1, 3], [4, 5]])?;
    let mut expected = pool.clone();
    copy_page(&pool, &mut expected, [4, 5]);
    [1, 3].into_iter().for_each(|page| copy_page(&copied[0], &mut expected, [page; 2]));
    target.expect(copied[0] == expected, "the other pages are right");
    Ok(())
}

fn converted(
    target: &Target,
    source: &HostTensor,
    format: Format,
    place: Placement,
) -> Outcome<(HostTensor, u32)> {
    let stream = &target.stream;
    let mut destination = HostTensor::guarded(format, source.layout.shape, place).upload(stream)?;
    let mut status = StatusWord::new(stream)?;
    convert(stream, source.upload(stream)?.tensor(), destination.tensor_mut(), Some((&mut status.0).into()))?;
    Ok((destination.download()?, status.bits()?))
}

/// With heads of 96 and 160, a turbo source has noise in its padding that must not be passed on. Half a
/// block of padding would decode to exact zeros.
fn convert_every_pair(target: &Target) -> Outcome {
    let (stream, rng) = (&target.stream, &mut Rng::with_seed(5));
    for (from, dim) in Format::ALL.into_iter().flat_map(|from| [96, 128, 160].map(|dim| (from, dim))) {
        let source = random_rows(rng, from, [2, 3, 2, dim]);
        let mut decoded = HostTensor::new(F32, source.layout.shape, Placement::default()).upload(stream)?;
        decode(stream, source.upload(stream)?.tensor(), decoded.tensor_mut())?;
        let decoded = decoded.download()?;
        target.expect_close(
            &decoded.values(),
            &source.values(),
            1e-6,
            format_args!("decoding {from} x{dim}"),
        );
        for to in Format::ALL.into_iter().filter(|&to| to != from) {
            let place = random_placement(rng, to.alignment());
            let (actual, expected) =
                (converted(target, &source, to, place)?, target.encode(&decoded, to, place)?);
            let error = relative_error(&actual.0.values(), &expected.0.values());
            let claim =
                format!("{from} to {to} x{dim}, off by {error:.1e}, has the bytes and status of encode");
            target.expect(actual == expected, claim);
        }
    }
    Ok(())
}

fn convert_keeps_any_bytes(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(6);
    for format in Format::ALL {
        for shape in [[1, 1, 1, 32], [3, 50, 2, 192], [2, 0, 2, 128]] {
            let (source, place) =
                (random_bytes(rng, format, shape), random_placement(rng, format.alignment()));
            let (copy, status) = converted(target, &source, format, place)?;
            let is_same = source.indices().all(|index| copy.row(index) == source.row(index));
            let claim = format!("{:?} is copied to {:?} with no status", source.layout, copy.layout);
            target.expect(is_same && copy.guards_are_intact() && status == 0, claim);
        }
    }
    Ok(())
}

fn convert_status(target: &Target) -> Outcome {
    for (from, to, value, wanted) in [
        (Q8_0, F16, 125_000.0, SATURATED),
        (Q8_0, Turbo4, 125_000.0, SATURATED),
        (Turbo4, Q8_0, f32::NAN, NON_FINITE),
        (Turbo4, Turbo3, f32::NAN, NON_FINITE),
    ] {
        let mut source = random_rows(&mut Rng::with_seed(7), from, [1, 3, 2, 128]);
        source.set_row([0, 2, 1], &[value; 128]);
        let (_, status) = converted(target, &source, to, Placement::default())?;
        target.expect(
            status == wanted,
            format_args!("{value} from {from} to {to}: {status:#x} is {wanted:#x}"),
        );
    }
    Ok(())
}
