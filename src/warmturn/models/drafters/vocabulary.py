"""A trained drafter's two ends: from tokens to embeddings, and from hidden states to tokens."""

from typing import Any, NamedTuple

from torch import Tensor

from warmturn.models.drafters.config import DrafterConfig
from warmturn.models.drafters.weights import EMBEDDING, HEAD, DrafterWeights
from warmturn.models.layers import Embedding
from warmturn.models.model import Model
from warmturn.ops.backend import AT_LEAST_INT8


class Guess(NamedTuple):
    """One more draft for each of some sequences."""

    tokens: list[int]
    # The drafter's own estimate of each one's chance, given that the drafts before it are accepted.
    confidences: list[float]


class DraftVocabulary:
    """Owns the drafter's embedding and output head. Where it has none, it uses the target's."""

    def __init__(self, config: DrafterConfig, weights: DrafterWeights, target: Model) -> None:
        network: Any = target.network
        self._world = target.ranks.world
        self._table = weights.table(EMBEDDING) if EMBEDDING in weights else None
        self._target_embedding = network.get_input_embeddings()
        # Gemma scales its embeddings, but a drafter is trained on the rows as they are stored.
        modules = self._target_embedding.modules()
        self._scale = next(module.scale for module in modules if isinstance(module, Embedding))

        self._head = network.lm_head
        if HEAD in weights:
            self._head = weights.projection("lm_head", least_bits=AT_LEAST_INT8)
        self._target_ids = list(range(config.layer.vocab_size))  # by the drafter's id
        if config.has_own_vocabulary:
            self._target_ids = weights.target_ids()

    def embed(self, tokens: Tensor) -> Tensor:
        if self._table is not None:
            return self._table.rows(tokens)
        embedded: Tensor = self._target_embedding(tokens)
        return embedded if self._scale is None else embedded.float() / self._scale

    def logits(self, hidden: Tensor) -> Tensor:
        """Return float32 logits, by the drafter's own ids."""
        logits: Tensor = self._head(hidden).float()
        return logits

    def choose(self, logits: Tensor, confidences: Tensor | None = None) -> Guess:
        """Return each row's best token. By default, the confidence in it is its probability."""
        probabilities, best = logits.softmax(1).max(1)
        confidences = probabilities if confidences is None else confidences
        # Each rank runs the whole drafter. They might round it differently, and then disagree.
        own_ids = self._world.broadcast(best, 0).tolist()
        confidences = self._world.broadcast(confidences, 0)
        return Guess([self._target_ids[own] for own in own_ids], confidences.tolist())
