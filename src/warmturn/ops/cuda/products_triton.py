"""Launches the Triton kernels of products and experts, and chooses their tiles.

A kernel is compiled for a weight's format, its number of inputs and a size of tile. The number of
tokens only picks one of a few such sizes.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from warmturn.ops.cuda.kernels import experts, products
from warmturn.ops.cuda.launch import launch
from warmturn.ops.cuda.stacks import Stack
from warmturn.ops.quantized import DOUBLED_FP4, Format
from warmturn.ops.reference.experts import Activation

# A product with few tiles splits its inputs, to have about three programs for each of a large
# GPU's multiprocessors. Each split keeps enough inputs to fill its pipeline of loads.
_WANTED_PROGRAMS = 384
_MIN_SPLIT_INPUTS = 512
_PAIR_BLOCK = 2048  # of the sort
# The tiles of the element-wise kernels. Those that take one row at a time have a longer one.
_ROW_BLOCK = 16
_WIDTH_BLOCK = 128
_LONG_BLOCK = 1024


class Routing(NamedTuple):
    """The pairs of a token and an expert, sorted by expert into rows. All are int32."""

    ends: Tensor  # [experts]: where each expert's rows end
    row_tokens: Tensor  # [rows]
    row_experts: Tensor  # [rows]
    pair_rows: Tensor  # [tokens x top k]: the row of each of the router's choices


def multiply(x: Tensor, stacks: Sequence[Stack], bias: Tensor | None, token_tile: int) -> Tensor:
    """Return the product of x [tokens, inputs] with the one matrix whose parts are `stacks`."""
    tokens = len(x)
    outputs = sum(stack.outputs for stack in stacks)
    tiles = _tiles(token_tile, x.dtype)
    token_tiles = cdiv(tokens, tiles["TOKEN_BLOCK"])
    splits = _splits(stacks, tiles["OUTPUT_BLOCK"], token_tiles)
    out = x.new_empty(tokens, outputs)
    partials = out if splits == 1 else x.new_empty(splits, tokens, outputs, dtype=torch.float32)
    for stack in stacks:
        inputs = x if stack.columns is None else x.index_select(1, stack.columns[0])
        operands = (inputs, None, None, partials, stack.places, bias if splits == 1 else None)
        launch(
            products.multiply,
            (token_tiles * cdiv(stack.outputs, tiles["OUTPUT_BLOCK"]), splits),
            (*operands, tokens, stack.outputs, outputs, *stack.tensors()),
            EXPERTS=1,
            **_layout(stack.format, stack.inputs),
            **tiles,
        )
    if splits > 1:
        launch(
            products.add_splits,
            (tokens, cdiv(outputs, _LONG_BLOCK)),
            (partials, bias, out, tokens, splits, outputs),
            OUTPUT_BLOCK=_LONG_BLOCK,
        )
    return out


def multiply_grouped(
    x: Tensor,
    x_rows: Tensor | None,
    routing: Routing,
    stacks: Sequence[Stack],
    biases: Tensor | None,
    token_tile: int,
) -> Tensor:
    """Multiply each of the routing's rows by its expert's matrix. It is `x[x_rows]`, or x."""
    rows = len(routing.row_tokens)
    outputs = sum(stack.outputs for stack in stacks)
    tiles = _tiles(token_tile, x.dtype)
    # Only the device knows how many tiles there are. There are the most when as many experts as
    # possible have one row more than their full tiles hold.
    used = min(rows, len(routing.ends))
    token_tiles = used + (rows - used) // tiles["TOKEN_BLOCK"]
    out = x.new_empty(rows, outputs)
    for stack in stacks:
        inputs = (x, x_rows)
        if stack.columns is not None:
            inputs = (_reordered(x, x_rows, routing, stack.columns), None)
        operands = (*inputs, routing.ends, out, stack.places, biases)
        launch(
            products.multiply,
            (token_tiles * cdiv(stack.outputs, tiles["OUTPUT_BLOCK"]), 1),
            (*operands, rows, stack.outputs, outputs, *stack.tensors()),
            EXPERTS=stack.experts,
            **_layout(stack.format, stack.inputs),
            **tiles,
        )
    return out


def widen(stack: Stack, rows: Tensor | slice, dtype: torch.dtype) -> Tensor:
    """Return `stack.floats(rows)` in `dtype`."""
    if isinstance(rows, Tensor):
        indices, first, count = rows.contiguous(), 0, len(rows)
    else:
        indices, first, count = None, rows.start, rows.stop - rows.start
    out = torch.empty(count, stack.inputs, dtype=dtype, device=stack.codes.device)
    launch(
        products.widen,
        (cdiv(count, _ROW_BLOCK), cdiv(stack.inputs, _WIDTH_BLOCK)),
        (out, indices, first, count, len(stack.codes), *stack.tensors()),
        **_layout(stack.format, stack.inputs),
        ROW_BLOCK=_ROW_BLOCK,
        INPUT_BLOCK=_WIDTH_BLOCK,
    )
    return out


def route(chosen: Tensor, count: int) -> Routing:
    """Sort the router's choices [tokens, top k] among `count` experts."""
    pairs = chosen.numel()
    sizes = (count, pairs, pairs, pairs)
    routing = Routing(*(chosen.new_empty(size, dtype=torch.int32) for size in sizes))
    launch(
        experts.sort_by_expert,
        (count,),
        (chosen.contiguous(), *routing, pairs),
        EXPERTS=count,
        TOP_K=chosen.shape[1],
        PAIR_BLOCK=_PAIR_BLOCK,
        num_warps=8,
    )
    return routing


