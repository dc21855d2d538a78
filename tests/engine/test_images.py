"""Prompts with images, through the real step loop, against transformers' multimodal forward."""

import json
import logging
import random
import threading
from dataclasses import replace

import numpy as np
import pytest
import rig as plain_rig
import seeing
import torch
import trained
from memory_store import MemoryStore
from parameters import slow
from ranked import RankedRig
from seeing import Rig, following, picture, words

from warmturn.core import image_tags
from warmturn.core.images import HEAD_TOKENS, Image
from warmturn.core.request import Cause, Handover, Mark, Prompt
from warmturn.engine import Engine, images
from warmturn.engine.drafting.pacing import DraftPacer
from warmturn.engine.progress import PrefillProgress
from warmturn.errors import RequestError
from warmturn.models.vision.tower import Tower
from warmturn.runner.loading import load
from warmturn.runner.speculation.paired import DraftModel, Paired
from warmturn.scheduler import batching

# One family with each way to resume: from a recurrent snapshot, a window's, or full KV alone.
KINDS = ["qwen3_5", *slow("gemma3", "qwen3_vl")]


@pytest.fixture(autouse=True)
def no_kept_features(monkeypatch):
    """So only a hit can spare the tower."""
    monkeypatch.setattr(images, "_KEPT_BYTES", 0)


@pytest.fixture
def remote(monkeypatch):
    store = MemoryStore()
    monkeypatch.setattr("warmturn.store.remote.tier.connect", lambda *url, **kind: store)
    return {"remote_cache": "redis://store", "pack": "none"}


@pytest.fixture
def gate(monkeypatch):
    """The tower waits until this is set."""
    opened, encode = threading.Event(), Tower.encode

    def held(tower, *arguments):
        assert opened.wait(60)
        return encode(tower, *arguments)

    monkeypatch.setattr(Tower, "encode", held)
    yield opened
    opened.set()


def two_images():
    return [*words(9, 1), picture(1), *words(6, 2), picture(2, 24, 50), *words(5, 3)]


@pytest.mark.parametrize("family", seeing.families())
def test_a_history_with_images_hits_from_each_tier(family, tmp_path):
    rig = Rig(family, tmp_path, host_cache=2**24, separate_host=True, step_tokens=13)
    turn = rig.ask(two_images())
    assert (turn.cached, turn.encoded) == (0, 2)
    for seed, tier in enumerate(("device", "host", "disk")):
        if tier == "host":
            rig.push_down(1)
            rig.settle()
        elif tier == "disk":
            rig.restart()
        length = len(turn.history)
        turn = rig.ask(following(turn, *words(7, seed)))
        assert (turn.reuse.restored, turn.encoded) == ({tier: length - 1}, 0)
    rig.close()


@pytest.mark.slow
@pytest.mark.parametrize("family", seeing.FAMILIES)
def test_a_handover_on_torchs_kernels_needs_no_tower_at_the_decoder(family, remote):
    prefill, decode = (Rig(family, kernels="torch", **remote) for _ in range(2))
    prefill.ask(two_images(), new=1, handover=Handover.SEND)
    prefill.settle()
    turn = decode.ask(two_images(), new=6, handover=Handover.RECEIVE)
    assert (turn.reuse.restored, turn.encoded) == ({"remote": len(turn.prompt) - 1}, 0)


@pytest.mark.parametrize("family", KINDS)
def test_the_text_before_an_added_or_swapped_image_hits(family):
    rig = Rig(family)
    history = rig.ask(words(150, 1))
    first = rig.ask(following(history, *words(20, 2), picture(1), *words(6, 3)))
    assert (first.cached, first.encoded) == (len(history.history) - 1, 1)

    swapped = rig.ask(following(history, *words(20, 2), picture(2), *words(6, 3)))
    [placed] = swapped.images
    assert swapped.prompt == first.prompt
    assert (swapped.cached, swapped.encoded) == (placed.start, 1)
    assert swapped.reuse.changed_at == placed.start and Cause.CHANGED in swapped.reuse.computed
    assert (swapped.logits[0] - first.logits[0]).abs().max() > 100 * plain_rig.TOLERANCE

    asked_anew = rig.ask(following(history, *words(20, 2), picture(2), *words(6, 4)))
    assert asked_anew.cached >= placed.end and not asked_anew.encoded
    # Text with the same ids has nothing to do with either image.
    assert rig.ask(first.prompt, new=0).cached == placed.start


