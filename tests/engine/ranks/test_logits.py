"""Several ranks give one rank's logits. `Rig.ask` also holds each of them against transformers."""

import random
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import integrity
import pytest
import tiny
import torch
from drafting import save_with_head
from ranked import RankedRig, checkpoint
from rig import TOLERANCE, Rig, words

from warmturn.engine.drafting.pacing import DraftPacer

DENSE, HYBRID, EXPERTS = "llama", "qwen3_5", "qwen3_moe"
slow = pytest.mark.slow


def three_turns(rig):
    """A cold turn, a warm one, and one after a restart."""
    cold = rig.ask(words(70, 1))
    warm = rig.ask(cold.history + words(40, 2))
    rig.restart()
    restarted = rig.ask(warm.history + words(40, 3))
    assert cold.cached == 0
    assert warm.reuse.restored == {"device": len(cold.history) - 1}
    assert restarted.reuse.restored == {"disk": len(warm.history) - 1}
    return torch.stack(cold.logits + warm.logits + restarted.logits)


@cache
def on_one_rank(family):
    with TemporaryDirectory() as folder:
        rig = Rig(family, Path(folder))
        logits = three_turns(rig)
        rig.close(flush=False)
    return logits


def matrix():
    for family in (DENSE, HYBRID, EXPERTS):
        for flag in ("tensor_parallel_size", "layer_split"):
            for size in (2, 4):
                is_quick = (family, flag, size) == (DENSE, "layer_split", 2)
                marks = () if is_quick else slow
                yield pytest.param(family, {flag: size}, marks=marks, id=f"{family} {flag} {size}")
    both = {"tensor_parallel_size": 2, "layer_split": 2}
    yield pytest.param("lara_mini", both, marks=slow, id="both flags")
    for flag in ("tensor_parallel_size", "layer_split"):
        options = {flag: 2, "use_replayssm": True, "async_scheduling": True}
        yield pytest.param(HYBRID, options, marks=slow, id=f"{flag} with buffers and overlap")


@pytest.mark.parametrize(("family", "options"), list(matrix()))
def test_cold_warm_and_after_a_restart(family, options, tmp_path):
    with RankedRig(family, tmp_path, device="cpu", **options) as rig:
        logits = three_turns(rig)
    assert (logits - on_one_rank(family)).abs().max() < TOLERANCE


@slow
@pytest.mark.parametrize("flag", ["tensor_parallel_size", "layer_split"])
def test_batches_forks_cancels_and_preemption(flag, tmp_path):
    rng = random.Random(flag)
    with RankedRig("gemma3", tmp_path, pages=44, step_tokens=17, **{flag: 2}) as rig:
        turns = []
        for number in range(6):
            before = rng.choice(turns).history[: rng.randint(1, 40)] if turns else []
            turns.append(rig.send(before + words(rng.randint(5, 25), number), rng.choice([1, 4])))
            for _ in range(rng.choice([0, 1, 4])):
                rig.step()
                integrity.check(rig.cache)
            if number % 4 == 3:
                rig.cancel(turns[-1])
        rig.wait(*turns)
        rig.push_down(1)
        rig.settle()
        rig.wait(*[rig.send(words(6, seed), new=30) for seed in range(4)])
        rig.settle()
        assert rig.ledger.preemptions and rig.ledger.restored["device"]
        assert any(len(step) > 1 for step in rig.steps)


@slow
@pytest.mark.parametrize(
    ("flag", "drafter"), [("tensor_parallel_size", "mtp"), ("layer_split", "model")]
)
def test_speculation(flag, drafter, tmp_path, monkeypatch):
    monkeypatch.setattr(DraftPacer, "threshold", lambda self, batch: 0.0)
    options = {"draft_model": checkpoint("lfm2")}
    if drafter == "mtp":
        save_with_head(tmp_path / "model")
        options = {"speculate": "mtp", "path": tmp_path / "model"}
    with RankedRig(HYBRID, tmp_path / "cache", draft_tokens=3, **options, **{flag: 2}) as rig:
        propose = rig.loop._speculator.drafter.propose

        def with_a_right_first_draft(rooms):
            drafts = propose(rooms)
            for sequence, tokens in zip(rooms, drafts, strict=True):
                tokens[0] = int(
                    tiny.oracle(rig.hf_model, sequence.tokens.ids.tolist())[-1].argmax()
                )
            return drafts

        rig.loop._speculator.drafter.propose = with_a_right_first_draft
        first = rig.ask(words(30, 1), new=12, temperature=0)
        assert 0 < rig.ledger.speculation.accepted < rig.ledger.speculation.drafted
        rig.restart()
        again = rig.ask(first.history + words(5, 2), new=6, temperature=0)
        assert again.reuse.restored == {"disk": len(first.history) - 1}
