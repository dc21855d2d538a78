"""Which evicted points are written to which tier. The shadow checks every restored byte."""

import pytest
from shadow import Shadow
from timeline import turn

from warmturn.cache.policy.costs import UnitCost
from warmturn.core.request import Mark

LENGTH = 60  # of each prompt


@pytest.fixture(autouse=True)
def steady_rates(monkeypatch):
    """The shadow's copies all take the same time, which would hide that a disk is slower."""
    monkeypatch.setattr(UnitCost, "observe", lambda *_: None)


def open_shadow(lower, disk_rate=3e9, **tuning):
    shadow = Shadow("recurrent", 70, lower, chunk=64, small_bytes=0, interval=64, **tuning)
    costs = shadow.cache._costs
    costs.load[1].seconds = 1 / 25e9
    costs.load[-1].seconds = 1 / disk_rate
    return shadow


def written(shadow, tier):
    return sum(size for (_, _, target), size in shadow.cache.ledger.moved.items() if target == tier)


def run_rounds(shadow, first, last):
    """In each round, a tool call returns after three one-off prompts. Return how each was hit."""
    restored = []
    for number in range(first, last):
        now = 100.0 * number
        history = [1000 + number] * LENGTH
        turn(shadow, history, now, "tool_use")
        for other in range(1, 4):
            turn(shadow, [2000 + 4 * number + other] * LENGTH, now + 2 * other)
        restored.append(turn(shadow, [*history, 1], now + 8).restored)
    return restored


def test_what_the_disk_has_skips_the_host_unless_it_is_soon_to_return():
    shadow = open_shadow(lower=(200, 20_000))
    run_rounds(shadow, 0, 20)
    before = written(shadow, "host"), written(shadow, "disk")
    for restored in run_rounds(shadow, 20, 25):
        assert sum(restored.values()) == LENGTH and "disk" not in restored
    assert written(shadow, "host") - before[0] < (written(shadow, "disk") - before[1]) / 3

    # A prompt that skipped the host hits from the disk, and is not written there again.
    shadow.start()
    assert turn(shadow, [2000 + 4 * 23 + 1] * LENGTH, 2600).restored == {"disk": LENGTH - 1}
    shadow.cache.save_all()
    shadow.settle()
    assert not written(shadow, "disk") and not written(shadow, "host")


def test_a_very_slow_disk_is_no_reason_to_skip_the_host():
    """Its writes would hold the device's pages for too long."""
    shadow = open_shadow(lower=(200, 20_000), disk_rate=1e4, save_delay=10**9)
    run_rounds(shadow, 0, 12)
    routes = {(source, target) for _, source, target in +shadow.cache.ledger.moved}
    assert ("device", "host") in routes and ("device", "disk") not in routes


@pytest.mark.parametrize("lower", [(20_000,), (10, 20_000), (20_000, 10)])
def test_nothing_is_lost_while_one_tier_has_room(lower):
    shadow = open_shadow(lower)
    run_rounds(shadow, 0, 12)
    for number in range(12):
        reuse = turn(shadow, [2000 + 4 * number + 1] * LENGTH, 1200 + number)
        assert reuse.cached_tokens == LENGTH - 1


@pytest.mark.parametrize("has_neighbour", [True, False])
def test_a_snapshot_is_not_written_if_the_tier_has_one_just_before_it(has_neighbour):
    shadow = open_shadow(lower=(20_000,), disk_rate=5e7, save_delay=10**9)
    cache = shadow.cache
    shadow.ask(list(range(100)), marks=[Mark(60, anchor=True), 80])
    points = {point.position: point for node in cache._tree for point in node.points}
    if has_neighbour:
        cache._residency.offload(points[60], 1)
    cache._residency.drop(points[60], 0)
    # Writing it is worth more than the 20 tokens since its neighbour, and less than all 80.
    policy = cache._evictor._policy
    uses = policy.expected_uses(points[80], 99, shadow.now)
    cache._costs.prefill.seconds = (
        cache._costs.write(shadow.layout.snapshot_bytes(80), 1) / uses / 40
    )
    destination = cache._evictor._placement.destination(points[80], 0, shadow.now)
    assert destination == (None if has_neighbour else 1)
    assert shadow.ask(list(range(100))).reuse.cached_tokens == 99
