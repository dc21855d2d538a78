"""The structures of step.h and mixing.h, and the signatures of the kernels that take them."""

import ctypes
from ctypes import POINTER, c_double, c_int64, c_void_p

import torch
from torch import Tensor

from warmturn.ops.batch import Batch
from warmturn.ops.metadata import plan_step


def _integers(names: str) -> list[tuple[str, type[c_int64]]]:
    return [(name, c_int64) for name in names.split()]


class Step(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("spans", "stops", "full", "window")),
        *_integers("count rows full_columns window_columns page_tokens"),
    )


class Rows(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("stride", c_int64))


class Pool(ctypes.Structure):
    _fields_ = (("data", c_void_p), *_integers("stride column"))


class Attention(ctypes.Structure):
    _fields_ = (
        *_integers("heads kv_heads dim window dtype"),
        ("scale", c_double),
        ("sinks", c_void_p),
    )


class Conv(ctypes.Structure):
    _fields_ = (*_integers("width channels"), ("taps", c_void_p), ("bias", c_void_p))


class Scan(ctypes.Structure):
    _fields_ = tuple(_integers("heads key_heads key_dim value_dim by_channel"))


def declare(library: ctypes.CDLL) -> None:
    step, pools = POINTER(Step), POINTER(Pool)
    library.wt_attention.argtypes = (POINTER(Attention), step, pools, *[Rows] * 4)
    library.wt_conv.argtypes = (POINTER(Conv), step, pools, Rows, Rows)
    library.wt_scan.argtypes = (POINTER(Scan), step, pools, *[Rows] * 6)
    library.wt_blocks.argtypes = (c_void_p, c_int64, pools, step, Rows, Rows, c_void_p)
    library.wt_recur.argtypes = (c_void_p, pools, step, Rows)


def check(status: int) -> None:
    if status:
        raise MemoryError("no memory for a step's activations")


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def rows(x: Tensor | None) -> Rows:
    """Points into x, or into a copy that the result keeps alive if x's own rows will not do."""
    if x is None:
        return Rows()
    if x.dtype is not torch.float32 or not x[0].is_contiguous():
        x = x.float().contiguous()
    found = Rows(x.data_ptr(), x.stride(0))
    found.owner = x
    return found


def pool(tensor: Tensor, column: int = 0) -> Pool:
    return Pool(tensor.data_ptr(), tensor.stride(0) * tensor.itemsize, column)


def step_of(batch: Batch) -> Step:
    return batch.shared(_step)


def _step(batch: Batch) -> Step:
    step = batch.shared(plan_step)
    return Step(
        *map(address, step[:4]),
        len(batch.spans),
        sum(len(span.tokens) for span in batch.spans),
        step.full.shape[1],
        step.window.shape[1],
        batch.memory.page_tokens,
    )
