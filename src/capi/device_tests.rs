//! Every operator takes its device from its inputs. The GPUs are made up, so this runs on any machine.

use std::ffi::CStr;
use std::{mem, ptr};

use super::attention::{tfa_attention, tfa_attention_params};
use super::copy::{tfa_copy_pages, tfa_copy_pages_params};
use super::cross_entropy::{tfa_cross_entropy, tfa_cross_entropy_params};
use super::failure::{TFA_CUDA_ERROR, TFA_INVALID, TFA_OK, TFA_UNSUPPORTED, tfa_last_error};
use super::lightning::{tfa_lightning, tfa_lightning_params};
use super::merge::{tfa_merge, tfa_merge_params};
use super::shift::{tfa_shift, tfa_shift_params};
use super::sized::SizedStruct;
use super::tensor::{TFA_FORMAT_BF16, TFA_FORMAT_F16, TFA_FORMAT_F32, tfa_memory, tfa_tensor};
use super::write::{self, tfa_append, tfa_append_params, tfa_convert_params};
use crate::cuda::made_up::{CURRENT, GPUS, IS_BROKEN, QUEUED, Queued, address_on};

const STREAM: usize = 0x5710;
const ROWS: [i64; 4] = [1, 4, 2, 128];

/// Hands out memory on one GPU, but for one stray argument, which is on the next.
struct Arguments {
    ordinal: usize,
    stray: Option<usize>,
    count: usize,
}

impl Arguments {
    fn on(ordinal: usize) -> Self {
        Self { ordinal, stray: None, count: 0 }
    }

    fn memory(&mut self) -> tfa_memory {
        let ordinal = (self.ordinal + usize::from(self.stray == Some(self.count))) % GPUS.len();
        self.count += 1;
        tfa_memory { data: address_on(ordinal, self.count << 30), bytes: 1 << 30 }
    }

    fn tensor(&mut self, format: i32, shape: [i64; 4]) -> tfa_tensor {
        let tfa_memory { data, bytes } = self.memory();
        tfa_tensor { data, bytes, format: format.into(), shape, strides: [0; 3] }
    }

    fn halves<const N: usize>(&mut self, shape: [i64; 4]) -> [tfa_tensor; N] {
        [(); N].map(|()| self.tensor(TFA_FORMAT_F16, shape))
    }
}

/// Calls an entry point with `TFA_DEVICE_AUTO`.
fn call<P: SizedStruct>(entry: unsafe extern "C" fn(*const P) -> i32, fill: impl FnOnce(&mut P)) -> i32 {
    // SAFETY: zeros are a valid struct, each operator's starts with its size and its stream, and a made-up
    // GPU touches no memory.
    unsafe {
        let mut params: P = mem::zeroed();
        ptr::from_mut(&mut params).cast::<[usize; 2]>().write([size_of::<P>(), STREAM]);
        fill(&mut params);
        entry(&params)
    }
}

fn status_word(arguments: &mut Arguments) -> *mut u32 {
    arguments.memory().data.cast()
}

fn conversion(
    entry: unsafe extern "C" fn(*const tfa_convert_params) -> i32,
    arguments: &mut Arguments,
) -> i32 {
    call(entry, |params| [params.source, params.destination] = arguments.halves(ROWS))
}

/// It has several chunks, and every kind of step.
fn cross_entropy(format: i32, arguments: &mut Arguments) -> i32 {
    call(tfa_cross_entropy, |params: &mut tfa_cross_entropy_params| {
        [params.x, params.dx] = [(); 2].map(|()| arguments.tensor(format, [1, 600, 1, 16]));
        [params.w, params.dw] = [(); 2].map(|()| arguments.tensor(format, [1, 500, 1, 16]));
        [params.bias, params.db] = arguments.halves([1, 1, 1, 500]);
        [params.targets, params.class_weights, params.upstream] = [(); 3].map(|()| arguments.memory());
        [params.loss, params.predictions, params.accuracy, params.workspace] =
            [(); 4].map(|()| arguments.memory());
        (params.status_word, params.workspace_limit) = (status_word(arguments), 800_000);
    })
}

type Operator = fn(&mut Arguments) -> i32;

