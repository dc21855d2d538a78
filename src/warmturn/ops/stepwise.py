"""Runs a `Decoder` of attention and MLP blocks one operator at a time, on any back end."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from warmturn.ops.backend import Backend
from warmturn.ops.batch import Batch
from warmturn.ops.blocks import AttentionMixer, Block, Decoder
from warmturn.ops.elementwise import GateFunction, Norm

# Takes the batch, a layer, and its rotated q, k and v. Returns the layer's attention.
Attend = Callable[[Batch, AttentionMixer, Tensor, Tensor, Tensor], Tensor]


class Stepwise:
    """Implements `Fused`, in the type of its input. Attention must have no gate."""

    def __init__(
        self,
        backend: Backend,
        decoder: Decoder,
        activation: GateFunction = "silu",
        attention: Attend | None = None,
    ) -> None:
        """`activation` is that of the MLPs. `attention` takes the place of causal attention."""
        self._backend = backend
        self._ops = backend.elementwise
        self._decoder = decoder
        self._gate = backend.batch_invariant(partial(self._ops.gate, function=activation))
        self._attend = attention or partial(attend, backend)

    def __call__(
        self, batch: Batch, hidden: Tensor, wanted: Tensor | None, embedded: Tensor | None = None
    ) -> Tensor:
        decoder = self._decoder
        blocks = decoder.blocks
        needs_only_kv = wanted is not None and not len(wanted) and not decoder.taps
        turns = rotary_turns(decoder, batch.positions)
        inputs = [hidden]  # of each block, and then of the last norm
        for index, block in enumerate(blocks):
            normed = self._norm(hidden, block.norm, block.epsilon)
            if block.join:
                assert embedded is not None
                hidden = normed if block.join.norms_residual else hidden
                first = self._norm(embedded, block.join.embedding_norm, block.epsilon)
                normed = torch.cat([first, normed], 1)
            projected = block.in_proj(normed)
            if isinstance(block.mixer, AttentionMixer):
                q, k, v = self._rotated(block, projected, turns)
                if needs_only_kv and index == len(blocks) - 2:
                    store_kv(self._backend, batch, block.mixer, k, v)
                    return hidden[:0]
                mixed = self._attend(batch, block.mixer, q, k, v)
            else:
                gate, up = projected[:, None].chunk(2, 2)
                mixed = self._gate(up, gate)
            hidden = hidden + block.out_proj(mixed.flatten(1))
            inputs.append(hidden)
        if decoder.taps:
            batch.hidden = torch.cat([inputs[tap] for tap in decoder.taps], 1)
        hidden = hidden if wanted is None else hidden[wanted]
        return self._norm(hidden, decoder.norm, blocks[-1].epsilon)

    def _norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return self._ops.norm(x[:, None], Norm(weight, epsilon))[:, 0]

    def _rotated(
        self, block: Block, projected: Tensor, turns: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return an attention block's q, k and v."""
        mixer = block.mixer
        assert isinstance(mixer, AttentionMixer)
        heads = projected.unflatten(1, (-1, mixer.dim))
        q, k, v = heads.split([mixer.heads, mixer.kv_heads, mixer.kv_heads], 1)
        norms = None
        if mixer.q_norm is not None:
            norms = Norm(mixer.q_norm, block.epsilon), Norm(mixer.k_norm, block.epsilon)
        q, k = self._ops.rotate(q, k, *turns, norms)
        return q, k, v


def rotary_turns(decoder: Decoder, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cosines and the sines for `Elementwise.rotate`."""
    angles = positions[:, None].float() * decoder.frequencies
    return angles.cos() * decoder.rotary_scale, angles.sin() * decoder.rotary_scale


def attend(
    backend: Backend, batch: Batch, mixer: AttentionMixer, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    """Run `Backend.attention` for each slice of a layer's heads."""
    slices = zip(mixer.layers, *(x.chunk(mixer.slices, 1) for x in (q, k, v)), strict=True)
    outputs = [
        backend.attention(batch, layer, *inputs, scale=mixer.scale, window=mixer.window)
        for layer, *inputs in slices
    ]
    return outputs[0] if mixer.slices == 1 else torch.cat(outputs, 1)


def store_kv(backend: Backend, batch: Batch, mixer: AttentionMixer, k: Tensor, v: Tensor) -> None:
    """Write a layer's new keys and values to their pages, as `attend` would."""
    for name, rows in (("k", k), ("v", v)):
        for layer, own in zip(mixer.layers, rows.chunk(mixer.slices, 1), strict=True):
            backend.store_rows(batch, (layer, name), own, in_window=bool(mixer.window))
