"""What every trained drafter has, and what the runner calls."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from warmturn.core.spec import DType, StateClass, StateSpec
from warmturn.models.drafters.config import DrafterConfig
from warmturn.models.drafters.vocabulary import DraftVocabulary, Guess
from warmturn.models.drafters.weights import DrafterWeights
from warmturn.models.fingerprint import narrow_fingerprint
from warmturn.models.model import Model
from warmturn.ops.batch import Batch


@dataclass(frozen=True)
class Ingredients:
    """All that a trained drafter is built from."""

    config: DrafterConfig
    weights: DrafterWeights
    target: Model
    taps: int  # how many of the target's layers it reads
    identity: str  # its fingerprint, if its KV is not narrow
    kv_cache_dtype: str

    @property
    def dtype(self) -> DType:
        return cast(DType, str(self.target.dtype).removeprefix("torch."))

    @property
    def target_row_bytes(self) -> int:
        """The size of the widest part of the target's KV, and so of a row of the pool."""
        parts = self.target.spec.parts
        sizes = [part.nbytes for part in parts if part.kind is not StateClass.RECURRENT]
        return max(sizes, default=sys.maxsize)


class TrainedDrafter(ABC):
    """Owns a drafter's weights. In its batches' memory, its own layers count from 0."""

    spec: StateSpec
    mapped_bytes = 0
    disturbs_state = False  # it has no recurrent state
    most_drafts = sys.maxsize  # for one sequence in one step
    least_room = 0  # the positions after a span that `guesses` writes, however few the drafts

    def __init__(self, ingredients: Ingredients) -> None:
        self.backend = ingredients.weights.backend
        self.vocabulary = DraftVocabulary(
            ingredients.config, ingredients.weights, ingredients.target
        )
        self._ingredients = ingredients
        # The type of its activations. The native kernels work in float32 whatever they are given.
        self._dtype = torch.float32 if self.backend.fuses else ingredients.target.dtype

    @property
    def fingerprint(self) -> str:
        return narrow_fingerprint(self._ingredients.identity, self.spec)

    @property
    def weight_bytes(self) -> int:
        return self._ingredients.weights.nbytes

    @abstractmethod
    def follow(self, batch: Batch, hidden: Tensor | None) -> None:
        """Store the state for the tokens that the target has just run, from its tapped layers."""

    @abstractmethod
    def guesses(self, batch: Batch, rounds: Sequence[int]) -> Iterator[Guess]:
        """Yield one draft after another, for the batch's spans of one token.

        `rounds` says how many of the first spans get each draft, and never rises. The caller may
        stop early. This writes KV from each span's position on, which `follow` later replaces.
        """
