#!/usr/bin/env python3
"""Times lightning attention beside flash-linear-attention (PyPI's fla-core), and compares their results.

Both get the same bf16 tensors with heads of 128, and read and write f32 states. Ours is called through the
C API, on a pool that it updates in place. FLA is timed with each of its two state layouts, and the ratio is
to the faster. The method is that of peers.py.

FLA tunes its state kernel once a process, so each number of heads has a run of its own.
"""

import argparse
import ctypes
import os
import sys
from collections.abc import Callable
from ctypes import Structure, byref, c_float, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from itertools import accumulate
from typing import NamedTuple

import torch
from peers import COLD_BYTES, MOST_CALLS, median_us

DIM = 128
MOST_DECODE_TOKENS = 8
# Each side may be 4e-3 from the exact result.
AGREEMENT = 8e-3
FORMATS = {torch.float32: 1, torch.bfloat16: 3}


class Case(NamedTuple):
    lengths: list[int]
    is_ragged: bool = False
    # The most of FLA's time that ours should take, and the most microseconds.
    ratio: float = 0.5
    us: float = float("inf")

    def __str__(self) -> str:
        lengths = self.lengths
        return ",".join(map(str, lengths)) if self.is_ragged else f"{len(lengths)}x{lengths[0]}"


CASES = [
    Case([4096]),
    Case([32768]),
    Case([4096] * 8),
    Case([37, 5000, 811, 1, 2048, 130, 7000, 1357], is_ragged=True),
    Case([1], ratio=1, us=5),
    Case([1] * 64, ratio=1),
    Case([1] * 256, ratio=1),
    Case([8] * 64, ratio=1),
]


class CTensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("bytes", c_size_t),
        ("format", c_int64),
        ("shape", c_int64 * 4),
        ("strides", c_int64 * 3),
    )


class CMemory(Structure):
    _fields_ = (("data", c_void_p), ("bytes", c_size_t))


class CPlan(Structure):
    _fields_ = (
        *((name, c_size_t) for name in ("struct_size", "workspace_bytes")),
        *((name, c_int32) for name in ("path", "device")),
        ("splits", c_int64),
    )


class CParams(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("stream", c_void_p),
        ("device", c_int32),
        ("flags", c_uint32),
        *((name, CTensor) for name in ("q", "k", "v", "out")),
        ("rates", CMemory),
        *((name, CTensor) for name in ("initial_state", "final_state")),
        *((name, CMemory) for name in ("slots", "starts")),
        *((name, c_int64) for name in ("count", "most_tokens")),
        ("scale", c_float),
        ("reserved", c_uint32),
        ("workspace", CMemory),
        *((name, c_void_p) for name in ("settings", "status_word")),
    )


def c_tensor(tensor: torch.Tensor) -> CTensor:
    strides = tuple(stride * tensor.element_size() for stride in tensor.stride()[:3])
    return CTensor(tensor.data_ptr(), tensor.nbytes, FORMATS[tensor.dtype], tuple(tensor.shape), strides)


def c_memory(tensor: torch.Tensor) -> CMemory:
    return CMemory(tensor.data_ptr(), tensor.nbytes)


