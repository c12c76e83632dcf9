#!/usr/bin/env python3
"""Times PyTorch's cuDNN and FlashAttention-2 back ends on the shapes of a table of cases.

The method is the sweep's, on an unquantised f16 cache. Each row is printed again, followed by
cudnn_us, cudnn_mask, flash_us, flash_mask and sdpa_us, the faster time. With several queries the mask
is causal from the bottom right, or "none" where a back end cannot do that, which flatters it.
"""

import argparse
import csv
import math
import statistics
import sys
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

COLD_BYTES = 200_000_000
MOST_CALLS = 2048
REPLAYS = 5
REPLAY_US = 3000.0
BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
ADDED_COLUMNS = [f"{name}_{what}" for name in BACKENDS for what in ("us", "mask")] + ["sdpa_us"]

Row = dict[str, str]


class Shape(NamedTuple):
    dk: int
    dv: int
    hq: int
    hkv: int
    nq: int
    batch: int
    kv: int


def read_table(path: Path) -> list[tuple[Row, Shape]]:
    """The rows below the header. A title, comments and blank lines are passed over."""
    header: list[str] = []
    rows = []
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file, delimiter="\t")
        for record in reader:
            cells = [cell.strip() for cell in record]
            names = [cell.lower() for cell in cells]
            if set(Shape._fields) <= set(names):
                header = names
            elif header and any(cells) and not cells[0].startswith("#"):
                row = dict(zip(header, cells + [""] * len(header)))
                rows.append((row, Shape(*(count(row, name, reader.line_num) for name in Shape._fields))))
    if not rows:
        raise ValueError(f"no cases below the tab-separated columns {' '.join(Shape._fields)}")
    return rows


def count(row: Row, name: str, line: int) -> int:
    text = row[name].removesuffix(".0")
    if not text.isdecimal() or int(text) == 0:
        raise ValueError(f"line {line}: {name}: {row[name]!r} must be a positive whole number")
    return int(text)


def elapsed_us(work: Callable[[], object]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    work()
    end.record()
    end.synchronize()
    return 1000 * float(start.elapsed_time(end))


@cache
def ballast() -> torch.Tensor:
    """Read before each replay. That empties the L2, and keeps the GPU busy while the host launches."""
    return torch.ones(COLD_BYTES // 4, dtype=torch.float32, device="cuda")


def median_us(call: Callable[[int], object], copies: int) -> float:
    """The time of a call in a replayed graph that takes each copy in turn."""
    # The first call builds cuDNN's plan, which cannot happen in a capture.
    call(0)
    wanted = min(REPLAY_US / elapsed_us(partial(call, 0)), MOST_CALLS)
    calls = copies * math.ceil(wanted / copies)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for index in range(calls):
            call(index % copies)
    times = []
    for _ in range(REPLAYS):
        ballast().sum()
        times.append(elapsed_us(graph.replay) / calls)
    return statistics.median(times)


def masks(shape: Shape, backend: SDPBackend) -> dict[str, dict[str, Any]]:
    """The arguments to try, best first."""
    if shape.nq == 1:
        return {"causal": {}}
    if shape.nq == shape.kv:
        return {"causal": {"is_causal": True}}
    # PyTorch sends this mask to FlashAttention, or else makes a tensor of it in every call.
    if backend == SDPBackend.FLASH_ATTENTION:
        return {"causal": {"attn_mask": causal_lower_right(shape.nq, shape.kv)}, "none": {}}
    return {"none": {}}


@cache
def measure(shape: Shape) -> Row:
    """The cells of ADDED_COLUMNS."""
    cache_bytes = 2 * shape.batch * shape.kv * shape.hkv * (shape.dk + shape.dv)
    copies = min(COLD_BYTES // cache_bytes + 1, MOST_CALLS)

    def random(number: int, tokens: int, heads: int, dim: int) -> tuple[torch.Tensor, ...]:
        """Stored as [batch, token, head], like our cache, and viewed in PyTorch's order."""
        pool = torch.randn(number, shape.batch, tokens, heads, dim, dtype=torch.float16, device="cuda")
        return tuple(pool.transpose(2, 3).unbind())

    (q,) = random(1, shape.nq, shape.hq, shape.dk)
    k = random(copies, shape.kv, shape.hkv, shape.dk)
    v = random(copies, shape.kv, shape.hkv, shape.dv)

    def attend(mask: dict[str, Any], copy: int) -> torch.Tensor:
        return scaled_dot_product_attention(q, k[copy], v[copy], enable_gqa=True, **mask)

    cells = dict.fromkeys(ADDED_COLUMNS, "")
    times = []
    for name, backend in BACKENDS.items():
        for mask_name, mask in masks(shape, backend).items():
            # A refusal comes with a warning for each back end that is switched off.
            with sdpa_kernel(backend), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                try:
                    attend(mask, 0)
                except RuntimeError as error:
                    cells[f"{name}_mask"] = "refused: " + str(error).partition("\n")[0]
                    continue
                times.append(median_us(partial(attend, mask), copies))
            cells |= {f"{name}_us": f"{times[-1]:.2f}", f"{name}_mask": mask_name}
            break
    return cells | {"sdpa_us": f"{min(times):.2f}" if times else ""}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="CASES.tsv")
    rows = []
    for path in parser.parse_args().files:
        try:
            rows += read_table(path)
        except (OSError, ValueError, csv.Error) as error:
            sys.exit(f"{path}: {error}")
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU")
    versions = f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    print(f"device: {torch.cuda.get_device_name()}, {versions}", file=sys.stderr)

    given = dict.fromkeys(name for row, _ in rows for name in row if name and name not in ADDED_COLUMNS)
    columns = [*given, *ADDED_COLUMNS]
    writer = csv.DictWriter(sys.stdout, columns, delimiter="\t", lineterminator="\n", extrasaction="ignore")
    writer.writeheader()
    # The default stream cannot be captured.
    with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
        for row, shape in rows:
            writer.writerow(row | measure(shape))
            sys.stdout.flush()


if __name__ == "__main__":
    main()
