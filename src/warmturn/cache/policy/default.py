"""The default policy: each tier evicts by age until that has cost a hit, and by value from then on.

Scores by value rest on predictions, and a new server's predictions are little more than guesses. A
wrong guess loses a session that is in use, while the tier still holds older state that nobody will
ask for. As long as every returning prompt finds its state, no order of eviction could do better
than the one by age. So the predictions are learned from the start, but are acted on only once a
tier has proved too small.
"""

from math import inf
from weakref import WeakKeyDictionary

from warmturn.cache.config import CacheConfig
from warmturn.cache.index.nodes import Node, Visit
from warmturn.cache.policy.base import ExpectedReturn, LruPolicy, Victim
from warmturn.cache.policy.value import ValuePolicy


class DefaultPolicy(ValuePolicy):
    """Owns the record of which tiers have proved too small."""

    def __init__(self, config: CacheConfig) -> None:
        super().__init__(config)
        self._packed_tier = config.packed_tier
        self._by_age = LruPolicy()
        # A prompt that misses in one tier has missed in all the faster ones too. So the tiers that
        # evict by value are always the first few, and this is their number.
        self._tiers_by_value = 0
        # Unlike a set, this has an order, so that ties between scores break alike in every run.
        self._ranked_by_age: WeakKeyDictionary[Visit, None] = WeakKeyDictionary()

    def request_arrived(
        self, visit: Visit, previous: Visit | None, matched: int, same_session: Visit | None
    ) -> list[Visit]:
        changed = super().request_arrived(visit, previous, matched, same_session)
        missed = _count_tiers_missed(visit, matched)
        if missed == self._packed_tier:
            missed = 0  # raw and packed state compete for the same pages, so they change together
        if missed > self._tiers_by_value:
            self._tiers_by_value = missed
            changed += self._ranked_by_age
            self._ranked_by_age.clear()
        return changed

    def choose_victim(self, node: Node, tier: int, now: float) -> Victim | None:
        victim = super().choose_victim(node, tier, now)
        if tier < self._tiers_by_value:
            return victim
        assert node.visit is not None
        self._ranked_by_age[node.visit] = None
        if victim is not None and victim.score == 0:
            # This needs no prediction: a branch that its next turn has left, for example.
            return victim._replace(score=-inf)
        return self._by_age.choose_victim(node, tier, now)

    def prefers_packing(self, raw_score: float, packed_score: float, overhead: float) -> bool:
        if not self._tiers_by_value:
            return True  # ages cannot be weighed against a cost, and packing loses nothing
        return super().prefers_packing(raw_score, packed_score, overhead)

    def expected_return(self, visit: Visit, now: float) -> ExpectedReturn | None:
        if not self._tiers_by_value:
            return None  # its score could not be compared with those of the points on the device
        return super().expected_return(visit, now)


def _count_tiers_missed(visit: Visit, matched: int) -> int:
    """Return how many tiers, from the fastest, have lost some of a prompt's `matched` tokens."""
    node = visit.node.ancestor_at(matched)
    if node.abandoned:
        return 0  # its state was not dropped for lack of room
    computed = min(matched, node.computed_end)
    for tier, kv_end in enumerate(node.kv_end):
        if kv_end >= computed:
            return tier
    return len(node.kv_end)
