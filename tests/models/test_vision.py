"""Placeholders, the loading of towers, and images' features on each kind of back end."""

import json
import random
from concurrent.futures import CancelledError
from threading import Event

import numpy as np
import PIL.Image
import pytest
import seeing
from parameters import slow
from safetensors.torch import load_file, save_file
from seeing import Rig, picture, rig_of, words

from warmturn.core.images import Image
from warmturn.errors import ConfigError, RequestError
from warmturn.models import load_model, loading
from warmturn.ops.backend import Backend, GraphLimits
from warmturn.runner import fit
from warmturn.runner.loading import load

PARTS = [*words(9, 1), picture(1), *words(6, 2)]


def key_of(model):
    return seeing.build_prompt(model, PARTS)[1][0].key


def change_weights(folder, change):
    file = folder / "model.safetensors"
    save_file(change(load_file(file)), file, {"format": "pt"})


@pytest.mark.parametrize("family", ["qwen3_5", *slow("gemma4", "idefics3", "smolvlm")])
def test_a_placeholder_is_that_of_transformers_processor(family):
    image_format = seeing.pair(family)[1].vision.format
    rng = random.Random(family)
    for _ in range(40):
        width, height = (round(2 ** rng.uniform(0, 7.5)) for _ in range(2))
        expected = seeing.hf_placeholder_text(family, PIL.Image.new("RGB", (width, height)))
        placeholder = image_format.placeholder(Image(b"", width, height))
        assert placeholder.text == expected, (width, height)
        assert placeholder.features == expected.count(image_format.marker)


def test_a_size_or_a_prompt_that_does_not_suit_the_model_is_refused_by_name():
    image_format = seeing.pair("qwen3_5")[1].vision.format
    with pytest.raises(RequestError, match=r"the banner: .* 900 x 2 pixels"):
        image_format.placeholder(Image(b"", 900, 2, "the banner"))
    with pytest.raises(RequestError, match="picture 1 needs 15 image tokens"):
        image_format.place(picture(1), np.full(14, seeing.IMAGE_TOKEN, np.int32), 0)


def test_a_cancelled_image_stops_the_tower():
    cancelled = Event()
    cancelled.set()
    with pytest.raises(CancelledError):
        seeing.pair("qwen3_5")[1].vision.tower.encode(picture(1), cancelled)


def test_keys_cover_the_tower_and_the_processor_and_text_keys_do_not_change(tmp_path):
    seeing.save("qwen3_5", tmp_path)
    model = load(tmp_path, seeing.settings())
    assert key_of(model) == key_of(seeing.pair("qwen3_5")[1])
    assert model.fingerprint == load_model(tmp_path).fingerprint  # which loads no tower

    darker = load(tmp_path, seeing.settings(mm_processor_kwargs={"rescale_factor": 0.001}))
    assert darker.fingerprint == model.fingerprint and key_of(darker) != key_of(model)

    name = "model.visual.merger.norm.bias"
    change_weights(tmp_path, lambda weights: weights | {name: weights[name] + 1})
    assert load(tmp_path, seeing.settings()).fingerprint != model.fingerprint


@pytest.mark.slow
def test_the_processors_settings_can_be_replaced(tmp_path):
    seeing.save("qwen3_5", tmp_path)
    # As newer checkpoints keep them.
    old = tmp_path / "preprocessor_config.json"
    whole = {"image_processor": json.loads(old.read_text())}
    (tmp_path / "processor_config.json").write_text(json.dumps(whole))
    old.unlink()
    vision = load(tmp_path, seeing.settings(mm_processor_kwargs={"max_pixels": 256})).vision
    assert vision.format.placeholder(picture(1)).grid == (1, 2)
    assert len(vision.tower.encode(picture(1))) == 2
    whole["image_processor"]["max_pixels"] = 4096  # an older name, which must not win
    (tmp_path / "processor_config.json").write_text(json.dumps(whole))
    size = {"size": {"shortest_edge": 64, "longest_edge": 256}}
    vision = load(tmp_path, seeing.settings(mm_processor_kwargs=size)).vision
    assert vision.format.placeholder(picture(1)).grid == (1, 2)
    for overrides in ({"max_pixel": 256}, {"patch_size": 5}, {"max_pixels": "many"}):
        with pytest.raises(ConfigError, match="mm_processor_kwargs"):
            load(tmp_path, seeing.settings(mm_processor_kwargs=overrides))


