"""DeepSeek V4's attention: over a window of latents, and over compressed entries before it.

A latent is one head that serves as both key and value. A layer with a compressor also keeps an
entry for each group of tokens. It attends to all of them, or to those that its indexer chooses.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.deepseek_v4.modeling_deepseek_v4 import apply_rotary_pos_emb

from warmturn.core.layout import ceil_div
from warmturn.core.spec import DType, Part, StateClass
from warmturn.models.mixers import StatefulLayer
from warmturn.ops.backend import Backend
from warmturn.ops.batch import Batch
from warmturn.ops.compressed.entries import Entries
from warmturn.ops.compressed.pooling import SUMS, PoolingState, pool
from warmturn.ops.reference.sparse import NO_POSITION, Attended
from warmturn.ops.weights import Weight

# The cosines and sines of some positions' rotation, each [positions, rotated channels].
Angles = Sequence[Tensor]


class Compressor:
    """Makes and stores a layer's entries, or its index keys, with transformers' module's weights.

    `name` is that of its full KV, and begins the names of its recurrent parts.
    """

    def __init__(self, hf_compressor: Any, name: str, backend: Backend) -> None:
        self._hf = hf_compressor
        self._name = name
        self._layer: int = hf_compressor.layer_idx
        self._rate, self._channels = hf_compressor.position_bias.shape
        self._dim: int = hf_compressor.head_dim
        latest = (self._layer, f"{name}_latest")
        self.entries = Entries(backend, (self._layer, name), latest, self._rate)

    def parts(self, dtype: DType) -> list[Part]:
        slice_shape = (1, ceil_div(self._dim, self._rate))
        slices = Part(self._layer, self._name, StateClass.FULL, slice_shape, dtype)
        recurrent = [
            Part(self._layer, name, StateClass.RECURRENT, shape, "float32")
            for name, shape in self._state_shapes().items()
        ]
        return [slices, *recurrent]

    def _state_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shapes by the parts' names, in the order of `PoolingState`'s fields."""
        name = self._name
        shapes = {f"{name}_sums": (SUMS, self._channels), f"{name}_latest": (self._dim,)}
        if self._channels > self._dim:  # its groups overlap
            shapes[f"{name}_carried"] = (SUMS, self._dim)
        return shapes

    def update(self, batch: Batch, x: Tensor) -> None:
        """Take in the layer's input x, [tokens, hidden size]."""
        hf = self._hf
        scores = hf.gate_proj(x) + hf.position_bias[batch.positions % self._rate]
        self.entries.store(batch, self._pool(batch, hf.kv_proj(x), scores))

    def _pool(self, batch: Batch, values: Tensor, scores: Tensor) -> Tensor:
        """Update the recurrent state, and record that if there is a tape.

        A rollback need not store the slices again, since a token's slice is the same without the
        drafts after it.
        """
        if batch.tape is not None:
            batch.tape.append(lambda kept, rows: self._pool(kept, values[rows], scores[rows]))

        def finish(pooled: Tensor, positions: Tensor) -> Tensor:
            normed = self._hf.kv_norm(pooled.to(values.dtype))
            angles = self._hf.rotary_emb(normed, positions, "compress")
            return _rotated(normed[:, None], angles)[:, 0]

        tensors = (batch.memory.tensors[self._layer, name] for name in self._state_shapes())
        return pool(batch, PoolingState(*tensors), values, scores, self._rate, finish)


