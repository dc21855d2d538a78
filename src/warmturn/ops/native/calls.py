"""The structures of step.h and mixing.h in ctypes, and the signatures of the kernels.

The headers describe the fields, whose order here must be the same.
"""

import ctypes
from ctypes import POINTER, c_double, c_int64, c_void_p

import torch
from torch import Tensor

from warmturn.ops.batch import Batch
from warmturn.ops.native.library import DTYPES


class KernelStep(ctypes.Structure):
    """`Step` in step.h: pointers to the tensors of `ops/metadata.py`, and their sizes."""

    _fields_ = (
        ("spans", c_void_p),
        ("stops", c_void_p),
        ("full", c_void_p),
        ("window", c_void_p),
        ("count", c_int64),
        ("rows", c_int64),
        ("full_columns", c_int64),
        ("window_columns", c_int64),
        ("page_tokens", c_int64),
    )


class Rows(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("stride", c_int64))


class Pool(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("stride", c_int64), ("column", c_int64), ("dtype", c_int64))


class Attention(ctypes.Structure):
    _fields_ = (
        ("heads", c_int64),
        ("kv_heads", c_int64),
        ("dim", c_int64),
        ("window", c_int64),
        ("scale", c_double),
        ("sinks", c_void_p),
    )


class Conv(ctypes.Structure):
    _fields_ = (("width", c_int64), ("channels", c_int64), ("taps", c_void_p), ("bias", c_void_p))


class Scan(ctypes.Structure):
    _fields_ = (
        ("heads", c_int64),
        ("key_heads", c_int64),
        ("key_dim", c_int64),
        ("value_dim", c_int64),
        ("by_channel", c_int64),
    )


def declare_signatures(library: ctypes.CDLL) -> None:
    step = POINTER(KernelStep)
    pools = POINTER(Pool)
    library.wt_attention.argtypes = (POINTER(Attention), step, pools, Rows, Rows, Rows, Rows)
    library.wt_conv.argtypes = (POINTER(Conv), step, pools, Rows, Rows)
    library.wt_scan.argtypes = (POINTER(Scan), step, pools, Rows, Rows, Rows, Rows, Rows, Rows)
    library.wt_decoder.argtypes = (
        c_void_p,
        pools,
        step,
        c_void_p,
        c_void_p,
        c_int64,
        c_void_p,
        c_void_p,
        c_void_p,
        c_void_p,
    )
    library.wt_decoder_workspace.argtypes = (c_void_p, c_int64)
    library.wt_decoder_workspace.restype = c_int64
    library.wt_recur.argtypes = (c_void_p, pools, step, Rows, c_void_p)


def check(status: int) -> None:
    """Raise if a kernel returned an error. These kernels can fail only to allocate memory."""
    if status:
        raise MemoryError("no memory for a step's activations")


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def as_rows(x: Tensor | None) -> Rows:
    """Return a pointer to the rows of x, or to a copy if they are not float32 and contiguous."""
    if x is None:
        return Rows()
    if x.dtype is not torch.float32 or not x[0].is_contiguous():
        x = x.float().contiguous()
    rows = Rows(x.data_ptr(), x.stride(0))
    rows.owner = x  # keeps the memory alive for as long as the pointer
    return rows


def as_pool(tensor: Tensor, column: int = 0) -> Pool:
    """Return a pointer to a part's tensor. `column` is a KV part's column of the block table."""
    return Pool(tensor.data_ptr(), tensor.stride(0) * tensor.itemsize, column, DTYPES[tensor.dtype])


def kernel_step(batch: Batch) -> KernelStep:
    """Return the batch's metadata for the C kernels. It is built once for each batch."""
    return batch.shared(_build_kernel_step)


def _build_kernel_step(batch: Batch) -> KernelStep:
    metadata = batch.metadata
    step = KernelStep(
        spans=metadata.spans.data_ptr(),
        stops=metadata.stops.data_ptr(),
        full=metadata.full.data_ptr(),
        window=metadata.window.data_ptr(),
        count=len(batch.spans),
        rows=sum(len(span.tokens) for span in batch.spans),
        full_columns=metadata.full.shape[1],
        window_columns=metadata.window.shape[1],
        page_tokens=batch.memory.page_tokens,
    )
    step.owner = metadata  # a copy of the batch shares this step, and may outlive the batch
    return step
