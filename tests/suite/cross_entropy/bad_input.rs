//! Each broken rule gives an error that names it, and nothing is written.

use turbo_fattn::ErrorKind::{self, Invalid, Unsupported};
use turbo_fattn::Format::{Bf16, F16, F32, Q8_0};
use turbo_fattn::{CrossEntropy, Device, LossOutputs, Reduction, Stream, Upstream};

use crate::harness::{Arena, Argument, DEVICES, GPU, Need, Outcome, Suite, Target};

pub fn register(suite: &mut Suite) {
    tests!(suite, DEVICES, Need::Cublas, [arguments, options, workspace]);
    tests!(suite, GPU, Need::Cublas, [host_memory_in_a_gpu_call]);
}

const TOKENS: usize = 6;
const CLASSES: usize = 40;
const HIDDEN: usize = 32;

#[derive(Clone, Copy)]
struct Call {
    x: Argument,
    w: Argument,
    targets: Argument,
    bias: Argument,
    class_weights: Argument,
    upstream: Argument,
    loss: Argument,
    dx: Argument,
    dw: Argument,
    db: Argument,
    predictions: Argument,
    accuracy: Argument,
    workspace: Argument,
}

type Options = fn(CrossEntropy<'static>) -> CrossEntropy<'static>;

impl Call {
    fn new(stream: &Stream) -> Outcome<(Self, Arena)> {
        let mut arena = Arena::new(stream, 13)?;
        let [x, dx, w, dw, bias, db] =
            [[2, TOKENS / 2, 1, HIDDEN], [1, CLASSES, 1, HIDDEN], [1, 1, 1, CLASSES]]
                .map(|shape| [(); 2].map(|()| arena.argument(F16, shape)))
                .as_flattened()
                .try_into()?;
        let [targets, predictions, class_weights, upstream, loss, accuracy, workspace] =
            [2 * TOKENS, 2 * TOKENS, CLASSES, TOKENS, TOKENS, TOKENS, 0]
                .map(|words| arena.argument(F32, [1, 1, 1, words]));
        let call = Self {
            x,
            w,
            targets,
            bias,
            class_weights,
            upstream,
            loss,
            dx,
            dw,
            db,
            predictions,
            accuracy,
            workspace,
        };
        Ok((call, arena))
    }

    fn parts(&self, options: Options) -> (CrossEntropy<'static>, LossOutputs<'static>) {
        // SAFETY: each test keeps its arena until its stream is done.
        unsafe {
            let call = CrossEntropy::new(self.x.tensor(), self.w.tensor(), self.targets.memory())
                .bias(self.bias.tensor())
                .class_weights(self.class_weights.memory())
                .upstream(Upstream::PerToken(self.upstream.memory()))
                .reduction(Reduction::None)
                .workspace_limit(1 << 16);
            let outputs = LossOutputs::new(self.loss.memory_mut())
                .dx(self.dx.tensor_mut())
                .dw(self.dw.tensor_mut())
                .db(self.db.tensor_mut())
                .predictions(self.predictions.memory_mut())
                .accuracy(self.accuracy.memory_mut());
            (options(call), outputs)
        }
    }

    fn run(&self, stream: &Stream, options: Options) -> turbo_fattn::Result<()> {
        let (call, outputs) = self.parts(options);
        // SAFETY: as in `parts`.
        call.run(stream, outputs, unsafe { self.workspace.memory_mut() })
    }
}

/// Ends a test: the refused calls wrote nothing, and the unbroken one is accepted.
fn conclude(target: &Target, call: Call, arena: Arena) -> Outcome {
    target.expect(arena.is_untouched()?, "nothing was written");
    target.note("the call as it was", call.run(&target.stream, |call| call));
    Ok(target.stream.synchronize()?)
}

fn arguments(target: &Target) -> Outcome {
    type Break = fn(&mut Call);
    let (sound, arena) = Call::new(&target.stream)?;
    let cases: &[(Break, ErrorKind, &[&str])] = &[
        (|call| call.x.layout.format = Q8_0, Invalid, &["x:", "q8_0"]),
        (|call| call.w.layout.format = Bf16, Invalid, &["w:", "f16", "bf16"]),
        (|call| call.w.layout.shape[3] = 16, Invalid, &["w:", "32", "16"]),
        (|call| call.w.layout.shape[1] = 0, Invalid, &["w:", "no values"]),
        (|call| call.w.layout.shape[1] = 1 << 29, Unsupported, &["w:", "classes", "limit"]),
        (|call| call.x.layout.shape[..2].fill(1 << 20), Unsupported, &["x:", "tokens", "limit"]),
        (|call| call.w.layout.strides[1] = 2, Unsupported, &["w:", "overlap"]),
        (|call| call.w.layout.shape = [2, 19, 1, HIDDEN], Unsupported, &["w:", "evenly spaced"]),
        (|call| call.bias.layout.shape[3] = 39, Invalid, &["bias:", "[1, 1, 1, 40]"]),
        (|call| call.dx.layout.shape = [1, TOKENS, 1, HIDDEN], Invalid, &["dx:", "[2, 3, 1, 32]"]),
        (|call| call.dw.layout.shape[1] = 39, Invalid, &["dw:", "shape"]),
        (|call| call.dw.layout.format = Bf16, Invalid, &["dw:", "f32 or w's f16"]),
        (|call| call.db.layout.shape = [1, CLASSES, 1, 1], Invalid, &["db:", "shape"]),
        (|call| call.dx.layout.strides[0] = 0, Invalid, &["dx:", "overlap"]),
        (|call| call.x.nullify(), Invalid, &["x:", "null"]),
        (|call| call.loss.nullify(), Invalid, &["loss:", "null"]),
        (|call| call.w.shorten(), Invalid, &["w:", "too short"]),
        (|call| call.targets.shorten(), Invalid, &["targets:", "too short"]),
        (|call| call.class_weights.shorten(), Invalid, &["class_weights:", "too short"]),
        (|call| call.upstream.shorten(), Invalid, &["upstream:", "too short"]),
        (|call| call.loss.shorten(), Invalid, &["loss:", "too short"]),
        (|call| call.dw.shorten(), Invalid, &["dw:", "too short"]),
        (|call| call.predictions.shorten(), Invalid, &["predictions:", "too short"]),
        (|call| call.accuracy.shorten(), Invalid, &["accuracy:", "too short"]),
        (|call| call.x.advance(1), Invalid, &["x:", "aligned"]),
        (|call| call.targets.advance(4), Invalid, &["targets:", "8 bytes"]),
        (|call| call.workspace.advance(8), Invalid, &["workspace:", "16 bytes"]),
        (|call| call.dx.alias(call.x), Invalid, &["dx:", "overlap x"]),
        (|call| call.dw.alias(call.w), Invalid, &["dw:", "overlap w"]),
        (|call| call.predictions.alias(call.targets), Invalid, &["predictions:", "overlap targets"]),
        (|call| call.workspace.alias(call.db), Invalid, &["workspace:", "overlap db"]),
    ];
    for &(break_rule, kind, words) in cases {
        let mut call = sound;
        break_rule(&mut call);
        target.expect_error(call.run(&target.stream, |call| call), kind, words);
    }
    conclude(target, sound, arena)
}

fn options(target: &Target) -> Outcome {
    let (call, arena) = Call::new(&target.stream)?;
    let cases: [(Options, &str); 10] = [
        (|call| call.label_smoothing(1.5), "label_smoothing:"),
        (|call| call.label_smoothing(-0.1), "label_smoothing:"),
        (|call| call.label_smoothing(f32::NAN), "label_smoothing:"),
        (|call| call.softcap(-1.0), "softcap:"),
        (|call| call.softcap(f32::INFINITY), "softcap:"),
        (|call| call.z_loss(-1.0), "z_loss:"),
        (|call| call.z_loss(f32::NAN), "z_loss:"),
        (|call| call.gradient_scale(f32::INFINITY), "gradient_scale:"),
        (|call| call.reduction(Reduction::Mean), "upstream:"),
        (|call| call.workspace_limit(0), "workspace_limit:"),
    ];
    for (options, name) in cases {
        let (operator, outputs) = call.parts(options);
        target.expect_error(operator.plan(target.stream.device(), &outputs), Invalid, &[name]);
        target.expect_error(call.run(&target.stream, options), Invalid, &[name]);
    }
    conclude(target, call, arena)
}

/// The plan's size is enough from any aligned address, and one byte less is not.
fn workspace(target: &Target) -> Outcome {
    let (mut call, arena) = Call::new(&target.stream)?;
    let (operator, outputs) = call.parts(|call| call);
    let needed = operator.plan(target.stream.device(), &outputs)?.workspace_bytes();
    call.workspace.advance(16);
    call.workspace.len = needed - 1;
    target.expect_error(call.run(&target.stream, |call| call), Invalid, &["workspace:", &needed.to_string()]);
    call.workspace.len = needed;
    conclude(target, call, arena)
}

fn host_memory_in_a_gpu_call(target: &Target) -> Outcome {
    let ((sound, arena), (on_host, _host_arena)) =
        (Call::new(&target.stream)?, Call::new(&Stream::new(Device::Cpu)?)?);
    for (call, name) in [
        (Call { targets: on_host.targets, ..sound }, "targets:"),
        (Call { loss: on_host.loss, ..sound }, "loss:"),
    ] {
        target.expect_error(call.run(&target.stream, |call| call), Invalid, &[name, "host memory"]);
    }
    conclude(target, sound, arena)
}
