"""A matrix on a GPU that is narrow, or whose rows have several formats."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from warmturn.ops.cuda.choice import Candidate, Chooser
from warmturn.ops.cuda.stacks import Stack
from warmturn.ops.quantized import Format

# Returns some of a stack's rows in a float type.
Widen = Callable[[Stack, Tensor | slice, torch.dtype], Tensor]
# Takes x [tokens, inputs], a matrix's parts, its bias and a tile of tokens. With None for the tile,
# it widens the matrix first.
_Product = Callable[[Tensor, Sequence[Stack], Tensor | None, int | None], Tensor]

_TOKEN_TILES = (16, 32, 64)
# Each tile of tokens widens the weights again. With more tokens than this, it is less work to widen
# them once, into memory, and leave the product to cuBLAS.
_MAX_TILED_TOKENS = 256
# So many weights are widened at a time. torch needs several float32 copies of them.
_TRITON_ELEMENTS = 1 << 26
_TORCH_ELEMENTS = 1 << 24
_TRIAL_TOKENS = 3


def triton_kernels() -> Any:
    """Return the module that launches the kernels. Triton is optional, so it is imported late."""
    return import_module("warmturn.ops.cuda.products_triton")


class GpuMatrix:
    """A projection that owns its parts, and multiplies by them without keeping a wide copy."""

    def __init__(self, stacks: Sequence[Stack], bias: Tensor | None, chooser: Chooser) -> None:
        self._stacks = stacks
        self._bias = bias
        self._chooser = chooser
        self._outputs = sum(stack.outputs for stack in stacks)
        self._products: dict[torch.dtype, _Product] = {}

    def __call__(self, x: Tensor) -> Tensor:
        if x.dtype not in self._products:
            self._products[x.dtype] = self._choose_product(x.dtype, x.device)
        *leading, inputs = x.shape
        tokens = prod(leading)
        if tokens == 0:
            return x.new_empty(*leading, self._outputs)
        rows = x.reshape(tokens, inputs).contiguous()
        out = self._products[x.dtype](rows, self._stacks, self._bias, _token_tile(tokens))
        return out.view(*leading, self._outputs)

    def rows(self, indices: Tensor) -> Tensor:
        """Return rows of the weight as float32."""
        (stack,) = self._stacks

        def trial(widen: Widen) -> list[Tensor]:
            wanted = torch.arange(3, dtype=indices.dtype, device=indices.device)
            return [widen(stack, wanted * (stack.outputs - 1) // 2, torch.float32)]

        widen: Widen = self._chooser.choose(
            "narrow embedding",
            (stack.signature, indices.dtype),
            [Candidate("Triton", lambda: triton_kernels().widen)],
            _widen_in_torch,
            trial,
            torch.float32,
        )
        rows = widen(stack, indices.flatten(), torch.float32)
        if stack.columns is not None:
            rows = torch.empty_like(rows).index_copy_(1, stack.columns[0], rows)
        return rows.view(*indices.shape, stack.inputs)

    def _choose_product(self, dtype: torch.dtype, device: torch.device) -> _Product:
        def trial(product: _Product) -> list[Tensor]:
            """Every size of tile runs here, so that no later length has anything to compile."""
            seeded = torch.Generator().manual_seed(0)
            x = torch.randn(_TRIAL_TOKENS, self._stacks[0].inputs, generator=seeded)
            x = x.to(device, dtype)
            return [product(x, self._stacks, self._bias, tile) for tile in (*_TOKEN_TILES, None)]

        bias_type = None if self._bias is None else self._bias.dtype
        triton = Candidate[_Product]("Triton", lambda: partial(_in_triton, triton_kernels()))
        return self._chooser.choose(
            "narrow product",
            (*(stack.signature for stack in self._stacks), bias_type, dtype),
            [triton],
            _in_torch,
            trial,
            dtype,
        )


def widened_product(
    x: Tensor,
    stacks: Sequence[Stack],
    bias: Tensor | None,
    expert: int = 0,
    widen: Widen | None = None,
    elements: int = _TORCH_ELEMENTS,
) -> Tensor:
    """Multiply x [tokens, inputs] by one matrix, widening so many `elements` of it at a time."""
    widen = widen or _widen_in_torch
    out = x.new_empty(len(x), sum(stack.outputs for stack in stacks))
    for stack in stacks:
        inputs = x if stack.columns is None else x.index_select(1, stack.columns[expert])
        base = expert * stack.outputs
        # cuBLAS is slow unless each piece of the output begins at a round address.
        size = max(1, elements // stack.inputs // 128) * 128
        for first in range(0, stack.outputs, size):
            stop = min(first + size, stack.outputs)
            rows = slice(base + first, base + stop)
            is_narrow = isinstance(stack.format, Format)
            weight = (widen if is_narrow else _widen_in_torch)(stack, rows, x.dtype)
            if stack.places is None:
                torch.mm(inputs, weight.T, out=out[:, first:stop])
            else:
                out.index_copy_(1, stack.places[first:stop], F.linear(inputs, weight))
    return out if bias is None else out.add_(bias)


def _token_tile(tokens: int) -> int | None:
    if tokens > _MAX_TILED_TOKENS:
        return None
    return next((tile for tile in _TOKEN_TILES if tokens <= tile), _TOKEN_TILES[-1])


def _widen_in_torch(stack: Stack, rows: Tensor | slice, dtype: torch.dtype) -> Tensor:
    return stack.floats(rows).to(dtype)


def _in_torch(
    x: Tensor, stacks: Sequence[Stack], bias: Tensor | None, token_tile: int | None
) -> Tensor:
    return widened_product(x, stacks, bias)


def _in_triton(
    kernels: Any, x: Tensor, stacks: Sequence[Stack], bias: Tensor | None, token_tile: int | None
) -> Tensor:
    if token_tile is None:
        return widened_product(x, stacks, bias, 0, kernels.widen, _TRITON_ELEMENTS)
    out: Tensor = kernels.multiply(x, stacks, bias, token_tile)
    return out
