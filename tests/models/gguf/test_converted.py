"""Files from llama.cpp's own converter give the logits of the models that they were made from."""

import json
from dataclasses import dataclass, field

import gguf_files
import llama_cpp
import pytest
import tiny
import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from gguf_files import Contents
from rig import Rig, words
from safetensors.torch import load_file, save_file

from warmturn.models import load_model
from warmturn.models.gguf.blocks import BLOCK_TYPES
from warmturn.ops.weights import Weight
from warmturn.runner.loading import load
from warmturn.settings import Settings

pytestmark = pytest.mark.slow

FULL, SLIDING = "full_attention", "sliding_attention"


@dataclass
class Case:
    family: str
    overrides: dict = field(default_factory=dict)
    flags: tuple = ()
    # Fields of the published config.json, which the converter needs and transformers does not save.
    published: dict = field(default_factory=dict)


def rope(kind, theta=1e4, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **settings}}


def llama3_rope(length):
    bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling = rope("llama3", 5e5, factor=8.0, original_max_position_embeddings=length, **bands)
    return scaling | {"max_position_embeddings": 65536}


FUSED = ("--fuse-qkv", "--fuse-gate-up-exps")
NO_HEAD = ("--no-mtp",)
YARN = rope("yarn", factor=4.0, original_max_position_embeddings=1024, beta_fast=16.0)
# Every matrix has rows of whole K-quant blocks, and a block spans several value heads.
WIDE = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "head_dim": 64,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
GEMMA3 = {
    "query_pre_attn_scalar": 16,
    "num_hidden_layers": 7,
    "layer_types": [SLIDING] * 5 + [FULL, SLIDING],
    "rope_parameters": {
        FULL: {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
        SLIDING: {"rope_type": "default", "rope_theta": 5e3},
    },
}
GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 0,
}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.7}
GRANITE_LAYERS = {"layer_types": ["mamba", "attention"] * 2}
KIMI = {
    "first_k_dense_replace": 1,
    "moe_router_activation_func": "sigmoid",
    "linear_attn_config": {
        "full_attn_layers": [2, 4],
        "kda_layers": [1, 3],
        "head_dim": 8,
        "num_heads": 4,
        "short_conv_kernel_size": 4,
    },
}
# Where an override undoes a setting of the tiny model, GGUF has no key for that setting.
CASES = {
    "llama": Case("llama"),
    "llama biased, fused": Case("llama", {"attention_bias": True, "mlp_bias": True}, FUSED),
    "llama 3": Case("llama", llama3_rope(8192) | {"tie_word_embeddings": True}),
    "llama 3, other bands": Case("llama", llama3_rope(64)),
    "llama split": Case("llama", flags=("--split-max-tensors", "8", "--no-tensor-first-split")),
    "mistral": Case("mistral", {"sliding_window": None, "head_dim": 32}),
    "ministral3": Case("ministral3"),
    "mixtral": Case("mixtral"),
    "qwen2": Case("qwen2", YARN),
    "qwen3": Case("qwen3", {"head_dim": 32}),
    "qwen3_moe": Case("qwen3_moe"),
    "qwen3_5": Case("qwen3_5", {"linear_num_value_heads": 6}, NO_HEAD),
    "qwen3_5 wide": Case("qwen3_5", WIDE, NO_HEAD),
    "qwen3_5 with a head": Case("qwen3_5", published={"mtp_num_hidden_layers": 1}),
    "qwen3_5_moe": Case("qwen3_5_moe", {"linear_num_value_heads": 6}, NO_HEAD),
    "qwen3_5_moe fused": Case("qwen3_5_moe", flags=NO_HEAD + FUSED),
    "qwen3_next": Case("qwen3_next", {"linear_num_value_heads": 6}, NO_HEAD),
    "glm4_moe": Case("glm4_moe", published={"num_nextn_predict_layers": 1}),
    "minimax_m2": Case("minimax_m2", published={"scoring_func": "sigmoid"}),
    "gpt_oss": Case("gpt_oss"),
    "gemma3": Case("gemma3", GEMMA3),
    "gemma4": Case("gemma4"),
    "gemma4 experts": Case("gemma4", GEMMA4_EXPERTS),
    "gemma4_unified": Case(
        "gemma4_unified",
        {"hidden_size_per_layer_input": 0},
        published={"architectures": ["Gemma4UnifiedForConditionalGeneration"]},
    ),
    "lfm2": Case("lfm2"),
    "lfm2_moe": Case("lfm2_moe", {"routed_scaling_factor": 1.0}),
    "granitemoehybrid": Case("granitemoehybrid", GRANITE, published=GRANITE_LAYERS),
    "granitemoehybrid dense": Case(
        "granitemoehybrid",
        {"num_local_experts": 0, "num_experts_per_tok": 0, "mamba_n_groups": 2},
        published=GRANITE_LAYERS,
    ),
    "granitemoehybrid without Mamba": Case(
        "granitemoehybrid",
        {
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "layer_types": [FULL] * 4,
            "position_embedding_type": "rope",
        },
        published={"layer_types": ["attention"] * 4},
    ),
    "nemotron_h": Case("nemotron_h", {"routed_scaling_factor": 1.5}),
    "nemotron_h latent": Case("nemotron_h", {"moe_latent_size": 32, "n_group": 2}),
    "falcon_h1": Case("falcon_h1", published={"head_dim": 16}),
    "kimi_linear": Case("kimi_linear", published=KIMI),
    "kimi_linear with query latents": Case("kimi_linear", {"q_lora_rank": 16}, published=KIMI),
}


