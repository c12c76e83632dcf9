//! Calls that break one rule each. They must say which, and write nothing.

use turbo_fattn::ErrorKind::{self, Invalid, Unsupported};
use turbo_fattn::Format::{Bf16, F16, F32};
use turbo_fattn::{Lightning, Path, Settings, Stream};

use super::PLANNED;
use super::case::refuses_bf16;
use crate::harness::{Arena, Argument, MMA, Outcome, Suite, Target};

pub fn register(suite: &mut Suite) {
    tests!(suite, PLANNED, [bad_rows_and_options, bad_states, bad_memory]);
    tests!(suite, MMA, [limits_of_a_gpu]);
}

const ROWS: [usize; 4] = [1, 100, 2, 64];
const POOL: [usize; 4] = [2, 2, 64, 64];

#[derive(Clone)]
struct Call {
    q: Argument,
    k: Argument,
    v: Argument,
    out: Argument,
    rates: Argument,
    starts: Argument,
    workspace: Argument,
    status: Argument,
    state: Option<Argument>,
    initial_state: Option<Argument>,
    final_state: Option<Argument>,
    slots: Option<Argument>,
    /// A pool that the call does not use yet.
    spare: Argument,
    count: usize,
    most_tokens: usize,
    scale: f32,
    settings: Settings,
}

impl Call {
    fn new(arena: &mut Arena) -> Self {
        let [q, k, v, out, rates, starts, workspace, status, slots] =
            [(); 9].map(|()| arena.argument(F16, ROWS));
        let [state, spare] = [(); 2].map(|()| arena.argument(F32, POOL));
        let (state, slots, settings) = (Some(state), Some(slots), Settings::default());
        let (initial_state, final_state, count, most_tokens, scale) = (None, None, 2, 100, 1.0);
        Self {
            q,
            k,
            v,
            out,
            rates,
            starts,
            workspace,
            status,
            state,
            initial_state,
            final_state,
            slots,
            spare,
            count,
            most_tokens,
            scale,
            settings,
        }
    }

    fn rows(&mut self) -> [&mut Argument; 4] {
        [&mut self.q, &mut self.k, &mut self.v, &mut self.out]
    }

    fn pool(&mut self) -> &mut Argument {
        self.state.as_mut().expect("a new call has a state")
    }

    fn run(&self, stream: &Stream) -> turbo_fattn::Result<()> {
        // SAFETY: the arena outlives the call, and waits for the stream when it is compared.
        unsafe {
            let mut call =
                Lightning::new(self.q.tensor(), self.k.tensor(), self.v.tensor(), self.rates.memory())
                    .ragged(self.count, self.starts.memory(), self.most_tokens)
                    .scale(self.scale)
                    .status(self.status.memory_mut())
                    .settings(&self.settings);
            call = self.state.iter().fold(call, |call, pool| call.state(pool.tensor_mut()));
            call = self.initial_state.iter().fold(call, |call, pool| call.initial_state(pool.tensor()));
            call = self.final_state.iter().fold(call, |call, pool| call.final_state(pool.tensor_mut()));
            call = self.slots.iter().fold(call, |call, slots| call.slots(slots.memory()));
            call.run(stream, self.out.tensor_mut(), self.workspace.memory_mut())
        }
    }
}

type Refusal = (fn(&mut Call), ErrorKind, &'static [&'static str]);

fn expect_refusals(target: &Target, refusals: &[Refusal]) -> Outcome {
    let mut arena = Arena::new(&target.stream, 11)?;
    let good = Call::new(&mut arena);
    for &(spoil, kind, words) in refusals {
        let mut call = good.clone();
        spoil(&mut call);
        target.expect_error(call.run(&target.stream), kind, words);
    }
    target.expect(arena.is_untouched()?, "refused calls write nothing");
    target.note("the call that they were made from", good.run(&target.stream));
    Ok(target.stream.synchronize()?)
}

