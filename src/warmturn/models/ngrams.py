"""qwen4_exp's per-layer embedding (PLE), which looks up each token's n-grams in a hash table.

It has two histories: the last few tokens, and the inputs of a dilated convolution.
"""

from typing import Any

import torch
from torch import Tensor

from warmturn.models.advice import damaged, unsupported
from warmturn.models.mixers import RecurrentLayer
from warmturn.ops.backend import Backend
from warmturn.ops.batch import Batch

_EXACT_IN_FLOAT32 = 1 << 24


class NGramEmbedding(RecurrentLayer):
    """Embeds the n-grams that end at each token. None reaches back past an end-of-sequence token.

    The earlier tokens come from a convolution that only delays its input. Its state has each as its
    id plus one, and that end token as 0, which is also what a new sequence's state holds.
    """

    conv_part = "ngram_tokens"

    def __init__(self, hf_layer: Any, backend: Backend) -> None:
        if hf_layer.unigram_vocab_size > _EXACT_IN_FLOAT32:
            raise unsupported(f"n-grams of more than {_EXACT_IN_FLOAT32} tokens are not supported")
        super().__init__(hf_layer, backend)
        _check_tables(hf_layer)
        # Sharding finds the table again by its name.
        self.ngram_embedding = hf_layer.ngram_embedding
        del hf_layer.ngram_embedding

    def convolution(self) -> tuple[Tensor, Tensor | None]:
        """Its output's channel i is its input from i + 1 tokens earlier."""
        size = self.hf_layer.ngram_size
        device = self.hf_layer.layer_multipliers.device
        return torch.eye(size, dtype=torch.float32, device=device).flip(0)[:, 1:].contiguous(), None

    def forward(self, *_: object, batch: Batch, **__: object) -> Tensor:
        rows = self._rows(batch.tokens, self._earlier_tokens(batch))
        embedded: Tensor = self.ngram_embedding(rows.flatten())
        return embedded.view(1, len(rows), -1)

    def _earlier_tokens(self, batch: Batch) -> Tensor:
        """Return the tokens before each one, the nearest first."""
        end_token = self.hf_layer.eos_token_id
        codes = (batch.tokens + 1).masked_fill_(batch.tokens == end_token, 0)
        codes = codes[:, None].float().repeat(1, self.hf_layer.context_len)
        earlier = self.convolve(batch, codes).long()
        is_past_an_end = (earlier == 0).cumsum(1) > 0
        return (earlier - 1).masked_fill_(is_past_an_end, end_token)

    def _rows(self, tokens: Tensor, earlier: Tensor) -> Tensor:
        """Return each head's row of the table. The heads of the shorter n-grams come first."""
        hf_layer = self.hf_layer
        running_hash = tokens * hf_layer.layer_multipliers[0]
        hashes = []
        for term in (earlier * hf_layer.layer_multipliers[1:]).unbind(1):
            running_hash = running_hash ^ term
            hashes += [running_hash] * hf_layer.heads_per_ngram
        rows: Tensor = torch.stack(hashes, 1) % hf_layer.ngram_heads_vocab_sizes
        return rows.add_(hf_layer.ngram_heads_offsets)


class PerLayerEmbedding(RecurrentLayer):
    """Runs transformers' own layer, with both of its histories replaced."""

    conv_part = "ple_conv"

    def __init__(self, hf_layer: Any, backend: Backend) -> None:
        super().__init__(hf_layer, backend)
        hf_layer.ple_embedding = NGramEmbedding(hf_layer.ple_embedding, backend)
        self.ple_embedding = hf_layer.ple_embedding  # sharding finds it by this name
        hf_layer._short_conv = self._short_conv
        self._run = backend.batch_invariant(hf_layer.forward)

    def convolution(self) -> tuple[Tensor, Tensor | None]:
        """A dilated convolution is a wider one, with zeros between its taps."""
        taps, bias = super().convolution()
        (dilation,) = self.hf_layer.conv1d.dilation
        dilated = taps.new_zeros((len(taps) - 1) * dilation + 1, taps.shape[1])
        dilated[::dilation] = taps
        return dilated, bias

    def forward(self, hidden_states: Tensor, *_: object, batch: Batch, **__: object) -> Tensor:
        out: Tensor = self._run(hidden_states, batch.tokens[None], None, batch=batch)
        return out

    def _short_conv(self, x: Tensor, cache: None, *, batch: Batch) -> Tensor:
        out: Tensor = self.silu(self.convolve(batch, x[0]), inplace=True)
        return out.to(x.dtype)[None]


def _check_tables(hf_layer: Any) -> None:
    """The checkpoint says where each head's rows lie. If it is wrong, fail now, not in a step."""
    sizes, offsets = hf_layer.ngram_heads_vocab_sizes, hf_layer.ngram_heads_offsets
    if sizes.is_meta:
        return
    rows = hf_layer.ngram_embedding.num_embeddings
    for size, offset in zip(sizes.tolist(), offsets.tolist(), strict=True):
        if size < 1 or not 0 <= offset <= rows - size:
            raise damaged(
                f"ngram_heads_offsets and ngram_heads_vocab_sizes of layer {hf_layer.layer_idx} "
                f"do not fit its table of {rows} rows"
            )
