"""Several ranks against transformers and against one rank, for every kind of layer."""

import pytest
import tiny
import torch
from sharded import Sharded, gap, load_alone

from warmturn.core.spec import StateClass
from warmturn.models.config import read_config
from warmturn.models.shape import spec_from
from warmturn.ops.ranks import Group

slow = pytest.mark.slow
TWO_LAYERS = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
NEMOTRON = {"layers_block_type": ["linear_attention", "moe"]}
GEMMA4_EXPERTS = {
    "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    "num_hidden_layers": 3,
    "num_kv_shared_layers": 1,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}


def check(folder, drive, tokens, family, size, overrides, **settings):
    hf_model = tiny.save(family, folder, **overrides)
    sharded = Sharded(folder, size, **settings)
    assert gap(sharded.logits(drive, tokens), tiny.oracle(hf_model, tokens)) < 1e-4
    assert sharded.spec == spec_from(read_config(folder / "config.json"), "auto", size)
    return sharded


@pytest.mark.parametrize("family", tiny.families(["lara_mini"]))
def test_two_ranks_give_the_logits_of_transformers(tmp_path, drive, tokens, family):
    check(tmp_path, drive, tokens, family, 2, {})


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        # Replicated KV heads, biases, and a tied vocabulary and a width that leave a remainder.
        (
            "llama",
            {
                "attention_bias": True,
                "mlp_bias": True,
                "tie_word_embeddings": True,
                "vocab_size": 131,
                "intermediate_size": 100,
            },
        ),
        # Norms over all the heads, some of which are replicated.
        ("minimax_m2", {"num_hidden_layers": 1}),
        # Two groups of heads, each of which is normalised across two ranks.
        ("nemotron_h", NEMOTRON | {"use_bias": True, "mlp_bias": True, "moe_latent_size": 32}),
        pytest.param("granitemoehybrid", TWO_LAYERS | {"mamba_proj_bias": True}, marks=slow),
        pytest.param(
            "falcon_h1", {"mamba_n_heads": 12, "mamba_norm_before_gate": True}, marks=slow
        ),
        pytest.param("gemma4", GEMMA4_EXPERTS, marks=slow),
        pytest.param("kimi_linear", TWO_LAYERS | {"q_lora_rank": 16}, marks=slow),
        # There is too little of each MLP to go round.
        pytest.param(
            "qwen3_moe", {"moe_intermediate_size": 16, "mlp_only_layers": [0]}, marks=slow
        ),
    ],
)
def test_four_ranks_give_the_logits_of_transformers(tmp_path, drive, tokens, family, overrides):
    check(tmp_path, drive, tokens, family, 4, overrides)


def delta_net(key_heads, key_dim, value_heads, value_dim):
    return TWO_LAYERS | {
        "linear_num_key_heads": key_heads,
        "linear_key_head_dim": key_dim,
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": value_dim,
    }


@pytest.mark.parametrize(
    ("family", "size", "overrides"),
    [
        ("qwen3_5", 2, delta_net(2, 8, 6, 24)),
        ("qwen3_next", 2, delta_net(4, 8, 12, 24)),
        ("falcon_h1", 2, {"mamba_d_state": 20, "mamba_n_groups": 1, "num_hidden_layers": 1}),
        pytest.param("qwen3_5", 4, delta_net(2, 24, 4, 4), marks=slow),
        pytest.param("qwen3_next", 4, delta_net(2, 24, 8, 4), marks=slow),
        pytest.param("kimi_linear", 2, TWO_LAYERS | {"v_head_dim": 40}, marks=slow),
    ],
)
def test_a_fused_projection_with_unequal_key_and_value_widths(
    tmp_path, drive, tokens, family, size, overrides
):
    sharded = check(tmp_path, drive, tokens, family, size, overrides, kernels="torch")
    alone = drive(load_alone(tmp_path)).logits(tokens)
    assert gap(sharded.logits(drive, tokens), alone) < 1e-4


def test_each_rank_holds_its_part_of_the_weights_and_state(tmp_path):
    size = 4
    heads = {"num_key_value_heads": 4, "linear_num_key_heads": 4}
    tiny.save("qwen3_5_moe", tmp_path, **TWO_LAYERS | heads)
    sharded = Sharded(tmp_path, size)
    alone = load_alone(tmp_path)
    for kind in (StateClass.FULL, StateClass.RECURRENT):
        assert sharded.spec.nbytes(kind) * size == alone.spec.nbytes(kind) > 0
    for model in sharded.models:
        assert 1 <= model.weight_bytes * size / alone.weight_bytes < 1.05
    assert sharded.fingerprint != alone.fingerprint


@slow
def test_uneven_parts_even_out_when_every_second_layer_has_experts(tmp_path):
    layers = NEMOTRON["layers_block_type"] * 2
    tiny.save("nemotron_h", tmp_path, layers_block_type=layers, moe_intermediate_size=24)
    first, second = Sharded(tmp_path, 2).models
    assert first.weight_bytes == second.weight_bytes


def test_a_layer_with_experts_takes_two_sums(tmp_path, drive, tokens, monkeypatch):
    tiny.save("qwen3_5_moe", tmp_path, **TWO_LAYERS)
    sharded = Sharded(tmp_path, 2)
    calls = []

    def counted(collective):
        def call(group, x):
            if group.rank == 0:
                calls.append(collective.__name__)
            return collective(group, x)

        return call

    monkeypatch.setattr(Group, "all_reduce", counted(Group.all_reduce))
    monkeypatch.setattr(Group, "all_gather", counted(Group.all_gather))

    def run(model):
        driver = drive(model)
        driver.run(driver.span(tokens, 0, 8, *driver.open(8)))

    sharded.on_all(run)
    assert calls == ["all_reduce"] * (1 + 2 * 2) + ["all_gather"]  # with the embedding and the head


@slow
@pytest.mark.parametrize(("family", "dtype"), [("minimax_m2", "float32"), ("qwen3", "bfloat16")])
def test_a_token_has_the_same_bits_in_any_chunk(tmp_path, drive, tokens, family, dtype):
    tiny.save(family, tmp_path)
    sharded = Sharded(tmp_path, 4, dtype=dtype)
    if not sharded.models[0].backend.fuses:
        pytest.skip("needs the native kernels")

    def in_one_pass(model):
        driver = drive(model)
        return driver.run(driver.span(tokens, 0, len(tokens), *driver.open(len(tokens))))

    assert torch.equal(sharded.on_all(in_one_pass)[0], sharded.logits(drive, tokens))
