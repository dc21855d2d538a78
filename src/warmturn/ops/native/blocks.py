"""Describes residual blocks to blocks.c, and runs them."""

import ctypes
from collections.abc import Sequence
from ctypes import c_double, c_int64, c_void_p
from functools import partial
from typing import cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from warmturn.ops.batch import Batch
from warmturn.ops.blocks import Attend, Block, Delta
from warmturn.ops.memory import Memory
from warmturn.ops.native import calls
from warmturn.ops.native.calls import address, rows, step_of
from warmturn.ops.native.library import DTYPES
from warmturn.ops.native.linear import PackedMatrix
from warmturn.ops.reference.linear import Projection

_FEED, _ATTEND, _DELTA = range(3)


class _Block(ctypes.Structure):
    _fields_ = (
        ("kind", c_int64),
        ("epsilon", c_double),
        *((name, c_void_p) for name in ("norm", "before", "after")),
        ("attention", calls.Attention),
        *((name, c_void_p) for name in ("q_norm", "k_norm")),
        ("gated", c_int64),
        ("gates", c_void_p),
        ("conv", calls.Conv),
        ("scan", calls.Scan),
        *((name, c_void_p) for name in ("rate", "step_bias", "out_norm")),
    )


class FusedBlocks:
    def __init__(self, library: ctypes.CDLL, blocks: Sequence[Block], dtype: torch.dtype) -> None:
        self._library, self._blocks = library, blocks
        self._described = (_Block * len(blocks))(*(_describe(block, dtype) for block in blocks))
        self._pools: WeakKeyDictionary[Memory, ctypes.Array[calls.Pool]] = WeakKeyDictionary()
        # The recurrent blocks, and the width of the rows from which each can repeat an update.
        self._kept = {
            index: block.conv.channels + 2 * block.scan.heads
            for index, block in enumerate(self._described)
            if block.kind == _DELTA
        }

    def __call__(self, batch: Batch, hidden: Tensor, turns: Tensor) -> None:
        kept = None
        if batch.tape is not None and self._kept:
            sizes = [len(hidden) * width for width in self._kept.values()]
            kept = hidden.new_empty(sum(sizes))
            for index, inputs in zip(self._kept, kept.split(sizes), strict=True):
                batch.tape.append(partial(self._redo, index, inputs.view(len(hidden), -1)))
        blocks = (self._described, len(self._blocks), self._pools_in(batch.memory))
        activations = (rows(hidden), rows(turns), address(kept))
        calls.check(self._library.wt_blocks(*blocks, step_of(batch), *activations))

    def _redo(self, index: int, inputs: Tensor, batch: Batch, chosen: Tensor) -> None:
        block, pools = self._described[index], self._pools_in(batch.memory)[2 * index]
        status = self._library.wt_recur(
            ctypes.byref(block), pools, step_of(batch), rows(inputs[chosen])
        )
        calls.check(status)

    def _pools_in(self, memory: Memory) -> "ctypes.Array[calls.Pool]":
        if memory not in self._pools:
            pools = self._pools[memory] = (calls.Pool * (2 * len(self._blocks)))()
            for index, block in enumerate(self._blocks):
                for at, key in enumerate(block.parts, 2 * index):
                    pools[at] = calls.pool(memory.tensors[key], memory.columns.get(key, 0))
        return self._pools[memory]


def _matrix(projection: Projection) -> int:
    return cast(PackedMatrix, projection).address


def _describe(block: Block, dtype: torch.dtype) -> _Block:
    norm, mixer = address(block.norm), block.mixer
    it = _Block(_FEED, block.epsilon, norm, _matrix(block.before), _matrix(block.after))
    if isinstance(mixer, Attend):
        sizes = (mixer.heads, mixer.kv_heads, mixer.dim, mixer.window, DTYPES[dtype])
        it.kind, it.attention = _ATTEND, calls.Attention(*sizes, mixer.scale, None)
        it.q_norm, it.k_norm, it.gated = address(mixer.q_norm), address(mixer.k_norm), mixer.gated
    elif isinstance(mixer, Delta):
        it.kind, it.gates = _DELTA, _matrix(mixer.gates)
        it.conv = calls.Conv(*mixer.taps.shape, address(mixer.taps), address(mixer.conv_bias))
        it.scan = calls.Scan(mixer.heads, mixer.key_heads, mixer.key_dim, mixer.value_dim, False)
        it.rate, it.step_bias, it.out_norm = map(
            address, (mixer.rate, mixer.step_bias, mixer.out_norm)
        )
    return it
