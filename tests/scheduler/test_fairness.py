"""One tenant floods the server, and another keeps its share."""

import random

import numpy as np
import pytest
from rig import Rig, Waited, open_engine, words
from shadow import SHAPES, Shadow

from warmturn.core.request import Prompt
from warmturn.errors import OverloadedError


def test_a_tenant_keeps_its_share_of_a_queue_that_another_has_filled():
    engine = open_engine(max_running=1, max_queue=4)
    flood = [Waited(words(9, seed), 3000, tenant="flood") for seed in range(6)]
    engine.submit([flood[0].request])
    assert flood[0].started.wait(60)
    engine.submit([turn.request for turn in flood[1:5]])
    polite = [Waited(words(9, seed), 3, tenant="polite") for seed in range(2)]
    for turn in polite:
        engine.submit([turn.request])
    with pytest.raises(OverloadedError, match="queue is full"):
        engine.submit([flood[5].request])
    assert all(turn.ended.wait(60) and len(turn.reply) == 3 for turn in polite)
    assert not any(turn.outcome for turn in flood)
    engine.close()


def test_the_queue_stays_bounded():
    from warmturn.scheduler.fairness import may_queue

    queued = {}
    for tenant in "abcd":
        while may_queue(queued, tenant, 1, 12):
            queued[tenant] = queued.get(tenant, 0) + 1
    assert queued == {"a": 12, "b": 6, "c": 4, "d": 3}


def steps_until(rig, done):
    before = len(rig.steps)
    rig.until(lambda: done() or len(rig.steps) > before + 200)
    return len(rig.steps) - before


def test_a_flood_gives_up_half_of_the_slots_and_its_replies_stay_right():
    rig = Rig(max_running=4, pages=4000)
    slots = rig.scheduler.config.capacity.running
    flood = [rig.send(words(9, seed), new=16, tenant="flood") for seed in range(slots + 2)]
    rig.until(lambda: flood[slots - 1].reply)
    polite = [rig.send(words(9, seed), new=8, tenant="polite") for seed in range(slots)]
    steps_until(rig, lambda: polite[0].outcome)
    assert sum(bool(turn.reply) for turn in polite) == slots // 2 > 1
    assert not any(turn.outcome for turn in flood)
    rig.wait(*flood, *polite)
    rig.settle()


def send(shadow, tenant, length, new=1, store=True):
    tokens = np.random.default_rng(len(shadow.requests) + length).integers(3, 99, length, np.int32)
    # The shadow's hashes know salts, and not tenants.
    sequence = shadow.scheduler.add(
        Prompt(tokens, (), tenant, tenant=tenant, cacheable=store), shadow.now
    )
    shadow.requests[sequence] = (tenant, min(shadow.context, length + new))
    return sequence


def steps_to_end(shadow, sequence, most=3000):
    for steps in range(most):
        if sequence not in shadow.requests:
            return steps
        shadow.step()
        shadow.now += 0.1
    return most


def test_prefill_tokens_are_shared_by_tenant_and_not_by_request():
    shadow = Shadow("full", pages=2000, chunk=16)
    for _ in range(2):
        send(shadow, "flood", 300)
    polite = send(shadow, "polite", 400)
    assert steps_to_end(shadow, polite) <= 400 / 8 + 1


def test_decodes_that_would_fill_every_step_leave_a_share():
    shadow = Shadow("full", pages=2000, chunk=2)
    for _ in range(3):
        send(shadow, "flood", 1, new=500)
    shadow.step()
    assert steps_to_end(shadow, send(shadow, "polite", 10, new=10)) <= 20


def test_a_flood_that_holds_the_pages_gives_up_half():
    shadow = Shadow("full", pages=160, chunk=64)
    for _ in range(5):
        send(shadow, "flood", 190, new=400)
    for _ in range(12):
        shadow.step()
    assert len(shadow.scheduler.running) == 3
    assert steps_to_end(shadow, send(shadow, "polite", 200)) < 10


def test_a_floods_request_that_does_not_fit_holds_up_nobody_else():
    shadow = Shadow("full", pages=200, chunk=64)
    for _ in range(2):
        send(shadow, "flood", 450, new=200)
    send(shadow, "polite", 5, new=200)
    shadow.step()
    assert steps_to_end(shadow, send(shadow, "polite", 10)) < 5


def test_more_tenants_than_slots_take_turns():
    shadow = Shadow("three", pages=2000, chunk=16)
    for tenant in range(shadow.plan.capacity.running):
        send(shadow, "t" * (tenant + 1), 5, new=400)
    shadow.step()
    assert steps_to_end(shadow, send(shadow, "polite", 5, new=3)) < 40


@pytest.mark.parametrize("shape", SHAPES)
def test_every_request_ends_with_right_state_however_tenants_crowd_each_other(shape):
    rng = random.Random(shape)
    shadow = Shadow(shape, pages=90, chunk=rng.choice([2, 7]))
    longest = min(120, shadow.context - 1)
    for _ in range(25):
        tenant = "t" * rng.choice([1, 1, 1, 2, 3, 4, 5, 6])
        send(shadow, tenant, rng.randint(1, longest), rng.randint(1, 40), rng.random() < 0.7)
        for _ in range(rng.randrange(8)):
            shadow.step()
    shadow.settle()
    assert shadow.cache.ledger.preemptions
