"""The host and disk tiers together, and windows that are rebuilt in place of being stored."""

import time

import pytest
import tiny
from rig import TOLERANCE, Rig, words

from warmturn.core.request import Cause
from warmturn.core.spec import StateClass
from warmturn.errors import OverloadedError

pytestmark = pytest.mark.gpu

MIB = 2**20


def delay_copies(rig):
    def delayed(real):
        return lambda *args: time.sleep(0.002) or real(*args)

    for tier in rig.executor.tiers.values():
        tier.read, tier.write = delayed(tier.read), delayed(tier.write)


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_prompts_pushed_down_with_late_copies_answer_as_if_cold(tier, tmp_path):
    rig = Rig(folder=tmp_path, host_cache=64 * MIB, separate_host=True, patience=60, pack="none")
    delay_copies(rig)
    prompts = [words(40 + 7 * seed, seed) for seed in range(6)]
    rig.wait(*(rig.send(prompt) for prompt in prompts))
    rig.push_down(rig.cache.config.tier_names.index(tier))
    for source in (tier, "device"):
        turns = [rig.send(prompt) for prompt in prompts]
        rig.wait(*turns)
        assert [turn.reuse.restored for turn in turns] == [{source: len(p) - 1} for p in prompts]
    rig.settle()
    # Only the one window and snapshot that each hit needs came up.
    assert rig.ledger.moved[StateClass.RECURRENT, tier, "device"] == 6 * rig.layout.state_bytes
    window = rig.layout.object_bytes(StateClass.WINDOW, tiny.WINDOW - 1)
    assert rig.ledger.moved[StateClass.WINDOW, tier, "device"] == 6 * window


class PromptCopies(Rig):
    """Ends each copy before the next step, however busy the machine is.

    An offload that lags is given up when a request needs its pages.
    """

    def step(self):
        super().step()
        while self.cache._transfers._started:
            self._receive(0.002)


@pytest.mark.parametrize("policy", ["default", "lru"])
@pytest.mark.slow
def test_sessions_in_rotation_meet_no_cliff_as_they_outgrow_the_device(policy):
    settings = {"host_cache": 64 * MIB, "policy": policy, "step_tokens": 64}
    rig = PromptCopies(pages=750, separate_host=True, **settings)
    histories, tiers, working_set = [words(30, seed) for seed in range(6)], [], []
    per_session = rig.layout.window_pages(0) + rig.layout.state_pages
    for turn in range(14):
        tiers.append(set())
        for session, history in enumerate(histories):
            answer = rig.ask(history + words(3 + 9 * turn, 100 * turn + session), new=2)
            assert not turn or answer.cached == len(history) - 1
            histories[session] = answer.history
            tiers[-1] |= set(answer.reuse.restored)
        pages = sum(rig.layout.blocks(len(history)) + per_session for history in histories)
        working_set.append(pages / rig.cache._pool.count)
    assert working_set[0] < 0.25 and working_set[-1] > 1.5
    assert tiers[1] == tiers[2] == {"device"} and "host" in tiers[-1]


def test_on_a_cpu_the_host_budget_joins_the_pool():
    small, large = Rig(), Rig(host_cache=MIB)
    if small.model.device.type != "cpu":
        pytest.skip("the device is not the CPU")
    assert large.cache.config.tier_names == ("device",)
    assert large.cache._pool.count == small.cache._pool.count + MIB // small.layout.page_bytes


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "gpt_oss"])
@pytest.mark.parametrize("rebuilding_is_cheaper", [True, False])
def test_a_window_is_stored_or_rebuilt_exactly_by_cost(family, rebuilding_is_cheaper, tmp_path):
    rig = Rig(family, tmp_path, small_bytes=0, step_tokens=19, save_delay=100)
    first = rig.ask(words(120, 1))
    rig.cache._costs.prefill.seconds = 1e-12 if rebuilding_is_cheaper else 1.0
    rig.restart()
    second = rig.ask(first.history + words(9, 2), new=tiny.WINDOW)
    rebuilt = 2 * (tiny.WINDOW - 1) if rebuilding_is_cheaper else 0
    assert second.reuse.restored == {"disk": 122 - rebuilt}
    assert second.reuse.computed.get(Cause.REBUILT, 0) == rebuilt
    assert bool(rig.ledger.moved[StateClass.WINDOW, "disk", "device"]) != rebuilding_is_cheaper


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_a_replay_of_one_window_alone_fails_the_comparison(family):
    rig = Rig(family, interval=1000)
    prompt = rig.ask(words(200, 1)).prompt
    assert rig.ask(prompt[:90] + words(5, 2)).reuse.computed[Cause.REBUILT] == 30
    rig.cache.config.layout.__dict__["replay_tokens"] = tiny.WINDOW - 1
    turn = rig.send(prompt[:150] + words(5, 2))
    rig.until(lambda: turn.outcome)
    assert turn.reuse.computed[Cause.REBUILT] == 15
    assert rig.error(turn) > 10 * TOLERANCE


def test_a_request_that_waits_past_its_deadline_may_be_retried():
    rig = Rig(max_running=1, queue_timeout=1000)
    running, queued = rig.send(words(20, 1), new=9), rig.send(words(20, 2))
    rig.step()
    for turn in (running, queued):
        rig.loop.sequences[turn.request].arrived_at -= 1001
    rig.wait(running)
    assert isinstance(queued.outcome, OverloadedError) and "1000 seconds" in str(queued.outcome)
    rig.ask(queued.prompt)
    rig.settle()
