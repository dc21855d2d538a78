import json
import os
import shutil

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

from warmturn.core.layout import Layout
from warmturn.core.spec import StateClass
from warmturn.errors import ConfigError, ModelError
from warmturn.models import find_model, load_model, read_cost, read_spec


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    change(weights)
    save_file(weights, path, {"format": "pt"})


@pytest.fixture
def check(drive, tokens):
    def check(folder, hf_model, **options):
        model = load_model(find_model(str(folder)), **options)
        expected = tiny.oracle(hf_model, tokens)
        torch.testing.assert_close(drive(model).logits(tokens), expected, atol=1e-4, rtol=0)
        return model

    return check


@pytest.fixture
def llama(tmp_path):
    tiny.save("llama", tmp_path / "llama")
    return tmp_path / "llama"


def test_shards(tmp_path, check):
    hf_model = tiny.build("lara_mini")
    hf_model.save_pretrained(tmp_path, max_shard_size="200KB")
    check(tmp_path, hf_model)
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(ModelError, match=shard.name):
        load_model(tmp_path)


_VISION = {"hidden_size": 16, "intermediate_size": 16}
_QWEN_VISION = _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 64}
_GEMMA_VISION = _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
_GEMMA4_VISION = _GEMMA_VISION | {"num_key_value_heads": 2, "position_embedding_size": 16}
_GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}


@pytest.mark.parametrize(
    ("family", "vision", "tied", "original"),
    [
        ("qwen3_5", _QWEN_VISION, True, True),
        ("qwen3_5_moe", _QWEN_VISION, False, True),
        ("qwen3_5_moe", _QWEN_VISION, False, False),
        ("gemma3", _GEMMA_VISION, True, True),
        ("gemma3", _GEMMA_VISION, False, True),
        ("gemma3", _GEMMA_VISION, True, False),
        ("gemma4", _GEMMA4_VISION, True, True),
        ("gemma4_unified", {"mm_embed_dim": 16, "output_proj_dims": 16}, True, True),
    ],
)
@pytest.mark.slow
def test_multimodal_wrappers_are_served_as_text(tmp_path, check, family, vision, tied, original):
    config = transformers.AutoConfig.for_model(
        family,
        text_config=tiny.config(family).to_dict(),
        vision_config=vision,
        tie_word_embeddings=tied,
        **({"mm_tokens_per_image": 4} if family == "gemma3" else {}),
    )
    hf_model = tiny.sensitise(transformers.AutoModelForImageTextToText.from_config(config).eval())
    hf_model.save_pretrained(tmp_path, save_original_format=original)
    model = check(tmp_path, hf_model)
    text = {*hf_model.model.language_model.parameters(), hf_model.lm_head.weight}
    assert model.weight_bytes == sum(weight.nbytes for weight in text)
    assert read_spec(str(tmp_path / "config.json")) == model.spec


def test_mxfp4_experts_keep_their_values(tmp_path, check):
    hf_model = tiny.save("gpt_oss", tmp_path)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([magnitudes, -magnitudes])
    generator = torch.Generator().manual_seed(0)

    def quantise(weights):
        for name, weight in hf_model.named_parameters():
            if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
                experts, inputs, outputs = weight.shape
                blocks = (experts, outputs, inputs // 32)
                codes = torch.randint(16, (*blocks, 32), generator=generator)
                powers = torch.randint(-6, -4, blocks, generator=generator)
                weight.data = (values[codes] * 2.0 ** powers[..., None]).flatten(2).mT.contiguous()
                del weights[name]
                weights[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).byte()
                weights[f"{name}_scales"] = (powers + 127).byte()

    edit_weights(tmp_path, quantise)
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"}, dtype=None)
    check(tmp_path, hf_model, dtype="float32")
    assert load_model(tmp_path).dtype == torch.bfloat16
    edit_weights(tmp_path, lambda w: w.pop("model.layers.0.mlp.experts.down_proj_scales"))
    with pytest.raises(ModelError, match="no scales"):
        load_model(tmp_path)


_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "original_max_position_embeddings": 48,
    "short_factor": [1.5] * 8,
    "long_factor": [4.0] * 8,
}


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("llama", {"hidden_size": 256}),  # wide enough for packed weights
        ("qwen3", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
        ("gemma3", {"final_logit_softcapping": 2.0}),
        ("gemma4", _GEMMA4_EXPERTS),
        ("gemma4", {"attention_k_eq_v": False}),  # full KV is the wider
        ("falcon_h1", {"mamba_rms_norm": False, "mamba_proj_bias": True, "head_dim": 8}),
        ("falcon_h1", {"mamba_norm_before_gate": True, "time_step_limit": (0.1, 0.2)}),
        ("kimi_linear", {"q_lora_rank": 16, "attention_bias": True}),
        ("lfm2", {"conv_bias": True}),
        ("granitemoehybrid", {"num_local_experts": 0, "position_embedding_type": "rope"}),
        ("nemotron_h", {"moe_latent_size": 16, "time_step_limit": (0.1, 0.2)}),
    ],
)
@pytest.mark.slow
def test_variants_of_a_family(tmp_path, check, family, overrides):
    check(tmp_path, tiny.save(family, tmp_path, **overrides))


