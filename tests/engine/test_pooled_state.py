"""glm5_next's and qwen4_exp's state in the engine: through the tiers, and under drafts."""

import time

import pytest
import tiny
import torch
from memory_store import MemoryStore
from parameters import slow
from rig import Rig, pair, words

from warmturn.core.request import Handover
from warmturn.engine.drafting.pacing import DraftPacer
from warmturn.models import load_model
from warmturn.ops.native.backend import NativeBackend
from warmturn.runner.speculation.paired import DraftModel, Paired

FAMILIES = ["glm5_next", *slow("qwen4_exp")]


def delay_each_copy(rig):
    """Have each plane of the pool arrive late. Return a list of the classes that were delayed."""
    pool = rig.executor.pool
    pieces = pool.pieces
    delayed = []

    def late_pieces(copy, data):
        for in_pool, stored in pieces(copy, data):
            for plane in range(len(in_pool)):
                time.sleep(0.0002)
                delayed.append(copy.record.kind)
                yield in_pool[plane : plane + 1], stored[plane : plane + 1]

    pool.pieces = late_pieces
    return delayed


def assert_equals_a_cold_run(turn, family):
    """`Rig.ask` has compared it with transformers. The native kernels also give the same bits."""
    rig = Rig(family)
    if isinstance(rig.model.backend, NativeBackend):
        assert torch.equal(rig.ask(turn.prompt, 1).logits[0], turn.logits[0])


@pytest.mark.parametrize("family", FAMILIES)
def test_an_evicted_history_comes_back_late_from_each_tier(family, tmp_path):
    """Each hit ends within a group, and far past the top-k. The rig poisons the freed pages."""
    tiers = {"host_cache": 2**24, "separate_host": True, "patience": 60, "save_delay": 100}
    rig = Rig(family, tmp_path, **tiers)
    delayed = delay_each_copy(rig)
    turn = rig.ask(words(40, 1), 2)
    for tier, name in ((1, "host"), (2, "disk")):
        rig.push_down(tier)
        rig.settle()
        delayed.clear()
        history = turn.history
        turn = rig.ask(history + words(19, tier), 2)
        assert turn.reuse.restored == {name: len(history) - 1}
        assert set(delayed) == {"full", "recurrent"}
        assert turn.cached % rig.hf_model.config.index_group_size
    assert_equals_a_cold_run(turn, family)
    rig.close(flush=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("glm5_next", {"index_kpool": 1}),
        ("qwen4_exp", {"indexer_compress_ratio": 1, "ple_layer_ids": None}),
    ],
)
def test_groups_of_one_token_with_no_other_recurrent_state(family, fields, tmp_path):
    hf_model = tiny.save(family, tmp_path / "model", layer_types=["full_attention"] * 4, **fields)
    rig = Rig(family, tmp_path / "cache", model=load_model(tmp_path / "model"))
    rig.hf_model = hf_model
    history = rig.ask(words(30, 1)).history
    rig.restart()
    assert rig.ask(history + words(5, 2)).reuse.restored == {"disk": len(history) - 1}
    rig.close(flush=False)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["glm5_next", "qwen4_exp"])
def test_a_handover_within_a_group(family, monkeypatch):
    store = MemoryStore()
    monkeypatch.setattr("warmturn.store.remote.tier.connect", lambda *url, **kind: store)
    prefill, decode = (Rig(family, remote_cache="redis://store", pack="none") for _ in range(2))
    prefill.ask(words(42, 1), 1, handover=Handover.SEND)
    prefill.settle()
    turn = decode.ask(words(42, 1), 12, handover=Handover.RECEIVE)
    assert turn.reuse.restored == {"remote": 41}


@pytest.mark.parametrize("family", FAMILIES)
def test_rejected_drafts_leave_nothing_in_a_group_or_an_ngram(family, monkeypatch):
    monkeypatch.setattr(DraftPacer, "threshold", lambda self, batch: 0.0)
    hf_model, model = pair(family)
    prompt = words(21, 1)
    reply = Rig(family).ask(prompt, 20, temperature=0).reply
    rig = Rig(family, model=Paired(model, DraftModel(pair("llama")[1])), draft_tokens=4)
    drafter = rig.loop._speculator.drafter
    propose = drafter.propose

    def partly_right(rooms):
        """A random model's drafts are never right. Correct from none to all four of them."""
        drafts = propose(rooms)
        for sequence, tokens in zip(rooms, drafts, strict=True):
            done = len(sequence.tokens.ids) - len(prompt)
            right = reply[done:][: min(len(rig.steps) % 5, len(tokens))]
            tokens[: len(right)] = right
        return drafts

    drafter.propose = partly_right
    first = rig.ask(prompt, 20, temperature=0)
    assert first.reply == reply == tiny.oracle(hf_model, first.history)[20:-1].argmax(1).tolist()
    assert 5 < rig.ledger.speculation.accepted < rig.ledger.speculation.drafted
    turn = rig.ask(first.history + words(14, 2), 1)
    assert turn.cached == len(first.history) - 1
    assert_equals_a_cold_run(turn, family)
