"""One step's spans, with their tokens packed end to end. A "row" is a token's index in them."""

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
# Repeats one layer's update of recurrent state for another batch, from the given rows of the inputs
# that the layer saw. Speculation uses it to redo a step with only the accepted draft tokens.
Redo = Callable[["Batch", Tensor], object]


class Batch:
    """The input of one forward pass. It owns the metadata that the layers of that pass share."""

    def __init__(
        self,
        spans: Sequence[Span],
        memory: Memory,
        device: torch.device,
        tape: list[Redo] | None = None,
    ) -> None:
        self.spans = spans
        self.memory = memory
        self.device = device
        self._offsets = list(accumulate((len(span.tokens) for span in spans), initial=0))
        # A list only while drafts are verified. Each update of recurrent state appends its `Redo`.
        self.tape = tape
        self.hidden: Tensor | None = None  # the last layer's output, which a drafter may need
        self._shared: dict[Hashable, Any] = {}

    def __iter__(self) -> Iterator[tuple[int, Span]]:
        """Yield (row, span) for each span, where row is that of the span's first token."""
        return zip(self._offsets, self.spans, strict=False)

    @property
    def tokens(self) -> Tensor:
        return self.indices(np.concatenate([span.tokens for span in self.spans]))

    @property
    def positions(self) -> Tensor:
        ranges = [np.arange(span.start, span.end) for span in self.spans]
        return self.indices(np.concatenate(ranges))

    @property
    def logit_rows(self) -> Tensor:
        """The rows of the tokens that need logits: the last `span.logits` of each span."""
        rows = [np.arange(-span.logits, 0) + row + len(span.tokens) for row, span in self]
        return self.indices(np.concatenate(rows))

    def indices(self, values: ArrayLike) -> Tensor:
        """Return `values` as an int64 tensor on the batch's device."""
        return torch.from_numpy(np.asarray(values, dtype=np.int64)).to(self.device)

    def shared(self, build: Callable[..., T], *args: Hashable) -> T:
        """Return `build(self, *args)`. The first layer to ask computes it, and others reuse it."""
        key = (build, *args)
        if key not in self._shared:
            self._shared[key] = build(self, *args)
        return cast(T, self._shared[key])