@pytest.mark.parametrize("family", ["qwen3_5", *slow("qwen3_vl_moe")])
@pytest.mark.parametrize("overlap", [False, True])
def test_positions_after_an_image_outlast_an_unrelated_request(family, overlap):
    rig = Rig(family, async_scheduling=overlap)
    first = rig.ask([*words(7, 1), picture(1, 56, 24), *words(5, 2)])
    assert first.images[0].rotary_shift == 7 - 21
    rig.ask([*words(3, 3), picture(2, 16, 16), *words(9, 4)])
    turn = rig.send(following(first, *words(6, 5)), new=8)
    rig.wait(turn, rig.send(words(12, 6), new=8))
    assert turn.cached >= len(first.history) - 1 and rig.ledger.images_encoded == 2


def test_lost_positions_or_features_would_show(monkeypatch):
    rig = Rig("qwen3_5")
    first = rig.ask(two_images())
    with monkeypatch.context() as patch:
        patch.setattr(batching, "rotary_shift", lambda sequence, start: 0)
        turn = rig.send(following(first, *words(4, 4)), cacheable=False)
        rig.until(lambda: turn.outcome)
    assert turn.cached and rig.error(turn) > 100 * plain_rig.TOLERANCE
    monkeypatch.setattr(image_tags, "tag", lambda tokens, images: tokens)
    rig.ask([5, picture(3), *words(4, 5)])
    turn = rig.send([5, picture(4), *words(4, 5)])
    rig.until(lambda: turn.outcome)
    assert rig.error(turn) > 100 * plain_rig.TOLERANCE


@pytest.mark.parametrize("tier", ["disk", *slow("device", "remote")])
@pytest.mark.parametrize("family", ["qwen3_5", *slow("qwen3_vl")])
def test_tags_that_agree_but_for_the_last_share_nothing(
    family, tier, tmp_path, remote, monkeypatch
):
    tag = image_tags.tag

    def nearly_colliding(tokens, placed):
        tagged = tag(tokens, placed)
        tagged[placed[0].start : placed[0].start + HEAD_TOKENS - 1] = image_tags._OPEN
        return tagged

    monkeypatch.setattr(image_tags, "tag", nearly_colliding)
    # A span, a page, a stored range and a remote cell would each end among the tags.
    start = 254 if tier == "remote" else 22
    options = {"step_tokens": start + 2} | (remote if tier == "remote" else {})
    rig = Rig(family, tmp_path if tier == "disk" else None, object_bytes=2**12, **options)
    assert (start + 2) % rig.cache.config.object_tokens == 0
    prompts = [[*words(start - 1, 1), picture(seed), *words(6, 2)] for seed in range(2)]
    assert rig.ask(prompts[0]).images[0].start == start
    assert rig.ask(prompts[1]).cached <= start
    for prompt in prompts:
        if tier != "device":
            rig.restart()
        turn = rig.ask(prompt, cacheable=False)
        assert turn.reuse.restored == {tier: len(turn.prompt) - 1}
    assert rig.ask([*words(start - 1, 1), picture(2), *words(6, 2)]).cached <= start


