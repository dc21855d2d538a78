"""Enters one request's tokens in the ledger: each token once, when it is computed."""

from warmturn.core.ledger import Ledger
from warmturn.core.request import Cause, Reuse


class RequestStats:
    """Owns a request's `reuse`, which counts only what has happened so far.

    The causes of a prompt's tokens are known when it is admitted, but it may be cancelled or
    preempted before it reaches them. So they wait here until their tokens are computed.
    """

    def __init__(self, ledger: Ledger, expected: Reuse, repeat: bool) -> None:
        """`expected` lists its causes in the order of the prompt. For `repeat`, see `Prompt`."""
        self._ledger = ledger
        self._repeat = repeat
        self._pending = expected.computed
        self.reuse = expected
        self.reuse.computed = {}
        self._counted = expected.cached_tokens  # every token before this has been counted
        if repeat:
            # Its hit is the first reply's work, so it is not counted again. Nor is its last token,
            # which is the decode step that every generated token takes.
            last_cause = next(reversed(self._pending))
            self._pending[last_cause] -= 1
        else:
            ledger.restored.update(expected.restored)
        ledger.requests += 1

    def computed(self, start: int, end: int) -> None:
        """The model has run over these positions, of the prompt or of the reply."""
        if start < self._counted:
            self._ledger.computed[Cause.PREEMPTED] += min(end, self._counted) - start
        for cause, tokens in self._take_pending(end):
            self.reuse.computed[cause] = self.reuse.computed.get(cause, 0) + tokens
            self._ledger.computed[cause] += tokens

    def resumed(self, position: int, tier: str) -> None:
        """It resumes after a preemption, perhaps further on if another request has done a part."""
        for _, tokens in self._take_pending(position):
            self.reuse.restored[tier] = self.reuse.restored.get(tier, 0) + tokens
            if not self._repeat:
                self._ledger.restored[tier] += tokens

    def _take_pending(self, end: int) -> list[tuple[Cause, int]]:
        """Remove and return the causes of the uncounted prompt tokens before `end`."""
        left = end - self._counted
        self._counted = max(self._counted, end)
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
