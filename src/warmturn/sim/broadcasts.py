"""Counts the KV that `--layer-split` broadcasts for a prefill."""

from collections import Counter

from warmturn.core.layer_split import is_worth_dividing
from warmturn.core.layout import Layout, ceil_div
from warmturn.core.spec import StateClass
from warmturn.sim.machine import Shape


class Broadcasts:
    """Each step sends the pages of its prefill's history once more, in every layer."""

    def __init__(
        self, shape: Shape, step_tokens: int, page_tokens: int = Layout.page_tokens
    ) -> None:
        self._ranks = shape.layer_split
        self._window = shape.spec.window
        self._step_tokens = step_tokens
        self._page_tokens = page_tokens
        # A part is summed over all the ranks, of which some may have only padding there.
        self.token_bytes = {
            kind: sum(part.nbytes * part.layers for part in shape.spec.of(kind)) // self._ranks
            for kind in (StateClass.FULL, StateClass.WINDOW)
        }
        if not shape.broadcasts_kv:
            self.token_bytes = dict.fromkeys(self.token_bytes, 0)

    def of_prefill(self, start: int, end: int) -> Counter[StateClass]:
        """Return the bytes that are broadcast to compute the tokens from `start` to `end`."""
        sent: Counter[StateClass] = Counter()
        if self._ranks == 1:
            return sent
        for first in range(start, end, self._step_tokens):
            if not is_worth_dividing(min(self._step_tokens, end - first), 1, self._ranks):
                continue
            oldest = {StateClass.FULL: 0, StateClass.WINDOW: max(0, first - self._window + 1)}
            for kind, token_bytes in self.token_bytes.items():
                pages = ceil_div(first, self._page_tokens) - oldest[kind] // self._page_tokens
                sent[kind] += pages * self._page_tokens * token_bytes
        return +sent
