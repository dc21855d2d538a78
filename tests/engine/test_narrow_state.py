"""Narrow KV and int8 snapshots on the real step loop, against transformers and cold runs."""

import tempfile
from functools import cache
from pathlib import Path

import drafting
import narrow
import pytest
import tiny
import torch
from blended import BlendRig, arrange, deep_pair
from memory_store import MemoryStore
from parameters import slow
from rig import TOLERANCE, Rig, pair, words

from warmturn.engine.drafting.drafters import Guess
from warmturn.engine.drafting.pacing import DraftPacer
from warmturn.models import load_model
from warmturn.models.loading import with_narrow_state
from warmturn.ops.narrow import scales_of
from warmturn.ops.native.backend import NativeBackend
from warmturn.runner.loading import load
from warmturn.runner.speculation.paired import approximations_of
from warmturn.settings import Settings
from warmturn.store.device_pool import DevicePool


class NarrowRig(Rig):
    """Its `error` is the mean difference from the oracle. A code that rounds the other way, as one
    near a tie may, moves a few logits by far more than the usual tolerance."""

    def __init__(self, family, kv="auto", snapshots="auto", folder=None, model=None, **options):
        model = with_narrow_state(model or pair(family)[1], kv, snapshots)
        super().__init__(family, folder, model=model, **options)

    def wait(self, *turns):
        self.until(lambda: all(turn.outcome for turn in turns))
        for turn in turns:
            assert not isinstance(turn.outcome, Exception), turn.outcome

    def error(self, turn, hf_model=None):
        expected = tiny.oracle(hf_model or self.hf_model, turn.history[:-1])[len(turn.prompt) - 1 :]
        return (torch.stack(turn.logits) - expected).abs().nan_to_num(torch.inf).mean().item()

    def assert_equals_a_cold_run(self, turn):
        cold = self.ask(turn.prompt, 1, salt=f"cold {len(self.turns)}")
        assert cold.cached == 0
        if isinstance(self.model.backend, NativeBackend):
            assert torch.equal(cold.logits[0], turn.logits[0])
        else:
            torch.testing.assert_close(cold.logits[0], turn.logits[0], atol=0.05, rtol=0)


def two_turns(rig):
    first = rig.ask(words(37, 1), 6)
    second = rig.ask(first.history + words(5, 2), 6)
    assert second.cached == len(first.history) - 1
    return second


@cache
def on_torch(family):
    with tempfile.TemporaryDirectory() as folder:
        tiny.save(family, folder)
        return load_model(Path(folder), "auto", "float32", kernels="torch")


@pytest.mark.parametrize("family", tiny.families(quick=("lara_mini",)))
def test_every_family_rounds_as_the_oracle_does_and_hits_as_a_cold_run(family):
    rig = NarrowRig(family, "fp8")
    turn = two_turns(rig)
    rounding = rig.error(turn)
    assert rig.error(turn, narrow.rounding_kv(rig.hf_model, "fp8")) < rounding / 5
    rig.assert_equals_a_cold_run(turn)

    rig = NarrowRig(family, "int8")
    turn = two_turns(rig)
    error = rig.error(turn)
    assert error > TOLERANCE
    if any(part.name == "index" for part in rig.model.spec.parts):
        # Any rounding may change what an index chooses, which outweighs how fine it is.
        assert rig.error(turn, narrow.rounding_kv(rig.hf_model, "int8")) < error / 5
    else:
        assert error < rounding
    rig.assert_equals_a_cold_run(turn)
    rig.settle()


@pytest.mark.parametrize("kind", narrow.KINDS)
@pytest.mark.parametrize("family", ["llama", *slow("gemma4", "kimi_linear", "gpt_oss")])
def test_the_torch_kernels_round_as_the_oracle_does(family, kind):
    rig = NarrowRig(family, kind, model=on_torch(family))
    turn = two_turns(rig)
    assert rig.error(turn, narrow.rounding_kv(rig.hf_model, kind)) < rig.error(turn) / 5


def test_damaged_scales_show():
    rig = NarrowRig("llama", "int8")
    first = rig.ask(words(37, 1))
    scales_of(rig.executor.pool.tensors[0, "v"]).mul_(2)
    assert rig.error(rig.ask(first.history)) > 10 * rig.error(first)


@pytest.mark.parametrize("family", ["lara_mini", *slow("nemotron_h", "kimi_linear", "falcon_h1")])
def test_only_a_resume_sees_a_rounded_snapshot(family, monkeypatch):
    rig = NarrowRig(family, snapshots="int8")
    cold = rig.ask(words(90, 3), 6, marks=[20])  # it takes snapshots on its way
    assert Rig.error(rig, cold) < TOLERANCE
    rounding = rig.error(two_turns(rig))
    assert 1e-5 < rounding < 0.02

    restore = DevicePool.restore_state
    monkeypatch.setattr(
        DevicePool, "restore_state", lambda pool, slot, _: restore(pool, slot, None)
    )
    rig = NarrowRig(family, snapshots="int8")
    assert rig.error(two_turns(rig)) > 10 * rounding


@pytest.mark.parametrize(("kind", "pack"), [("fp8", "none"), ("int8", "host,disk")])
def test_a_tier_returns_the_bytes_that_it_was_given(kind, pack, tmp_path):
    options = {"host_cache": 2**24, "separate_host": True, "pack": pack}
    rig = NarrowRig("lara_mini", kind, "int8", tmp_path, **options)
    prompt = rig.ask(words(70, 1)).history + words(5, 2)
    from_device = rig.ask(prompt, 1, cacheable=False)
    assert from_device.reuse.restored == {"device": 72}
    for tier, leave in (("host", lambda: rig.push_down(1)), ("disk", rig.restart)):
        leave()
        rig.settle()
        turn = rig.ask(prompt, 1, cacheable=False)
        assert turn.reuse.restored == {tier: 72}
        assert torch.equal(turn.logits[0], from_device.logits[0])
    rig.close()


