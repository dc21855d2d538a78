"""One step's work, as the scheduler hands it to whatever runs the model."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmturn.core.spec import Tokens

# Page ids, one row for each block of `page_tokens` positions. A class with more parts than a page
# holds takes several columns. Position p lies at offset `p % page_tokens` of its block's page.
PageTable = NDArray[np.int64]


class Capture(NamedTuple):
    """Leave in `slot` the recurrent state after the sequence's first `position` tokens."""

    position: int
    slot: int


@dataclass(slots=True)
class Span:
    """Consecutive tokens of one sequence: a prefill chunk, or one token of decode."""

    start: int
    tokens: Tokens
    # How many of the last tokens need logits.
    logits: int
    # Holds the recurrent state at `start`, and is updated in place.
    slot: int
    # Row 0 is the block of position 0. Rows reach at least to `end`.
    full: PageTable
    # Row 0 is the block of `window_start`. Window layers see nothing before that position.
    window: PageTable
    window_start: int
    # In ascending order, strictly between `start` and `end`.
    captures: tuple[Capture, ...] = ()
    # Full KV before this position is already there: it is read, and never overwritten.
    full_kept: int = 0

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)