class CompressedAttention(StatefulLayer):
    """Replaces all three kinds of DeepSeek V4's attention."""

    def __init__(self, hf_layer: Any, backend: Backend) -> None:
        super().__init__(hf_layer, backend)
        backend.may_capture = False  # this plans its work on the host, which a graph would not do
        self.window = hf_layer.sliding_window
        hf_layer.o_a_proj = _one_for_each_group(hf_layer.o_a_proj)
        self.compressor: Compressor | None = None
        self.index_keys: Compressor | None = None
        if hf_layer.compressor is not None:
            self.compressor = Compressor(hf_layer.compressor, "compressed", backend)
            if hf_layer.compressor.indexer is not None:
                self.index_keys = Compressor(hf_layer.compressor.indexer, "index", backend)

    def parts(self, dtype: DType) -> list[Part]:
        parts = [Part(self.layer, "latent", StateClass.WINDOW, (1, self.hf_layer.head_dim), dtype)]
        for compressor in (self.compressor, self.index_keys):
            if compressor is not None:
                parts += compressor.parts(dtype)
        return parts

    def forward(
        self,
        hidden_states: Tensor,
        *,
        position_embeddings: dict[str, Angles],
        batch: Batch,
        **_: object,
    ) -> tuple[Tensor, None]:
        hf_layer = self.hf_layer
        x = hidden_states[0]
        cos, sin = (each[0] for each in position_embeddings[hf_layer.rope_layer_type])
        q_latent = hf_layer.q_a_norm(hf_layer.q_a_proj(x))
        q = hf_layer.q_b_proj(q_latent).unflatten(1, (-1, hf_layer.head_dim))
        q = _rotated(hf_layer.q_b_norm(q), (cos, sin))
        latent = _rotated(hf_layer.kv_norm(hf_layer.kv_proj(x))[:, None], (cos, sin))
        out = self.attend(batch, q, latent, x, q_latent, cos, sin).to(x.dtype)
        # The values were rotated too, being the keys. This leaves each by its distance alone.
        out = _rotated(out, (cos, -sin))

        groups = out.flatten(1).chunk(len(hf_layer.o_a_proj), 1)
        by_group = [
            project(group) for project, group in zip(hf_layer.o_a_proj, groups, strict=True)
        ]
        return hf_layer.o_b_proj(torch.cat(by_group, 1))[None], None

    def attend(
        self, batch: Batch, q: Tensor, latent: Tensor, x: Tensor, q_latent: Tensor, *angles: Tensor
    ) -> Tensor:
        """Do all that touches the layer's state, and return float32 [tokens, heads, dim].

        Every argument has a row for each token, so that `--layer-split` can gather them.
        """
        attended = [self._attend_to_window(batch, q, latent)]
        if self.compressor is not None:
            self.compressor.update(batch, x)
            chosen = self.choose(batch, x, q_latent, angles)
            attended.append(self.compressor.entries.attend(batch, q, chosen, self.hf_layer.scaling))
        return _in_one_softmax(attended, self.hf_layer.sinks)

    def choose(self, batch: Batch, x: Tensor, q_latent: Tensor, angles: Angles) -> Tensor | None:
        """Update the index, and return each token's chosen entries. Without one, return None."""
        if self.index_keys is None:
            return None
        indexer = self.hf_layer.compressor.indexer
        scorer = indexer.scorer
        self.index_keys.update(batch, x)
        q = _rotated(indexer.q_b_proj(q_latent).unflatten(1, (indexer.num_heads, -1)), angles)
        weights = scorer.weights_proj(x).float() * (scorer.weights_scaling * scorer.softmax_scale)
        return self.index_keys.entries.choose(batch, q, weights, indexer.index_topk)

    def _attend_to_window(self, batch: Batch, q: Tensor, latent: Tensor) -> Attended:
        part = (self.layer, "latent")
        self.backend.store_rows(batch, part, latent, in_window=True)
        positions = batch.shared(_window_positions, self.window)
        return self.backend.sparse_attention(
            batch, part, part, q, positions, scale=self.hf_layer.scaling, in_window=True
        )


def flops_per_position(attention: Any) -> int:
    """Return what each earlier token adds to a token's FLOPs in one of transformers' layers."""
    compressor = attention.compressor
    if compressor is None:
        return 0
    if indexer := compressor.indexer:  # then a fixed number of entries is attended to
        for_entry = 2 * indexer.num_heads * indexer.head_dim
    else:
        for_entry = 4 * attention.num_heads * attention.head_dim
    return int(for_entry // compressor.compress_rate)


def _window_positions(batch: Batch, window: int) -> Tensor:
    """Return the positions in each token's window, as int32 [tokens, window]."""
    oldest = [span.window_start for span in batch.spans for _ in span.tokens]
    positions = batch.positions[:, None] + torch.arange(1 - window, 1, device=batch.device)
    return positions.masked_fill_(positions < batch.indices(oldest)[:, None], NO_POSITION).int()


def _rotated(x: Tensor, angles: Angles) -> Tensor:
    """Rotate the last channels of each head of x [tokens, heads, dim]."""
    cos, sin = angles
    return apply_rotary_pos_emb(x, cos, sin)


def _in_one_softmax(attended: list[Attended], sinks: Tensor) -> Tensor:
    """Join attention over several sets of keys. A head's sink takes a share, and has no value."""
    greatest = sinks
    for each in attended:
        greatest = torch.maximum(greatest, each.lse)
    total = (sinks - greatest).exp_()
    out = torch.zeros_like(attended[0].out)
    for each in attended:
        share = (each.lse - greatest).exp_()
        total += share
        out += each.out * share[..., None]
    return out.div_(total[..., None])


def _one_for_each_group(grouped: Any) -> nn.ModuleList:
    """Return a linear layer for each group of heads, so that a back end holds them like others."""
    linears = nn.ModuleList()
    weight = grouped.weight
    for rows in torch.arange(grouped.out_features).chunk(grouped.n_groups):
        linear: Any = nn.Linear(grouped.in_features, len(rows), bias=False, device="meta")
        if isinstance(weight, Weight):  # which it is unless only the model's shape is wanted
            del linear.weight
            linear.weight = weight.take(rows)
        linears.append(linear)
    return linears
