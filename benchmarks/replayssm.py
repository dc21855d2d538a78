"""Counts the bytes of a slot that a decode's scan reads and writes, with and without a buffer.

    TRITON_INTERPRET=1 python -m benchmarks.replayssm

It runs the Triton kernel in the interpreter, and notes the address of every load and store. A value
counts once in a step, since the GPU's caches serve the programs that share it. Heads are
independent, so it runs only those of one key head, and scales the counts to a layer.
"""

from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from triton.runtime.interpreter import InterpreterBuilder

from warmturn.core.layout import Layout
from warmturn.core.scan_buffers import PERIOD
from warmturn.core.spec import Part, ScanInputs, StateClass, StateSpec
from warmturn.core.step import Span
from warmturn.ops.batch import Batch
from warmturn.ops.cuda import recurrent_triton
from warmturn.ops.memory import Memory, scan_buffers_in
from warmturn.ops.reference.recurrent import Gates
from warmturn.store.device_pool import DevicePool

CPU = torch.device("cpu")


class Layer(NamedTuple):
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    is_delta: bool = True
    by_channel: bool = False


LAYERS = {
    "Qwen3.5-9B's delta net": Layer(32, 16, 128, 128),
    "Kimi K3's delta attention": Layer(96, 96, 128, 128, by_channel=True),
    "Nemotron 3 Nano's Mamba-2": Layer(64, 8, 128, 64, is_delta=False),
}


class Traffic(NamedTuple):
    """A layer's bytes: those in a slot, and the means of a decode for one sequence."""

    held: int
    read: float
    written: float


def count(layer: Layer, buffered: bool) -> Traffic:
    heads = layer.heads // layer.key_heads
    shape = (heads, layer.key_dim, layer.value_dim)
    inputs = ScanInputs(1, layer.by_channel)
    state = Part(0, "scan", StateClass.RECURRENT, shape, "float32", scan_inputs=inputs)
    layout = Layout(StateSpec((state,)), buffers_scans=buffered)
    pool = DevicePool(layout, 1, 1, CPU)
    pool.restore_state(0, None)
    memory = Memory(1, pool.tensors, {}, scan_buffers_in(pool.tensors))
    states = pool.tensors[0, "scan"]
    key = torch.zeros(1, 1, layer.key_dim)
    values = torch.zeros(1, heads, layer.value_dim)
    log_decay = torch.zeros((1, heads, layer.key_dim) if layer.by_channel else (1, heads))
    gates = Gates(log_decay, torch.zeros(1, heads) if layer.is_delta else None)
    no_pages = np.zeros((0, 1), np.int64)

    # For each step and each four bytes of the slot: whether they were read, and whether written.
    read, written = np.zeros((2, PERIOD, layout.slot_bytes // 4), bool)
    for position in range(PERIOD):
        span = Span(position, np.zeros(1, np.int32), 0, 0, no_pages, no_pages, 0)
        with (
            _noting("create_masked_load", 1, states.data_ptr(), read[position]),
            _noting("create_masked_store", 2, states.data_ptr(), written[position]),
        ):
            recurrent_triton.scan(Batch([span], memory, CPU), states, key, key, values, gates)
    held = sum(part.nbytes for part in layout.slot_offsets) * layer.key_heads
    scale = 4 * layer.key_heads / PERIOD
    return Traffic(held, int(read.sum()) * scale, int(written.sum()) * scale)


def _noting(method: str, mask_argument: int, slot_address: int, touched: Any) -> Any:
    """Return a context in which that method of the interpreter marks what it touches."""
    original = getattr(InterpreterBuilder, method)

    def noted(builder: Any, *arguments: Any, **keywords: Any) -> Any:
        addresses = arguments[0].data[arguments[mask_argument].data].astype(np.int64)
        words = (addresses - slot_address) // 4
        touched[words[(words >= 0) & (words < len(touched))]] = True
        return original(builder, *arguments, **keywords)

    return patch.object(InterpreterBuilder, method, noted)


def main() -> None:
    print("| Layer | Buffer | KiB in a slot | KiB read | KiB written | Moved |")
    print("|---|---|---|---|---|---|")
    for name, layer in LAYERS.items():
        plain = count(layer, buffered=False)
        for label, traffic in (("No", plain), ("Yes", count(layer, buffered=True))):
            sizes = " | ".join(f"{size / 1024:,.0f}" for size in traffic)
            share = (traffic.read + traffic.written) / (plain.read + plain.written)
            print(f"| {name} | {label} | {sizes} | {share:.0%} |")


if __name__ == "__main__":
    main()
