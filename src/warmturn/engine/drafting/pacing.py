"""Decides how many drafts are worth verifying, from the times of steps with and without them."""

from warmturn.core.ledger import Speculation

_RETIME_EVERY = 64  # after this many steps with drafts, one goes without, so that it can be timed
_WEIGHT = 0.2  # of each new measurement in a running mean


class DraftPacer:
    """Owns the estimates of what a plain decode step and a draft cost."""

    def __init__(self, account: Speculation) -> None:
        self._account = account
        self._plain_seconds: dict[int, float] = {}  # by batch size: a step without drafts
        self._draft_cost = 0.1  # what one draft adds to a step, as a fraction of a plain step
        self._speed_up = 1.0  # that speculation has given lately
        self._steps_since_plain = 0

    def threshold(self, batch: int) -> float:
        """Return the chance of acceptance above which a draft is worth its cost."""
        if batch not in self._plain_seconds or self._steps_since_plain >= _RETIME_EVERY:
            return 1.0  # no draft passes this, so the step is a plain one
        return min(0.95, self._draft_cost * batch * self._speed_up)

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
        # Noise only ever slows a step, so a quicker one is believed at once.
        before = self._plain_seconds.get(batch, seconds)
        self._plain_seconds[batch] = min(seconds, _blend(before, seconds))
        self._speed_up = _blend(self._speed_up, 1.0)
        self._draft_cost *= 0.998  # otherwise one slow step could end drafting for good

    def _observe_drafts(
        self, batch: int, drafted: int, accepted: int, seconds: float, drafting_seconds: float
    ) -> None:
        plain = self._plain_seconds.setdefault(batch, seconds)
        self._steps_since_plain += 1
        extra = max(0.0, seconds - plain)
        self._draft_cost = _blend(self._draft_cost, min(2.0, max(0.01, extra / plain / drafted)))
        tokens_per_sequence = 1 + accepted / batch
        self._speed_up = _blend(self._speed_up, max(1.0, tokens_per_sequence * plain / seconds))
        self._account.drafted += drafted
        self._account.accepted += accepted
        self._account.saved_seconds += accepted / batch * plain
        self._account.drafting_seconds += drafting_seconds
        self._account.verifying_seconds += max(0.0, extra - drafting_seconds)


def _blend(mean: float, value: float) -> float:
    return mean + _WEIGHT * (value - mean)