def test_each_setting_has_its_own_keys(tmp_path):
    settings = [("auto", "auto"), ("fp8", "auto"), ("int8", "auto"), ("auto", "int8")]
    names = set()
    for expected in (0, 42):
        for kv, snapshots in settings:
            rig = NarrowRig("qwen3_5", kv, snapshots, tmp_path)
            assert rig.ask(words(43, 1), 1, marks=[42]).cached == expected
            names.add(rig.model.name.variant)
            rig.close()
    assert len(names) == len(settings)


def test_the_remote_tier_serves_narrow_state_only_to_the_same_settings(monkeypatch):
    store = MemoryStore()
    monkeypatch.setattr("warmturn.store.remote.tier.connect", lambda url: store)
    options = {"remote_cache": "redis://unused", "patience": 60}
    writer = NarrowRig("lara_mini", "int8", "int8", **options)
    prompt = writer.ask(words(40, 1)).history + words(5, 2)
    writer.settle()
    from_device = writer.ask(prompt, 1, cacheable=False)
    for kv, snapshots in [("int8", "int8"), ("int8", "auto"), ("fp8", "int8"), ("auto", "auto")]:
        reader = NarrowRig("lara_mini", kv, snapshots, **options)
        turn = reader.ask(prompt, 1, cacheable=False)
        if (kv, snapshots) == ("int8", "int8"):
            assert turn.reuse.restored == {"remote": 42}
            assert torch.equal(turn.logits[0], from_device.logits[0])
        else:
            assert turn.cached == 0 and not reader.ledger.faults
        reader.close()
    writer.close()


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_model_with_nothing_to_round_stays_exact(family):
    exact = pair(family)[1]
    model = with_narrow_state(exact, snapshot_dtype="int8")
    assert (model.fingerprint, model.spec, model.name) == (
        exact.fingerprint,
        exact.spec,
        exact.name,
    )
    assert approximations_of(model) == ()


@pytest.mark.parametrize("drafter", slow("mtp", "model"))
def test_drafts_change_nothing(drafter, tmp_path, monkeypatch):
    monkeypatch.setattr(DraftPacer, "threshold", lambda self, batch: 0.0)  # whatever they cost
    drafting.save_with_head(tmp_path / "target")
    narrowing = {"kv_cache_dtype": "int8", "snapshot_dtype": "int8"}
    drafts = {"speculate": drafter}
    if drafter == "model":
        tiny.save("lfm2", tmp_path / "draft")
        monkeypatch.setattr("warmturn.runner.loading.same_vocabulary", lambda *_: True)
        drafts = {"draft_model": tmp_path / "draft"}
    logits = []
    for options in ({}, drafts):
        settings = Settings(dtype="float32", disk_cache=0, **narrowing, **options)
        model = load(tmp_path / "target", settings)
        assert all(part.is_narrow for part in model.spec.parts if part.name in ("k", "v"))
        assert approximations_of(model) == ("kv_cache_int8", "snapshot_int8")
        rig = Rig("qwen3_5", model=model, draft_tokens=4, **options)
        first = rig.send(words(40, 1), 8)
        rig.until(lambda first=first: first.outcome)
        second = rig.send(first.history + words(3, 2), 8)
        rig.until(lambda second=second: second.outcome)
        assert second.cached == len(first.history) - 1
        assert any(end - start > 1 for [(start, end)] in rig.steps[-7:]) == bool(options)
        logits.append(torch.stack(first.logits + second.logits))
    tolerance = 0 if isinstance(model.backend, NativeBackend) else 0.05
    torch.testing.assert_close(*logits, atol=tolerance, rtol=0)


@pytest.mark.parametrize("kind", ["int8", *slow("fp8")])
def test_ngram_drafts_change_nothing_whether_they_are_right_or_wrong(kind, monkeypatch):
    monkeypatch.setattr(DraftPacer, "threshold", lambda self, batch: 0.0)
    plain = NarrowRig("lara_mini", kind, "int8")
    first = plain.ask(words(30, 1), 12, temperature=0)
    second = plain.ask(first.history + words(3, 2), 12, temperature=0)

    def two_right_and_two_wrong(tokens, most):
        right = second.history[len(tokens) : len(tokens) + 2]
        return Guess(2, [*right, 1, 1][:most])

    monkeypatch.setattr("warmturn.engine.drafting.drafters.look_up", two_right_and_two_wrong)
    rig = NarrowRig("lara_mini", kind, "int8", speculate="ngram", draft_tokens=4)
    tolerance = 0 if isinstance(rig.model.backend, NativeBackend) else 0.05
    for expected in (first, second):
        turn = rig.ask(expected.prompt, 12, temperature=0)
        assert turn.cached == expected.cached
        logits = torch.stack(turn.logits), torch.stack(expected.logits)
        torch.testing.assert_close(*logits, atol=tolerance, rtol=0)
    assert 0 < rig.ledger.speculation.accepted < rig.ledger.speculation.drafted


@pytest.mark.parametrize("kind", narrow.KINDS)
def test_blending_moves_narrow_kv_with_its_scales(kind, monkeypatch):
    monkeypatch.setattr("rig.TOLERANCE", {"int8": 0.1, "fp8": 0.4}[kind])
    hf_model, model = deep_pair("llama")
    rig = BlendRig(pair=(hf_model, with_narrow_state(model, kind)))
    documents = [words(45, 1), words(60, 2)]
    rig.ask(*arrange(documents, 0))
    assert rig.ask(*arrange(documents[::-1], 0, seed=1)).cached > 70
