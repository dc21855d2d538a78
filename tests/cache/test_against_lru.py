"""Where eviction by age loses nothing, the default policy loses nothing either."""

import random

import numpy as np
import pytest
from rig import PAGE, Rig, pair, words
from shadow import Shadow, layout_of

from warmturn.core.layout import Layout
from warmturn.core.request import Cause, Hints, Prompt

GAPS = (0.002, 0.05, 1.0, 20.0, 300.0)  # seconds
SLOW_FAMILIES = ("gemma3", "qwen3_5")  # one with windows, and one with recurrent state


def ask(shadow, tokens, gap, session=""):
    """Return the history after one request, and the tokens that it had to compute again."""
    shadow.now += gap
    prompt = Prompt(np.array(tokens, np.int32), hints=Hints(session))
    sequence = shadow.scheduler.add(prompt, shadow.now)
    shadow.requests[sequence] = ("", len(tokens) + 5)
    shadow.settle()
    computed = sequence.allocation.reuse.computed
    lost = computed.get(Cause.EVICTED, 0) + computed.get(Cause.NO_SNAPSHOT, 0)
    return sequence.tokens.ids[: sequence.length].tolist(), lost


def open_shadow(shape, policy, room):
    pages = room // PAGE * layout_of(shape).full_columns
    return Shadow(shape, pages, chunk=256, policy=policy, interval=128, slack=32, near=4)


def losses(shadow, seed, turns=6):
    """Run one to three sessions with one-off calls between their turns. Return each turn's loss."""
    rng = random.Random(seed)

    def text(length):
        return rng.choices(range(3, 10**6), k=length)

    system = text(rng.choice((0, 12)))
    histories = [system + text(rng.randint(30, 200)) for _ in range(rng.randint(1, 3))]
    has_ids = rng.random() < 0.5
    gaps = rng.sample(GAPS, rng.randint(1, 2))
    most_calls = rng.randint(1, 6)
    lost = []
    for _ in range(turns):
        for number, history in enumerate(histories):
            for _ in range(rng.randint(most_calls // 2, most_calls)):
                ask(shadow, system + text(rng.randint(10, 90)), rng.choice(gaps))
            session = str(number) if has_ids else ""
            history, tokens = ask(shadow, history, rng.choice(gaps), session)
            histories[number] = history + text(rng.randint(1, 12))
            lost.append(tokens)
    return lost[len(histories) :]  # a first turn has nothing to lose


@pytest.mark.parametrize(
    ("shape", "room"), [("full", 1000), ("window", 1600), ("recurrent", 1400), ("three", 2400)]
)
@pytest.mark.slow
def test_the_default_loses_nothing_before_lru_does(shape, room):
    compared = 0
    for seed in range(5):
        lru = losses(open_shadow(shape, "lru", room), seed)
        default = losses(open_shadow(shape, "default", room), seed)
        lossless = next((turn for turn, tokens in enumerate(lru) if tokens), len(lru))
        assert not any(default[:lossless]), seed
        compared += lossless
    assert compared > 20


@pytest.mark.parametrize("gap", GAPS)
@pytest.mark.slow
def test_after_a_miss_the_default_keeps_a_session_that_lru_goes_on_losing(gap):
    """The one-off calls between two turns need more room than the cache has."""
    lost = {}
    for policy in ("default", "lru"):
        shadow = open_shadow("recurrent", policy, room=600)
        history = [1] * 150
        lost[policy] = []
        for turn in range(12):
            history, tokens = ask(shadow, [*history, 2], gap)
            lost[policy].append(tokens)
            for call in range(6):
                ask(shadow, [10 + 10 * turn + call] * 90, gap)
    assert min(lost["lru"][1:]) >= 150
    assert max(lost["default"][-3:]) < 10


@pytest.mark.parametrize("pack", ["none", "all"])
@pytest.mark.parametrize(
    "family", ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_FAMILIES)]
)
def test_a_session_outlasts_the_one_off_calls_between_its_turns(family, pack):
    pages = 4864 // PAGE * Layout(pair(family)[1].spec, PAGE).full_columns
    rig = Rig(family, pages=pages, pack=pack, step_tokens=512, interval=512, max_running=1)
    history = rig.ask(words(1549, seed=0)).history
    for turn in range(1, 5):
        for call in range(4):
            one_off = rig.send(words(400, seed=10 * turn + call), new=1)
            rig.until(lambda one_off=one_off: one_off.outcome)
        answered = rig.ask(history + words(20, seed=turn))
        assert answered.cached == len(history) - 1
        history = answered.history
    assert any(source == "packed" for _, source, _ in rig.ledger.moved) == (pack == "all")
    # The calls did fill the cache: the first of them is gone.
    assert Cause.EVICTED in rig.ask(words(400, seed=10)).reuse.computed
    rig.close()
