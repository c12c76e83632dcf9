//! Each broken rule of append and the row operators gives an error that names the argument, and writes nothing.

use turbo_fattn::ErrorKind::Invalid;
use turbo_fattn::Format::{F16, F32, Q8_0, Turbo3, Turbo4};
use turbo_fattn::{Append, Device, RowIndices, Stream, TensorMut, decode, encode, rotate, unrotate};

use crate::codec::Operator;
use crate::harness::{Arena, Argument, DEVICES, GPU, Outcome, Suite, Target};

pub fn register(suite: &mut Suite) {
    tests!(suite, DEVICES, [append_shapes, append_memory, row_operators]);
    tests!(suite, GPU, [host_pointers]);
}

#[derive(Clone, Copy)]
struct Call {
    k: Argument,
    k_cache: Argument,
    v: Argument,
    v_cache: Argument,
    rows: Argument,
    status: Argument,
    /// Without it, `rows` is used.
    first_row: Option<usize>,
}

impl Call {
    fn run(self, stream: &Stream) -> turbo_fattn::Result<()> {
        // SAFETY: each test keeps its arenas, and the work is done before this returns.
        unsafe {
            let (k, k_cache) = (self.k.tensor(), self.k_cache.tensor_mut());
            let append = match self.first_row {
                Some(row) => Append::at(row, k, k_cache),
                None => Append::scatter(RowIndices::I64(self.rows.memory()), k, k_cache),
            };
            append
                .values(self.v.tensor(), self.v_cache.tensor_mut())
                .status(self.status.memory_mut())
                .run(stream)?;
        }
        stream.synchronize()
    }
}

/// The argument that the error names, a word of the rule, and how to break it.
type Fault<'a> = (&'a str, &'a str, &'a dyn Fn(&mut Call));