const OPERATORS: [(&str, Operator); 12] = [
    ("lightning", |arguments| {
        call(tfa_lightning, |params: &mut tfa_lightning_params| {
            [params.q, params.k, params.v, params.out] = arguments.halves([1, 4096, 2, 128]);
            [params.initial_state, params.final_state] =
                [(); 2].map(|()| arguments.tensor(TFA_FORMAT_F32, [1, 2, 128, 128]));
            [params.rates, params.slots, params.workspace] = [(); 3].map(|()| arguments.memory());
        })
    }),
    ("cross_entropy", |arguments| cross_entropy(TFA_FORMAT_F16, arguments)),
    ("attention", |arguments| {
        call(tfa_attention, |params: &mut tfa_attention_params| {
            [params.q, params.out] = arguments.halves([1, 1, 2, 128]);
            [params.k, params.v] = arguments.halves([1, 4096, 2, 128]);
            [params.workspace, params.sinks] = [(); 2].map(|()| arguments.memory());
        })
    }),
    ("append", |arguments| {
        call(tfa_append, |params: &mut tfa_append_params| {
            [params.k, params.v, params.k_cache, params.v_cache] = arguments.halves(ROWS);
            params.status_word = status_word(arguments);
        })
    }),
    ("merge", |arguments| {
        call(tfa_merge, |params: &mut tfa_merge_params| {
            [params.parts, params.out] = arguments.halves(ROWS);
            params.part_log_sum_exps = arguments.tensor(TFA_FORMAT_F32, [1, 4, 2, 1]);
        })
    }),
    ("shift", |arguments| {
        call(tfa_shift, |params: &mut tfa_shift_params| {
            [params.k_cache] = arguments.halves(ROWS);
            [params.offsets, params.frequencies] = [(); 2].map(|()| arguments.memory());
            params.rope_size = 128;
        })
    }),
    ("copy_pages", |arguments| {
        call(tfa_copy_pages, |params: &mut tfa_copy_pages_params| {
            [params.k_pool, params.v_pool] = arguments.halves(ROWS);
            (params.pairs, params.count) = (arguments.memory(), 1);
        })
    }),
    ("encode", |arguments| conversion(write::tfa_encode, arguments)),
    ("decode", |arguments| conversion(write::tfa_decode, arguments)),
    ("convert", |arguments| conversion(write::tfa_convert, arguments)),
    ("rotate", |arguments| conversion(write::tfa_rotate, arguments)),
    ("unrotate", |arguments| conversion(write::tfa_unrotate, arguments)),
];

/// Runs a call with this device current, and checks that it still is afterwards.
fn observe(current: usize, call: impl FnOnce() -> i32) -> (i32, Vec<Queued>, String) {
    CURRENT.set(current);
    let status = call();
    assert_eq!(CURRENT.get(), current, "the current device was changed");
    // SAFETY: the text is copied before another call can fail.
    (status, QUEUED.take(), unsafe { CStr::from_ptr(tfa_last_error()) }.to_string_lossy().into_owned())
}

/// Each device that may be current, with each that may hold the inputs.
fn device_pairs() -> impl Iterator<Item = (usize, usize)> {
    (0..GPUS.len()).flat_map(|current| (0..GPUS.len()).map(move |ordinal| (current, ordinal)))
}

#[test]
fn every_stage_runs_on_the_device_of_the_inputs_and_for_its_architecture() {
    for (name, operator) in OPERATORS {
        for (current, ordinal) in device_pairs() {
            let (status, queued, error) = observe(current, || operator(&mut Arguments::on(ordinal)));
            assert_eq!(status, TFA_OK, "{name}: {error}");
            assert!(
                queued.iter().all(|work| (work.ordinal, work.stream) == (ordinal, STREAM)),
                "{name}: {queued:?}"
            );
            assert_eq!(
                queued.iter().any(|work| work.overlaps == Some(true)),
                GPUS[ordinal].0 >= 90,
                "{name}"
            );
            assert_eq!(queued.iter().any(|work| work.overlaps.is_none()), name == "cross_entropy", "{name}");
            assert!(!queued.is_empty(), "{name} queued nothing");
        }
    }
}

#[test]
fn support_is_that_of_the_device_of_the_inputs() {
    for (current, ordinal) in device_pairs() {
        let (status, queued, error) =
            observe(current, || cross_entropy(TFA_FORMAT_BF16, &mut Arguments::on(ordinal)));
        if GPUS[ordinal].0 == 75 {
            assert!(status == TFA_UNSUPPORTED && queued.is_empty() && error.contains("sm_75"), "{error}");
        } else {
            assert_eq!(status, TFA_OK, "{error}");
        }
    }
}

#[test]
fn any_one_argument_on_another_device_is_refused() {
    for (name, operator) in OPERATORS {
        let mut counted = Arguments::on(1);
        observe(0, || operator(&mut counted));
        for stray in 0..counted.count {
            let (status, queued, error) =
                observe(0, || operator(&mut Arguments { stray: Some(stray), ..Arguments::on(1) }));
            assert_eq!((status, queued), (TFA_INVALID, vec![]), "{name}, argument {stray}");
            assert!(error.contains("GPU 1") && error.contains("GPU 2"), "{name}: {error}");
        }
    }
}

#[test]
fn a_failed_launch_leaves_the_current_device_as_it_was() {
    IS_BROKEN.set(true);
    let statuses = OPERATORS.map(|(_, operator)| observe(0, || operator(&mut Arguments::on(1))).0);
    IS_BROKEN.set(false);
    assert_eq!(statuses, [TFA_CUDA_ERROR; OPERATORS.len()]);
}
