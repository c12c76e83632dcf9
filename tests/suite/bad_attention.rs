//! Each broken rule of attention gives an error that names the argument, and writes nothing.

use turbo_fattn::ErrorKind::{self, Invalid, NoDevice, Unsupported};
use turbo_fattn::Format::{F16, F32, Q4_0, Q8_0, Turbo4};
use turbo_fattn::{Attention, Buffer, Device, Path, Settings, Stream};

use crate::harness::{Arena, Argument, Case, DEVICES, GPU, HOST, Outcome, POISON, Suite, Target};

pub fn register(suite: &mut Suite) {
    tests!(suite, DEVICES, [shapes, formats_and_options, memory, buffer_bounds, too_large_an_allocation]);
    tests!(suite, GPU, [host_pointers, memory_of_another_stream]);
    tests!(suite, HOST, [missing_gpu]);
}

#[derive(Clone, Copy)]
struct Call {
    q: Argument,
    k: Argument,
    v: Argument,
    mask: Argument,
    sinks: Argument,
    out: Argument,
    workspace: Argument,
    options: for<'a> fn(Attention<'a>) -> Attention<'a>,
}

impl Call {
    fn new(arena: &mut Arena) -> Self {
        Self {
            q: arena.argument(F32, [2, 3, 4, 128]),
            k: arena.argument(Turbo4, [2, 20, 2, 128]),
            v: arena.argument(Q8_0, [2, 20, 2, 128]),
            mask: arena.argument(F16, [1, 3, 1, 20]),
            sinks: arena.argument(F32, [1, 1, 1, 4]),
            out: arena.argument(F32, [2, 3, 4, 128]),
            workspace: arena.argument(F32, [1; 4]),
            options: |call| call,
        }
    }

    fn run(self, stream: &Stream) -> turbo_fattn::Result<()> {
        let settings = Settings { splits: Some(2), ..Settings::default() };
        // SAFETY: each test keeps its arenas, and the work is done before this returns.
        unsafe {
            let call = Attention::new(self.q.tensor(), self.k.tensor(), self.v.tensor());
            let call = call.mask(self.mask.tensor()).sinks(self.sinks.memory()).settings(&settings);
            (self.options)(call).run(stream, self.out.tensor_mut(), self.workspace.memory_mut())?;
        }
        stream.synchronize()
    }
}

/// The kind of error, the argument that it names, a word of the rule, and how to break it.
type Fault<'a> = (ErrorKind, &'a str, &'a str, &'a dyn Fn(&mut Call));