fn check(target: &Target, faults: &[Fault<'_>]) -> Outcome {
    let mut arena = Arena::new(&target.stream, 6)?;
    let good = Call {
        k: arena.argument(F32, [2, 3, 2, 128]),
        k_cache: arena.argument(Turbo4, [2, 10, 2, 128]),
        v: arena.argument(F16, [2, 3, 2, 128]),
        v_cache: arena.argument(Q8_0, [2, 10, 2, 128]),
        rows: arena.argument(F32, [1, 1, 6, 2]),
        status: arena.argument(F32, [1; 4]),
        first_row: Some(7),
    };
    for &(name, rule, spoil) in faults {
        let mut call = Call { first_row: good.first_row.filter(|_| name != "rows"), ..good };
        spoil(&mut call);
        target.expect_error(call.run(&target.stream), Invalid, &[&format!("{name}:"), rule]);
    }
    target.expect(arena.is_untouched()?, "the refused calls wrote nothing");
    good.run(&target.stream)?;
    target.expect(!arena.is_untouched()?, "the unspoilt call writes");
    Ok(())
}

fn append_shapes(target: &Target) -> Outcome {
    check(
        target,
        &[
            ("k", "format", &|call| call.k.layout.format = Turbo4),
            ("k", "batch", &|call| call.k.layout.shape[0] = 1),
            ("k", "heads", &|call| call.k.layout.shape[2] = 1),
            ("v", "head size", &|call| call.v.layout.shape[3] = 64),
            ("v", "tokens", &|call| call.v.layout.shape[1] = 2),
            ("v_cache", "32", &|call| (call.v.layout.shape[3], call.v_cache.layout.shape[3]) = (80, 80)),
            ("k_cache", "do not fit", &|call| call.first_row = Some(8)),
            ("k_cache", "do not fit", &|call| call.first_row = Some(usize::MAX)),
            ("v_cache", "do not fit", &|call| call.v_cache.layout.shape[1] = 9),
            ("k_cache", "overflow", &|call| call.k_cache.layout.strides[1] = 1 << 62),
        ],
    )
}

type Field = fn(&mut Call) -> &mut Argument;

const ARGUMENTS: [(&str, Field); 6] = [
    ("k", |call| &mut call.k),
    ("k_cache", |call| &mut call.k_cache),
    ("v", |call| &mut call.v),
    ("v_cache", |call| &mut call.v_cache),
    ("rows", |call| &mut call.rows),
    ("status", |call| &mut call.status),
];

fn append_memory(target: &Target) -> Outcome {
    for (name, field) in ARGUMENTS {
        check(
            target,
            &[
                (name, "null", &|call| field(call).nullify()),
                (name, "short", &|call| field(call).shorten()),
                (name, "aligned", &|call| field(call).advance(1)),
            ],
        )?;
    }
    check(
        target,
        &[
            ("rows", "8 bytes", &|call| call.rows.advance(4)),
            ("k_cache", "overlap", &|call| call.k_cache.layout.strides[1] = 66),
            ("k_cache", "overlap v", &|call| call.k_cache.alias(call.v)),
            ("v_cache", "overlap k_cache", &|call| call.v_cache.alias(call.k_cache)),
            ("status", "overlap v_cache", &|call| call.status.alias(call.v_cache)),
        ],
    )
}

fn host_pointers(target: &Target) -> Outcome {
    let mut host = Arena::new(&Stream::new(Device::Cpu)?, 1)?;
    let on_host = host.argument(F32, [1; 4]);
    for (name, field) in ARGUMENTS {
        check(target, &[(name, "host memory", &|call| field(call).alias(on_host))])?;
    }
    target.expect(host.is_untouched()?, "the host's memory is untouched");
    Ok(())
}

fn row_operators(target: &Target) -> Outcome {
    let encode: Operator =
        |stream, source, destination: TensorMut<'_>| encode(stream, source, destination, None);
    for (operator, (from, from_dim), (to, to_dim), words) in [
        (encode, (Q8_0, 128), (Turbo3, 128), ["source:", "format"]),
        (encode, (F32, 128), (Turbo3, 64), ["destination:", "shape"]),
        (encode, (F32, 80), (Q8_0, 80), ["destination:", "32"]),
        (encode, (F32, 0), (F16, 0), ["source:", "no values"]),
        (decode, (Turbo3, 128), (Q8_0, 128), ["destination:", "format"]),
        (decode, (Turbo3, 64), (F32, 128), ["destination:", "shape"]),
        (rotate, (F32, 64), (F32, 64), ["destination:", "128"]),
        (rotate, (Turbo3, 128), (F32, 128), ["source:", "format"]),
        (unrotate, (F32, 64), (F32, 64), ["destination:", "128"]),
    ] {
        let mut arena = Arena::new(&target.stream, 2)?;
        let (source, destination) =
            (arena.argument(from, [1, 2, 2, from_dim]), arena.argument(to, [1, 2, 2, to_dim]));
        // SAFETY: the arena is read, which waits for the stream, before it is dropped.
        let result = unsafe { operator(&target.stream, source.tensor(), destination.tensor_mut()) };
        target.expect_error(result, Invalid, &words);
        target.expect(arena.is_untouched()?, "the refused call wrote nothing");
    }
    for operator in [encode, decode, rotate, unrotate] {
        let long_row = turbo_fattn::Layout::packed(F32, [1, 1, 1, 3 << 28]);
        let (source, nowhere) = (turbo_fattn::Tensor::placeholder(long_row), turbo_fattn::MemoryMut::none());
        let result = operator(&target.stream, source, TensorMut::new(nowhere, long_row));
        target.expect_error(result, turbo_fattn::ErrorKind::Unsupported, &["source:", "values in a row"]);

        let mut arena = Arena::new(&target.stream, 1)?;
        let both = arena.argument(F32, [1, 2, 2, 128]);
        // SAFETY: as above.
        let result = unsafe { operator(&target.stream, both.tensor(), both.tensor_mut()) };
        target.expect_error(result, Invalid, &["destination:", "overlap source"]);
        target.expect(arena.is_untouched()?, "the refused call wrote nothing");
    }
    Ok(())
}
