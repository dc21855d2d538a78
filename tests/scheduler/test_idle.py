"""Prefill ahead of a session's return, and requests that leave nothing behind."""

import numpy as np
from rig import Rig, words

from warmturn.core.request import Cause, Prompt


def warm(rig, tokens, after):
    rig.loop.prefill_when_idle(Prompt(np.array(tokens, np.int32)), after.request)


def test_idle_prefill_gives_way_at_once_is_taken_up_again_and_is_counted():
    rig = Rig()
    first = rig.ask(words(60, 1), marks=[20])
    rewritten = first.prompt[:20] + words(200, 2)
    rig.cache._costs.prefill.observe(10**9, 10**9)  # a slow machine, so its steps are the shortest
    warm(rig, rewritten, first)
    rig.step()
    assert rig.steps[-1] == [(20, 36)]
    rig.ask(words(9, 3))
    assert rig.steps[-3:] == [[(0, 9)], [(9, 10)], [(10, 11)]]
    rig.step()
    rig.until(lambda: not rig.loop._idle.sequence)
    assert rig.ledger.computed[Cause.IDLE] == 200
    follow_up = rig.ask(rewritten + words(7, 4))
    assert follow_up.reuse.computed == {Cause.NEW: 7}
    assert follow_up.outcome.history_id == first.outcome.history_id
    assert rig.ledger.requests == 3
    rig.settle()


def test_nothing_is_prefilled_for_a_session_that_is_already_back():
    rig = Rig()
    first = rig.ask(words(60, 1))
    rig.ask(first.history + words(5, 2))
    warm(rig, first.prompt[:20] + words(50, 3), first)
    rig.settle()
    assert not rig.ledger.computed[Cause.IDLE]


def test_a_request_that_opts_out_may_hit_but_leaves_nothing(tmp_path):
    rig = Rig(folder=tmp_path, save_delay=0)
    first = rig.ask(words(40, 1))
    rig.settle()
    before, secret = (rig.cache.bytes_held(), rig.files()), first.history + words(50, 2)
    for _ in range(2):
        turn = rig.ask(secret, cacheable=False)
        assert turn.cached == 42 and turn.reuse.matched == 42
    rig.cache.save_all()
    rig.settle()
    assert (rig.cache.bytes_held(), rig.files()) == before
    assert max(node.end for node in rig.cache._tree) == 42


def test_what_is_held_is_counted_by_tenant_after_a_restart_too(tmp_path):
    rig = Rig(folder=tmp_path)
    for tenant, length in (("a", 30), ("b", 90)):
        assert rig.ask(words(length, 1), new=1, tenant=tenant).cached == 0
    rig.restart()
    a, b, nobody, everyone = (rig.cache.bytes_held(tenant) for tenant in ("a", "b", "", None))
    assert not nobody and 0 < a["disk", "full"] < b["disk", "full"]
    assert everyone == {key: a[key] + b[key] for key in a}
