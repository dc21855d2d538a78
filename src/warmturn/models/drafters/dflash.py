"""DFlash (arXiv 2602.06036): a decoder that drafts a whole block of tokens in one pass.

A block is the last token, its *anchor*, and then mask tokens. It attends to itself, and to KV that
each layer projects from the target's tapped states at the positions before the anchor.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from warmturn.core.spec import StateClass, StateSpec
from warmturn.models.drafters.base import Ingredients, TrainedDrafter
from warmturn.models.drafters.config import DFlashOptions
from warmturn.models.drafters.layers import decoder_of, kv_parts, mixers_of
from warmturn.models.drafters.spans import ENDLESS_WINDOW, seeing_from
from warmturn.models.drafters.vocabulary import Guess
from warmturn.ops.batch import Batch
from warmturn.ops.blocks import AttentionMixer
from warmturn.ops.elementwise import Norm
from warmturn.ops.stepwise import Stepwise, attend, rotary_turns, store_kv


class DFlash(TrainedDrafter):
    """Its state is its layers' KV, of which each position's comes from that token's own states."""

    def __init__(self, ingredients: Ingredients, options: DFlashOptions) -> None:
        super().__init__(ingredients)
        config, weights = ingredients.config, ingredients.weights
        self._options = options
        self._first_place = 0 if options.sample_from_anchor else 1  # that predicts a draft
        self.most_drafts = options.block_size - self._first_place
        self.least_room = options.block_size - 1

        self._decoder = decoder_of(ingredients)
        self._mixers = mixers_of(self._decoder)
        self._run = Stepwise(self.backend, self._decoder, config.activation, self._attend)
        epsilon = config.layer.rms_norm_eps
        self._mix = weights.projection("fc")
        self._mix_norm = Norm(weights.small("hidden_norm.weight"), epsilon)
        # Every layer's keys, and then every layer's values.
        layers = [f"layers.{index}.self_attn" for index in range(len(self._mixers))]
        self._kv = weights.projection(*(f"{layer}.{n}_proj" for n in "kv" for layer in layers))
        key_norms = torch.stack([weights.small(f"{layer}.k_norm.weight") for layer in layers])
        self._key_norm = Norm(key_norms.repeat_interleave(self._mixers[0].kv_heads, 0), epsilon)

        # A block sees a whole window before its anchor, and a spec's window includes the token.
        window = max(config.windows) + 1 if any(config.windows) else 0
        self.spec = StateSpec(tuple(kv_parts(ingredients, self._decoder)), window)

    def follow(self, batch: Batch, hidden: Tensor | None) -> None:
        assert hidden is not None
        ops = self.backend.elementwise
        context = ops.norm(self._mix(hidden.to(self._dtype))[:, None], self._mix_norm)[:, 0]
        keys, values = self._kv(context).unflatten(1, (-1, self._mixers[0].dim)).chunk(2, 1)
        keys = ops.norm(keys, self._key_norm)
        # There are no queries, so one head of the keys stands in for them.
        _, keys = ops.rotate(keys[:, :1], keys, *rotary_turns(self._decoder, batch.positions))
        count = len(self._mixers)
        by_layer = zip(self._mixers, keys.chunk(count, 1), values.chunk(count, 1), strict=True)
        for mixer, k, v in by_layer:
            store_kv(self.backend, batch, mixer, k, v)

    def guesses(self, batch: Batch, rounds: Sequence[int]) -> Iterator[Guess]:
        _, logits = self._run_blocks(batch, len(rounds))
        for made, count in enumerate(rounds):
            yield self.vocabulary.choose(logits[:count, made])

    def _run_blocks(self, batch: Batch, drafts: int) -> tuple[Tensor, Tensor]:
        """Return the outputs [spans, block, width], and the logits [spans, drafts, vocabulary]."""
        masks = np.full(self._options.block_size - 1, self._options.mask_token_id, np.int32)
        spans = [replace(span, tokens=np.r_[span.tokens, masks]) for span in batch.spans]
        blocks = Batch(spans, batch.memory, batch.device)
        embedded = self.vocabulary.embed(blocks.tokens).to(self._dtype)
        hidden = self._run(blocks, embedded, None).unflatten(0, (len(spans), -1))
        predicting = hidden[:, self._first_place : self._first_place + drafts]
        logits = self.vocabulary.logits(predicting.flatten(0, 1))
        return hidden, logits.unflatten(0, (len(spans), drafts))

    def _attend(
        self, blocks: Batch, mixer: AttentionMixer, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        """Attend from each block. Its own KV goes in the pages after its sequence's end."""
        if mixer.window:
            blocks = blocks.shared(_within_window, mixer.window)
            mixer = replace(mixer, window=ENDLESS_WINDOW)
            if not self._options.sliding_window_non_causal:
                return attend(self.backend, blocks, mixer, q, k, v)
        # Every query sees what the block's last token does. So all of a block's queries run as more
        # heads of that token, which also reads the history only once.
        store_kv(self.backend, blocks, mixer, k, v)
        size = self._options.block_size
        shape = (-1, size, mixer.kv_heads, mixer.heads // mixer.kv_heads, mixer.dim)
        by_kv_head = q.reshape(shape).transpose(1, 2)
        last = slice(size - 1, None, size)
        queries = by_kv_head.flatten(1, 3)
        out = attend(self.backend, blocks.shared(_last_tokens), mixer, queries, k[last], v[last])
        return out.reshape(by_kv_head.shape).transpose(1, 2).reshape(q.shape)


def _within_window(blocks: Batch, window: int) -> Batch:
    """Return the blocks for a window layer, in which all of a block sees equally far back."""
    page_tokens = blocks.memory.page_tokens
    spans = [
        seeing_from(span, StateClass.WINDOW, span.start - window, page_tokens)
        for span in blocks.spans
    ]
    return Batch(spans, blocks.memory, blocks.device)


def _last_tokens(blocks: Batch) -> Batch:
    spans = [replace(span, start=span.end - 1, tokens=span.tokens[-1:]) for span in blocks.spans]
    return Batch(spans, blocks.memory, blocks.device)
