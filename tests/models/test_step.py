"""Step 3.7 as it is published: its multimodal wrapper, config and quantised experts."""

import json
import re
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from parameters import slow
from prequantized import Checkpoint, by_compressed_tensors
from safetensors.torch import load_file
from sharded import Sharded, gap

from warmturn.errors import ModelError
from warmturn.models import load_model
from warmturn.models.config import parse_config

_TEXT = tiny._COMMON | tiny._CONFIGS["step3p5"] | {"model_type": "step3p5"}
_VISION = {"width": 16, "layers": 1, "heads": 2, "image_size": 56, "mlp_ratio": 2.0}
_STACK = re.compile(r"(.*\.moe)\.(gate|up|down)_proj\.weight")


def _parse(**fields):
    return parse_config({"model_type": "step3p7", "text_config": _TEXT | fields}, Path("config"))


@pytest.mark.parametrize("published_names", [True, *slow(False)])
def test_the_multimodal_checkpoint_serves_its_text(tmp_path, drive, tokens, published_names):
    raw = {"model_type": "step3p7", "text_config": _TEXT, "vision_config": _VISION}
    config = transformers.Step3p7Config(**json.loads(json.dumps(raw)))
    hf_model = tiny.sensitise(transformers.Step3p7ForConditionalGeneration(config).eval())
    hf_model.save_pretrained(tmp_path, save_original_format=published_names)
    if published_names:
        assert "model.layers.1.moe.up_proj.weight" in load_file(tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text(json.dumps(raw))
    assert gap(drive(load_model(tmp_path)).logits(tokens), tiny.oracle(hf_model, tokens)) < 1e-4


def test_a_flat_config_in_deepseeks_spelling_keeps_its_sizes():
    flat = {name: value for name, value in _TEXT.items() if not name.startswith("moe_")}
    flat |= {"model_type": "step3p7", "num_experts": 6, "first_k_dense_replace": 2}
    text = parse_config(flat, Path("config")).text
    assert (text.hidden_size, text.n_routed_experts) == (64, 6)
    assert text.mlp_layer_types == ["dense", "dense", "sparse", "sparse"]


@pytest.mark.parametrize(
    "fields",
    [
        {"moe_router_activation": "softmax"},
        {"norm_expert_weight": False},
        {"zero_centered": False},
        {"hidden_act": "gelu"},
        {"sliding_window": None},
        {"use_rope_layers": [True, False, True, True]},
        {"yarn_only_types": ["sliding_attention"]},
        {"rope_theta": [5e6, 1e4, 2e4, 5e6]},
        {"partial_rotary_factors": [0.5, 1.0, 1.0, 1.0]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_field_that_transformers_would_skip_is_refused(fields):
    with pytest.raises(ModelError, match=next(iter(fields))):
        _parse(**fields)


def _quantised(folder, preset, is_stacked):
    """Return a checkpoint whose experts compressed-tensors has quantised, and its oracle."""
    tiny.save("step3p5", folder)
    checkpoint = Checkpoint(folder)
    stacks = {}  # the modules of each stack's experts
    for name in list(checkpoint.tensors):
        if found := _STACK.fullmatch(name):
            stack = checkpoint.tensors.pop(name)
            stacks[name] = [f"{found[1]}.experts.{n}.{found[2]}_proj" for n in range(len(stack))]
            for number, module in enumerate(stacks[name]):
                # Each expert, and its gate and up projection, gets another global scale.
                factor = (0.5 if found[2] == "gate" else 2.0) if number % 2 else 1.0
                checkpoint.tensors[f"{module}.weight"] = stack[number] * factor
    by_compressed_tensors(checkpoint, {r".*\.experts\..*": preset})
    for name, modules in stacks.items():
        values = [checkpoint.values.pop(f"{module}.weight") for module in modules]
        checkpoint.values[name] = torch.stack(values)
        if is_stacked:
            _stack_parts(checkpoint.tensors, modules, name.removesuffix(".weight"))
    if is_stacked and preset == "NVFP4":
        checkpoint.declare({"quant_method": "modelopt", "quant_algo": "NVFP4"})
    elif is_stacked:
        checkpoint.declare({"quant_method": "fp8", "weight_block_size": [16, 16]})
    return checkpoint.save(), checkpoint.oracle()


def _stack_parts(tensors, modules, stack):
    """Store experts as the published checkpoints do: ModelOpt's NVFP4, or FP8 in blocks."""
    parts = [name.rpartition(".")[2] for name in tensors if name.startswith(modules[0] + ".")]
    stacked = {
        part: torch.stack([tensors.pop(f"{module}.{part}") for module in modules]) for part in parts
    }
    if "weight_packed" in stacked:
        tensors[f"{stack}.weight"] = stacked["weight_packed"]
        tensors[f"{stack}.weight_scale"] = stacked["weight_scale"]
        tensors[f"{stack}.weight_scale_2"] = 1 / stacked["weight_global_scale"].flatten()
        tensors[f"{stack}.input_scale"] = torch.ones(len(modules))
    else:
        tensors[f"{stack}.weight"] = stacked["weight"]
        tensors[f"{stack}.weight_scale_inv"] = stacked["weight_scale"]


_FP8 = {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [16, 16]}


@pytest.mark.slow
@pytest.mark.parametrize("is_stacked", [True, False])
@pytest.mark.parametrize("preset", ["NVFP4", _FP8], ids=["NVFP4", "FP8"])
def test_quantised_experts_load_and_stay_narrow(tmp_path, drive, tokens, preset, is_stacked):
    checkpoint, hf_model = _quantised(tmp_path, preset, is_stacked)
    expected = tiny.oracle(hf_model, tokens)
    experts = sum(v.nbytes for name, v in checkpoint.values.items() if _STACK.fullmatch(name))
    everything = sum(value.nbytes for value in checkpoint.values.values())
    for kernels in ("torch", "auto"):
        model = load_model(tmp_path, dtype="float32", kernels=kernels)
        assert gap(drive(model).logits(tokens), expected) < 1e-4
        assert model.weight_bytes < everything - experts / 2
    assert gap(Sharded(tmp_path, 2, dtype="float32").logits(drive, tokens), expected) < 1e-4
