"""DeepSeek V3, Kimi K2 and the sparse families, in the forms in which they are published."""

import json

import pytest
import tiny
import torch
import transformers
from prequantized import Checkpoint, by_compressed_tensors, by_transformers
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

from warmturn.core.spec import StateClass
from warmturn.errors import ModelError
from warmturn.models import load_model, read_spec
from warmturn.models.shape import read_cost

slow = pytest.mark.slow
MATRICES = r".*(_proj|_proj_with_mqa|wq_b|wk)"
# transformers' defaults are the published sizes, but not the published rotary embeddings.
DEEPSEEK_YARN = {
    "type": "yarn",
    "factor": 40,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "original_max_position_embeddings": 4096,
}
DEEPSEEK = {"rope_scaling": DEEPSEEK_YARN, "max_position_embeddings": 163840}
GLM_5_2 = {"head_dim": 192, "index_topk_freq": 4, "index_skip_topk_offset": 3}

ODD_WIDTHS = {"kv_lora_rank": 27, "v_head_dim": 7, "index_head_dim": 11, "index_n_heads": 19}


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def add_weights(folder, added):
    path = folder / "model.safetensors"
    save_file({name: weight.clone() for name, weight in load_file(path).items()} | added, path)


@pytest.fixture
def check(drive, tokens):
    def check(folder, hf_model):
        expected = tiny.oracle(hf_model, tokens)
        for kernels in ("auto", "torch"):
            model = load_model(folder, dtype="float32", kernels=kernels)
            torch.testing.assert_close(drive(model).logits(tokens), expected, atol=1e-4, rtol=0)

    return check


@pytest.mark.parametrize(
    ("config", "latents", "indexes"),
    [
        pytest.param(DEEPSEEK | {"model_type": "deepseek_v3"}, 61, 0, marks=slow),
        pytest.param(DEEPSEEK | {"model_type": "deepseek_v32"}, 61, 61, marks=slow),
        (GLM_5_2 | {"model_type": "glm_moe_dsa"}, 78, 21),
    ],
)
def test_only_latents_and_index_keys_are_cached(tmp_path, config, latents, indexes):
    (tmp_path / "config.json").write_text(json.dumps(config))
    spec = read_spec(str(tmp_path), "bfloat16")
    assert spec.parts == spec.of(StateClass.FULL)
    assert spec.nbytes(StateClass.FULL) == 2 * (576 * latents + 128 * indexes)


def test_only_the_indexers_cost_grows_with_the_history(tmp_path):
    tiny.config("glm_moe_dsa").save_pretrained(tmp_path)
    assert read_cost(str(tmp_path)).attention_flops == 2 * (2 * 16 * 16)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("deepseek_v3", {"rope_interleave": False}),
        ("deepseek_v3", {"q_lora_rank": None, "attention_bias": True}),
        ("deepseek_v3", {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.827}),
        ("deepseek_v32", {"index_topk": 10**12}),
        ("deepseek_v32", ODD_WIDTHS),
        ("glm_moe_dsa", {"indexer_types": None, "index_topk_pattern": "FSF"}),
    ],
)
@slow
def test_a_field_that_changes_the_logits_is_followed(tmp_path, check, tokens, family, overrides):
    # transformers would pad each choice to that length.
    bounded = overrides | {"index_topk": 99} if "index_topk" in overrides else overrides
    hf_model = tiny.save(family, tmp_path, **bounded)
    if bounded is not overrides:
        edit_config(tmp_path, **overrides)
    check(tmp_path, hf_model)
    change = tiny.oracle(hf_model, tokens) - tiny.oracle(tiny.build(family), tokens)
    assert change.abs().max() > 0.05


@pytest.mark.parametrize(
    ("family", "fields", "cause"),
    [
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek_v3", {"head_dim": 4}, "head_dim must equal"),
        ("deepseek_v32", {"indexer_rope_interleave": True}, "indexer_rope_interleave"),
        ("deepseek_v32", {"index_topk": 0}, "index_topk"),
        ("deepseek_v32", {"index_head_dim": 4}, "index_head_dim"),
        ("glm_moe_dsa", {"indexer_rope_interleave": False}, "indexer_rope_interleave"),
        ("glm_moe_dsa", {"rope_interleave": False}, "rope_interleave"),
        ("glm_moe_dsa", {"indexer_types": ["shared", "full", "full"]}, "no earlier indexer"),
    ],
)
def test_a_config_that_has_no_reference_is_refused(tmp_path, family, fields, cause):
    tiny.config(family).save_pretrained(tmp_path)
    edit_config(tmp_path, **fields)
    with pytest.raises(ModelError, match=cause):
        read_spec(str(tmp_path))


