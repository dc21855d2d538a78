"""Every text tensor of a checkpoint is used as it is, or the checkpoint is refused."""

import json
import re

import pytest
import tiny
import torch
from safetensors.torch import save_file
from serving import save_model

import warmturn
from warmturn.errors import ModelError
from warmturn.models import load_model

DOWN = "model.layers.0.mlp.down_proj"


def tensors_of(hf_model):
    return {name: weight.clone() for name, weight in hf_model.state_dict().items()}


def write(folder, *shards):
    """Replace a checkpoint's weights."""
    (folder / "model.safetensors").unlink()
    if len(shards) == 1:
        save_file(shards[0], folder / "model.safetensors")
        return
    files = {}
    for number, shard in enumerate(shards):
        save_file(shard, folder / f"model-{number}.safetensors")
        files |= dict.fromkeys(shard, f"model-{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def in_fp8(weights):
    for name in [name for name in weights if name.endswith("proj.weight")]:
        scale = weights[name].abs().max() / 448
        weights[name] = (weights[name] / scale).to(torch.float8_e4m3fn)
        weights[f"{name}_scale"] = scale
    return weights


def test_undeclared_fp8_weights_are_refused_with_their_scales_names(tmp_path):
    write(tmp_path, in_fp8(tensors_of(save_model(tmp_path, "llama").hf_model)))
    with pytest.raises(ModelError, match=rf"quantised \(F8_E4M3\).*{DOWN}.weight_scale"):
        warmturn.LLM(tmp_path, disk_cache=0, device_cache="1MiB")


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.int8, torch.uint8, torch.int32])
def test_a_narrow_weight_is_refused_even_without_a_scale(tmp_path, dtype):
    weights = tensors_of(tiny.save("llama", tmp_path))
    write(tmp_path, weights | {f"{DOWN}.weight": weights[f"{DOWN}.weight"].to(dtype)})
    with pytest.raises(ModelError, match=f"quantised.*{DOWN}.weight"):
        load_model(tmp_path)


@pytest.mark.parametrize("family", tiny.families())
def test_a_tensor_left_over_in_another_shard_is_refused(tmp_path, family):
    weights = tensors_of(tiny.save(family, tmp_path))
    extra = next(name for name in weights if name.endswith("_proj.weight")) + "_scale"
    write(tmp_path, weights, {extra: torch.ones(1)})
    with pytest.raises(ModelError, match=f"not used.*{re.escape(extra)}"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("family", "extra"),
    [
        ("llama", f"{DOWN}.bias"),
        ("qwen3_next", "mtp_head.weight"),
        ("llama", f"base_model.model.{DOWN}.lora_A.weight"),
        ("llama", "model.layers.2.input_layernorm.weight"),
        ("llama", "model.layers.0.visual.weight"),
        ("qwen3_5", "model.language_model.layers.1.self_attn.k_proj.k_scale"),
        ("qwen3_next", "model.layers.0.mlp.experts.0.gate_proj.weight_scale"),
        ("gemma4", "model.layers.1.self_attn.v_proj.weight"),  # a K = V layer that owns its KV
    ],
)
def test_leftovers_are_named_as_the_checkpoint_names_them(tmp_path, family, extra):
    write(tmp_path, tensors_of(tiny.save(family, tmp_path)) | {extra: torch.ones(64)})
    with pytest.raises(ModelError, match=f"not used.*: {re.escape(extra)} "):
        load_model(tmp_path)


@pytest.mark.parametrize("name", ["model.norm.weight", "norm.weight"])
def test_a_weight_stored_twice_must_agree_with_itself(tmp_path, name):
    weights = tensors_of(tiny.save("llama", tmp_path))
    write(tmp_path, weights, {name: weights["model.norm.weight"].clone(), "mtp.x": torch.ones(1)})
    load_model(tmp_path)
    (tmp_path / "model.safetensors").touch()
    write(tmp_path, weights, {name: torch.zeros(64)})
    with pytest.raises(ModelError, match=r"twice.*model\.norm\.weight"):
        load_model(tmp_path)


def test_a_draft_model_is_held_to_the_same_rule(tmp_path):
    save_model(tmp_path / "target", "llama")
    draft = save_model(tmp_path / "draft", "llama")
    write(draft.folder, tensors_of(draft.hf_model) | {f"{DOWN}.weight_scale": torch.ones(1)})
    with pytest.raises(ModelError, match=f"draft.*{DOWN}.weight_scale"):
        warmturn.LLM(tmp_path / "target", draft_model=draft.folder, disk_cache=0)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("mtp.fc.weight_scale", torch.ones(1)),
        ("mtp.fc.weight", torch.ones(64, 128).to(torch.float8_e4m3fn)),
    ],
)
def test_a_prediction_head_is_held_to_it_only_when_it_drafts(tmp_path, name, tensor):
    weights = tensors_of(save_model(tmp_path, "qwen3_5").hf_model)
    head = {
        key.replace("model.layers.1.", "mtp.layers.0."): weight.clone()
        for key, weight in weights.items()
        if key.startswith("model.layers.1.")
    }
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        head[f"mtp.{norm}.weight"] = torch.ones(64)
    write(tmp_path, weights | head | {"mtp.fc.weight": torch.ones(64, 128)} | {name: tensor})
    load_model(tmp_path)
    with pytest.raises(ModelError, match=name):
        warmturn.LLM(tmp_path, speculate="mtp", disk_cache=0)


_SHARED_KV = [
    f"model.layers.{n}.self_attn.{part}.weight"
    for n in (4, 6)
    for part in ("k_proj", "v_proj", "k_norm")
]
_ROTARY = [f"model.layers.0.self_attn.rotary_emb.{part}" for part in ("inv_freq", "cos_cached")]


@pytest.mark.parametrize(
    ("family", "config", "extras"),
    [
        ("llama", {"tie_word_embeddings": True}, _ROTARY),  # and its head is stored twice
        ("gemma4", {}, [*_SHARED_KV, "model.audio_tower.w", "model.embed_audio.w"]),
        ("gemma4_unified", {}, [*_SHARED_KV, "model.vision_embedder.pos_embedding"]),
        ("nemotron_h", {}, ["mtp.layers.0.enorm.weight"]),
        ("kimi_linear", {"num_nextn_predict_layers": 1}, ["model.layers.4.eh_proj.weight"]),
    ],
)
def test_what_has_no_bearing_on_the_text_may_be_left(
    tmp_path, drive, tokens, family, config, extras
):
    hf_model = tiny.save(family, tmp_path, **config)
    # Their type does not matter either.
    write(
        tmp_path, tensors_of(hf_model) | {name: torch.ones(3, dtype=torch.int8) for name in extras}
    )
    logits = drive(load_model(tmp_path)).logits(tokens)
    torch.testing.assert_close(logits, tiny.oracle(hf_model, tokens), atol=1e-4, rtol=0)
