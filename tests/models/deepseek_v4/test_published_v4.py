"""DeepSeek V4's published configs, names and formats, in small."""

import json
import re

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from warmturn.core.layout import Layout
from warmturn.core.spec import StateClass
from warmturn.errors import ModelError
from warmturn.models import load_model, read_spec
from warmturn.models.config import parse_config
from warmturn.models.shape import spec_from
from warmturn.plan.planner import plan_model

FULL, WINDOW, RECURRENT = StateClass
# transformers' defaults are the other sizes of Flash. The last ratio is the prediction layer's.
FLASH = {
    "model_type": "deepseek_v4",
    "architectures": ["DeepseekV4ForCausalLM"],
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "n_routed_experts": 256,
    "qk_rope_head_dim": 64,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "torch_dtype": "bfloat16",
}
PRO = FLASH | {"num_hidden_layers": 61, "compress_ratios": [128, 128, *[4, 128] * 29, 4, 0]}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [32, 32]}
NVFP4 = {
    "moe_quant_algo": "NVFP4",
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {"layers.0.ffn.experts": {"group_size": 16, "quant_algo": "NVFP4"}},
}
# transformers saves most tensors under their published names, but not these.
_NOT_RENAMED_BACK = {
    "embed_tokens.": "embed.",
    "hc_head.hc_": "hc_head_",
    "attn.norm": "attn.kv_norm",
}
_EXPERT = re.compile(r"layers\.\d+\.ffn\.experts\.\d+\.w\d")
_IN_FP8 = re.compile(r"layers\.\d+\.(attn\.(w\w+|indexer\.wq_b)|ffn\.shared_experts\.w\d)")


@pytest.mark.parametrize(
    ("raw", "indexed", "others"),
    [(FLASH, 21, 20), pytest.param(PRO, 30, 31, marks=pytest.mark.slow)],
)
def test_compressed_kv_takes_compressed_room(tmp_path, raw, indexed, others):
    (tmp_path / "config.json").write_text(json.dumps(raw))
    shape = plan_model(str(tmp_path), kv_cache_dtype="bfloat16").shape
    spec = read_spec(str(tmp_path))
    assert spec.nbytes(FULL) == 2 * (indexed * (512 + 128) // 4 + others * 512 // 128)
    assert spec.nbytes(WINDOW) == 2 * 512 * raw["num_hidden_layers"]
    assert spec.window == 128
    assert spec.nbytes(RECURRENT) == 4 * (indexed * 10 * (512 + 128) + others * 4 * 512)
    assert Layout(spec).token_bytes[FULL] < 1.05 * spec.nbytes(FULL)
    # vLLM differs only in its index keys, which are 128 fp8 codes and a scale.
    assert shape.engine_spec.nbytes(FULL) == spec.nbytes(FULL) - indexed * (256 - 132) // 4
    assert shape.engine_spec.nbytes(WINDOW) == spec.nbytes(WINDOW)


def test_sglangs_name_for_the_family_is_read():
    raw = FLASH | {"num_hidden_layers": 4}
    config = parse_config(raw | {"model_type": "deepseek_ref"}, "config.json")
    assert config.text.to_dict() == parse_config(raw, "config.json").text.to_dict()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"compress_ratios": [0, 2, 4]}, "compress_ratios has 2"),
        ({"index_topk": 0}, "index_topk must be at least 1"),
        ({"sliding_window": 0}, "has a window"),
        ({"n_shared_experts": 2}, "n_shared_experts: 2"),
        ({"norm_topk_prob": False}, "norm_topk_prob: False"),
        ({"num_key_value_heads": 2}, "num_key_value_heads: 2"),
        ({"model_type": "deepseek_ref", "hidden_size": 7168}, "routed_scaling_factor"),
    ],
)
def test_a_config_that_would_be_served_wrongly_is_refused(fields, message):
    with pytest.raises(ModelError, match=message):
        spec_from(parse_config(FLASH | {"num_hidden_layers": 4} | fields, "config.json"), "auto")


