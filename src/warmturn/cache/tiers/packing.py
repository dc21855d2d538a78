"""Decides whether each tier packs its objects, from what the cache measures as it runs.

Packing saves room, and unpacking takes time. A tier packs for as long as that makes a typical
turn's first token no more than a tenth later than reading raw bytes from the same tier would. What
a typical turn is depends on the traffic: one that computes many new tokens hides a slower load.
"""

from math import ceil, inf

from warmturn.cache.config import CacheConfig, TierConfig
from warmturn.cache.policy.costs import Costs, UnitCost
from warmturn.core.commands import Record
from warmturn.core.spec import StateClass

_TOLERATED_DELAY = 0.1  # of the time to the first token
_FIRST_RATIO = 0.8  # packed over raw size, until an object has been packed
_PRIOR_SECONDS = 0.1  # a guess of a rate counts as one measurement of this length
# Until turns have been seen, one is assumed to add this many tokens to a history of this many.
_FIRST_NEW_TOKENS = 400
_FIRST_HISTORY_TOKENS = 10_000
# The weight that earlier turns keep at each new one. A few long turns have most of the new tokens,
# so a mean over fewer than about a thousand would switch packing on and off by chance.
_TURN_DECAY = 0.999
_MOST_OF_POOL = 0.9  # that a resume may take, which leaves room for the new tokens
_PAUSE_TURNS = 100  # for which a tier does not pack, after it has failed to


class _Tier:
    """What has been measured of one tier. Times are for each byte of raw state."""

    def __init__(self, config: TierConfig) -> None:
        self.config = config
        # Reading and unpacking overlap, so the slower of the two decides.
        self.guessed_rate = min(config.rate / _FIRST_RATIO, config.unpack_rate)
        self.raw_load = UnitCost(config.rate * _PRIOR_SECONDS, _PRIOR_SECONDS)
        self.packed_load = UnitCost(self.guessed_rate * _PRIOR_SECONDS, _PRIOR_SECONDS)
        self.paused_turns = 0
        # By class: the raw bytes that have been packed, and what they came to.
        self.raw_bytes = dict.fromkeys(StateClass, 1.0)
        self.packed_bytes = dict.fromkeys(StateClass, _FIRST_RATIO)


class Packing:
    """Owns the measured ratios and load times of packed state, and the size of a typical turn."""

    def __init__(self, config: CacheConfig, costs: Costs) -> None:
        self._config = config
        self._costs = costs
        self._tiers = {number: _Tier(tier) for number, tier in enumerate(config.sources, 1)}
        # The class that has most of a long history's bytes.
        self._main_class = next(kind for kind in StateClass if config.layout.spec.of(kind))
        # Sums over recent turns: the work for their new tokens, and the bytes of their hits.
        history = _FIRST_HISTORY_TOKENS // config.unit_tokens + 1
        new = _FIRST_NEW_TOKENS // config.unit_tokens + 1
        self._turn_work = config.work(history, history + new)
        self._turn_bytes = float(self._history_bytes(history))

    def is_on(self, tier: int) -> bool:
        """Whether objects that are written to `tier` now should be packed."""
        measured = self._tiers[tier]
        if measured.paused_turns:
            return False
        if measured.config.pack is not None:
            return measured.config.pack
        # Raw state on the device needs no load at all.
        raw_load = 0.0 if measured.config.on_device else measured.raw_load.seconds
        prefill = self._costs.prefill.seconds * self._turn_work / self._turn_bytes
        return measured.packed_load.seconds - raw_load <= _TOLERATED_DELAY * (raw_load + prefill)

    def ratio(self, tier: int, kind: StateClass) -> float:
        """Return the packed size over the raw size that is expected of a class in `tier`."""
        measured = self._tiers[tier]
        return measured.packed_bytes[kind] / measured.raw_bytes[kind]

    def could_unpack(self, position: int) -> bool:
        """Whether the device has room for a history both packed and raw, as a resume needs."""
        raw_bytes = self._history_bytes(position)
        pages = raw_bytes / self._config.layout.page_bytes + self.pages_when_packed(raw_bytes)
        return pages <= _MOST_OF_POOL * self._config.pages

    def pages_when_packed(self, raw_bytes: int) -> int:
        """Estimate the device pages that so many bytes of a history take in the packed tier."""
        assert self._config.packed_tier
        ratio = self.ratio(self._config.packed_tier, self._main_class)
        return ceil(raw_bytes * ratio / self._config.layout.page_bytes)

    def overhead(self, position: int) -> float:
        """Compare two ways to free a byte of the device, by the time that they add to a resume.

        This is the time to unpack the state that was packed for it, over the time to bring back a
        packed history of `position` tokens that was evicted for it.
        """
        tier = self._config.packed_tier
        assert tier
        ratio = self.ratio(tier, self._main_class)
        if ratio >= 1:
            return inf
        recompute = self._costs.compute(0, position) / self._history_bytes(position)
        loads = [self._costs.load[lower].seconds for lower in self._config.off_device_tiers]
        unpacking = self._costs.load[tier].seconds / (1 - ratio)
        return unpacking / (min([recompute, *loads]) / ratio)

    def observe_write(self, tier: int, record: Record, packed_bytes: int | None) -> None:
        """An object that was to be packed has been written. Without a size, it stayed raw."""
        measured = self._tiers[tier]
        measured.raw_bytes[record.kind] += record.nbytes
        measured.packed_bytes[record.kind] += packed_bytes or record.nbytes

    def write_failed(self, tier: int) -> None:
        """Stop packing for a while. What the device fails to pack is lost, and not offloaded."""
        self._tiers[tier].paused_turns = _PAUSE_TURNS

    def observe_load(self, tier: int, record: Record, was_packed: bool, seconds: float) -> None:
        measured = self._tiers[tier]
        load = measured.packed_load if was_packed else measured.raw_load
        load.observe(record.size, seconds)

    def observe_turn(self, hit: int, seen: int, length: int) -> None:
        """A prompt of `length` tokens has resumed at `hit`. It is new from `seen` on."""
        self._turn_work = self._turn_work * _TURN_DECAY + self._config.work(seen, length)
        self._turn_bytes = self._turn_bytes * _TURN_DECAY + self._history_bytes(hit)
        for tier, measured in self._tiers.items():
            measured.paused_turns = max(0, measured.paused_turns - 1)
            # A tier that has stopped packing soon has no packed load to time. So that one slow
            # spell does not stop it for good, its estimate drifts back towards the first guess.
            if measured.packed_load.seconds * measured.guessed_rate > 1 and not self.is_on(tier):
                measured.packed_load.observe(measured.guessed_rate * _PRIOR_SECONDS, _PRIOR_SECONDS)

    def _history_bytes(self, position: int) -> int:
        """Return the raw bytes that resume a history at `position`."""
        layout = self._config.layout
        return layout.object_bytes(StateClass.FULL, position) + layout.snapshot_bytes(position)
