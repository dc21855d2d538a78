"""A set of tiers."""

from functools import cache


class TierSet(frozenset[int]):
    """An immutable set of tier numbers. Tier 0 is the device, and each next tier is slower.

    There are only a few distinct sets, so the methods remember their results. The many points and
    objects of a cache then share those few, and an update allocates nothing.
    """

    __slots__ = ()

    @cache  # noqa: B019
    def plus(self, tier: int) -> "TierSet":
        return TierSet(self | {tier})

    @cache  # noqa: B019
    def minus(self, tier: int) -> "TierSet":
        return TierSet(self - {tier})

    @cache  # noqa: B019
    def faster_than(self, tier: int) -> "TierSet":
        return TierSet(member for member in self if member < tier)


NO_TIERS = TierSet()
