"""One step's spans, packed into one row of tokens."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import accumulate
from typing import Any, TypeVar, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from warmturn.core.step import Span
from warmturn.ops.memory import Memory

T = TypeVar("T")
# Repeats one layer's update of recurrent state, on another batch, from these rows of its inputs.
Redo = Callable[["Batch", Tensor], object]


class Batch:
    """Lives for one step, and remembers the metadata that the step's layers share."""

    def __init__(
        self,
        spans: Sequence[Span],
        memory: Memory,
        device: torch.device,
        tape: list[Redo] | None = None,
    ) -> None:
        self.spans, self.memory, self.device = spans, memory, device
        self._offsets = list(accumulate((len(span.tokens) for span in spans), initial=0))
        # While drafts are verified, whatever updates recurrent state adds a way to repeat that.
        self.tape = tape
        self.hidden: Tensor | None = None  # the last layer's output, which a drafter may need
        self._shared: dict[Hashable, Any] = {}

    def __iter__(self) -> Iterator[tuple[int, Span]]:
        """Each span, after the packed row of its first token."""
        return zip(self._offsets, self.spans, strict=False)

    @property
    def tokens(self) -> Tensor:
        return self.indices(np.concatenate([span.tokens for span in self.spans]))

    @property
    def positions(self) -> Tensor:
        return self.indices(np.concatenate([np.arange(s.start, s.end) for s in self.spans]))

    @property
    def wanted(self) -> Tensor:
        """The rows that need logits."""
        rows = [np.arange(-span.logits, 0) + row + len(span.tokens) for row, span in self]
        return self.indices(np.concatenate(rows))

    def indices(self, values: ArrayLike) -> Tensor:
        return torch.from_numpy(np.asarray(values, dtype=np.int64)).to(self.device)

    def shared(self, build: Callable[..., T], *args: Hashable) -> T:
        """Return `build(self, *args)`, computed for the first layer that asks."""
        key = (build, *args)
        if key not in self._shared:
            self._shared[key] = build(self, *args)
        return cast(T, self._shared[key])