def test_images_of_one_token_are_told_apart():
    rig = Rig("qwen3_5")

    def dots(*seeds):
        return [5, *(picture(seed, 8, 8) for seed in seeds), *words(6, 1)]

    first = rig.ask(dots(1, 2))
    assert [placed.runs for placed in first.images] == [(range(2, 3),), (range(5, 6),)]
    assert rig.ask(dots(3, 2)).cached <= 2 and rig.ask(dots(1, 3)).cached <= 2
    assert rig.ask(dots(1, 2)).cached == len(first.prompt) - 1


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl", "gemma3", "gemma4", "idefics3"])
def test_random_histories_under_pressure(family, tmp_path):
    rng = random.Random(family)
    options = {"step_tokens": rng.choice([7, 24]), "async_scheduling": rng.random() < 0.5}
    rig = Rig(family, tmp_path, pages=260, object_bytes=2**12, **options)
    histories = [[]]
    for _ in range(3):
        turns = []
        for _ in range(3):
            parts = rng.choice(histories)
            parts = parts[: rng.choice([len(parts), rng.randint(0, len(parts))])]
            image = picture(rng.randrange(3), *rng.choice([(8, 8), (40, 24), (20, 44)]))
            text = [words(rng.randint(5, 12), rng.randrange(3)) for _ in range(2)]
            turns.append(rig.send([*parts, *text[0], image, *text[1]]))
        rig.wait(*turns)
        histories += map(following, turns)
        if rng.random() < 0.5:
            rig.restart()
    rig.settle()


@pytest.mark.parametrize("family", slow("gemma3", "gemma4"))
def test_a_window_is_rebuilt_across_an_image_bit_for_bit(family):
    parts = [*words(90, 1), picture(1), *words(20, 2)]
    cold = Rig(family).ask(parts)
    rig = Rig(family, step_tokens=20)
    rig.ask([*parts, *words(60, 3)])
    for point in rig.points():
        rig.cache._residency.drop_snapshot(point, 0)
    turn = rig.ask(parts)
    [placed] = turn.images
    assert placed.start < turn.cached < placed.end and Cause.REBUILT in turn.reuse.computed
    assert turn.logits[0].equal(cold.logits[0])


@pytest.mark.parametrize("family", KINDS)
def test_a_prefill_that_is_preempted_or_fails_within_an_image_goes_on(family):
    rig = Rig(family, step_tokens=8)
    forward, failures = rig.forward, []

    def fail_once(spans, memory, tape=None, **fed):
        if len(spans) > 1 and any(span.images for span in spans) and not failures:
            rig.model.forward(spans, memory)
            failures.append(spans)
            raise torch.OutOfMemoryError
        return forward(spans, memory, tape, **fed)

    rig.forward = fail_once
    turn = rig.send(two_images())
    rig.until(lambda: turn.computed > turn.images[0].start)
    rig.scheduler._preempt(rig.loop.sequences[turn.request], 0.0)
    decoding = rig.send(words(2, 9), new=2000)
    rig.wait(turn)
    assert failures and not decoding.outcome


def test_replies_go_on_while_the_tower_runs_and_a_cancel_frees_it(gate):
    rig = Rig()
    waiting = [rig.send([*words(9, seed), picture(1), *words(5, 3)]) for seed in range(2)]
    cancelled = rig.send([*words(9, 4), picture(2), *words(5, 3)])
    rig.ask(words(12, 5), new=6)
    assert [turn.computed for turn in waiting] == [turn.images[0].start for turn in waiting]
    rig.cancel(cancelled)
    rig.step()
    gate.set()
    rig.wait(*waiting)
    rig.close()
    assert rig.ledger.images_encoded == 1


