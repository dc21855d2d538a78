"""A trained drafter's two ends: from tokens to embeddings, and from hidden states to tokens."""

from typing import Any, NamedTuple

from torch import Tensor

from warmturn.models.drafters.config import DrafterConfig
from warmturn.models.drafters.weights import EMBEDDING, HEAD, DrafterWeights
from warmturn.models.layers import Embedding
from warmturn.models.model import Model
from warmturn.ops.backend import AT_LEAST_INT8
from warmturn.ops.reference.linear import EmbeddingTable


class Guess(NamedTuple):
    """One more draft for each of some sequences."""

    tokens: list[int]
    # The drafter's own estimate of each one's chance, given that the drafts before it are accepted.
    confidences: list[float]
    logits: Tensor  # by the drafter's own ids


class DraftVocabulary:
    """Owns the drafter's embedding and output head. Where it has none, it uses the target's."""

    def __init__(self, config: DrafterConfig, weights: DrafterWeights, target: Model) -> None:
        network: Any = target.network
        self._world = target.ranks.world
        self._target_embedding = network.get_input_embeddings()
        # With several ranks, a module that joins their parts is around this one.
        own_part = next(m for m in self._target_embedding.modules() if isinstance(m, Embedding))
        self._scale = own_part.scale
        # The embedding's rows, unless the target's are divided among ranks.
        is_whole = own_part is self._target_embedding
        self.table: EmbeddingTable | None = own_part.table if is_whole else None
        if EMBEDDING in weights:
            self.table = weights.table(EMBEDDING)

        self.head = network.lm_head
        if HEAD in weights:
            self.head = weights.projection("lm_head", least_bits=AT_LEAST_INT8)
        self.target_ids = list(range(config.layer.vocab_size))  # by the drafter's own id
        if config.has_own_vocabulary:
            self.target_ids = weights.target_ids()

    def embed(self, tokens: Tensor) -> Tensor:
        """Return the rows as they are stored. Gemma scales them, but not for its drafters."""
        if self.table is not None:
            return self.table.rows(tokens)
        embedded: Tensor = self._target_embedding(tokens)
        return embedded if self._scale is None else embedded.float() / self._scale

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.head(hidden).float()
        return logits

    def choose(self, logits: Tensor, confidences: Tensor | None = None) -> Guess:
        """Return each row's best token. By default, the confidence in it is its probability."""
        probabilities, best = logits.softmax(1).max(1)
        confidences = probabilities if confidences is None else confidences
        # Each rank runs the whole drafter. They might round it differently, and then disagree.
        own_ids = self._world.broadcast(best, 0).tolist()
        confidences = self._world.broadcast(confidences, 0)
        return Guess([self.target_ids[own] for own in own_ids], confidences.tolist(), logits)
