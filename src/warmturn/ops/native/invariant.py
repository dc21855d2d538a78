"""Stand-ins for the torch functions whose result for one token depends on the rest of the batch.

On a CPU, torch computes an activation function in one way in the body of a vector and in another in
its tail, and each thread's share has a tail. It picks a product's kernel by the number of rows, and
divides a sum over an outer dimension by the number of threads. The other functions that models use
round each element or each row in the same way wherever it lies.
"""

import ctypes
from collections.abc import Callable, Mapping
from ctypes import POINTER, c_int64, c_void_p
from enum import IntEnum
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from warmturn.ops.native.library import DTYPES

T = TypeVar("T")


class _Activation(IntEnum):
    """As in invariant.c."""

    SIGMOID = 0
    SILU = 1
    GELU = 2
    GELU_TANH = 3
    SOFTPLUS = 4


class _Product(ctypes.Structure):
    """`Product` in invariant.c."""

    _fields_ = (
        ("x", c_void_p),
        ("weights", c_void_p),
        ("out", c_void_p),
        ("matrices", c_int64),
        ("rows", c_int64),
        ("inputs", c_int64),
        ("outputs", c_int64),
        ("dtype", c_int64),
    )


class BatchInvariantMode(TorchFunctionMode):
    """While a thread is in this mode, its calls to those functions go to the stand-ins.

    A stand-in takes only the arguments that models pass, so any other raises TypeError.
    """

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        library.wt_activate.argtypes = (c_void_p, c_void_p, c_int64, c_int64, c_int64)
        library.wt_multiply_plain.argtypes = (POINTER(_Product),)
        sigmoid = partial(self._activate, _Activation.SIGMOID)
        self.stand_ins: Mapping[Callable[..., Any], Callable[..., Tensor]] = {
            torch.sigmoid: sigmoid,
            Tensor.sigmoid: sigmoid,
            F.silu: partial(self._activate, _Activation.SILU),
            F.softplus: partial(self._activate, _Activation.SOFTPLUS),
            F.gelu: self._gelu,
            F.linear: self._linear,
            torch.bmm: self._bmm,
            Tensor.sum: _sum,
            Tensor.mean: _mean,
        }

    def wrap(self, function: Callable[..., T]) -> Callable[..., T]:
        """Return a function that calls `function` in this mode."""

        def in_mode(*args: Any, **kwargs: Any) -> T:
            with self:
                return function(*args, **kwargs)

        return in_mode

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in self.stand_ins:
            func = self.stand_ins[func]
        return func(*args, **(kwargs or {}))

    def _activate(self, function: _Activation, x: Tensor, *, inplace: bool = False) -> Tensor:
        source = x.contiguous()
        out = source if inplace else torch.empty_like(source)
        self._library.wt_activate(
            source.data_ptr(), out.data_ptr(), out.numel(), DTYPES[out.dtype], function
        )
        if inplace and out is not x:
            return x.copy_(out)
        return out

    def _gelu(self, x: Tensor, approximate: str = "none") -> Tensor:
        function = _Activation.GELU_TANH if approximate == "tanh" else _Activation.GELU
        return self._activate(function, x)

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        out = self._multiply(x.reshape(1, -1, x.shape[-1]), weight[None])
        if bias is not None:
            out += bias
        return out.view(*x.shape[:-1], len(weight)).to(x.dtype)

    def _bmm(self, x: Tensor, matrices: Tensor) -> Tensor:
        """`matrices` is copied, unless its transpose is contiguous."""
        return self._multiply(x, matrices.mT).to(x.dtype)

    def _multiply(self, x: Tensor, weights: Tensor) -> Tensor:
        """Return `x @ weights.mT` in float32, for x of shape [matrices, rows, inputs]."""
        matrices, rows, inputs = x.shape
        outputs = weights.shape[1]
        if weights.shape != (matrices, outputs, inputs):
            raise ValueError(f"cannot multiply {tuple(x.shape)} by {tuple(weights.mT.shape)}")
        x = x.float().contiguous()
        weights = weights.contiguous()
        out = torch.empty(matrices, rows, outputs, dtype=torch.float32)
        addresses = (x.data_ptr(), weights.data_ptr(), out.data_ptr())
        product = _Product(*addresses, matrices, rows, inputs, outputs, DTYPES[weights.dtype])
        self._library.wt_multiply_plain(product)
        return out


def _sum(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Add an outer dimension's slices in their order. torch's sum of each row is invariant."""
    if dim is None or dim in (-1, x.ndim - 1) or not x.is_floating_point():
        return x.sum(dim, keepdim)
    first, *others = x.split(1, dim) if keepdim else x.unbind(dim)
    total = first.to(torch.float32, copy=True)
    for other in others:
        total += other
    return total.to(x.dtype)


def _mean(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The same for a mean."""
    if dim is None or dim in (-1, x.ndim - 1):
        return x.mean(dim, keepdim)
    return (_sum(x.float(), dim, keepdim) / x.shape[dim]).to(x.dtype)