def test_the_log_keeps_the_towers_time_out_of_a_prefills_rate(gate, caplog):
    caplog.set_level(logging.INFO, "warmturn.engine.progress")
    rig = Rig(step_tokens=5)
    progress = PrefillProgress(lambda start, end: end - start)
    turn = rig.send([*words(9, 1), picture(1), *words(40, 2), picture(2), *words(5, 3)])
    for position, now in [(5, 0), (10, 1), (10, 100)]:
        rig.until(lambda position=position: turn.computed == position)
        progress.observe(rig.scheduler.running, now)
    gate.set()
    rig.until(lambda: turn.computed == 15)
    progress.observe(rig.scheduler.running, 105)
    assert [line.partition("%), ")[2] for line in caplog.messages[-2:]] == [
        "waiting for the vision tower, with 2 images left",
        "1 tokens/s, about 73 s left, besides 1 image for the vision tower",
    ]
    rig.wait(turn)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_damaged_image_fails_its_own_request_by_name(overlap):
    rig = Rig(async_scheduling=overlap)
    damaged = Image(picture(1).data[:200], 40, 24, "the second image")
    other = rig.send(words(5, 1), new=20)
    turn = rig.send([*words(9, 2), picture(2), 5, damaged, *words(5, 3)])
    rig.until(lambda: turn.outcome)
    assert isinstance(turn.outcome, RequestError) and "the second image" in str(turn.outcome)
    rig.wait(other)
    rig.settle()


def test_kept_features_spare_the_tower_within_one_tenant_and_salt(monkeypatch):
    monkeypatch.setattr(images, "_KEPT_BYTES", 15 * 64 * 4)  # one image's
    rig = Rig()
    texts = iter(range(9))

    def encoded(seed, **prompt):
        rig.settle()
        return rig.ask([*words(5, next(texts)), picture(seed), *words(5, 1)], 0, **prompt).encoded

    assert [encoded(1, cacheable=False), encoded(1), encoded(1)] == [1, 1, 0]
    assert [encoded(1, tenant="b"), encoded(1, salt="b"), encoded(1)] == [1, 1, 1]


def test_a_long_history_has_few_features_at_once():
    rig = Rig(step_tokens=16)
    turn = rig.send([part for seed in range(8) for part in (picture(seed), *words(5, seed))], 1)
    sequence, most = rig.loop.sequences[turn.request], 0
    while not turn.outcome:
        rig.step()
        most = max(most, len(sequence.features))
    rig.settle()
    assert 0 < most <= 3 and not sequence.features


def test_idle_prefill_reads_images():
    rig = Rig()
    first = rig.ask(words(20, 1))
    parts = [*words(10, 1), picture(1), *words(8, 2)]
    tokens, placed = seeing.build_prompt(rig.model, parts)
    rig.loop.prefill_when_idle(Prompt(np.array(tokens, np.int32), images=placed), first.request)
    rig.settle()
    turn = rig.ask([*parts, *words(4, 3)])
    assert (turn.cached, turn.encoded) == (len(tokens), 0)


class Scored(plain_rig.Turn):
    scores = ()

    def scored(self, tokens):
        self.scores += tuple(tokens)


@pytest.mark.parametrize("family", KINDS)
def test_scores_penalties_and_traces_have_no_tags(family, tmp_path, monkeypatch):
    monkeypatch.setattr(batching, "_SCORED_ROWS", 4)
    rig = Rig(family, record_trace=tmp_path / "trace.jsonl")
    sampling = {"prompt_logprobs": 1, "repetition_penalty": 1.5}
    turn = rig.send(two_images(), kind=Scored, sampling=sampling)
    rig.wait(turn)
    assert [token.id for token in turn.scores] == turn.prompt[1:]
    pictures = [placed.image for placed in turn.images]
    rows = seeing.oracle(rig.hf_model, turn.prompt, pictures).log_softmax(-1)
    expected = [row[token.id].item() for token, row in zip(turn.scores, rows, strict=False)]
    assert [token.logprob for token in turn.scores] == pytest.approx(expected, abs=1e-4)
    rig.close()
    entry = json.loads((tmp_path / "trace.jsonl").read_text().splitlines()[-1])
    assert entry["prompt"] == len(turn.prompt)