@pytest.mark.parametrize(
    "overrides",
    [
        {"rope_parameters": _LONGROPE},
        {
            "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0},
            "max_position_embeddings": 48,
        },
    ],
)
def test_the_context_ends_before_rotary_frequencies_change(tmp_path, check, overrides):
    assert check(tmp_path, tiny.save("llama", tmp_path, **overrides)).context_length == 48


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "recurrent_gemma"}, "recurrent_gemma"),
        ({"model_type": None}, "family None"),
        ({"quantization_config": {"quant_method": "aqlm"}}, "aqlm"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"is_causal": False}, "bidirectional"),
        ({"use_bidirectional_attention": True}, "bidirectional"),
        ({"mla_use_nope": False}, "mla_use_nope"),
        ({"num_kv_shared_layers": 2}, "num_kv_shared_layers"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "spiral"),
        ({"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "does not generate"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"intermediate_size": 32}, "shape"),
        ({"num_hidden_layers": 3}, "missing: model.layers.2"),
    ],
)
def test_refusals_name_their_cause(llama, fields, message):
    edit_config(llama, **fields)
    with pytest.raises(ModelError, match=message):
        load_model(llama)


def test_missing_and_damaged_files(llama):
    weights = llama / "model.safetensors"
    with pytest.raises(ModelError, match="is a file"):
        find_model(str(weights))
    os.truncate(weights, weights.stat().st_size // 2)
    with pytest.raises(ModelError, match="cannot load"):
        load_model(llama)
    weights.unlink()
    with pytest.raises(ModelError, match="no safetensors"):
        find_model(str(llama))
    (llama / "config.json").write_text("{")
    with pytest.raises(ModelError, match="cannot read"):
        find_model(str(llama))
    with pytest.raises(ModelError, match="has no config"):
        find_model(str(llama.parent))
    with pytest.raises(ModelError, match="neither a folder"):
        find_model(str(llama / "absent"))


@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "mlp.experts.1.up_proj.weight"])
def test_one_missing_weight_is_an_error(tmp_path, name):
    tiny.save("qwen3_next", tmp_path, tie_word_embeddings=True)
    edit_weights(tmp_path, lambda w: w.pop(next(key for key in w if key.endswith(name))))
    with pytest.raises(ModelError, match="weights"):
        load_model(tmp_path)


@pytest.mark.parametrize("option", [{"device": "abacus"}, {"device": "cuda:99"}, {"dtype": "int3"}])
def test_bad_options(llama, option):
    with pytest.raises(ConfigError, match=next(iter(option.values()))):
        load_model(llama, **option)


