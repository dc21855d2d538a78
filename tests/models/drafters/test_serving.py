"""Trained drafters in a running engine: how much they draft, images, a GPU's kernels, metrics."""

import pytest
import seeing
import torch
from prometheus_client.parser import text_string_to_metric_families
from rig import TOLERANCE, Rig, words
from serving import VOCAB, live_server, save_model
from trained import difference, drafts_of, paired, rig_of, save, usual_folder, windows

from warmturn.engine.drafting.pacing import DraftPacer
from warmturn.runner.loading import load


def test_each_sequence_stops_drafting_once_the_drafter_is_unsure():
    rig = rig_of("eagle3", "llama", draft_tokens=6)
    rig.loop._speculator.pacer.threshold = lambda batch: 0.001
    drafter = rig.loop._speculator.drafter
    propose, lengths = drafter.propose, set()

    def checked(rooms):
        drafts = propose(rooms)
        for room, tokens in zip(rooms.values(), drafts, strict=True):
            batch = rig.model._batch([room.span], rig.runner.memory)
            with torch.inference_mode():
                alone = list(rig.model.drafter.guesses(batch, [1] * room.drafts))
            together = torch.tensor([guess.confidences[0] for guess in alone]).cumprod(0)
            count = 1 + int((together >= room.least_confidence).sum())
            assert tokens == [guess.tokens[0] for guess in alone[:count]]
            lengths.add((len(tokens), room.drafts))
        return drafts

    drafter.propose = checked
    rig.wait(*(rig.send(words(9, seed), 8 + seed, temperature=0) for seed in range(3)))
    assert len({made for made, room in lengths if made < room}) > 1


@pytest.mark.parametrize(("step_tokens", "most"), [(16, 4), (4, 0)])
def test_a_block_limits_the_drafts_and_needs_room_for_all_of_it(step_tokens, most):
    rig = rig_of("dflash", "llama", draft_tokens=15, step_tokens=step_tokens, max_context=24)
    rig.loop._speculator.pacer.threshold = lambda batch: 0.0
    rig.ask(words(4, 1), new=20, temperature=0)  # its last blocks reach past the context
    assert max(end - start - 1 for [(start, end)] in rig.steps[1:]) == most


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "family"), [("eagle3", "qwen3_vl"), ("dflash", "gemma3"), ("dspark", "qwen3_5")]
)
def test_drafts_after_an_image_are_the_same_after_a_restart(kind, family, tmp_path):
    seeing.save(family, tmp_path / "model")
    # Gemma's own window is shorter.
    drafter = save(kind, layer=windows(1, 0) | {"sliding_window": 40} if kind == "dflash" else ())
    model = load(tmp_path / "model", seeing.settings(draft_model=drafter))
    rig = seeing.Rig(family, tmp_path / "cache", model=model, draft_tokens=3)
    parts = [*seeing.words(9, 1), seeing.picture(1), *seeing.words(3, 2)]
    [first], expected = drafts_of(rig, parts, corrects=False)
    rig.wait(first)
    rig.restart()
    [again], guessed = drafts_of(rig, parts, corrects=False)
    assert again.reuse.restored == {"disk": len(again.prompt) - 1}
    assert guessed.keys() == expected.keys()
    assert difference(guessed, expected) < TOLERANCE
    rig.close(flush=False)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.usefixtures("interpreter")
@pytest.mark.parametrize("kind", ["eagle3", "dspark"])
def test_a_gpus_kernels_draft_as_torch_does(kind, monkeypatch):
    from graphed import ON_GPU, GpuBackend  # it needs Triton

    def gpu_backend(device, dtype, kernels):
        backend = GpuBackend(checks=ON_GPU)
        backend.device, backend.activation_dtype = device, dtype
        return backend

    def guessed():
        rig = Rig("llama", model=paired(usual_folder(kind), "llama", kernels="torch"))
        return drafts_of(rig, words(9, 1), new=4)[1]

    expected = guessed()
    monkeypatch.setattr("warmturn.models.drafters.loading.choose_backend", gpu_backend)
    assert difference(guessed(), expected) < TOLERANCE


@pytest.mark.slow
def test_the_metrics_show_what_it_costs(tmp_path, monkeypatch):
    monkeypatch.setattr(DraftPacer, "threshold", lambda self, batch: 0.0)
    drafter = save("eagle3", layer={"vocab_size": VOCAB})
    with live_server(save_model(tmp_path, "llama").folder, draft_model=drafter) as live:
        live.client.completions.create(model="served", prompt=words(40, 1), max_tokens=8)
        families = text_string_to_metric_families(live.http.get("/metrics").text)
    series = {
        (sample.name.removeprefix("warmturn_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }
    works = ("drafting", "following", "verifying")
    parts = [series[f"speculation_{work}_seconds_total",] for work in works]
    assert min(parts[:2]) > 0 and series["drafted_tokens_total",] > 0
    assert sum(parts) == pytest.approx(series["speculation_spent_seconds_total",])
    # One of the three layers of KV is the drafter's, and all of the window.
    full, window = (series["cache_bytes", kind, "device"] for kind in ("full", "window"))
    assert series["drafter_cache_bytes", "device"] == pytest.approx(full / 3 + window)
    assert full > 0
