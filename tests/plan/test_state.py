"""The state's sizes, worked out from the configs. test_vllm_specs.py has vLLM's word on them."""

import json

import pytest
import tiny
from planned_configs import CONFIGS

from warmturn.core.layout import Layout
from warmturn.core.spec import StateClass
from warmturn.errors import ConfigError, ModelError
from warmturn.models import read_cost, read_spec
from warmturn.plan.architecture import read_architecture
from warmturn.plan.mixer import Storage
from warmturn.plan.planner import plan_model

DELTA_NET = 3 * (3 * (2 * 4 * 32 + 8 * 16) + 8 * 32 * 16) * 2
KDA = 3 * (3 * 3 * 8 * 32 * 2 + 8 * 32 * 32 * 4)
MAMBA2 = 4 * (3 * (512 + 2 * 16) + 8 * 64 * 16) * 2
# The bytes of full KV and of window KV for a token, and those of the recurrent state.
SIZES = {
    "dense": (4 * 2 * 2 * 32 * 2, 0, 0),
    "alternating": (2 * 2 * 2 * 64 * 2, 2 * 2 * 2 * 64 * 2, 0),
    "shared_kv": (1 * 2 * 1 * 64 * 2, 2 * 2 * 2 * 32 * 2, 0),
    "chunked": (1 * 2 * 2 * 32 * 2, 3 * 2 * 2 * 32 * 2, 0),
    "window_heads": (2 * (96 + 64) * 2, 3 * 8 * (96 + 64) * 2, 0),
    "blocks": ((2 + 1) * 2 * 32 * 2, 0, 0),
    "latent": (4 * 576 * 2, 0, 0),
    "shared_index": (4 * 576 * 2 + 3 * 132, 0, 0),
    "pooled_index": (512 * 2 + 132 // 4, 0, KDA + 4 * 2 * 128 * 2),
    "block_index": (4 * 2 * 2 * 128 * 2 + 3 * 128 * 2, 0, 0),
    "compressed": ((584 + 132) // 4 + 10, 4 * 584, (8 * 4 * (512 + 128) + 2 * 128 * 2 * 512) * 4),
    "shared_compressed": ((584 + 132) // 2 + 584 + 132, 5 * 584, 8 * 2 * 512 * 4),
    "shared_latent": (2 * 576 * 2 + 3 * 132, 0, 0),
    "twice_latent": (2 * 2 * 576 * 2, 0, 0),
    "delta_net": (2 * 2 * 64 * 2, 0, DELTA_NET),
    "ngrams": (2 * 2 * 64 * 2 + 128 * 2 // 4, 0, DELTA_NET + 4 * 128 * 2 + 3 * 3 * 4 * 256 * 2),
    "kda": (576 * 2, 0, KDA),
    "lightning": (2 * 2 * 32 * 2, 0, 3 * 8 * 32 * 32 * 2),
    "mamba1": (2 * 2 * 32 * 2, 0, 3 * 512 * (3 + 16) * 2),
    "mamba2": (2 * 2 * 32 * 2, 0, 2 * (3 * (512 + 2 * 4 * 16) * 2 + 8 * 64 * 16 * 4)),
    "side_by_side": (4 * 2 * 2 * 32 * 2, 0, MAMBA2),
    "no_kv": (0, 0, MAMBA2),
    "short_conv": (2 * 2 * 32 * 2, 0, 3 * 2 * 256 * 2),
}


def sizes(config, ranks=1, kv_type="auto"):
    architecture = read_architecture(config)
    spec = architecture.state(Storage("bfloat16", architecture.kv_type(kv_type), ranks))
    return tuple(spec.nbytes(kind) for kind in StateClass)


@pytest.mark.parametrize("name", CONFIGS)
def test_each_kind_of_state_has_its_size_alone_or_nested(name):
    assert sizes(CONFIGS[name]) == SIZES[name]
    for nest in ("text_config", "llm_config"):
        assert sizes({"model_type": "some_wrapper", nest: CONFIGS[name]}) == SIZES[name]


@pytest.mark.parametrize("family", tiny.families())
def test_a_served_model_has_the_servers_own_state_and_cost(family, tmp_path):
    tiny.config(family).save_pretrained(tmp_path)
    model = str(tmp_path)
    shape = plan_model(model, kv_cache_dtype="fp8_e4m3", snapshot_dtype="int8").shape
    assert shape.spec == read_spec(model).narrowed("fp8", "int8")
    assert (shape.parameters, shape.attention_flops) == read_cost(model)
    assert shape.is_served


@pytest.mark.parametrize(
    ("name", "ranks", "factor"),
    [("dense", 2, 1), ("dense", 8, 4), ("latent", 8, 8), ("shared_index", 4, 4), ("kda", 2, 2)],
)
def test_replicated_heads_and_latents_count_on_every_rank(name, ranks, factor):
    full, _, recurrent = SIZES[name]
    assert sizes(CONFIGS[name], ranks) == (full * factor, 0, recurrent)


@pytest.mark.parametrize(("name", "is_shared"), [("latent", True), ("kda", False)])
def test_the_plan_says_where_an_engine_keeps_no_replicas(plan, name, is_shared):
    text = " ".join(plan(name, tensor_parallel_size=4).lines())
    assert "holds 4 copies" in text
    assert ("1/4 of the RAM" in text) == is_shared


def test_a_size_that_is_left_out_gets_a_note(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "olmo2", "hidden_size": 64}')
    assert "no num_hidden_layers or num_attention_heads" in plan_model(str(tmp_path)).lines()[-1]


def test_a_sole_mamba_group_is_replicated():
    assert sizes(CONFIGS["no_kv"], 4)[2] == MAMBA2 + 4 * 3 * 3 * 2 * 16 * 2


@pytest.mark.parametrize(
    ("name", "ranks", "message"),
    [
        ("dense", 3, "8 attention heads cannot be divided among 3 GPUs: .* can be 1, 2, 4, 8$"),
        ("delta_net", 8, "4 key heads.*warmturn serve replicates them"),
        ("mamba2", 8, "4 Mamba groups.*does run on 8"),
        ("compressed", 8, "4 groups of attention heads"),
    ],
)
def test_heads_that_do_not_divide_are_refused(plan, name, ranks, message):
    with pytest.raises(ConfigError, match=message):
        plan(name, tensor_parallel_size=ranks)


@pytest.mark.parametrize(
    ("name", "kv_type", "expected"),
    [
        ("dense", "bf16", 4 * 2 * 2 * 64),
        ("dense", "FP8_E5M2", 4 * 2 * 2 * 32),
        ("dense", "int8_per_token_head", 4 * 2 * 2 * (32 + 4)),
        ("dense", "nvfp4", 4 * 2 * 2 * (16 + 2)),
        ("shared_index", "fp8", 4 * 576 + 3 * 132),
        ("shared_index", "fp8_ds_mla", 4 * 656 + 3 * 132),
        ("shared_compressed", "nvfp4_ds_mla", (288 + 132) // 2 + 288 + 132),
        ("compressed", "bfloat16", (1024 + 132) // 4 + 2 * 1024 // 128),
    ],
)
def test_each_type_of_kv_has_its_real_bytes(name, kv_type, expected):
    assert sizes(CONFIGS[name], kv_type=kv_type)[0] == expected


def test_only_warmturns_own_fp8_has_scales(plan):
    described = plan("dense", kv_cache_dtype="fp8").to_json()
    assert described["bytes_per_token"] == 4 * 2 * 2 * 32
    assert described["in_warmturn"]["bytes_per_token"] == 4 * 2 * (2 * 32 + 8)


@pytest.mark.parametrize(("kv_type", "message"), [("fp8_ds_mla", "latent"), ("fp3", "one of")])
def test_a_type_of_kv_that_does_not_suit_is_refused(plan, kv_type, message):
    with pytest.raises(ConfigError, match=message):
        plan("dense", kv_cache_dtype=kv_type)


def test_a_window_as_long_as_the_context_is_full_kv():
    config = CONFIGS["dense"] | {"model_type": "phi3"}
    assert sizes(config | {"sliding_window": 4096}) == SIZES["dense"]
    assert sizes(config | {"sliding_window": 2047}) == (0, SIZES["dense"][0], 0)


@pytest.mark.parametrize("name", ["window_heads", "shared_index", "compressed", "no_kv"])
def test_parts_of_any_widths_take_exactly_their_size(plan, name):
    layout = Layout(plan(name).shape.engine_spec, is_tight=True)
    assert tuple(layout.token_bytes.values()) == SIZES[name][:2]
    assert layout.slot_bytes - layout.state_bytes < layout.page_bytes


UNKNOWN = {"model_type": "novel", "architectures": ["NovelForCausalLM"]}
OWN_CODE = {"auto_map": {"AutoModelForCausalLM": "custom.Model"}}
DECLARED = UNKNOWN | {"layer_types": ["full_attention"] * 4}


def test_an_unknown_type_is_planned_by_its_architecture_or_its_declared_layers(save):
    assert sizes(CONFIGS["compressed"] | {"model_type": "novel"}) == SIZES["compressed"]
    described = plan_model(save("dense", **DECLARED)).to_json()
    assert described["bytes_per_token"] == SIZES["dense"][0]
    assert "not known" in described["notes"][0]


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("dense", UNKNOWN, "family 'novel' is not known"),
        ("dense", UNKNOWN | {"layer_types": ["linear_attention"] * 4}, "a recurrent layer"),
        ("dense", DECLARED | {"local_head_dim": 8}, "local_head_dim"),
        ("dense", DECLARED | {"num_loops": 2}, "num_loops"),
        ("dense", {"layer_types": ["full_attention", "hyena"] * 2}, "unknown type 'hyena'"),
        ("dense", {"layer_types": ["full_attention"]}, "4 layers, and gives 1 a type"),
        ("dense", {"layer_types": ["sliding_attention"] * 4}, "no sliding_window"),
        ("dense", OWN_CODE | {"kv_compression_factor": 4}, "kv_compression_factor"),
        ("dense", OWN_CODE | {"mamba_d_state": 16}, "mamba_d_state"),
        ("dense", OWN_CODE | {"index_topk": 64}, "index_topk"),
        ("latent", OWN_CODE | {"kv_compression_factor": 4}, "kv_compression_factor"),
        ("dense", {"is_encoder_decoder": True}, "an encoder"),
        ("dense", {"model_type": None, "architectures": None}, "no model_type"),
        ("dense", {"num_key_value_heads": 3}, "multiple of the 3 KV heads"),
        ("dense", {"num_key_value_heads": 0}, "num_key_value_heads is 0"),
        ("dense", {"hidden_size": "wide"}, "hidden_size is 'wide'"),
        ("dense", {"num_hidden_layers": 10**9}, "at most 1024"),
        ("mamba2", {"hybrid_override_pattern": "M*MX"}, "unknown type 'X'"),
        ("compressed", {"compress_ratios": [0, 4, 16, 4]}, "unknown type 16"),
        ("shared_index", {"indexer_types": ["full", "half"] * 2}, "unknown type 'half'"),
        ("shared_compressed", {"compress_ratios": [0, 4, 4, 1, 1]}, "unknown type 4"),
        ("shared_compressed", {"kv_source_layer_ids": [3]}, "layer 1 no latents"),
        ("shared_latent", {"kv_source_layers": [1, 1, 2, 3]}, "entry 0 of kv_source_layers"),
        ("twice_latent", {"num_layers": 10**9}, "at most 512"),
        ("kda", {"dsa_config": {"index_topk": 64}}, "dsa_config"),
        ("lightning", {"attn_type_list": None, "num_hidden_layers": -1}, "num_hidden_layers"),
        ("blocks", {"block_configs": [{"mixer": "mamba"}] * 4}, "block_configs"),
    ],
)
def test_a_config_whose_state_is_unknown_is_refused_with_the_cause(save, name, changes, cause):
    with pytest.raises(ModelError, match=f"cannot plan .*config.json: .*{cause}"):
        plan_model(save(name, **changes))


def test_a_checkpoints_code_is_never_run(save, tmp_path):
    (tmp_path / "custom.py").write_text("raise SystemExit('it ran')")
    path = save("blocks", auto_map={"AutoConfig": "custom.Config"})
    assert plan_model(path).to_json()["bytes_per_token"] == SIZES["blocks"][0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_read(tmp_path, encoding):
    text = json.dumps(CONFIGS["latent"], indent=2).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert plan_model(str(tmp_path)).to_json()["bytes_per_token"] == SIZES["latent"][0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["compressed", "kda", "blocks", "block_index", "mamba1"])
def test_a_field_of_any_type_gives_a_plan_or_a_clear_error(name):
    for field in CONFIGS[name]:
        for value in (None, 0, -1, 1.5, True, "x", [[]], {"a": 1}):
            try:
                assert sum(sizes(CONFIGS[name] | {field: value})) > 0
            except (ModelError, ConfigError) as error:
                assert str(error).endswith(("file", "planning.md", "config.json", "GPUs"))