fn bad_rows_and_options(target: &Target) -> Outcome {
    expect_refusals(
        target,
        &[
            (|call| call.q.layout.format = F32, Unsupported, &["q:", "f16 or bf16"]),
            (|call| call.v.layout.format = Bf16, Unsupported, &["v:", "f16 like q"]),
            (|call| call.out.layout.format = F32, Unsupported, &["out:", "f16 like q"]),
            (|call| call.k.layout.shape[2] = 1, Invalid, &["k:", "[1, 100, 2, 64]"]),
            (|call| call.v.layout.shape[1] = 99, Invalid, &["v:", "shape"]),
            (|call| call.out.layout.shape[3] = 128, Invalid, &["out:", "shape"]),
            (|call| call.q.layout.shape[3] = 96, Unsupported, &["q:", "64 or 128"]),
            (|call| call.v.layout.shape[3] = 256, Unsupported, &["v:", "64 or 128"]),
            (|call| call.q.layout.shape[1] = 1 << 28, Unsupported, &["q:", "limit"]),
            (
                |call| call.rows().into_iter().for_each(|rows| rows.layout.shape[0] = 2),
                Invalid,
                &["batch of 1"],
            ),
            (|call| call.count = usize::MAX, Unsupported, &["sequences:", "limit"]),
            (|call| call.most_tokens = 0, Invalid, &["most_tokens"]),
            (|call| call.scale = f32::NAN, Invalid, &["scale", "finite"]),
            (|call| call.settings.splits = Some(0), Invalid, &["splits"]),
        ],
    )
}

/// With K = V, swapping the last two axes changes only a stride.
fn transposed(mut pool: Argument) -> Option<Argument> {
    pool.layout.strides[2] = 4;
    Some(pool)
}

fn bad_states(target: &Target) -> Outcome {
    expect_refusals(
        target,
        &[
            (
                |call| call.state = transposed(call.spare),
                Invalid,
                &["state:", "K must be contiguous", "transposed"],
            ),
            (
                |call| (call.state, call.initial_state) = (None, transposed(call.spare)),
                Invalid,
                &["initial_state:", "K must be contiguous"],
            ),
            (
                |call| (call.state, call.final_state) = (None, transposed(call.spare)),
                Invalid,
                &["final_state:", "K must be contiguous"],
            ),
            (|call| call.pool().layout.strides[2] *= 2, Invalid, &["state:", "K must be contiguous"]),
            (|call| call.pool().layout.format = F16, Invalid, &["state:", "f32"]),
            (|call| call.pool().layout.shape[1] = 1, Invalid, &["state:", "[slots, heads, V, K]"]),
            (|call| (call.slots, call.count) = (None, 1), Invalid, &["state:", "[1, 2, 64, 64]"]),
            (|call| call.pool().layout.strides[0] = 0, Invalid, &["state:", "overlap"]),
            (|call| call.state = None, Invalid, &["slots:", "no state"]),
            (|call| call.initial_state = Some(call.spare), Invalid, &["state:", "excludes"]),
            (
                |call| (call.initial_state, call.final_state) = (call.state, call.state.take()),
                Invalid,
                &["final_state:", "overlap initial_state"],
            ),
        ],
    )
}

fn bad_memory(target: &Target) -> Outcome {
    expect_refusals(
        target,
        &[
            (|call| call.k.shorten(), Invalid, &["k:", "too short"]),
            (|call| call.out.nullify(), Invalid, &["out:", "null"]),
            (|call| call.pool().shorten(), Invalid, &["state:", "too short"]),
            (|call| call.rates.len = 7, Invalid, &["rates:", "8 are needed"]),
            (|call| call.starts.len = 8, Invalid, &["starts:", "12 are needed"]),
            (
                |call| call.slots.iter_mut().for_each(|slots| slots.len = 4),
                Invalid,
                &["slots:", "8 are needed"],
            ),
            (|call| call.rates.advance(2), Invalid, &["rates:", "aligned"]),
            (|call| call.out.alias(call.v), Invalid, &["out:", "overlap v"]),
            (|call| call.status.alias(call.out), Invalid, &["status:", "overlap out"]),
        ],
    )
}

fn limits_of_a_gpu(target: &Target) -> Outcome {
    fn force_mma(call: &mut Call) -> &mut Call {
        call.settings.path = Some(Path::Mma);
        call
    }
    let mut refusals: Vec<Refusal> = vec![
        (|call| call.v.advance(8), Unsupported, &["v:", "16 bytes"]),
        (|call| call.out.layout.strides[1] += 8, Unsupported, &["out:", "16 bytes"]),
        (|call| call.settings.path = Some(Path::Cpu), Unsupported, &["cpu path", "a GPU"]),
        (|call| force_mma(call).settings.shared_memory_limit = Some(4096), Unsupported, &["shared memory"]),
        (
            |call| (call.settings.splits, call.workspace.len) = (Some(2), 131_071),
            Invalid,
            &["workspace:", "131072"],
        ),
    ];
    if refuses_bf16(target) {
        let in_bf16 =
            |call: &mut Call| force_mma(call).rows().into_iter().for_each(|rows| rows.layout.format = Bf16);
        refusals.push((in_bf16, Unsupported, &["sm_75", "bf16"]));
    }
    expect_refusals(target, &refusals)
}