def published_tensors(folder):
    """Save a tiny model, and return its tensors under the names that DeepSeek gives them."""
    tiny.save("deepseek_v4", folder)
    stored = load_file(folder / "model.safetensors")
    tensors = {name.removeprefix("model."): tensor.clone() for name, tensor in stored.items()}
    for theirs, published in _NOT_RENAMED_BACK.items():
        tensors = {name.replace(theirs, published): tensor for name, tensor in tensors.items()}
    return tensors


def in_fp8(module, matrix):
    blocks = (len(matrix) // 32, matrix.shape[1] // 32)
    scales = (2.0 ** torch.randint(-4, -2, blocks)).to(torch.float8_e8m0fnu)
    codes = torch.randn(matrix.shape).to(torch.float8_e4m3fn)
    tensors = {f"{module}.weight": codes, f"{module}.scale": scales}
    return tensors, Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)


def in_fp4(module, matrix):
    outputs, inputs = matrix.shape
    scales = (2.0 ** torch.randint(-5, -3, (outputs, inputs // 32))).to(torch.float8_e8m0fnu)
    codes = torch.randint(-128, 128, (outputs, inputs // 2), dtype=torch.int8)
    tensors = {f"{module}.weight": codes, f"{module}.scale": scales}
    return tensors, Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)


def in_nvfp4(module, matrix):
    outputs, inputs = matrix.shape
    scales = (1 + torch.rand(outputs, inputs // 16)).to(torch.float8_e4m3fn)
    codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8)
    factor = 0.02 + 0.02 * torch.rand(())
    parts = {"weight": codes, "weight_scale": scales, "weight_scale_2": factor}
    tensors = {f"{module}.{name}": part for name, part in parts.items()}
    tensors[f"{module}.input_scale"] = torch.ones(())
    values = Fp8Dequantize(None)._dequantize_one(codes.view(torch.int8), scales, torch.float32)
    return tensors, values * factor


def quantise(folder, write_expert, fields):
    """Write a quantised checkpoint, and return transformers' model with the same values."""
    floats = published_tensors(folder)
    stored = floats | {"mtp.0.attn.wq_a.weight": torch.ones(2, 2)}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for name, matrix in floats.items():
            module = name.removesuffix(".weight")
            if _EXPERT.fullmatch(module) or _IN_FP8.fullmatch(module):
                write = write_expert if _EXPERT.fullmatch(module) else in_fp8
                tensors, floats[name] = write(module, matrix)
                stored |= tensors
    assert {"embed.weight", "head.weight", "hc_head_fn", "layers.1.attn.wo_a.scale"} < set(stored)
    save_file(floats, folder / "model.safetensors", {"format": "pt"})
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    save_file(stored, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | fields))
    return hf_model


@pytest.mark.parametrize(
    ("write_expert", "fields"),
    [
        (in_fp4, {"quantization_config": FP8, "expert_dtype": "fp4"}),
        pytest.param(in_fp8, {"quantization_config": FP8}, marks=pytest.mark.slow),
        pytest.param(
            in_nvfp4,
            {"quantization_config": FP8 | NVFP4, "expert_dtype": "fp4"},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_each_published_format_gives_the_logits_of_its_values(
    tmp_path, drive, tokens, write_expert, fields
):
    expected = tiny.oracle(quantise(tmp_path, write_expert, fields), tokens)
    for kernels in ("auto", "torch"):
        model = load_model(tmp_path, dtype="float32", kernels=kernels)
        torch.testing.assert_close(drive(model).logits(tokens), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_fp4_experts_that_the_config_does_not_declare_are_refused(tmp_path):
    quantise(tmp_path, in_fp4, {"quantization_config": FP8})
    with pytest.raises(ModelError, match=r"experts\.0\.w1\.weight.*not what the config declares"):
        load_model(tmp_path)


@pytest.mark.parametrize("expert", [-1, 4])
def test_a_hash_router_that_names_no_expert_is_refused(tmp_path, expert):
    tensors = published_tensors(tmp_path)
    tensors["layers.0.ffn.gate.tid2eid"][77, 1] = expert
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match="tid2eid names an expert that is not among the 4"):
        load_model(tmp_path)
