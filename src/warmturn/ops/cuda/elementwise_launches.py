"""Launches one Triton kernel for each operator of `Elementwise`."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from warmturn.ops.blocks import Routing
from warmturn.ops.cuda.kernels.elementwise import (
    apply_gate,
    choose_experts,
    prepare_delta,
    prepare_mamba,
    rms_norm,
    rotate_heads,
)
from warmturn.ops.cuda.launch import launch
from warmturn.ops.elementwise import (
    L2_NORM_EPSILON,
    Decay,
    Elementwise,
    GateFunction,
    Norm,
    ScanArguments,
)
from warmturn.ops.reference.recurrent import Gates

# A program takes about this many values, which is 16 bytes of bfloat16 for each of its threads.
_TILE_VALUES = 1024
_ROUTED_TOKENS = 4  # in a program of the router: a token for each warp
_SCAN_TOKENS = 8  # in a program that prepares a scan's arguments


class TritonElementwise(Elementwise):
    """Allocates the outputs, and launches the kernels."""

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return _norm(x, norm, x.dtype)

    def add_and_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        total = x.new_empty(x.shape)
        return total, _norm(x, norm, x.dtype, residual, total)

    def gated_norm(
        self, x: Tensor, gate: Tensor, function: GateFunction, norm: Norm, *, gate_first: bool
    ) -> Tensor:
        return _norm(x, norm, gate.dtype, gate, function=function, gate_first=gate_first)

    def delta_output(self, y: Tensor, gate: Tensor, norm: Norm) -> Tensor:
        by_head = gate.unflatten(1, y.shape[1:])
        return _norm(y, norm, gate.dtype, by_head, function="silu").flatten(1)

    def gate(
        self, x: Tensor, gate: Tensor, function: GateFunction, addend: Tensor | None = None
    ) -> Tensor:
        tokens, heads, dim = x.shape
        out = x.new_empty(x.shape)
        dim_block = min(next_power_of_2(dim), _TILE_VALUES)
        row_block = _TILE_VALUES // dim_block
        addend = None if addend is None else addend.contiguous()
        launch(
            apply_gate,
            (cdiv(tokens * heads, row_block), cdiv(dim, dim_block)),
            (*_by_head(x), *_by_head(gate), addend, out, tokens * heads),
            HEADS=heads,
            DIM=dim,
            GATE_STEP=int(gate.shape[2] > 1),
            FUNCTION=function,
            ROW_BLOCK=row_block,
            DIM_BLOCK=dim_block,
        )
        return out

    def rotate(
        self,
        q: Tensor,
        k: Tensor,
        cos: Tensor,
        sin: Tensor,
        norms: tuple[Norm, Norm] | None = None,
    ) -> tuple[Tensor, Tensor]:
        tokens, q_heads, dim = q.shape
        k_heads = k.shape[1]
        q_norm, k_norm = norms or (Norm(None, 0.0), Norm(None, 0.0))
        if cos.stride() != sin.stride() or cos.stride(1) != 1:
            cos, sin = cos.contiguous(), sin.contiguous()
        outputs = q.new_empty(q.shape), k.new_empty(k.shape)
        tiles = _row_tiles(dim)
        q_tiles = cdiv(tokens * q_heads, tiles["ROW_BLOCK"])
        inputs = (*_by_head(q), *_by_head(k), q_norm.weight, k_norm.weight)
        numbers = (tokens, q_tiles, float(q_norm.epsilon), float(k_norm.epsilon))
        launch(
            rotate_heads,
            (q_tiles + cdiv(tokens * k_heads, tiles["ROW_BLOCK"]),),
            (*inputs, *outputs, cos, sin, cos.stride(0), *numbers),
            Q_HEADS=q_heads,
            K_HEADS=k_heads,
            DIM=dim,
            PAIRS=cos.shape[1],
            **tiles,
        )
        return outputs

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        tokens = len(logits)
        weights = logits.new_empty(tokens, routing.top_k, dtype=torch.float32)
        chosen = logits.new_empty(tokens, routing.top_k, dtype=torch.int64)
        launch(
            choose_experts,
            (cdiv(tokens, _ROUTED_TOKENS),),
            (*_by_token(logits), routing.bias, weights, chosen, tokens, float(routing.scale)),
            EXPERTS=routing.experts,
            TOP_K=routing.top_k,
            GROUPS=routing.groups,
            TOP_GROUPS=routing.top_groups,
            USES_SIGMOID=routing.uses_sigmoid,
            NORMALISES=routing.normalises,
            TOKEN_BLOCK=_ROUTED_TOKENS,
            EXPERT_BLOCK=next_power_of_2(routing.experts),
            TOP_K_BLOCK=next_power_of_2(routing.top_k),
        )
        return weights, chosen

    def delta_inputs(
        self,
        mixed: Tensor,
        beta_logits: Tensor,
        decay_logits: Tensor,
        decay: Decay,
        key_shape: tuple[int, int],
    ) -> ScanArguments:
        tokens, heads = beta_logits.shape
        (q, k, v), shapes = _scan_outputs(mixed, heads, key_shape)
        gates = Gates(v.new_empty(decay_logits.shape), v.new_empty(tokens, heads))
        decays = decay.bias.numel() // heads
        inputs = (*_by_token(mixed), *_by_token(beta_logits), *_by_token(decay_logits.flatten(1)))
        launch(
            prepare_delta,
            (cdiv(tokens, _SCAN_TOKENS), heads),
            (*inputs, *decay, q, k, v, *gates, tokens, key_shape[1] ** -0.5, L2_NORM_EPSILON),
            DECAYS=decays,
            DECAY_BLOCK=next_power_of_2(decays),
            **shapes,
        )
        return ScanArguments(q, k, v, gates)

    def mamba_inputs(
        self,
        mixed: Tensor,
        dt_logits: Tensor,
        decay: Decay,
        key_shape: tuple[int, int],
        dt_limits: tuple[float, float],
    ) -> tuple[ScanArguments, Tensor]:
        tokens, heads = dt_logits.shape
        (q, k, v), shapes = _scan_outputs(mixed, heads, key_shape)
        log_decay, unscaled = v.new_empty(tokens, heads), torch.empty_like(v)
        inputs = (*_by_token(mixed), *_by_token(dt_logits), *decay)
        launch(
            prepare_mamba,
            (cdiv(tokens, _SCAN_TOKENS), heads),
            (*inputs, q, k, v, log_decay, unscaled, tokens, *map(float, dt_limits)),
            **shapes,
        )
        return ScanArguments(q, k, v, Gates(log_decay)), unscaled

    def add_product(self, y: Tensor, x: Tensor, factors: Tensor) -> None:
        y.addcmul_(x, factors)


def _norm(
    x: Tensor,
    norm: Norm,
    dtype: torch.dtype,
    other: Tensor | None = None,
    total: Tensor | None = None,
    function: str = "none",
    gate_first: bool = False,
) -> Tensor:
    tokens, heads, dim = x.shape
    out = x.new_empty(x.shape, dtype=dtype)
    tiles = _row_tiles(dim)
    others = (None, 0, 0) if other is None else _by_head(other)
    launch(
        rms_norm,
        (cdiv(tokens * heads, tiles["ROW_BLOCK"]),),
        (*_by_head(x), *others, norm.weight, total, out, tokens * heads, float(norm.epsilon)),
        HEADS=heads,
        DIM=dim,
        WEIGHT_STRIDE=dim if norm.weight is not None and norm.weight.ndim == 2 else 0,
        FUNCTION=function,
        GATE_FIRST=gate_first,
        num_warps=4 if dim <= 2 * _TILE_VALUES else 8,
        **tiles,
    )
    return out


def _scan_outputs(
    mixed: Tensor, heads: int, key_shape: tuple[int, int]
) -> tuple[list[Tensor], dict[str, int]]:
    """Return an empty q, k and v for a convolution's output, and the kernel's constants."""
    key_heads, key_dim = key_shape
    value_dim = (mixed.shape[1] - 2 * key_heads * key_dim) // heads
    shapes = (key_shape, key_shape, (heads, value_dim))
    outputs = [mixed.new_empty(len(mixed), *shape, dtype=torch.float32) for shape in shapes]
    return outputs, {
        "HEADS": heads,
        "KEY_HEADS": key_heads,
        "K": key_dim,
        "V": value_dim,
        "TOKEN_BLOCK": _SCAN_TOKENS,
        "K_BLOCK": next_power_of_2(key_dim),
        "V_BLOCK": next_power_of_2(value_dim),
    }


def _row_tiles(dim: int) -> dict[str, int]:
    """Return the shape of a tile of whole rows."""
    dim_block = next_power_of_2(dim)
    return {"ROW_BLOCK": max(1, _TILE_VALUES // dim_block), "DIM_BLOCK": dim_block}


def _by_token(x: Tensor) -> tuple[Any, ...]:
    """Return x, without gaps in its last dimension, and the stride between its tokens."""
    if x.stride(-1) != 1 and x.shape[-1] > 1:
        x = x.contiguous()
    return x, x.stride(0)


def _by_head(x: Tensor) -> tuple[Any, ...]:
    """Return x and its strides. torch gives a single head any stride, which could compile anew."""
    x, token_stride = _by_token(x)
    return x, token_stride, x.stride(1) if x.shape[1] > 1 else 0