fn check(target: &Target, faults: &[Fault<'_>]) -> Outcome {
    let mut arena = Arena::new(&target.stream, 7)?;
    let good = Call::new(&mut arena);
    for &(kind, name, rule, spoil) in faults {
        let mut call = good;
        spoil(&mut call);
        target.expect_error(call.run(&target.stream), kind, &[&format!("{name}:"), rule]);
    }
    target.expect(arena.is_untouched()?, "the refused calls wrote nothing");
    good.run(&target.stream)?;
    target.expect(!arena.is_untouched()?, "the unspoilt call writes");
    Ok(())
}

fn shapes(target: &Target) -> Outcome {
    check(
        target,
        &[
            (Invalid, "q", "multiple", &|call| call.q.layout.shape[2] = 3),
            (Invalid, "q", "multiple", &|call| call.q.layout.shape[2] = 0),
            (Invalid, "q", "head size", &|call| call.q.layout.shape[3] = 64),
            (Invalid, "k", "batch", &|call| call.k.layout.shape[0] = 3),
            (Invalid, "k", "no values", &|call| call.k.layout.shape[2] = 0),
            (Invalid, "k", "no values", &|call| call.k.layout.shape[3] = 0),
            (Invalid, "v", "tokens", &|call| call.v.layout.shape[1] = 19),
            (Invalid, "v", "heads", &|call| call.v.layout.shape[2] = 1),
            (Invalid, "v", "32", &|call| call.v.layout.shape[3] = 80),
            (Invalid, "k", "32", &|call| (call.k.layout.format, call.k.layout.shape[3]) = (Q4_0, 112)),
            (Invalid, "out", "shape", &|call| call.out.layout.shape[1] = 2),
            (Invalid, "out", "shape", &|call| call.out.layout.shape[3] = 256),
            (Invalid, "mask", "shape", &|call| call.mask.layout.shape[0] = 3),
            (Invalid, "mask", "shape", &|call| call.mask.layout.shape[1] = 2),
            (Invalid, "mask", "shape", &|call| call.mask.layout.shape[2] = 2),
            (Invalid, "mask", "shape", &|call| call.mask.layout.shape[3] = 19),
            (Unsupported, "k", "640", &|call| call.k.layout.shape[3] = 768),
            (Unsupported, "k", "multiple of 8", &|call| call.k.layout.shape[3] = 100),
            (Unsupported, "v", "512", &|call| call.v.layout.shape[3] = 640),
            (Unsupported, "k", "limit", &|call| call.k.layout.shape[1] = (1 << 30) + 1),
            (Unsupported, "q", "limit", &|call| call.q.layout.shape[1] = 1 << 28),
            (Invalid, "k", "overflow", &|call| call.k.layout.strides[1] = usize::MAX / 8 + 1),
            (Invalid, "q", "overflow", &|call| call.q.layout.shape[1] = usize::MAX),
        ],
    )
}

fn formats_and_options(target: &Target) -> Outcome {
    check(
        target,
        &[
            (Invalid, "q", "format", &|call| call.q.layout.format = Turbo4),
            (Invalid, "out", "format", &|call| call.out.layout.format = Q8_0),
            (Invalid, "mask", "f16", &|call| call.mask.layout.format = F32),
            (Invalid, "scale", "finite", &|call| call.options = |call| call.scale(f32::NAN)),
            (Invalid, "scale", "finite", &|call| call.options = |call| call.scale(f32::INFINITY)),
            (Invalid, "softcap", "positive", &|call| call.options = |call| call.softcap(-1.0)),
            (Invalid, "softcap", "finite", &|call| call.options = |call| call.softcap(f32::INFINITY)),
            (Invalid, "max_bias", "finite", &|call| call.options = |call| call.max_bias(f32::NAN)),
            (Invalid, "window", "at least 1", &|call| call.options = |call| call.window(0)),
            (Unsupported, "first_position", "limit", &|call| {
                call.options = |call| call.first_position(i64::MIN)
            }),
            (Invalid, "q", "128", &|call| {
                (call.q.layout.shape[3], call.k.layout.shape[3]) = (64, 64);
                call.options = |call| call.query_rotated(true);
            }),
        ],
    )
}

type Field = fn(&mut Call) -> &mut Argument;

const ARGUMENTS: [(&str, Field); 7] = [
    ("q", |call| &mut call.q),
    ("k", |call| &mut call.k),
    ("v", |call| &mut call.v),
    ("mask", |call| &mut call.mask),
    ("sinks", |call| &mut call.sinks),
    ("out", |call| &mut call.out),
    ("workspace", |call| &mut call.workspace),
];

fn memory(target: &Target) -> Outcome {
    for (name, field) in ARGUMENTS {
        check(
            target,
            &[
                (Invalid, name, "null", &|call| field(call).nullify()),
                (Invalid, name, "short", &|call| field(call).shorten()),
                (Invalid, name, "aligned", &|call| field(call).advance(1)),
            ],
        )?;
    }
    for (name, field) in &ARGUMENTS[..5] {
        let rule = format!("overlap {name}");
        check(
            target,
            &[
                (Invalid, "out", &rule, &|call| {
                    let input = *field(call);
                    call.out.alias(input);
                }),
                (Invalid, "workspace", &rule, &|call| {
                    let input = *field(call);
                    call.workspace.alias(input);
                }),
            ],
        )?;
    }
    check(
        target,
        &[
            (Invalid, "q", "aligned", &|call| call.q.layout.strides[2] += 2),
            (Invalid, "k", "aligned", &|call| call.k.layout.strides[1] += 1),
            (Invalid, "workspace", "16", &|call| call.workspace.advance(8)),
            (Invalid, "workspace", "overlap out", &|call| call.workspace.alias(call.out)),
            (Invalid, "out", "overlap", &|call| call.out.layout.strides[1] = 0),
            (Invalid, "out", "overlap", &|call| call.out.layout.strides[2] -= 4),
        ],
    )
}

fn host_pointers(target: &Target) -> Outcome {
    let mut host = Arena::new(&Stream::new(Device::Cpu)?, 1)?;
    let on_host = host.argument(F32, [1; 4]);
    for (name, field) in ARGUMENTS {
        check(target, &[(Invalid, name, "host memory", &|call| field(call).alias(on_host))])?;
    }
    target.expect(host.is_untouched()?, "the host's memory is untouched");

    let mut gpu = Arena::new(&target.stream, 1)?;
    let on_gpu = gpu.argument(F32, [1; 4]);
    let cpu = Target::new(Path::Cpu)?
        .conclude(|cpu| check(cpu, &[(Invalid, "k", "GPU", &|call| call.k.alias(on_gpu))]));
    target.note("GPU memory in a call on the CPU", cpu);
    Ok(())
}

fn memory_of_another_stream(target: &Target) -> Outcome {
    let problem = target.problem(&Case::new((Turbo4, Turbo4)));
    for (device, rule) in [(target.stream.device(), "stream"), (Device::Cpu, "host memory")] {
        let mut staged = problem.stage(&target.stream)?;
        staged.v = problem.v.upload(&Stream::new(device)?)?;
        let mut out = problem.blank_output(&target.stream)?;
        let mut workspace = Buffer::zeroed(&target.stream, target.plan(&problem.case)?.workspace_bytes())?;
        let result = staged.attention().run(&target.stream, out.tensor_mut(), &mut workspace);
        target.expect_error(result, Invalid, &["v:", rule]);
        target.expect(out.download()?.bytes.iter().all(|&byte| byte == POISON), "the output is untouched");
    }
    Ok(())
}

fn buffer_bounds(target: &Target) -> Outcome {
    let mut buffer = Buffer::zeroed(&target.stream, 8)?;
    for offset in [5, 9, usize::MAX] {
        target.expect_error(buffer.write(offset, &[1u32]), Invalid, &["do not fit"]);
        target.expect_error(buffer.read(offset, &mut [1u32]), Invalid, &["do not fit"]);
    }
    target.expect(buffer.to_vec::<u8>()? == [0; 8], "the buffer is untouched");
    target.expect_error(Buffer::zeroed(&target.stream, usize::MAX), Invalid, &["len:"]);
    Ok(())
}

/// A sanitizer reports the failed CUDA call, so this goes with the large tests.
fn too_large_an_allocation(target: &Target) -> Outcome {
    target.expect_error(Buffer::zeroed(&target.stream, 1 << 60), ErrorKind::OutOfMemory, &["memory"]);
    target.note("a call after the failed allocation", check(target, &[]));
    Ok(())
}

fn missing_gpu(target: &Target) -> Outcome {
    for ordinal in [1000, usize::MAX] {
        target.expect_error(Stream::new(Device::Cuda(ordinal)), NoDevice, &["GPU"]);
        target.expect_error(Device::Cuda(ordinal).name(), NoDevice, &["GPU"]);
    }
    Ok(())
}