@pytest.mark.parametrize("drafter", ["ngram", *slow("model", "mtp", "eagle3", "dflash")])
def test_drafts_after_images(drafter, monkeypatch, tmp_path):
    monkeypatch.setattr(DraftPacer, "threshold", lambda self, batch: 0.0)
    model = None
    if drafter == "model":
        model = Paired(seeing.pair("qwen3_5")[1], DraftModel(plain_rig.pair("llama")[1]))
    elif drafter == "mtp":
        model = seeing.with_head(tmp_path)
    elif drafter != "ngram":
        seeing.save("qwen3_5", tmp_path)
        model = load(tmp_path, seeing.settings(draft_model=trained.usual_folder(drafter)))
    rig = Rig(model=model, speculate="ngram" if drafter == "ngram" else None, draft_tokens=4)
    # An n-gram of the first image's border has that image's head after it.
    parts = [7, 8, picture(1), *words(5, 1), picture(2), *words(4, 2), 7, 8]
    sampling = {"temperature": 0.0}
    first = rig.ask(parts, new=12, sampling=sampling)
    again = rig.ask(parts, new=12, sampling=sampling)
    assert again.reply == first.reply and again.cached == len(first.prompt) - 1
    assert rig.ledger.speculation.drafted


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "family"), [("eagle3", "qwen3_vl"), ("dflash", "gemma3"), ("dspark", "qwen3_5")]
)
def test_a_trained_drafter_drafts_as_if_cold_after_a_hit_past_an_image(kind, family, tmp_path):
    seeing.save(family, tmp_path / "model")
    model = load(tmp_path / "model", seeing.settings(draft_model=trained.usual_folder(kind)))
    rig = Rig(family, tmp_path / "cache", model=model, draft_tokens=3)

    def drafts(**prompt):
        [turn], guessed = trained.drafts_of(rig, two_images(), corrects=False, **prompt)
        rig.wait(turn)
        return turn, guessed

    _, cold = drafts(cacheable=False)
    rig.ask(two_images()[:-3], new=0)
    rig.restart()
    turn, restored = drafts()
    assert turn.reuse.restored["disk"] >= turn.images[1].end
    assert restored.keys() == cold.keys()
    assert trained.difference(restored, cold) < plain_rig.TOLERANCE


@pytest.mark.slow
def test_a_drafters_snapshots_never_cut_an_image_that_attends_both_ways():
    model = Paired(seeing.pair("gemma3")[1], DraftModel(plain_rig.pair("lfm2")[1]))
    rig = Rig("gemma3", model=model, draft_tokens=2)
    assert rig.layout.state_pages  # so each snapshot inside a span takes one of a few slots
    marks = [Mark(position, anchor=True) for position in range(4, 40)]
    rig.ask([*words(5, 1), picture(1), *words(9, 2)], marks=marks)


class SeeingRanks(seeing.Seeing, RankedRig):
    pass


@pytest.mark.parametrize("family", slow("qwen3_vl_moe", "gemma3"))
def test_two_ranks_read_the_features_of_one_tower(family, tmp_path):
    hf_model = seeing.save(family, tmp_path / "model")
    options = {"path": tmp_path / "model", "tensor_parallel_size": 2, "step_tokens": 13}
    with SeeingRanks("llama", tmp_path / "cache", **options) as rig:
        rig.hf_model = hf_model
        first = rig.ask(two_images())
        rig.restart()
        turn = rig.ask(following(first, *words(5, 4)))
        assert (turn.reuse.restored, turn.encoded) == ({"disk": len(first.history) - 1}, 0)


def test_the_engine_refuses_images_that_it_cannot_serve():
    model = seeing.pair("qwen3_5")[1]

    def refusal(engine, parts, change=lambda placed: placed):
        tokens, placed = seeing.build_prompt(model, parts)
        with pytest.raises(RequestError) as raised:
            engine.submit([plain_rig.Waited(tokens, 1, images=change(placed)).request])
        return str(raised.value)

    engine = Engine(model, seeing.settings())
    assert "too soon after picture 1" in refusal(engine, [5, picture(1, 8, 8), 6])
    assert "picture 1 overlaps" in refusal(engine, two_images(), lambda placed: placed[::-1])
    engine.close()
    engine = Engine(replace(model, vision="it is blind"), seeing.settings())
    assert engine.image_format is None and "it is blind" in refusal(engine, two_images())
    engine.close()
