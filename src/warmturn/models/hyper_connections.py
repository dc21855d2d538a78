"""Hyper-connections: several residual streams, which each block reads from and writes to.

They keep no state between tokens. transformers mixes the streams with a batched product, whose
rounding depends on the size of the batch, so its decoder layers are run with this code instead.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from warmturn.ops.backend import Backend


class Mixing(NamedTuple):
    """How a block's output joins the streams. Both are float32."""

    gains: Tensor  # [tokens, streams]: what the output is multiplied by for each stream
    transfers: Tensor  # [tokens, old stream, new stream]: how much of one goes into the other


class HyperConnection:
    """Joins one block to the streams, with the weights of transformers' module of that name."""

    def __init__(self, hf_connection: Any, backend: Backend) -> None:
        self._hf = hf_connection
        self._linear = backend.batch_invariant(F.linear)
        self._sigmoid = backend.batch_invariant(torch.sigmoid)
        self._sum = backend.batch_invariant(Tensor.sum)
        self._weight: Tensor = hf_connection.fn.float()
        count = hf_connection.hc_mult
        self._sizes = [count, count, count * count]  # of the three kinds of coefficient
        scales = hf_connection.scale.float()
        self._scales = torch.cat([scales[i].expand(size) for i, size in enumerate(self._sizes)])

    def read(self, streams: Tensor) -> tuple[Tensor, Mixing]:
        """Return the block's input, [tokens, width], from streams [tokens, streams, width]."""
        hf = self._hf
        logits = self._linear(hf.input_norm(streams.flatten(1).float()), self._weight)
        shares, gains, transfers = (logits * self._scales + hf.base).split(self._sizes, 1)
        shares = self._sigmoid(shares) + hf.hc_eps
        x: Tensor = self._sum(shares[..., None] * streams, 1).to(streams.dtype)
        transfers = transfers.unflatten(1, (hf.hc_mult, -1)).softmax(-1) + hf.hc_eps
        return x, Mixing(2 * self._sigmoid(gains), self._balanced(transfers))

    @staticmethod
    def write(streams: Tensor, update: Tensor, mixing: Mixing) -> Tensor:
        """Return the new streams, given the block's output `update`, [tokens, width]."""
        total = mixing.gains[..., None] * update[:, None]
        for stream, transfers in zip(streams.unbind(1), mixing.transfers.unbind(1), strict=True):
            total += transfers[..., None] * stream[:, None]
        return total.to(streams.dtype)

    def _balanced(self, matrices: Tensor) -> Tensor:
        """Scale the columns and the rows in turn, so that all sum to about 1 (Sinkhorn-Knopp).

        Columns come first and last. They are summed as the rows of the transpose, since only
        torch's sum over the last dimension is the same in any batch.
        """
        rounds = max(1, self._hf.hc_sinkhorn_iters)  # transformers always scales the columns once
        for _ in range(2 * rounds - 1):
            matrices = matrices.mT.contiguous()
            matrices /= matrices.sum(-1, keepdim=True).add_(self._hf.hc_eps)
        return matrices.mT
