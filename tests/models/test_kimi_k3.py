"""Kimi K3's configs: what transformers' Kimi Linear implements is served, and the rest refused."""

import json
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from sharded import gap

from warmturn.errors import ModelError
from warmturn.models import load_model
from warmturn.models.config import parse_config

_FIELDS = {
    "hidden_act": "situ",
    "attn_res_block_size": 12,
    "routed_expert_hidden_size": 32,
    "mla_use_output_gate": True,
}
_DELTA_FIELDS = {"gate_lower_bound": -5.0, "use_full_rank_gate": True}
_ALL = [*_FIELDS, *_DELTA_FIELDS]


def _refusal(names, is_wrapped):
    raw = tiny.config("kimi_linear").to_dict()
    raw |= {name: _FIELDS[name] for name in names if name in _FIELDS}
    raw["linear_attn_config"] = {n: _DELTA_FIELDS[n] for n in names if n in _DELTA_FIELDS}
    if is_wrapped:
        raw = {"model_type": "kimi_k3", "text_config": raw}
    with pytest.raises(ModelError, match="Kimi K3") as refusal:
        parse_config(raw, Path("config.json"))
    return str(refusal.value)


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_the_refusal_names_exactly_the_features_that_the_config_asks_for(is_wrapped):
    for names in (_ALL, *([name] for name in _ALL)):
        message = _refusal(names, is_wrapped)
        assert [name for name in _ALL if f"({name})" in message] == names


def test_a_wrapper_without_its_text_config_is_refused():
    with pytest.raises(ModelError, match="not a valid kimi_k3 config"):
        parse_config({"model_type": "kimi_k3"}, Path("config.json"))


@pytest.mark.slow
def test_its_layout_is_served_with_those_features_off(tmp_path, drive, tokens):
    hf_model = tiny.save("kimi_linear", tmp_path, q_lora_rank=24, num_shared_experts=2)
    text = json.loads((tmp_path / "config.json").read_text())
    text |= {"attn_res_block_size": None, "mla_use_output_gate": False}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "kimi_k3", "text_config": text})
    )
    file = tmp_path / "model.safetensors"
    weights = {f"language_model.{name}": weight for name, weight in load_file(file).items()}
    weights |= {f"{name}.0.weight": torch.ones(2) for name in ("vision_tower", "mm_projector")}
    save_file(weights, file, {"format": "pt"})
    assert gap(drive(load_model(tmp_path)).logits(tokens), tiny.oracle(hf_model, tokens)) < 1e-4
