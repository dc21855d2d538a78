"""Packed state: it makes room in every tier, loses nothing, and is chosen by measurement."""

import integrity
import numpy as np
import pytest
from rig import Rig, words
from shadow import Shadow, layout_of

from warmturn.cache import CacheConfig, PointAdded, TierConfig
from warmturn.cache.policy.costs import Costs
from warmturn.cache.tiers.packing import Packing
from warmturn.core.commands import DEVICE, Record
from warmturn.core.request import Cause
from warmturn.core.spec import StateClass

LARGE = {"object_bytes": 2**20}  # or rounding up to whole pages takes most of the gain


def moved(cache, source, target):
    return sum(
        size for (_, *route), size in cache.ledger.moved.items() if route == [source, target]
    )


def rotate(shadow, sessions, length, rounds=2):
    """Play sessions in turn. Return the tokens that were computed again after an eviction."""
    histories = [words(length, seed) for seed in range(sessions)]
    for _ in range(rounds):
        for history in histories:
            shadow.ask(history)
            history += [5, 6]
    return shadow.cache.ledger.computed[Cause.EVICTED]


@pytest.mark.parametrize("policy", ["default", "lru"])
def test_the_device_holds_sessions_that_do_not_fit_raw(policy):
    raw, packed = (
        Shadow("full", 1000, policy=policy, pack=pack, **LARGE) for pack in ("none", "device")
    )
    assert rotate(raw, 11, 380, rounds=3) > 0
    assert rotate(packed, 11, 380, rounds=3) == 0
    assert moved(packed.cache, "packed", "device") > 0
    assert packed.cache.ledger.restored.keys() == {"device"}


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_a_lower_tier_holds_sessions_that_do_not_fit_raw(tier):
    lower = (1000, 1) if tier == "host" else (1000,)
    options = {"lower": lower, "policy": "lru"}
    raw, packed = (Shadow("full", 120, pack=pack, **options) for pack in ("none", tier))
    assert rotate(raw, 11, 380) > 0
    assert rotate(packed, 11, 380) == 0
    assert packed.cache.ledger.restored[tier] > 9 * 380


def test_a_restart_counts_files_at_their_packed_sizes():
    shadow = Shadow("full", 120, lower=(1000,), policy="lru", pack="disk")
    rotate(shadow, 11, 380, rounds=1)
    shadow.cache.save_all()
    shadow.settle()
    before = shadow.cache.bytes_held()["disk", StateClass.FULL]
    shadow.start()
    assert shadow.cache.bytes_held()["disk", StateClass.FULL] == before
    for seed in range(11):
        assert shadow.ask([*words(380, seed), 5]).reuse.restored == {"disk": 380}


def test_nothing_is_packed_while_there_is_room():
    shadow = Shadow("three", 1000, pack="device")
    assert rotate(shadow, 3, 100) == 0
    assert not shadow.cache.ledger.moved


@pytest.mark.parametrize("shape", ["full", "three", "window"])
def test_a_prompt_too_long_to_run_beside_its_packed_history_is_served(shape):
    shadow = Shadow(shape, 400, policy="lru", pack="device")
    first = words(500, 0)
    for tokens in (first, words(500, 1), words(500, 2), words(200, 3)):
        shadow.ask(tokens)
    assert moved(shadow.cache, "device", "packed") > 0
    longest = first + words(shadow.context - len(first) - 2, 3)
    reuse = shadow.ask(longest).reuse  # the shadow checks every value that the steps read
    assert reuse.cached_tokens + sum(reuse.computed.values()) == len(longest)


def test_a_running_session_gives_up_its_packed_copy_before_another_is_lost():
    shadow = Shadow("full", 1000, policy="lru", pack="device", **LARGE)
    rotate(shadow, 11, 380, rounds=1)
    for seed in range(3):
        shadow.send([*words(380, seed), 5], new=20)
    shadow.settle()
    for seed in range(11):
        assert shadow.ask([*words(380, seed), 6]).reuse.cached_tokens == 380


def test_a_router_sees_packed_state_as_on_the_device():
    shadow = Shadow("full", 1000, pack="device", report_events=True)
    rotate(shadow, 11, 380, rounds=1)
    assert moved(shadow.cache, "device", "packed") > 0
    events = shadow.cache.take_events()
    assert {event.tier for event in events} == {DEVICE}
    tips = [event for event in events if isinstance(event, PointAdded)]
    assert len({event.prefix.runs[0][:8].tobytes() for event in tips}) == 11


@pytest.mark.parametrize("family", ["llama", "lara_mini"])
def test_sessions_that_push_each_other_into_the_packed_tier_get_the_right_answers(family):
    rig = Rig(family, pack="device", policy="lru", pages=1500, interval=10**6)
    histories = []
    while not moved(rig.cache, "device", "packed"):
        histories.append(rig.ask(words(240, len(histories)), new=1).history)
        rig.settle()
    for history in histories[:2]:
        assert rig.ask([*history, 7], new=2).reuse.restored == {"device": 240}
    assert moved(rig.cache, "packed", "device") > 0
    integrity.check(rig.cache)
    rig.close()