def save(case, folder):
    """Save a model as its publisher would have."""
    model = tiny.save(case.family, folder, **case.overrides)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | case.published))
    if case.family.startswith("gemma"):  # the converter cuts the embedding to the vocabulary
        vocabulary = {"model": {"vocab": list(range(128))}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(vocabulary))
    weights = load_file(folder / "model.safetensors")
    if case.family == "kimi_linear":  # transformers saves its dense layer under the wrong name
        for name in list(weights):
            weights[name.replace(".0.block_sparse_moe.", ".0.mlp.")] = weights.pop(name)
    if case.published.get("mtp_num_hidden_layers"):
        weights |= prediction_head(weights)
    if case.published.get("num_nextn_predict_layers"):  # GLM stores its head as a further layer
        last = {name: weights[name] for name in weights if ".layers.2." in name}
        weights |= {name.replace(".2.", ".3.", 1): last[name].clone() for name in last}
    save_file(weights, folder / "model.safetensors")
    return model


def prediction_head(weights):
    """Return a Qwen3.5 head, whose layer is a changed copy of the model's last."""
    head = {
        "mtp.layers.0." + name.partition(".layers.3.")[2]: weight.flip(-1)
        for name, weight in weights.items()
        if ".layers.3." in name
    }
    generator = torch.Generator().manual_seed(0)
    head["mtp.fc.weight"] = torch.randn(64, 128, generator=generator) / 11
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        head[f"mtp.{norm}.weight"] = torch.randn(64, generator=generator) / 10
    return head


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Maps each case to its original model and its GGUF file, which is the last if it is split."""
    models = {}
    jobs = []
    for name, case in CASES.items():
        folder = tmp_path_factory.mktemp("converted")
        models[name] = save(case, folder), folder
        options = ["--no-lazy", "--outtype", "f32", *case.flags]
        jobs.append([folder, "--outfile", folder / "model.gguf", *options])
    llama_cpp.convert(jobs)
    return {name: (model, max(folder.glob("*.gguf"))) for name, (model, folder) in models.items()}


def test_every_family_that_llama_cpp_converts_has_a_case():
    not_converted = {"deepseek_v4", "lara_mini", "ministral"}
    not_converted |= {"deepseek_v3", "deepseek_v32", "glm_moe_dsa"}  # not served from GGUF
    not_converted |= {"glm5_next", "qwen4_exp", "step3p5"}  # nor are these
    not_converted |= {"qwen3_vl", "qwen3_vl_moe"}  # test_converted_projectors.py has these
    assert {case.family for case in CASES.values()} >= set(tiny.FAMILIES) - not_converted


@pytest.mark.parametrize("name", CASES)
def test_a_converted_model_gives_the_original_logits(name, converted, drive, tokens):
    original, path = converted[name]
    logits = drive(load_model(path, "cpu")).logits(tokens)
    torch.testing.assert_close(logits, tiny.oracle(original, tokens), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["qwen3_5 wide", "gpt_oss", "gemma4 experts", "kimi_linear"])
def test_a_quantised_model_stays_narrow_and_hits(name, converted, tmp_path, drive, tokens):
    contents = Contents.read(converted[name][1])
    kinds = [kind for kind in BLOCK_TYPES if "wide" in name or GGML_QUANT_SIZES[kind][0] == 32]
    path = contents.quantise(kinds).write(tmp_path / "quantised.gguf")
    dequantised = Contents.read(path).write(tmp_path / "dequantised.gguf")
    oracle = gguf_files.in_transformers(dequantised)
    model = load_model(path, "cpu", "float32", kernels="torch")
    native = load_model(path, "cpu", "float32", kernels="native")
    for loaded in (model, native):
        assert loaded.weight_bytes < 1.25 * path.stat().st_size < 0.5 * dequantised.stat().st_size

    # In 16 bits the native kernels round the activations, which can change a token's experts.
    expected = tiny.oracle(oracle, tokens)
    torch.testing.assert_close(drive(model).logits(tokens), expected, atol=1e-4, rtol=0)
    rounded = drive(load_model(path, "cpu", "float16")).logits(tokens)
    assert ((rounded - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.08

    rig = Rig(model=native)
    rig.hf_model = oracle
    first = rig.ask(words(50, 0))
    second = rig.ask(first.history + words(9, 1))
    assert second.cached >= 50
    rig.close()


@pytest.mark.parametrize("kind", [Type.Q4_K, Type.TQ2_0], ids=["narrow", "widened"])
def test_quantised_value_heads_are_reordered_without_rounding(kind, converted, tmp_path):
    contents = Contents.read(converted["qwen3_5 wide"][1])
    path = contents.quantise([kind]).write(tmp_path / "quantised.gguf")
    dequantised = Contents.read(path).write(tmp_path / "dequantised.gguf")
    name = "model.layers.0.linear_attn.out_proj.weight"
    weight = gguf_files.weights_of(path)[name]
    assert kind not in BLOCK_TYPES or weight.sources[0].format.reordered
    assert weight.floats().equal(gguf_files.weights_of(dequantised)[name].floats())


def test_the_prediction_head_is_the_original(converted):
    path = converted["qwen3_5 with a head"][1]
    saved = load_file(path.with_name("model.safetensors"))
    head = {
        name: value.floats() if isinstance(value, Weight) else value
        for name, value in gguf_files.weights_of(path).items()
        if name.startswith("mtp.")
    }
    torch.testing.assert_close(head, {name: saved[name] for name in saved if "mtp." in name})
    with_head = load(path, Settings(disk_cache=0, speculate="mtp"))
    assert with_head.weight_bytes > load_model(path).weight_bytes


def test_files_of_older_converters_give_the_same_logits(converted, tmp_path):
    """They leave whole what newer ones split, and write fewer keys."""
    qwen_next = Contents.read(converted["qwen3_next"][1])
    state = converted["qwen3_next"][0].state_dict()
    for layer in (0, 2):
        del qwen_next.tensors[f"blk.{layer}.attn_qkv.weight"]
        del qwen_next.tensors[f"blk.{layer}.attn_gate.weight"]
        whole = state[f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"]
        qwen_next.tensors[f"blk.{layer}.ssm_in.weight"] = whole.numpy()
        gate = f"blk.{layer}.ffn_gate_inp_shexp.weight"
        qwen_next.tensors[gate] = qwen_next.tensors[gate].flatten()
    del qwen_next.metadata["qwen3next.attention.recurrent_layers"]

    kimi = Contents.read(converted["kimi_linear"][1])
    state = converted["kimi_linear"][0].state_dict()
    for layer in (1, 3):
        del kimi.tensors[f"blk.{layer}.attn_k_b.weight"]
        del kimi.tensors[f"blk.{layer}.attn_v_b.weight"]
        whole = state[f"model.layers.{layer}.self_attn.kv_b_proj.weight"]
        kimi.tensors[f"blk.{layer}.attn_kv_b.weight"] = whole.numpy()

    gpt_oss = Contents.read(converted["gpt_oss"][1])
    for key in ("truncate", "beta_fast", "beta_slow"):
        del gpt_oss.metadata[f"gpt-oss.rope.scaling.yarn_{key}"]

    tokens = words(48, 0)
    for name, contents in {
        "qwen3_next": qwen_next,
        "kimi_linear": kimi,
        "gpt_oss": gpt_oss,
    }.items():
        older = gguf_files.in_transformers(contents.write(tmp_path / f"{name}.gguf"))
        expected = tiny.oracle(converted[name][0], tokens)
        torch.testing.assert_close(tiny.oracle(older, tokens), expected, atol=1e-4, rtol=0)
