"""DSpark: DFlash with two more heads, which run for one place of the block after another.

The Markov head adds to a place's logits what the draft before it implies. The confidence head
estimates the chance that the place's draft is accepted.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from warmturn.models.drafters.base import Ingredients
from warmturn.models.drafters.config import DSparkOptions
from warmturn.models.drafters.dflash import DFlash
from warmturn.models.drafters.vocabulary import Guess
from warmturn.models.drafters.weights import DrafterWeights
from warmturn.ops.backend import AT_LEAST_INT8, UNQUANTIZED
from warmturn.ops.batch import Batch


class DSpark(DFlash):
    """The heads keep nothing from one block to the next, so its state is DFlash's."""

    def __init__(self, ingredients: Ingredients, options: DSparkOptions) -> None:
        super().__init__(ingredients, options)
        weights = ingredients.weights
        self._markov = _MarkovHead(weights, options) if options.markov_rank else None
        self._confidence = None
        if options.enable_confidence_head:
            self._confidence = weights.projection("confidence_head.proj", least_bits=UNQUANTIZED)
        self._confidence_reads_token = options.confidence_head_with_markov

    def guesses(self, batch: Batch, rounds: Sequence[int]) -> Iterator[Guess]:
        outputs, block_logits = self._run_blocks(batch, len(rounds))
        tokens = [int(span.tokens[0]) for span in batch.spans]
        state = None
        if self._markov and self._first_place:
            # The anchor's place drafts nothing, but the head's recurrent state begins there.
            anchors = self._markov.embed(batch.tokens).to(self._dtype)
            _, state = self._markov.advance(anchors, outputs[:, 0], None)
        for made, count in enumerate(rounds):
            hidden = outputs[:count, self._first_place + made]
            logits = block_logits[:count, made]
            features = hidden
            if self._markov:
                previous = self._markov.embed(batch.indices(tokens[:count])).to(self._dtype)
                code, state = self._markov.advance(previous, hidden, state)
                logits = logits + self._markov.bias(code)
                if self._confidence_reads_token:
                    features = torch.cat([hidden, previous], 1)
            confidences = None
            if self._confidence:
                confidences = self._confidence(features)[:, 0].float().sigmoid()
            guess = self.vocabulary.choose(logits, confidences)
            tokens = guess.tokens
            yield guess


class _MarkovHead:
    """Takes a token to a short code, and the code to a bias for the next token's logits."""

    def __init__(self, weights: DrafterWeights, options: DSparkOptions) -> None:
        self.embed = weights.table("markov_head.markov_w1.weight").rows
        self.bias = weights.projection("markov_head.markov_w2", least_bits=AT_LEAST_INT8)
        self._kind = options.markov_head_type
        if self._kind != "vanilla":
            name = "gate_proj" if self._kind == "gated" else "joint_proj"
            self._gates = weights.projection(f"markov_head.{name}", least_bits=UNQUANTIZED)

    def advance(
        self, previous: Tensor, hidden: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return a place's code, and the state for the next place, which only "rnn" has.

        `previous` is the embedding of the token before. `state` may have more rows than it.
        """
        if self._kind == "vanilla":
            return previous, None
        if self._kind == "gated":
            return previous * self._gates(torch.cat([hidden, previous], 1)).sigmoid(), None
        state = torch.zeros_like(previous) if state is None else state[: len(previous)]
        keep, candidate, output = self._gates(torch.cat([state, previous, hidden], 1)).chunk(3, 1)
        return output.tanh(), candidate.tanh().lerp(state, keep.sigmoid())
