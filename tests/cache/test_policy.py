"""What the default policy learns, and what it does with it."""

import random

import pytest
from shadow import RECURRENT, Shadow
from timeline import turn

from warmturn.cache.index.keys import root_key
from warmturn.cache.policy.return_model import ReturnModel
from warmturn.core.request import Cause, Hints


def test_the_hazard_is_learned_by_trait_and_from_sessions_that_never_return():
    model, rng, events = ReturnModel(features=1), random.Random(0), []
    for number in range(3000):
        events.append((3.0 * number, number))
        if away := {0: rng.uniform(10, 20), 1: rng.uniform(500, 700), 2: None}[number % 3]:
            events.append((3.0 * number + away, number))
    absences = {}
    for now, number in sorted(event for event in events if event[0] < 9000):
        if number in absences:
            model.end(absences[number], now, returned=True)
        else:
            absences[number] = model.begin(now, (number % 3,), now)
    quick, slow, never = (model.begin(9000, (trait,), 9000) for trait in range(3))
    soon, later, no = (model.index(absence, 9011)[0] for absence in (quick, slow, never))
    assert soon > 10 * later and later > model.index(never, 9200)[0] * 3 and soon > 10 * no
    assert model.index(slow, 9460)[0] > 2 * later  # worth more as it falls due
    assert 9250 < model.peak(slow, 9011, 0.5)[0] < 9700


@pytest.mark.parametrize(("policy", "kept"), [("default", True), ("lru", False)])
def test_the_stop_reason_tells_who_will_return(policy, kept):
    """Each loop of tool calls is interrupted by more one-off prompts than the cache can hold."""
    shadow, now, hits = Shadow("full", pages=70, chunk=64, policy=policy), 0.0, []
    for session in range(60):
        history = [session + 1000] * 60
        turn(shadow, history, now := now + 3, "tool_use")
        for other in range(5):
            turn(shadow, [5000 + 10 * session + other] * 60, now := now + 3)
        hits.append(turn(shadow, [*history, 1, 1], now := now + 3).cached_tokens)
    assert (sum(hits[-10:]) > 500) == kept


def test_an_abandoned_branch_goes_before_an_older_session():
    shadow = Shadow("full", pages=62, chunk=64, slack=100)
    older, edited = [1] * 80, [2] * 100
    turn(shadow, older, 0)
    turn(shadow, edited, 5)
    turn(shadow, edited[:76] + [3] * 24, 6)
    turn(shadow, [4] * 52, 7)
    assert turn(shadow, older, 8).cached_tokens == 79
    assert Cause.EVICTED in turn(shadow, edited, 9).computed


def test_a_session_id_reveals_that_a_history_was_replaced():
    """After a compaction, nothing but the id links the new history to the dead one."""
    shadow, now = Shadow("full", pages=4000, chunk=64), 0.0
    for session in range(100):
        patient, hints = [3 * session + 10] * 9, Hints(str(session))
        turn(shadow, patient, now := now + 1)
        turn(shadow, [3 * session + 11] * 9, now := now + 1, hints=hints)
        turn(shadow, [3 * session + 12] * 9, now := now + 1, "length", hints)
        waiting, replaced, _ = list(
            shadow.cache._tree.root(root_key("model", "")).children.values()
        )[-3:]
        rates = [
            shadow.cache._evictor._policy.model.return_rate(n.visit, now)[0]
            for n in (waiting, replaced)
        ]
        turn(shadow, [*patient, 1], now := now + 8, "length")
    assert rates[0] > 3 * rates[1]


@pytest.mark.parametrize(("policy", "prefetches"), [("default", True), ("lru", False)])
def test_a_session_that_is_due_is_back_on_the_device_when_it_comes(policy, prefetches):
    shadow = Shadow("recurrent", 130, (20_000,), chunk=64, policy=policy, save_delay=10**9)
    fetched, gone = 0, set()
    for number in range(200):
        nodes = shadow.cache._tree.root(root_key("model", "")).children
        gone |= {session for session, node in nodes.items() if not node.kv_end[0]}
        reuse = turn(shadow, [number % 10] * 60, 30.0 * number)
        assert number < 10 or reuse.cached_tokens == 59
        fetched += number % 10 in gone and reuse.restored == {"device": 59}
        gone.discard(number % 10)
    assert (fetched > 10) == bool(shadow.cache.ledger.prefetched) == prefetches


def test_a_slow_tier_is_passed_over_and_tried_again_later():
    shadow, prompt = Shadow("recurrent", lower=(2000,), save_delay=0), list(range(60))
    shadow.ask(prompt)
    shadow.start()
    shadow.cache._costs.load[1].observe(10**9, 10**6)
    assert shadow.ask(prompt).reuse.computed[Cause.SLOW_TIER] == 59
    assert not shadow.cache.ledger.moved[RECURRENT, "disk", "device"]
    assert shadow.cache._costs.load[1].seconds < 10**-3


def test_a_resident_session_goes_first_but_a_cold_one_is_not_starved():
    shadow, resident = Shadow("full", pages=400, chunk=64), [1] * 100
    shadow.cache._costs.prefill.seconds = 0.01
    shadow.ask(resident)
    blockers = [shadow.send([10 + number] * 4, new=5 + 20 * number) for number in range(4)]
    shadow.step()
    cold, warm = shadow.send([2] * 100), shadow.send([*resident, 1], new=100)
    shadow.now += 61
    late = shadow.send([*resident, 2])
    assert shadow.scheduler.running == blockers
    assert shadow.scheduler.waiting == [warm, cold, late]
    shadow.settle()
    assert warm.allocation.reuse.cached_tokens == 100


def test_a_store_in_flight_is_not_repeated_and_outlives_its_source():
    shadow, prompt = Shadow("recurrent", lower=(2000,), save_delay=100), list(range(30))
    shadow.ask(prompt)
    cache = shadow.cache
    cache.save_all()
    shadow.execute()
    asked = len(shadow.copies)
    cache.save_all()
    for point in [point for node in cache._tree for point in node.points]:
        cache._residency.drop(point, 0)
    shadow.execute()
    assert len(shadow.copies) == asked and cache._pool.freeing
    assert shadow.ask(prompt).reuse.restored == {"disk": 29}
