"""Enters one request's tokens in the ledger: when they are done, and once."""

from warmturn.core.ledger import Ledger
from warmturn.core.request import Cause, Reuse


class Tally:
    """Owns a request's `reuse`, which holds only what has happened so far.

    The causes of a prompt's tokens are known when it is admitted, but it may be cancelled or
    preempted before it reaches them. So they wait here until their tokens are computed.
    """

    def __init__(self, ledger: Ledger, plan: Reuse, repeat: bool) -> None:
        """`plan` lists its causes in the order of the prompt. For `repeat`, see `Prompt`."""
        self._ledger, self._repeat = ledger, repeat
        self._pending = dict(plan.computed)
        self.reuse = plan
        plan.computed = {}
        self._position = plan.cached_tokens  # every token before it has been counted
        if repeat:
            # Its hit is the first reply's work. Its last token is the step that any reply takes
            # for each token that it generates.
            last = next(reversed(self._pending))
            self._pending[last] -= 1
        else:
            ledger.restored.update(plan.restored)
        ledger.requests += 1

    def computed(self, start: int, end: int) -> None:
        """The model has run over these positions, of the prompt or of the reply."""
        if start < self._position:
            self._ledger.computed[Cause.PREEMPTED] += min(end, self._position) - start
        for cause, tokens in self._advance(end):
            self.reuse.computed[cause] = self.reuse.computed.get(cause, 0) + tokens
            self._ledger.computed[cause] += tokens

    def resumed(self, position: int, tier: str) -> None:
        """It goes on after a preemption. Meanwhile, another request may have done part of it."""
        for _, tokens in self._advance(position):
            self.reuse.restored[tier] = self.reuse.restored.get(tier, 0) + tokens
            if not self._repeat:
                self._ledger.restored[tier] += tokens

    def _advance(self, end: int) -> list[tuple[Cause, int]]:
        """Take the causes of the prompt's tokens up to `end` that have not been counted."""
        left = end - self._position
        self._position = max(self._position, end)
        taken = []
        while left > 0 and self._pending:
            cause = next(iter(self._pending))
            tokens = min(left, self._pending[cause])
            left -= tokens
            self._pending[cause] -= tokens
            if not self._pending[cause]:
                del self._pending[cause]
            if tokens:
                taken.append((cause, tokens))
        return taken