class Workload:
    """Enough copies of a case's tensors to stay out of the L2."""

    def __init__(self, case: Case, heads: int) -> None:
        count, tokens = len(case.lengths), sum(case.lengths)
        batch = 1 if case.is_ragged else count
        self.case = case
        self.copies = min(COLD_BYTES // (heads * DIM * (8 * tokens + 4 * count * DIM)) + 1, MOST_CALLS)
        rows = torch.randn(4, self.copies, batch, tokens // batch, heads, DIM, dtype=torch.bfloat16)
        self.q, self.k, self.v, self.out = rows
        self.states = torch.randn(self.copies, count, heads, DIM, DIM)
        # ALiBi's slopes, but for the two ends of the range.
        self.rates = torch.exp2(-8 * torch.arange(heads) / heads)
        self.rates[0], self.rates[-1] = 8, 0
        self.slots = torch.arange(count, dtype=torch.int32)
        self.starts = torch.tensor([0, *accumulate(case.lengths)], dtype=torch.int32)

    def ours(self, library: ctypes.CDLL) -> Callable[[int], None]:
        def check(status: int) -> None:
            if status != 0:
                sys.exit(library.tfa_last_error().decode())

        def params(copy: int) -> CParams:
            call = CParams(ctypes.sizeof(CParams), torch.cuda.current_stream().cuda_stream)
            call.q, call.k, call.v, call.out = (c_tensor(x[copy]) for x in (self.q, self.k, self.v, self.out))
            call.initial_state = call.final_state = c_tensor(self.states[copy])
            call.rates, call.slots = c_memory(self.rates), c_memory(self.slots)
            if self.case.is_ragged:
                call.starts, call.count = c_memory(self.starts), len(self.case.lengths)
            return call

        plan = CPlan(ctypes.sizeof(CPlan))
        check(library.tfa_lightning_plan(byref(params(0)), byref(plan)))
        workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8)

        def run(copy: int) -> None:
            call = params(copy)
            call.workspace = c_memory(workspace)
            check(library.tfa_lightning(byref(call)))

        return run

    def fla(self, v_first: bool) -> Callable[[int], tuple[torch.Tensor, torch.Tensor]]:
        """What its lightning functions call, without their making the rates afresh each time."""
        from fla.ops.simple_gla import chunk_simple_gla, fused_recurrent_simple_gla

        is_decode = max(self.case.lengths) <= MOST_DECODE_TOKENS
        function = fused_recurrent_simple_gla if is_decode else chunk_simple_gla
        options = {"g_gamma": -self.rates, "output_final_state": True, "state_v_first": v_first}
        if self.case.is_ragged:
            options["cu_seqlens"] = self.starts

        def run(copy: int) -> tuple[torch.Tensor, torch.Tensor]:
            q, k, v, initial = (x[copy] for x in (self.q, self.k, self.v, self.states))
            out, state = function(q, k, v, initial_state=initial, **options)
            return out, state

        return run


def difference(ours: torch.Tensor, theirs: torch.Tensor, head_axis: int) -> float:
    """The relative L2 distance in the head where it is largest."""
    axes = [axis for axis in range(ours.dim()) if axis != head_axis]
    distance, size = (torch.linalg.vector_norm(x, dim=axes) for x in (ours.float() - theirs, theirs.float()))
    return float((distance / size).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", help="the path of libturbo_fattn.so")
    parser.add_argument("--heads", type=int, default=64, help="default: %(default)s")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU")
    library = ctypes.CDLL(os.path.abspath(arguments.library))
    library.tfa_last_error.restype = ctypes.c_char_p
    # Otherwise FLA would reuse what it tuned for another number of heads.
    os.environ.setdefault("FLA_CACHE_RESULTS", "0")
    import fla

    print(f"device: {torch.cuda.get_device_name()}, fla-core {fla.__version__}", file=sys.stderr)
    print("heads\ttokens\tus\tfla_vk_us\tfla_kv_us\tratio\tout_diff\tstate_diff\ttarget")
    all_agree = True
    # The default stream cannot be captured.
    with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
        for case in CASES:
            with torch.device("cuda"):
                workload = Workload(case, arguments.heads)
                calls = [workload.ours(library), workload.fla(v_first=True), workload.fla(v_first=False)]
            out, state = workload.fla(v_first=True)(0)
            calls[0](0)
            differences = [difference(workload.out[0], out, 2), difference(workload.states[0], state, 1)]
            all_agree &= all(value <= AGREEMENT for value in differences)
            us, *fla_us = (median_us(call, workload.copies) for call in calls)
            ratio = us / min(fla_us)
            cells = [f"{time:.2f}" for time in (us, *fla_us)] + [f"{ratio:.3f}"]
            cells += [f"{value:.1e}" for value in differences]
            verdict = "met" if ratio <= case.ratio and us <= case.us else "missed"
            print(arguments.heads, case, *cells, verdict, sep="\t", flush=True)
    if not all_agree:
        sys.exit(f"some results differ by more than {AGREEMENT}")


if __name__ == "__main__":
    main()
