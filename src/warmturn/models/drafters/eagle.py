"""EAGLE-3 (arXiv 2503.01840): a small decoder that drafts one token at a time.

Its input is a token's embedding, and a mix of the target's tapped states for the token before. The
pair's KV is kept at the later token's position, so that it depends on that token's prefix alone.
Position 0 has no such pair. Its KV is filled, so that stored bytes are defined, but never seen.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import starmap
from typing import cast

import numpy as np
import torch
from torch import Tensor

from warmturn.core.spec import StateClass, StateSpec
from warmturn.core.step import Span
from warmturn.models.drafters import hidden_states
from warmturn.models.drafters.base import Ingredients, TrainedDrafter
from warmturn.models.drafters.config import EagleOptions
from warmturn.models.drafters.layers import decoder_of, kv_parts
from warmturn.models.drafters.spans import ENDLESS_WINDOW, seeing_from
from warmturn.models.drafters.vocabulary import Guess
from warmturn.ops.batch import Batch
from warmturn.ops.blocks import AttentionMixer, Decoder
from warmturn.ops.elementwise import Norm
from warmturn.ops.native.backend import NativeBackend
from warmturn.ops.native.eagle import EagleHead, FusedEagle
from warmturn.ops.native.linear import PackedMatrix
from warmturn.ops.stepwise import Stepwise


class Eagle3(TrainedDrafter):
    """Its state is its layers' KV, and the mix of the target's states for the last token."""

    def __init__(self, ingredients: Ingredients, options: EagleOptions) -> None:
        super().__init__(ingredients)
        config, weights = ingredients.config, ingredients.weights
        self._window = config.windows[0]  # all of its layers have the same
        self._kind = StateClass.WINDOW if self._window else StateClass.FULL
        self._mix = weights.projection("fc")
        self._mix_norm = _mix_norm(ingredients, options)

        decoder = decoder_of(ingredients)
        self._follow_decoder = _with_window(decoder, self._window or ENDLESS_WINDOW)
        # In training, a window stays where it was for the first draft. `guesses` does the same.
        taps = () if options.norm_output else (len(decoder.blocks),)
        self._guess_decoder = replace(_with_window(decoder, ENDLESS_WINDOW), taps=taps)
        self._follow = Stepwise(self.backend, self._follow_decoder, config.activation)
        self._guess = Stepwise(self.backend, self._guess_decoder, config.activation)
        self._no_rows = torch.empty(0, dtype=torch.int64, device=self.backend.device)

        kv = kv_parts(ingredients, decoder)
        # They count as one more layer, since a replay must recompute one more token for them.
        self._hidden = hidden_states.HiddenStates(
            kv[-1].layer + 1, config.width, ingredients.dtype, ingredients.target_row_bytes
        )
        self.spec = StateSpec((*kv, *self._hidden.parts), max(self._window, hidden_states.WINDOW))

    def follow(self, batch: Batch, hidden: Tensor | None) -> None:
        assert hidden is not None
        hidden = hidden.to(self._dtype)
        if self._mix_norm is not None:
            assert self._mix_norm.weight is not None
            by_norm = hidden.unflatten(1, self._mix_norm.weight.shape)
            hidden = self.backend.elementwise.norm(by_norm, self._mix_norm).flatten(1)
        self._hidden.write(batch, self._mix(hidden))

        pieces = [piece for span in batch.spans for piece in self._pieces_to_store(span)]
        if not pieces:
            return
        previous = self._hidden.previous(Batch(pieces, batch.memory, batch.device))
        page_tokens = batch.memory.page_tokens
        spans = [seeing_from(each, self._kind, min(1, each.start), page_tokens) for each in pieces]
        own = Batch(spans, batch.memory, batch.device)
        self._follow(own, previous.to(self._dtype), self._no_rows, self._embed(own))

    def guesses(self, batch: Batch, rounds: Sequence[int]) -> Iterator[Guess]:
        hidden = self._hidden.previous(batch).to(self._dtype)
        spans = [
            seeing_from(span, self._kind, self._first_seen(span.start), batch.memory.page_tokens)
            for span in batch.spans
        ]
        for count in rounds:
            own = Batch(spans[:count], batch.memory, batch.device)
            normed = self._guess(own, hidden[:count], None, self._embed(own))
            hidden = normed if own.hidden is None else own.hidden
            guess = self.vocabulary.choose(self.vocabulary.logits(normed))
            yield guess
            spans = [
                replace(span, start=span.end, tokens=np.array([token], np.int32))
                for span, token in zip(own.spans, guess.tokens, strict=True)
            ]

    def _pieces_to_store(self, span: Span) -> list[Span]:
        """Return the tokens whose KV is not cached. Position 0 is a piece of its own."""
        start = span.start if self._window else max(span.start, span.full_kept)
        if start == span.start and start > 0:
            return [span]
        cuts = [(0, 1), (1, span.end)] if start == 0 else [(start, span.end)]
        return [
            replace(span, start=first, tokens=span.tokens[first - span.start : end - span.start])
            for first, end in cuts
            if first < end
        ]

    def _first_seen(self, position: int) -> int:
        first = position - self._window + 1 if self._window else 0
        return min(position, max(1, first))

    def _embed(self, batch: Batch) -> Tensor:
        return self.vocabulary.embed(batch.tokens).to(self._dtype)


class NativeEagle3(Eagle3):
    """Runs wholly in the native kernels, if it is on one rank and its MLP has a SiLU."""

    def __init__(self, ingredients: Ingredients, options: EagleOptions) -> None:
        super().__init__(ingredients, options)
        assert isinstance(self.backend, NativeBackend)
        head = EagleHead(
            follow=self._follow_decoder,
            guess=self._guess_decoder,
            mix=cast(PackedMatrix, self._mix),
            mix_norm=self._mix_norm,
            embedding=cast(PackedMatrix, self.vocabulary.table),
            head=self.vocabulary.head,
            target_ids=self.vocabulary.target_ids,
            hidden_parts=self._hidden.parts,
            window=self._window,
        )
        self._fused = FusedEagle(self.backend.library, head)

    @staticmethod
    def can_run(ingredients: Ingredients) -> bool:
        is_native = isinstance(ingredients.weights.backend, NativeBackend)
        is_alone = ingredients.target.ranks.world.size == 1
        return is_native and is_alone and ingredients.config.activation == "silu"

    def follow(self, batch: Batch, hidden: Tensor | None) -> None:
        assert hidden is not None
        self._fused.follow(batch, hidden)

    def guesses(self, batch: Batch, rounds: Sequence[int]) -> Iterator[Guess]:
        return starmap(Guess, self._fused.guesses(batch, rounds))


def _mix_norm(ingredients: Ingredients, options: EagleOptions) -> Norm | None:
    """Return the norm of the tapped states. Its weight has a row for each part that is normed."""
    if options.norm_before_fc:
        names = ["input_norm.weight"]
    elif options.fc_norm:
        names = [f"fc_norm.{tap}.weight" for tap in range(ingredients.taps)]
    else:
        return None
    weight = torch.stack([ingredients.weights.small(name) for name in names])
    return Norm(weight, ingredients.config.layer.rms_norm_eps)


def _with_window(decoder: Decoder, window: int) -> Decoder:
    blocks = [
        replace(block, mixer=replace(block.mixer, window=window))
        if isinstance(block.mixer, AttentionMixer)
        else block
        for block in decoder.blocks
    ]
    return replace(decoder, blocks=blocks)
