"""Calls the C kernels of sparse attention. `Backend` says what each computes."""

import ctypes
from ctypes import POINTER, c_int64, c_void_p

import torch
from torch import Tensor

from warmturn.ops.batch import Batch
from warmturn.ops.memory import PartKey
from warmturn.ops.native.calls import (
    Attention,
    KernelStep,
    Pool,
    Rows,
    as_pool,
    as_rows,
    check,
    kernel_step,
)
from warmturn.ops.reference.sparse import Attended


def declare_signatures(library: ctypes.CDLL) -> None:
    first = (POINTER(Attention), POINTER(KernelStep), POINTER(Pool), Rows)
    library.wt_store_rows.argtypes = first
    library.wt_choose_positions.argtypes = (*first, Rows, c_int64, c_int64, c_void_p)
    library.wt_sparse_attention.argtypes = (*first, c_void_p, c_int64, Rows, Rows)


def store_rows(
    library: ctypes.CDLL, batch: Batch, part: PartKey, rows: Tensor, in_window: bool
) -> None:
    _, heads, dim = rows.shape
    layer = Attention(heads, heads, dim, in_window)
    library.wt_store_rows(layer, kernel_step(batch), _pool(batch, part), as_rows(rows))


def choose_positions(
    library: ctypes.CDLL,
    batch: Batch,
    part: PartKey,
    q: Tensor,
    weights: Tensor,
    count: int,
    stride: int,
) -> Tensor:
    tokens, heads, dim = q.shape
    chosen = torch.empty(tokens, count, dtype=torch.int32)
    inputs = (kernel_step(batch), _pool(batch, part), as_rows(q), as_rows(weights))
    index = Attention(heads, 1, dim)
    check(library.wt_choose_positions(index, *inputs, stride, count, chosen.data_ptr()))
    return chosen


def attend(
    library: ctypes.CDLL,
    batch: Batch,
    keys: PartKey,
    values: PartKey,
    q: Tensor,
    chosen: Tensor,
    scale: float,
    in_window: bool,
) -> Attended:
    tokens, heads, dim = q.shape
    kv_heads = batch.memory.tensors[keys].shape[1]
    layer = Attention(heads, kv_heads, dim, in_window, scale)
    pools = (Pool * 2)(_pool(batch, keys), _pool(batch, values))
    chosen = chosen.int().contiguous()
    out = torch.empty(q.shape, dtype=torch.float32)
    lse = torch.empty(tokens, heads, dtype=torch.float32)
    inputs = (kernel_step(batch), pools, as_rows(q), chosen.data_ptr(), chosen.shape[1])
    check(library.wt_sparse_attention(layer, *inputs, as_rows(out), as_rows(lse)))
    return Attended(out, lse)


def _pool(batch: Batch, part: PartKey) -> Pool:
    return as_pool(batch.memory.tensors[part], batch.memory.columns[part])
