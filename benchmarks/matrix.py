"""Times warmturn's matrix kernels beside torch's own, and Numba's where it is installed.

python benchmarks/matrix.py

Each kernel cycles through more weights than the CPU's caches hold.
"""

import argparse
import importlib.util
import time
from functools import partial

import numpy as np
import torch
from torch.nn import functional as F

from warmturn.ops.native import library
from warmturn.ops.native.linear import Arena, PackedMatrix
from warmturn.ops.reference import linear
from warmturn.ops.reference.quantized import quantize
from warmturn.ops.select import choose_backend

OUTPUTS, INPUTS = 7168, 1024
ROWS = (1, 8, 16, 512)


def int8pack(weight):
    codes, scales = weight.to(torch.int8), torch.ones(OUTPUTS).bfloat16()
    return lambda x: torch._weight_int8pack_mm(x, codes, scales)


def qlinear(weight):
    """The time to quantise the activations is left out."""
    packed = torch.ops.onednn.qlinear_prepack(weight.to(torch.int8), None)
    scales, zeros = torch.ones(OUTPUTS), torch.zeros(OUTPUTS, dtype=torch.int64)
    inputs = {rows: torch.ones(rows, INPUTS, dtype=torch.uint8) for rows in ROWS}
    output = (1.0, 0, torch.bfloat16, "none", [], "")
    product = torch.ops.onednn.qlinear_pointwise
    return lambda x: product(inputs[len(x)], 1.0, 0, packed, scales, zeros, None, *output)


def int4pack(weight):
    codes = torch._convert_weight_to_int4pack_for_cpu(weight.abs().int(), 1)
    scales = torch.ones(INPUTS // 32, OUTPUTS, 2).bfloat16()
    return lambda x: torch._weight_int4pack_mm_for_cpu(x, codes, 32, scales)


def numba_kernel():
    import numba

    @numba.njit(parallel=True, fastmath=True)
    def product(x, halves):
        out = np.empty((len(x), len(halves)), np.float32)
        for n in numba.prange(len(halves)):
            for row in range(len(x)):
                total = np.float32(0)
                for k in range(halves.shape[1]):
                    total += x[row, k] * np.uint32(np.uint32(halves[n, k]) << 16).view(np.float32)
                out[row, n] = total
        return out

    def prepare(weight):
        halves = weight.view(torch.uint16).numpy().copy()
        return lambda x: product(x.float().numpy(), halves)

    return prepare


def kernels(weight):
    """Each has a name, a width in bits, and a way to prepare one more copy of the weights."""
    compiled, arena = library.load(), Arena()

    def native(kept):
        return lambda _: PackedMatrix(compiled, arena, [kept], None)

    yield "warmturn", 16, native(weight)
    yield "`F.linear`", 16, lambda each: partial(F.linear, weight=each.clone())
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        yield "oneDNN, packed", 16, lambda each: linear.packed(each, None)
    if importlib.util.find_spec("numba"):
        yield "Numba", 16, numba_kernel()
    yield "warmturn", 8, native(quantize(weight, 8))
    if torch.cpu.get_capabilities().get("avx512_vnni"):  # elsewhere one product takes a minute
        yield "oneDNN `qlinear`", 8, qlinear
    yield "`_weight_int8pack_mm`", 8, int8pack
    yield "warmturn", 4, native(quantize(weight, 4))
    yield "`_weight_int4pack_mm_for_cpu`", 4, int4pack
    yield "warmturn", 32, native(weight.float())
    yield "oneDNN, packed", 32, lambda each: linear.packed(each.float(), None)


def microseconds(copies, x):
    """For one product, in the best of three rounds."""
    copies = copies if len(x) <= 16 else copies[:1]
    copies[-1](x)
    rounds = []
    for _ in range(3):
        began = time.perf_counter()
        for project in copies:
            project(x)
        rounds.append((time.perf_counter() - began) / len(copies))
    return min(rounds) * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, default=200, help="weights to cycle through")
    parser.add_argument("--only", default="", help="kernels whose name contains this")
    args = parser.parse_args()
    choose_backend(torch.device("cpu"), torch.bfloat16, kernels="native")
    torch.manual_seed(0)
    weight = torch.randn(OUTPUTS, INPUTS).bfloat16()
    print(f"Microseconds for [rows, {INPUTS}] by [{OUTPUTS}, {INPUTS}]\n")
    print("| Bits | Kernel |", " | ".join(map(str, ROWS)), "|\n|---|---|" + "---|" * len(ROWS))
    for name, bits, prepare in kernels(weight):
        if args.only in name:
            count = -(-args.megabytes * 8_000_000 // (weight.numel() * bits))
            copies = [prepare(weight) for _ in range(count)]
            dtype = torch.float32 if bits == 32 else torch.bfloat16
            times = [microseconds(copies, torch.randn(rows, INPUTS).to(dtype)) for rows in ROWS]
            cells = " | ".join(f"{each:,.0f}" for each in times)
            print(f"| {bits} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
