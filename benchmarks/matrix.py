"""Time warmturn's matrix kernels beside torch's own, and Numba's where it is installed.

    python -m benchmarks.matrix

Each kernel cycles through more weights than the CPU's caches hold.
"""

import importlib.util
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.common.cli import argument_parser, table_head, table_row
from warmturn.ops.reference import linear
from warmturn.ops.select import choose_backend

OUTPUTS = 7168
INPUTS = 1024
ROWS = (1, 8, 16, 512)
MEMORY_BOUND_ROWS = 16  # past this many, it no longer matters whether the weights are cached
INT4_GROUP = 32

Product = Callable[[Tensor], object]


class Kernel(NamedTuple):
    name: str
    bits: int
    # Makes one more copy of the weights, and returns the function that multiplies by that copy.
    prepare: Callable[[Tensor], Product]


def int8pack(weight: Tensor) -> Product:
    codes = weight.to(torch.int8)
    scales = torch.ones(OUTPUTS).bfloat16()
    return lambda x: torch._weight_int8pack_mm(x, codes, scales)


def qlinear(weight: Tensor) -> Product:
    """Return oneDNN's 8-bit product. The time to quantise the activations is left out."""
    packed = torch.ops.onednn.qlinear_prepack(weight.to(torch.int8), None)
    scales = torch.ones(OUTPUTS)
    zeros = torch.zeros(OUTPUTS, dtype=torch.int64)
    inputs = {rows: torch.ones(rows, INPUTS, dtype=torch.uint8) for rows in ROWS}
    output: tuple[object, ...] = (1.0, 0, torch.bfloat16, "none", [], "")
    product = torch.ops.onednn.qlinear_pointwise
    return lambda x: product(inputs[len(x)], 1.0, 0, packed, scales, zeros, None, *output)


def int4pack(weight: Tensor) -> Product:
    codes = torch._convert_weight_to_int4pack_for_cpu(weight.abs().int(), 1)
    scales = torch.ones(INPUTS // INT4_GROUP, OUTPUTS, 2).bfloat16()
    return lambda x: torch._weight_int4pack_mm_for_cpu(x, codes, INT4_GROUP, scales)


def numba_kernel() -> Kernel:
    import numba

    def product(x: Any, halves: Any) -> Any:
        out = np.empty((len(x), len(halves)), np.float32)
        for n in numba.prange(len(halves)):
            for row in range(len(x)):
                total = np.float32(0)
                for k in range(halves.shape[1]):
                    # A bfloat16 is the upper half of a float32.
                    total += x[row, k] * np.uint32(np.uint32(halves[n, k]) << 16).view(np.float32)
                out[row, n] = total
        return out

    compiled = numba.njit(parallel=True, fastmath=True)(product)

    def prepare(weight: Tensor) -> Product:
        halves = weight.view(torch.uint16).numpy().copy()
        return lambda x: compiled(x.float().numpy(), halves)

    return Kernel("Numba", 16, prepare)


def native(bits: int) -> Kernel:
    backend = choose_backend(torch.device("cpu"), torch.bfloat16, kernels="native")
    backend.bits = bits if bits < 16 else None
    dtype = torch.float32 if bits == 32 else torch.bfloat16
    return Kernel("warmturn", bits, lambda matrix: backend.projection(matrix.to(dtype), None))


def kernels() -> Iterator[Kernel]:
    yield native(16)
    yield Kernel("`F.linear`", 16, lambda matrix: partial(F.linear, weight=matrix.clone()))
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        yield Kernel("oneDNN, packed", 16, lambda matrix: linear.packed(matrix, None))
    if importlib.util.find_spec("numba"):
        yield numba_kernel()
    yield native(8)
    if torch.cpu.get_capabilities().get("avx512_vnni"):  # elsewhere one product takes a minute
        yield Kernel("oneDNN `qlinear`", 8, qlinear)
    yield Kernel("`_weight_int8pack_mm`", 8, int8pack)
    yield native(4)
    yield Kernel("`_weight_int4pack_mm_for_cpu`", 4, int4pack)
    yield native(32)
    yield Kernel("oneDNN, packed", 32, lambda matrix: linear.packed(matrix.float(), None))


def microseconds(products: list[Product], x: Tensor) -> float:
    """Return the time of one product, in the best of three rounds."""
    if len(x) > MEMORY_BOUND_ROWS:
        products = products[:1]
    products[-1](x)  # a warm-up
    rounds = []
    for _ in range(3):
        began = time.perf_counter()
        for product in products:
            product(x)
        rounds.append((time.perf_counter() - began) / len(products))
    return min(rounds) * 1e6


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--megabytes", type=int, default=200, help="weights to cycle through")
    parser.add_argument("--only", default="", help="kernels whose name contains this")
    args = parser.parse_args()
    torch.manual_seed(0)
    weight = torch.randn(OUTPUTS, INPUTS).bfloat16()
    print(f"Microseconds for [rows, {INPUTS}] by [{OUTPUTS}, {INPUTS}]\n")
    print(table_head(["Bits", "Kernel", *ROWS]))
    for kernel in kernels():
        if args.only not in kernel.name:
            continue
        megabytes = weight.numel() * kernel.bits / 8e6
        products = [kernel.prepare(weight) for _ in range(math.ceil(args.megabytes / megabytes))]
        dtype = torch.float32 if kernel.bits == 32 else torch.bfloat16
        times = [microseconds(products, torch.randn(rows, INPUTS).to(dtype)) for rows in ROWS]
        cells = [f"{took:,.0f}" for took in times]
        print(table_row([kernel.bits, kernel.name, *cells]), flush=True)


if __name__ == "__main__":
    main()
