"""A model that is put together from unread weights equals the one that transformers loads."""

import hashlib
import json
import logging
import time

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

from warmturn.errors import ModelError
from warmturn.models import load_model
from warmturn.models.checkpoint import progress
from warmturn.models.checkpoint.stacks import stack
from warmturn.models.config import meta_model
from warmturn.models.formats import open_checkpoint
from warmturn.models.loading import UnreadModel
from warmturn.models.weights import attach_weights
from warmturn.ops.rounding import quantize, rounded_format
from warmturn.ops.weights import Weight


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    change(weights)
    save_file(weights, path)


@pytest.mark.slow
@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_parameter_and_buffer_is_what_transformers_loads(tmp_path, family, original_names):
    tiny.build(family).bfloat16().save_pretrained(tmp_path, save_original_format=original_names)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    checkpoint = open_checkpoint(tmp_path)
    ours = meta_model(checkpoint.config, torch.bfloat16)
    attach_weights(ours, checkpoint.weights(bool), checkpoint.config, torch.device("cpu"), tmp_path)
    for name, expected in [*theirs.state_dict().items(), *theirs.named_buffers()]:
        module_name, _, attribute = name.rpartition(".")
        module = ours.get_submodule(module_name)
        value = getattr(module, attribute)
        if isinstance(value, Weight):
            value = value.floats().mT if getattr(module, "is_transposed", 0) else value.floats()
        assert value.float().equal(expected.float()), name


def test_gpt_oss_keeps_its_norms_wide_only_in_float16(tmp_path):
    tiny.save("gpt_oss", tmp_path, num_hidden_layers=1, layer_types=["full_attention"])
    for dtype, expected in (("float16", torch.float32), ("bfloat16", torch.bfloat16)):
        model = load_model(tmp_path, "cpu", dtype, kernels="torch")
        assert model.network.model.norm.weight.dtype == expected


@pytest.mark.parametrize("new_number", [4, 7, None])
def test_experts_must_be_numbered_without_a_gap(tmp_path, new_number):
    tiny.save("mixtral", tmp_path, num_hidden_layers=1)

    def renumber(weights):
        name = next(name for name in weights if "experts.1.w2" in name)
        expert = weights.pop(name)
        if new_number:
            weights[name.replace("experts.1", f"experts.{new_number}")] = expert

    edit_weights(tmp_path, renumber)
    with pytest.raises(ModelError, match=r"shape.*experts\.down_proj"):
        load_model(tmp_path)


def test_a_tied_head_that_is_stored_is_shared_only_if_it_is_equal(tmp_path, drive, tokens):
    hf_model = tiny.save("llama", tmp_path, tie_word_embeddings=True, num_hidden_layers=1)
    size = load_model(tmp_path).weight_bytes
    head = hf_model.lm_head.weight.detach().clone()
    edit_weights(tmp_path, lambda weights: weights.update({"lm_head.weight": head}))
    assert load_model(tmp_path).weight_bytes == size
    head[-1, -1] += 1
    hf_model.lm_head.weight = torch.nn.Parameter(head)
    edit_weights(tmp_path, lambda weights: weights.update({"lm_head.weight": head}))
    model = load_model(tmp_path)
    assert model.weight_bytes == size + head.nbytes
    expected = tiny.oracle(hf_model, tokens)
    torch.testing.assert_close(drive(model).logits(tokens), expected, atol=1e-4, rtol=0)


def test_experts_of_different_formats_keep_their_values():
    matrices = torch.randn(3, 8, 32, generator=torch.Generator().manual_seed(0))
    floats = [Weight.of(matrix) for matrix in matrices]
    narrow = Weight.of(floats[1].sources[0].converted(rounded_format(4), lambda x: quantize(x, 4)))
    mixed = Weight.concatenate([floats[2], narrow]).take(torch.arange(0, 16, 2))
    experts = [floats[0], narrow, mixed]
    expected = torch.stack([expert.floats() for expert in experts])
    assert stack(experts, "experts").floats().equal(expected)


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_the_footprint_is_the_size_once_loaded_and_the_fingerprint_keeps_its_form(
    tmp_path, quantization
):
    tiny.save("mixtral", tmp_path, num_hidden_layers=1)
    unread = UnreadModel(tmp_path, "cpu", quantization=quantization)
    model = unread.read()
    assert model.weight_bytes == unread.footprint.total[quantization]
    # Stored state stops hitting if any of this changes.
    fields = transformers.MixtralConfig.from_json_file(tmp_path / "config.json").to_dict()
    del fields["_name_or_path"], fields["transformers_version"]
    digest = hashlib.sha256((tmp_path / "model.safetensors").read_bytes()).hexdigest()
    arithmetic = model.backend.name + ("-int4" if quantization else "")
    text = json.dumps([1, fields, [digest], "float32", arithmetic], sort_keys=True, default=str)
    assert model.fingerprint == hashlib.sha256(text.encode()).hexdigest()


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_a_bar_or_lines_and_only_while_the_log_is_on(
    is_terminal, monkeypatch, caplog, capsys
):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setattr(progress, "_BAR_INTERVAL", 0.001)
    monkeypatch.setattr(progress, "_LINE_INTERVAL", 0.001)

    def shown(level):
        asked = []
        caplog.set_level(level, "warmturn")
        with progress.progress("Loading", 4 << 20, lambda: asked.append(1) or 1 << 20):
            while not asked:
                time.sleep(0.001)
        return capsys.readouterr().err + caplog.text

    assert not shown(logging.WARNING)
    assert ("1.0/4.0 MiB" if is_terminal else "loading: 1 MiB of 4 MiB") in shown(logging.INFO)
