"""A trained drafter's state is a part of the resume point: after any hit, it drafts as if cold."""

import random
from functools import partial

import pytest
import tiny
import torch
from memory_store import MemoryStore
from parameters import slow
from ranked import RankedRig
from rig import PAGE, TOLERANCE, Rig, state_of, words
from sharing import shared
from trained import KINDS, difference, drafts_of, paired, rig_of, save, usual_folder, windows

from warmturn.core.request import Handover
from warmturn.core.spec import StateClass
from warmturn.ops.native import library

# On the native kernels, a hit equals a cold run bit for bit.
SAME = 0 if library.load() and not torch.cuda.is_available() else TOLERANCE
HOST = {"host_cache": 2**24, "separate_host": True}
# A dense target on the fused decoder, and one with every class of state on transformers' layers.
PAIRS = [
    ("eagle3", "llama"),
    ("dspark", "llama"),
    *(pytest.param(kind, "lara_mini", marks=pytest.mark.slow) for kind in KINDS),
    pytest.param("dflash", "llama", marks=pytest.mark.slow),
]


def cold(rig, prompt):
    [turn], guessed = drafts_of(rig, prompt, salt="cold", cacheable=False)
    assert turn.cached == 0
    return guessed


def check_as_cold(rig, prompt, expected, **options):
    [turn], guessed = drafts_of(rig, prompt, **options)
    rig.wait(turn)
    assert guessed.keys() == expected.keys()
    assert difference(guessed, expected) <= SAME
    return turn


@pytest.mark.parametrize(("kind", "family"), PAIRS)
def test_a_hit_from_each_tier(kind, family, tmp_path):
    rig = rig_of(kind, family, tmp_path, **HOST)
    [first], _ = drafts_of(rig, words(50, 1))  # a part of this state has been through rollbacks
    assert 0 < rig.ledger.speculation.accepted < rig.ledger.speculation.drafted
    expected = cold(rig, first.history)
    moves = {"device": lambda: None, "host": lambda: rig.push_down(1), "disk": rig.restart}
    for tier, move in moves.items():
        move()
        rig.settle()
        turn = check_as_cold(rig, first.history, expected, cacheable=False)
        assert turn.reuse.restored == {tier: 55}
    rig.close(flush=False)


@pytest.mark.parametrize("kind", ["eagle3", *slow("dflash", "dspark")])
def test_a_handover(kind, monkeypatch):
    store = MemoryStore()
    monkeypatch.setattr("warmturn.store.remote.tier.connect", lambda url: store)
    options = {"remote_cache": "redis://unused", "patience": 60}
    prefill, decode = (rig_of(kind, "lara_mini", **options) for _ in range(2))
    prompt = shared(prefill, words(40, 1), new=1, handover=Handover.SEND).prompt
    turn = check_as_cold(decode, prompt, cold(decode, prompt), handover=Handover.RECEIVE)
    assert turn.reuse.restored == {"remote": 39}
    assert decode.ledger.handovers.received == 1
    for rig in (prefill, decode):
        rig.close(flush=False)


@pytest.mark.parametrize(("kind", "family"), PAIRS[:2])
def test_losing_any_part_of_its_state_would_show(kind, family, monkeypatch):
    rig = rig_of(kind, family)
    drafter, prompt = rig.model.drafter, words(30, 1)
    expected = cold(rig, prompt)
    follow = drafter.follow

    def after_losing(part, batch, hidden):
        [span] = batch.spans
        if span.start == 29:
            key = (part.layer, part.name)
            table = span.full if part.kind is StateClass.FULL else span.window
            for page in table[:, batch.memory.columns[key]]:
                batch.memory.tensors[key][page * PAGE : (page + 1) * PAGE] = 0
        follow(batch, hidden)

    for part in drafter.spec.parts:
        rig.ask(prompt, new=1, salt=repr(part))
        with monkeypatch.context() as patch:
            patch.setattr(drafter, "follow", partial(after_losing, part))
            [turn], guessed = drafts_of(rig, prompt, salt=repr(part))
        assert turn.cached == 29
        assert difference(guessed, expected) > 10 * TOLERANCE


@pytest.mark.parametrize(
    ("kind", "family", "layer", "replayed"),
    [
        ("eagle3", "llama", {"num_hidden_layers": 2}, 1),
        ("eagle3", "llama", {"num_hidden_layers": 2, "hidden_act": "gelu_pytorch_tanh"}, 1),
        ("dflash", "llama", (), 0),
        pytest.param("eagle3", "llama", windows(1, 1), 3 * 5, marks=pytest.mark.slow),
        pytest.param("eagle3", "gemma3", (), 3 * (tiny.WINDOW - 1), marks=pytest.mark.slow),
        pytest.param("dspark", "llama", windows(1, 0), 6, marks=pytest.mark.slow),
        pytest.param("dflash", "llama", windows(0, 1, 1, 1), 6, marks=pytest.mark.slow),
        pytest.param("dflash", "gemma3", windows(1, 1), 3 * 15, marks=pytest.mark.slow),
    ],
)
def test_a_fork_resumes_from_full_kv_alone(kind, family, layer, replayed):
    model = paired(save(kind, layer=layer), family)
    rig = Rig(family, model=model, draft_tokens=3, interval=10_000)
    first = rig.ask(words(90, 1), new=1)
    before = state_of(rig, 90)
    fork = [*first.prompt[:70], 1]
    assert check_as_cold(rig, fork, cold(rig, fork)).cached == 70 - replayed
    after = state_of(rig, 90)
    assert all(torch.equal(before[part], after[part]) for part in before)


@pytest.mark.skipif(SAME > 0, reason="needs the native kernels")
@pytest.mark.parametrize("kind", ["eagle3", *slow("dflash", "dspark")])
@pytest.mark.parametrize("narrow", [{}, *slow({"dtype": "bfloat16", "kv_cache_dtype": "int8"})])
def test_stored_bytes_depend_only_on_the_tokens(kind, narrow):
    model = paired(usual_folder(kind), "llama", **narrow)
    rng = random.Random(0)
    for seed in range(3):
        rig = Rig(
            "llama", model=model, draft_tokens=rng.randint(1, 6), step_tokens=rng.randint(5, 30)
        )
        [turn], _ = drafts_of(rig, words(rng.randint(1, 20), seed), new=12)
        position = len(turn.history) - 1
        at_once = Rig("llama", model=model)
        prefill = at_once.send(turn.history[:-1], new=1)
        at_once.until(lambda: prefill.outcome)  # noqa: B023
        decoded, prefilled = state_of(rig, position), state_of(at_once, position)
        assert all(torch.equal(decoded[part], prefilled[part]) for part in decoded)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "flag"),
    [("eagle3", "layer_split"), ("dflash", "layer_split"), ("dspark", "tensor_parallel_size")],
)
def test_ranks_draft_as_one_does(kind, flag, tmp_path):
    folder = save(kind, draft_vocab_size=128)  # DSpark then uses the target's divided head
    alone = Rig("qwen3_5", model=paired(folder, "qwen3_5"), draft_tokens=3)
    with RankedRig("qwen3_5", tmp_path, draft_model=folder, draft_tokens=3, **{flag: 2}) as rig:
        [first], _ = drafts_of(rig, words(40, 1))
        rig.restart()
        [turn], guessed = drafts_of(rig, first.history)
        rig.wait(turn)
        assert turn.reuse.restored == {"disk": 45}
    assert difference(guessed, cold(alone, first.history)) < TOLERANCE