class Choice:
    """The choice for one tier, on a machine that computes a token in a millisecond."""

    def __init__(self, tier, unpack_rate):
        self.layout = layout_of("full")
        tier = tier.packing("auto", unpack_rate)
        config = CacheConfig(self.layout, "model", 10**6, (tier,))
        self.packing = Packing(config, Costs(config))

    def turns(self, history, new):
        for _ in range(2000):
            self.packing.observe_turn(history, history, history + new)
        return self.packing.is_on(1)

    def loads(self, was_packed, rate):
        size = 10**9
        record = Record(b"", b"", b"", StateClass.FULL, 0, 1, np.empty(0, np.int32), size)
        for _ in range(50):
            self.packing.observe_load(1, record, was_packed, size / rate)
        return self.packing.is_on(1)


def test_the_device_packs_only_while_that_delays_a_turn_by_under_a_tenth():
    # Unpacking 100,000 tokens takes 0.1 s, which is a tenth of computing 1,000.
    rate = layout_of("full").object_bytes(StateClass.FULL, 100_000) / 0.1
    choice = Choice(TierConfig("packed", 0, 1e12, on_device=True), rate)
    assert choice.turns(100_000, new=1100)
    assert not choice.turns(100_000, new=900)
    assert choice.turns(100_000, new=1100)
    assert not choice.loads(was_packed=True, rate=rate / 2)
    assert choice.turns(100_000, new=1100), "one slow spell has stopped it for good"


def test_a_tier_that_is_slower_than_the_codec_packs_however_short_the_turns():
    choice = Choice(TierConfig("disk", 10**12, 1e9, durable=True), unpack_rate=1.5e9)
    assert choice.turns(10**7, new=1)
    assert not choice.loads(was_packed=False, rate=5e9)
    assert choice.loads(was_packed=False, rate=1e8)


@pytest.mark.parametrize("pack", ["none", "device"])
def test_a_hung_disk_does_not_stall_a_request(pack):
    shadow = Shadow("full", 600, lower=(10**5,), policy="lru", pack=pack, patience=0.01, **LARGE)
    disk = shadow.config.tier_names.index("disk")
    for seed in range(16):
        sequence = shadow.send(words(240, seed))
        for _ in range(500):
            shadow.step()
            while others := [at for at, copy in enumerate(shadow.copies) if copy.target != disk]:
                shadow.finish_copy(others[0])
            if sequence not in shadow.requests:
                break
        assert sequence not in shadow.requests
    shadow.settle()


def test_files_that_are_too_large_to_pack_stay_raw_and_lose_nothing():
    options = {"lower": (10**5,), "policy": "lru", "object_bytes": 2**26, "save_delay": 1000}
    earlier = Shadow("full", 600, pack="none", **options)
    rotate(earlier, 8, 400, rounds=1)
    earlier.cache.save_all()
    earlier.settle()
    shadow = Shadow("full", 600, pack="device", **options)
    shadow.objects[-1].update(earlier.objects[-1])
    shadow.start()
    for turn in range(1, 4):
        for seed in range(8):
            reuse = shadow.ask(words(400, seed) + words(30 * turn, 99)).reuse
            assert reuse.computed == {Cause.NEW: 30}


def test_after_a_failure_to_pack_the_device_offloads_raw_state():
    shadow = Shadow("full", 600, lower=(10**5, 1), policy="lru", pack="device", **LARGE)
    for seed in range(16):
        shadow.send(words(240, seed))
        while shadow.requests or shadow.copies:
            shadow.step()
            while shadow.copies:
                shadow.finish_copy(0, fail=shadow.copies[0].target == shadow.config.packed_tier)
    assert shadow.ask([*words(240, 0), 5]).reuse.computed[Cause.DAMAGED] == 240
    assert shadow.ask([*words(240, 4), 5]).reuse.restored == {"host": 240}


def test_a_load_that_is_late_because_packing_is_slow_gets_a_second_try():
    shadow = Shadow("full", 600, policy="lru", pack="device", **LARGE)
    for seed in range(100):
        shadow.send(words(240, seed))
        while shadow.requests and not shadow.copies:
            shadow.step()
        if shadow.copies:
            break
    sequence = shadow.send([*words(240, 0), 5])
    while sequence.allocation.load is None:
        shadow.step()
    shadow.now = sequence.allocation.load.deadline
    shadow.step()
    assert sequence.allocation.loss.cause is Cause.SLOW_TIER
    shadow.settle()
    assert sequence.allocation.reuse.restored == {"device": 240}