def activate(x: Tensor, activation: Activation) -> Tensor:
    if activation.formula is None:
        return activation.function(x).contiguous()
    width = x.shape[1] // 2 if activation.is_gated else x.shape[1]
    out = x.new_empty(len(x), width)
    launch(
        experts.activate,
        (cdiv(len(x), _ROW_BLOCK), cdiv(width, _WIDTH_BLOCK)),
        (x, out, len(x), float(activation.alpha), float(activation.limit)),
        WIDTH=width,
        FORMULA=activation.formula,
        IS_GATED=activation.is_gated,
        ROW_BLOCK=_ROW_BLOCK,
        WIDTH_BLOCK=_WIDTH_BLOCK,
    )
    return out


def add_experts(x: Tensor, routing: Routing, weights: Tensor) -> Tensor:
    """Return each token's sum of its rows of x, with the router's weights [tokens, top k]."""
    tokens, top_k = weights.shape
    width = x.shape[1]
    out = x.new_empty(tokens, width)
    launch(
        experts.add_experts,
        (cdiv(tokens, _ROW_BLOCK), cdiv(width, _WIDTH_BLOCK)),
        (x, routing.pair_rows, weights.contiguous(), out, tokens),
        WIDTH=width,
        TOP_K=top_k,
        ROW_BLOCK=_ROW_BLOCK,
        WIDTH_BLOCK=_WIDTH_BLOCK,
    )
    return out


def _reordered(x: Tensor, x_rows: Tensor | None, routing: Routing, columns: Tensor) -> Tensor:
    rows, inputs = len(routing.row_experts), x.shape[1]
    out = x.new_empty(rows, inputs)
    launch(
        experts.reorder_inputs,
        (rows, cdiv(inputs, _LONG_BLOCK)),
        (x, x_rows, routing.row_experts, columns, out),
        INPUTS=inputs,
        INPUT_BLOCK=_LONG_BLOCK,
    )
    return out


def _tiles(token_tile: int, dtype: torch.dtype) -> dict[str, int]:
    """Return the sizes of a product's tiles, which fit in every chip's shared memory."""
    if dtype == torch.float32:  # it does not use the tensor cores, which would round it
        return {"TOKEN_BLOCK": min(token_tile, 64), "OUTPUT_BLOCK": 64, "INPUT_BLOCK": 64}
    if token_tile <= 64:
        return {"TOKEN_BLOCK": token_tile, "OUTPUT_BLOCK": 64, "INPUT_BLOCK": 128}
    return {"TOKEN_BLOCK": token_tile, "OUTPUT_BLOCK": 128, "INPUT_BLOCK": 64, "num_warps": 8}


def _splits(stacks: Sequence[Stack], output_tile: int, token_tiles: int) -> int:
    """Return among how many programs a sum over the inputs is divided.

    Whether that is more than one depends only on the matrix, since it takes other kernels.
    """
    output_tiles = max(cdiv(stack.outputs, output_tile) for stack in stacks)
    most = min(_WANTED_PROGRAMS // output_tiles, stacks[0].inputs // _MIN_SPLIT_INPUTS)
    return 1 if most < 2 else max(2, most // token_tiles)


@cache
def _layout(form: Format | torch.dtype, inputs: int) -> dict[str, Any]:
    """Return the constants that tell `load_weights` the format."""
    if not isinstance(form, Format):
        return {"INPUTS": inputs, "BITS": 0, "GROUP": 0, "LEVELS": "floats", "TABLE": 0}
    table = 0
    if form.float8:
        levels = "fp8"
    elif form.levels == DOUBLED_FP4:
        levels = "fp4"
    elif form.levels:
        levels = "table"
        table = int.from_bytes(bytes(level + 128 for level in form.levels), "little")
    else:
        levels = form.offsets or "even"
    # A whole row can have any length, and the kernel needs a group that octets divide.
    group = form.group if form.group < inputs else max(16, next_power_of_2(inputs))
    return {"INPUTS": inputs, "BITS": form.bits, "GROUP": group, "LEVELS": levels, "TABLE": table}
