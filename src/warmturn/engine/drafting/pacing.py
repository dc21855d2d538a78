"""Decides how many drafts are worth verifying, from the times of steps with and without them.

Its estimates are medians of recent steps. With means, one step that the machine has held up would
stop the drafting for a long time.
"""

from collections import defaultdict, deque
from statistics import median_low

from warmturn.core.ledger import Speculation

_RETIME_EVERY = 64  # after this many steps with drafts, one goes without, so that it can be timed
_PLAIN_STEPS = 5  # how many steps without drafts are remembered, for each batch size
_LEAST_PLAIN_STEPS = 3  # nothing is drafted until so many have been timed
_DRAFT_STEPS = 15  # how many steps with drafts are remembered
_FIRST_COST = 0.1  # of a draft, until one has been timed
# A time that changes by this factor shows that the work has changed, as with a longer history.
_CHANGE = 1.25
_WEIGHT = 0.05  # of each new step in the running mean of the speed-up
_FORGETTING = 0.99  # each plain step scales a draft's cost by this, so that drafts are tried again


class DraftPacer:
    """Owns the estimates of what a plain decode step and a draft cost."""

    def __init__(self, account: Speculation) -> None:
        self._account = account
        # By batch size: the seconds of the latest steps without drafts, and their median.
        self._plain_steps: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_PLAIN_STEPS))
        self._plain_seconds: dict[int, float] = {}
        # What one draft added to each of the latest steps, as a fraction of a plain step.
        self._costs: deque[float] = deque(maxlen=_DRAFT_STEPS)
        self._draft_cost = _FIRST_COST
        self._speed_up = 1.0  # that speculation has given lately
        self._steps_since_plain = 0

    def threshold(self, batch: int) -> float:
        """Return the chance of acceptance above which a draft is worth its cost."""
        is_timed = len(self._plain_steps[batch]) >= _LEAST_PLAIN_STEPS
        if not is_timed or self._steps_since_plain >= _RETIME_EVERY:
            return 1.0  # no draft passes this, so the step is a plain one
        return min(0.95, self._draft_cost * batch * max(1.0, self._speed_up))

    def observe(
        self,
        batch: int,
        drafted: int,
        accepted: int,
        seconds: float,
        following_seconds: float,
        drafting_seconds: float = 0.0,
    ) -> None:
        """Learn from a decode step. The last two are parts of its `seconds`, as in the ledger."""
        self._account.following_seconds += following_seconds
        # A draft network follows the target with or without drafts, so that is no cost of theirs.
        seconds = max(1e-9, seconds - following_seconds)
        if drafted:
            self._observe_drafts(batch, drafted, accepted, seconds, drafting_seconds)
        else:
            self._observe_plain(batch, seconds)

    def _observe_plain(self, batch: int, seconds: float) -> None:
        self._steps_since_plain = 0
        self._plain_steps[batch].append(seconds)
        before = self._plain_seconds.get(batch, seconds)
        self._plain_seconds[batch] = now = median_low(self._plain_steps[batch])
        if now > _CHANGE * before:
            # The drafts have been blamed for steps that would have been slow without them too.
            self._costs.clear()
            self._draft_cost = min(self._draft_cost, _FIRST_COST)
        self._draft_cost *= _FORGETTING
        self._speed_up = _blend(self._speed_up, 1.0)

    def _observe_drafts(
        self, batch: int, drafted: int, accepted: int, seconds: float, drafting_seconds: float
    ) -> None:
        plain = self._plain_seconds.setdefault(batch, seconds)
        self._steps_since_plain += 1
        if _CHANGE * seconds < plain:
            self._steps_since_plain = _RETIME_EVERY  # drafts cannot make a step quicker
        extra = max(0.0, seconds - plain)
        self._costs.append(min(2.0, max(0.01, extra / plain / drafted)))
        self._draft_cost = median_low(self._costs)
        tokens_per_sequence = 1 + accepted / batch
        self._speed_up = _blend(self._speed_up, tokens_per_sequence * plain / (plain + extra))
        self._account.drafted += drafted
        self._account.accepted += accepted
        self._account.saved_seconds += accepted / batch * plain
        self._account.drafting_seconds += drafting_seconds
        self._account.verifying_seconds += max(0.0, extra - drafting_seconds)


def _blend(mean: float, value: float) -> float:
    return mean + _WEIGHT * (value - mean)
