"""Decides how many drafts are worth verifying, from the times of steps with and without them."""

from warmturn.core.ledger import Speculation

_RETIME_EVERY = 64  # steps with drafts, after which one goes without, to be timed
_WEIGHT = 0.2  # of each new measurement


class Pacer:
    def __init__(self, account: Speculation) -> None:
        self._account = account
        self._plain: dict[int, float] = {}  # by batch size: seconds for the target's own step
        self._draft_cost = 0.1  # what a draft adds to a step, as a share of that
        self._speed = 1.0  # tokens for each sequence and plain step's time, lately
        self._untimed = 0

    def threshold(self, batch: int) -> float:
        """The chance above which a draft earns its cost."""
        if batch not in self._plain or self._untimed >= _RETIME_EVERY:
            return 1.0
        return min(0.95, self._draft_cost * batch * self._speed)

    def observe(
        self, batch: int, drafted: int, accepted: int, seconds: float, following: float
    ) -> None:
        """Take in a decode step. Of its seconds, `following` kept the drafter's state level."""
        account = self._account
        if not drafted:
            self._untimed, own = 0, max(1e-9, seconds - following)
            # Steps are slowed by chance but never sped up, so a quicker one is believed at once.
            before = self._plain.get(batch, own)
            self._plain[batch] = min(own, _blend(before, own))
            self._speed = _blend(self._speed, 1.0)
            self._draft_cost *= 0.998  # or one slow step could end drafting for good
            account.spent_seconds += following
            return
        plain = self._plain.setdefault(batch, seconds)
        self._untimed += 1
        extra = max(0.0, seconds - plain)
        self._draft_cost = _blend(self._draft_cost, min(2.0, max(0.01, extra / plain / drafted)))
        self._speed = _blend(self._speed, max(1.0, (1 + accepted / batch) * plain / seconds))
        account.drafted += drafted
        account.accepted += accepted
        account.saved_seconds += accepted / batch * plain
        account.spent_seconds += extra


def _blend(mean: float, value: float) -> float:
    return mean + _WEIGHT * (value - mean)
