"""Hands a scan's state and its buffer to the C kernels."""

import ctypes
from ctypes import POINTER, c_int64, c_void_p

from torch import Tensor

from warmturn.ops.memory import ScanBuffer
from warmturn.ops.native.calls import Pool, Scan

SCAN_POOLS = len(ScanBuffer._fields)  # as in mixing.h
_ScanPools = Pool * SCAN_POOLS


def declare_signatures(library: ctypes.CDLL) -> None:
    library.wt_flush_scan.argtypes = (POINTER(Scan), POINTER(Pool), c_void_p, c_int64)


def scan_pools(states: Tensor, buffer: ScanBuffer | None) -> "ctypes.Array[Pool]":
    """Return pointers to the state, and to the parts of its buffer if it has one."""
    parts = buffer or (states,)
    return _ScanPools(*(Pool(part.data_ptr(), part.stride(0) * part.itemsize) for part in parts))


def shape_of(buffer: ScanBuffer) -> Scan:
    _, heads, key_dim, value_dim = buffer.states.shape
    return Scan(heads, buffer.keys.shape[1], key_dim, value_dim, buffer.by_channel)