@pytest.mark.parametrize("fault", ["no processor", *slow("flag", "no tower", "bad processor")])
def test_text_is_served_without_the_tower(fault, tmp_path, caplog):
    hf_model = seeing.save("qwen3_5", tmp_path)
    processor = tmp_path / "preprocessor_config.json"
    if fault == "no processor":
        processor.unlink()
    elif fault == "bad processor":
        processor.write_text("{")
    elif fault == "no tower":
        change_weights(tmp_path, lambda old: {k: v for k, v in old.items() if "visual" not in k})
    model = load(tmp_path, seeing.settings(language_model_only=fault == "flag"))
    assert ("--language-model-only" if fault == "flag" else "could not be loaded") in model.vision
    assert ("serving text only" in caplog.text) == (fault != "flag")
    rig_of(hf_model, model).ask(words(20, 1))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_a_tower_that_does_not_fit_is_not_read(family, tmp_path, monkeypatch, caplog):
    seeing.save(family, tmp_path)
    settings = seeing.settings(dtype="bfloat16")
    tower = load(tmp_path, settings).vision.tower
    tensors = [*tower._hf_model.parameters(), *tower._hf_model.buffers()]
    assert tower.weight_bytes == sum(tensor.nbytes for tensor in tensors)

    monkeypatch.setattr("warmturn.runner.loading.require_fit", lambda *_: None)
    monkeypatch.setattr(fit, "host_room_for_weights", lambda are_mapped: tower.weight_bytes - 1)
    monkeypatch.delattr(type(tower), "read")
    assert "could not be loaded" in load(tmp_path, settings).vision
    assert "and the text model leaves" in caplog.text


@pytest.mark.slow
def test_experts_that_are_stored_with_their_inputs_first_as_qwen3_vls_are(tmp_path):
    hf_model = seeing.save("qwen3_vl_moe", tmp_path, moe_intermediate_size=24)
    stacks = {name: w for name, w in hf_model.state_dict().items() if ".experts." in name}
    change_weights(tmp_path, lambda old: old | {k: w.mT.contiguous() for k, w in stacks.items()})
    rig_of(hf_model, load(tmp_path, seeing.settings())).ask(PARTS)


class Fusing(Backend):
    fuses_elementwise = True


@pytest.mark.slow
@pytest.mark.parametrize("family", seeing.FAMILIES)
def test_a_gpus_fused_layers_read_images(family, tmp_path, monkeypatch):
    hf_model = seeing.save(family, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(loading, "choose_backend", lambda *_: Fusing())
        model = load(tmp_path, seeing.settings())
    rig_of(hf_model, model, step_tokens=13).ask(PARTS)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "gemma4"])
@pytest.mark.parametrize("narrow", [{"dtype": "bfloat16"}, {"kv_cache_dtype": "int8"}])
def test_narrow_types_stay_close_and_a_hit_equals_a_cold_run(family, narrow, tmp_path):
    seeing.save(family, tmp_path)
    model = load(tmp_path, seeing.settings(**narrow))
    logits = []
    for step_tokens, prompts in ((128, [PARTS]), (13, [PARTS[:-3], PARTS])):
        rig = Rig(family, model=model, step_tokens=step_tokens)
        for parts in prompts:
            turn = rig.send(parts, new=1)
            rig.until(lambda turn=turn: turn.outcome)
        assert rig.error(turn) < 0.3
        logits.append(turn.logits[0])
    assert turn.cached >= turn.images[0].end and logits[0].equal(logits[1])


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.usefixtures("interpreter")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # a padding row may hold NaN
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_tritons_kernels_and_graphs(family, tmp_path, monkeypatch):
    graphed = pytest.importorskip("graphed")
    small = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 2}
    if family == "gemma3":
        small["layer_types"] = ["sliding_attention", "full_attention"]
    hf_model = seeing.save(family, tmp_path, **small)
    captures = graphed.Captures()
    with monkeypatch.context() as patch:
        graphed.use_gpu_backend(patch, captures)
        model = load(tmp_path, seeing.settings())
    rig = rig_of(hf_model, model, async_scheduling=True)
    with rig.model.backend.graphs.capturing(GraphLimits((1,), 16, 16), lambda problem: problem):
        rig.ask([5, 6, picture(1), 7, 8])
    assert captures.replayed >= 2


@pytest.mark.slow
def test_a_layer_split_takes_no_images(tmp_path):
    seeing.save("qwen3_5", tmp_path)
    assert "--layer-split" in load(tmp_path, seeing.settings(layer_split=2)).vision