def test_the_fingerprint_follows_content_and_not_names(llama, tmp_path):
    first = load_model(llama).fingerprint
    assert load_model(shutil.copytree(llama, tmp_path / "copy")).fingerprint == first
    seen = [first]
    for arithmetic in ("native", "widened"):
        seen.append(load_model(llama, "cpu", "bfloat16", arithmetic=arithmetic).fingerprint)
    edit_weights(llama, lambda weights: weights["model.norm.weight"][3].add_(1e-3))
    seen.append(load_model(llama).fingerprint)
    edit_config(llama, rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    seen.append(load_model(llama).fingerprint)
    assert len(set(seen)) == len(seen)


def test_digests_are_remembered_until_the_file_changes(llama, tmp_path, monkeypatch):
    digests, weights = tmp_path / "cache" / "digests", llama / "model.safetensors"
    monkeypatch.setattr("warmturn.store.digests._SETTLED_NS", 0)
    monkeypatch.setattr("warmturn.store.digests._MEMORY_FILE_SYSTEMS", ())
    first = load_model(llama, digests=digests).fingerprint
    (memo,) = digests.iterdir()
    assert not any(path.stat().st_mode & 0o077 for path in (memo, digests, digests.parent))
    with monkeypatch.context() as patch:
        patch.delattr("hashlib.file_digest")
        assert load_model(llama, digests=digests).fingerprint == first
    memo.write_text("cut short")
    assert load_model(llama, digests=digests).fingerprint == first
    assert load_model(llama, digests=memo / "not a folder").fingerprint == first

    before = weights.stat()
    with weights.open("r+b") as stream:
        stream.seek(-4, os.SEEK_END)
        stream.write(bytes(4))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load_model(llama, digests=digests).fingerprint != first


def test_a_loaded_model_is_independent_of_its_files(llama, drive, tokens):
    model, weights = load_model(llama), llama / "model.safetensors"
    before = drive(model).logits(tokens)
    with weights.open("r+b") as stream:
        stream.write(bytes(weights.stat().st_size))
    torch.testing.assert_close(drive(model).logits(tokens), before)


def test_spec_and_cost_need_only_the_config(tmp_path):
    tiny.config("lara_mini").save_pretrained(tmp_path)
    spec = read_spec(str(tmp_path), "bfloat16")
    assert spec.window == tiny.WINDOW
    assert spec.nbytes(StateClass.FULL) == 2 * 2 * 16 * 2
    assert spec.nbytes(StateClass.WINDOW) == 2 * spec.nbytes(StateClass.FULL)
    assert spec.nbytes(StateClass.RECURRENT) == 2 * (4 * 16 * 8 + 3 * 96) * 4
    total = tiny.build("lara_mini", tie_word_embeddings=True).num_parameters()
    idle_experts = 5 * 2 * 3 * 64 * 32
    assert read_cost(str(tmp_path)) == (total - 128 * 64 - idle_experts, 4 * 4 * 16)


def test_a_latent_is_kept_in_place_of_keys_and_values(tmp_path):
    tiny.config("kimi_linear").save_pretrained(tmp_path)
    assert read_spec(str(tmp_path)).nbytes(StateClass.FULL) == 2 * (24 + 8) * 4
    assert read_cost(str(tmp_path)).attention_flops == 2 * 4 * 4 * (24 + 8)


def test_borrowed_kv_costs_arithmetic_but_no_memory_and_narrow_kv_no_padding(tmp_path):
    tiny.config("gemma4").save_pretrained(tmp_path)
    layout = Layout(read_spec(str(tmp_path)))
    assert layout.token_bytes == {StateClass.FULL: 4 * 32 * 4, StateClass.WINDOW: 4 * 64 * 4}
    total, embeddings = tiny.build("gemma4").num_parameters(), 128 * (64 + 7 * 8)
    assert read_cost(str(tmp_path)) == (total - embeddings, 3 * 4 * 4 * 32)


def test_only_gemma4s_chosen_experts_count(tmp_path):
    tiny.config("gemma4", **_GEMMA4_EXPERTS).save_pretrained(tmp_path)
    total, idle = tiny.build("gemma4", **_GEMMA4_EXPERTS).num_parameters(), 7 * 2 * 3 * 64 * 32
    assert read_cost(str(tmp_path)).parameters == total - 128 * 64 - idle


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_has_a_cost(tmp_path, family):
    tiny.config(family).save_pretrained(tmp_path)
    cost = read_cost(str(tmp_path))
    assert cost.parameters > 0
    assert (cost.attention_flops > 0) == bool(read_spec(str(tmp_path)).of(StateClass.FULL))
