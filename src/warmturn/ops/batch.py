"""One step's spans, with their tokens packed end to end. A "row" is a token's index in them."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from warmturn.core.step import Span
from warmturn.ops.memory import Memory
from warmturn.ops.metadata import StepMetadata, metadata_arrays
from warmturn.ops.uploads import upload

T = TypeVar("T")
# Repeats one layer's update of recurrent state for another batch, from the given rows of the inputs
# that the layer saw. Speculation uses it to redo a step with only the accepted draft tokens.
Redo = Callable[["Batch", Tensor], object]


class HostPlan(Protocol):
    """Work that a captured operator needs from the host before each replay of its graph."""

    def refresh(self, spans: Sequence[Span]) -> None:
        """Prepare for these spans. The graph's other rows are padding."""


class Overrides(NamedTuple):
    """What images change in a fused decoder's pass. Both are float32 and contiguous."""

    # [tokens, frequencies]: what multiplies each rotary frequency, in place of the position.
    positions: Tensor | None = None
    # [layers, tokens, width]: what to add to the first layers' outputs. Every row must be wanted.
    added: Tensor | None = None


class _Inputs(NamedTuple):
    """All that a step sends to the device."""

    tokens: Tensor
    positions: Tensor
    rotary_positions: Tensor
    logit_rows: Tensor
    metadata: StepMetadata


class Batch:
    """The input of one forward pass. It owns the metadata that the layers of that pass share."""

    # Only the batch of a CUDA graph has these. They belong to that graph, and last as long as it
    # does. An operator adds its plan in a pass before the capture, and finds it again by its key.
    host_plans: dict[Hashable, HostPlan] | None = None

    def __init__(
        self,
        spans: Sequence[Span],
        memory: Memory,
        device: torch.device,
        tape: list[Redo] | None = None,
        fed: Tensor | None = None,
    ) -> None:
        """`fed` has tokens that only the device knows yet. See `fill_in`."""
        self.spans = spans
        self.memory = memory
        self.device = device
        self._offsets = list(accumulate((len(span.tokens) for span in spans), initial=0))
        # A list only while drafts are verified. Each update of recurrent state appends its `Redo`.
        self.tape = tape
        self.fed = fed
        self.hidden: Tensor | None = None  # the last layer's output, which a drafter may need
        self.overrides = Overrides()
        self.has_images = any(span.images for span in spans)
        self._shared: dict[Hashable, Any] = {}

    def __iter__(self) -> Iterator[tuple[int, Span]]:
        """Yield (row, span) for each span, where row is that of the span's first token."""
        return zip(self._offsets, self.spans, strict=False)

    @property
    def tokens(self) -> Tensor:
        return self._inputs.tokens

    @property
    def positions(self) -> Tensor:
        return self._inputs.positions

    @property
    def rotary_positions(self) -> Tensor:
        """The positions with `Span.rotary_shift` added. They are right up to a span's images."""
        return self._inputs.rotary_positions

    @property
    def logit_rows(self) -> Tensor:
        """The rows of the tokens that need logits: the last `span.logits` of each span."""
        return self._inputs.logit_rows

    @property
    def metadata(self) -> StepMetadata:
        return self._inputs.metadata

    @cached_property
    def _inputs(self) -> _Inputs:
        ends = self._offsets[1:]
        counts = [len(span.tokens) for span in self.spans]
        arrays = [
            np.concatenate([span.tokens for span in self.spans]),
            _ranges([span.end for span in self.spans], counts),
            _ranges([span.end + span.rotary_shift for span in self.spans], counts),
            _ranges(ends, [span.logits for span in self.spans]),
            *metadata_arrays(self.spans),
        ]
        tokens, positions, rotary, logit_rows, *tables = upload(arrays, self.device)
        spans, stops, full, window = tables
        if self.fed is not None:
            tokens = fill_in(tokens, self.fed)
        metadata = StepMetadata(spans, stops, full, window, longest=max(counts))
        return _Inputs(tokens, positions, rotary, logit_rows, metadata)

    def indices(self, values: ArrayLike) -> Tensor:
        """Return `values` as an int64 tensor on the batch's device. The host does not wait."""
        return upload([values], self.device)[0]

    def shared(self, build: Callable[..., T], *args: Hashable) -> T:
        """Return `build(self, *args)`. The first layer to ask computes it, and others reuse it."""
        key = (build, *args)
        if key not in self._shared:
            self._shared[key] = build(self, *args)
        return cast(T, self._shared[key])


def fill_in(tokens: Tensor, fed: Tensor) -> Tensor:
    """Return the tokens with each negative one, -1 - i, replaced by `fed[i]`.

    So a step can take the samples of the step before it, which the host has not seen yet.
    """
    if not len(fed):
        return tokens
    return torch.where(tokens < 0, fed[tokens.bitwise_not().clamp_(min=0)], tokens)


def _ranges(ends: list[int], lengths: list[int]) -> ArrayLike:
    """Return the ranges with these ends and lengths, one after another."""
    shifts = [end - total for end, total in zip(ends, accumulate(lengths), strict=True)]
    ranges: ArrayLike = np.arange(sum(lengths)) + np.repeat(shifts, lengths)
    return ranges