def test_kimi_k2_is_deepseek_v3_under_another_name(tmp_path, check):
    hf_model = tiny.save("deepseek_v3", tmp_path)
    assert any(".experts.0." in name for name in load_file(tmp_path / "model.safetensors"))
    edit_config(tmp_path, model_type="kimi_k2")
    check(tmp_path, hf_model)


@pytest.mark.parametrize("text_type", ["deepseek_v3", "kimi_k2"])
@slow
def test_kimi_k2_5_is_served_as_text(tmp_path, check, text_type):
    text = tiny.config("deepseek_v3").to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.Kimi_K25Config(
        text_config=text,
        vision_config=vision | {"num_hidden_layers": 1},
        projection_hidden_size=16,
        tie_word_embeddings=False,
    )
    hf_model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    text_model = tiny.save("deepseek_v3", tmp_path)
    hf_model.model.language_model.load_state_dict(text_model.model.state_dict())
    hf_model.lm_head.load_state_dict(text_model.lm_head.state_dict())
    # A published checkpoint has the text model's names under a prefix.
    path = tmp_path / "model.safetensors"
    weights = {f"language_model.{name}": value.clone() for name, value in load_file(path).items()}
    for name in ("vision_tower.encoder.blocks.0.wqkv", "mm_projector.proj.0"):
        weights[f"{name}.weight"] = torch.ones(16, 16)
    save_file(weights, path)
    config.save_pretrained(tmp_path)
    edit_config(tmp_path, text_config=text | {"model_type": text_type})
    check(tmp_path, hf_model)

    edit_config(tmp_path, text_config=tiny.config("deepseek_v32").to_dict())
    with pytest.raises(ModelError, match="deepseek_v32"):
        load_model(tmp_path)


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32", "glm_moe_dsa"])
@slow
def test_a_prediction_layer_and_a_sharing_layers_indexer_are_left_out(tmp_path, check, family):
    hf_model = tiny.save(family, tmp_path)
    layers = hf_model.config.num_hidden_layers
    extra = ["eh_proj", "embed_tokens", "shared_head.head", "self_attn.indexer.wk"]
    names = [f"model.layers.{layers}.{name}.weight" for name in extra]
    if family == "glm_moe_dsa":
        names.append("model.layers.2.self_attn.indexer.wk.weight")
    add_weights(tmp_path, {name: torch.ones(16, 64) for name in names})
    edit_config(tmp_path, num_nextn_predict_layers=1)
    check(tmp_path, hf_model)


def in_fp8_blocks(checkpoint):
    """As published, the latent's projection ends within a block. transformers cannot write that."""
    ragged = {name: len(t) for name, t in checkpoint.tensors.items() if "with_mqa" in name}
    for name, rows in ragged.items():
        assert rows % 16
        checkpoint.tensors[name] = F.pad(checkpoint.tensors[name], (0, 0, 0, -rows % 16))
    by_transformers(checkpoint, MATRICES + r"\.weight$", weight_block_size=(16, 16))
    for name, rows in ragged.items():
        checkpoint.tensors[name] = checkpoint.tensors[name][:rows]
        checkpoint.values[name] = checkpoint.values[name][:rows]
    checkpoint.save()


@pytest.mark.parametrize(
    ("family", "method"),
    [("deepseek_v32", "FP8 blocks"), ("glm_moe_dsa", "NVFP4"), ("deepseek_v3", "W4A16")],
)
@slow
def test_a_quantised_checkpoint_gives_the_logits_of_its_values(tmp_path, check, family, method):
    tiny.save(family, tmp_path, kv_lora_rank=32, v_head_dim=16)
    checkpoint = Checkpoint(tmp_path)
    if method == "FP8 blocks":
        in_fp8_blocks(checkpoint)
    elif method == "NVFP4":
        by_compressed_tensors(checkpoint, {MATRICES: "NVFP4"})
    else:  # as Kimi K2 Thinking's experts
        by_compressed_tensors(checkpoint, {MATRICES: {"num_bits": 4, "group_size": 32}})
    for name in ("kv_a_proj_with_mqa", "kv_b_proj"):
        stored = checkpoint.read()[f"model.layers.1.self_attn.{name}.weight"]
        assert not isinstance(stored.sources[0].format, torch.dtype)
    check(tmp_path, checkpoint.oracle())
