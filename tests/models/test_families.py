"""The variants that published configs use. Each matches transformers, and changes the logits."""

import json
import shutil

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

from warmturn.core.spec import StateClass
from warmturn.errors import ModelError
from warmturn.models import load_model, read_spec

_PIXTRAL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}


def edit_config(folder, drop=(), **fields):
    path = folder / "config.json"
    kept = {name: value for name, value in json.loads(path.read_text()).items() if name not in drop}
    path.write_text(json.dumps(kept | fields))


@pytest.fixture
def check(drive, tokens):
    def check(folder, hf_model):
        expected = tiny.oracle(hf_model, tokens)
        for kernels in ("auto", "torch"):
            model = load_model(folder, kernels=kernels)
            torch.testing.assert_close(drive(model).logits(tokens), expected, atol=1e-4, rtol=0)
        return model

    return check


@pytest.mark.parametrize(
    ("family", "overrides", "window"),
    [
        ("mistral", {"sliding_window": None}, 0),
        ("mixtral", {"sliding_window": 8}, 8),
        ("ministral3", {"sliding_window": 8}, 8),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, 8),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 8}, 8),
        ("qwen3_moe", {"norm_topk_prob": False}, 0),
        ("glm4_moe", {"n_group": 1, "topk_group": 1}, 0),
        ("glm4_moe", {"partial_rotary_factor": 1.0}, 0),
        ("glm4_moe", {"norm_topk_prob": False}, 0),
        ("minimax_m2", {"rotary_dim": 16}, 0),
        ("lfm2_moe", {"norm_topk_prob": False}, 0),
    ],
)
@pytest.mark.slow
def test_a_field_that_changes_the_logits_is_followed(
    tmp_path, check, tokens, family, overrides, window
):
    hf_model = tiny.save(family, tmp_path, **overrides)
    assert check(tmp_path, hf_model).spec.window == window
    change = tiny.oracle(hf_model, tokens) - tiny.oracle(tiny.build(family), tokens)
    assert change.abs().max() > 0.05


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("mistral", {"head_dim": 32}),
        ("mixtral", {"output_router_logits": True, "router_jitter_noise": 0.1}),
        ("qwen2", {"sliding_window": 8, "max_window_layers": 0, "tie_word_embeddings": True}),
        ("qwen3_moe", {"mlp_only_layers": [0], "intermediate_size": 96, "attention_bias": True}),
        ("glm4_moe", {"use_qk_norm": False, "first_k_dense_replace": 2, "n_shared_experts": 2}),
        ("lfm2_moe", {"use_expert_bias": False, "conv_bias": True}),
    ],
)
@pytest.mark.slow
def test_other_shapes_of_a_family(tmp_path, check, family, overrides):
    check(tmp_path, tiny.save(family, tmp_path, **overrides))


@pytest.mark.parametrize(
    ("family", "field"),
    [("glm4_moe", "n_shared_experts"), ("granitemoehybrid", "shared_intermediate_size")],
)
@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
@pytest.mark.slow
def test_a_shared_expert_may_have_no_width(tmp_path, check, family, field):
    check(tmp_path, tiny.save(family, tmp_path, **{field: 0}))


@pytest.mark.parametrize("family", ["glm4_moe", "minimax_m2", "lfm2_moe"])
@pytest.mark.slow
def test_a_routers_bias_matters_and_is_never_rounded(tmp_path, tokens, family):
    hf_model = tiny.save(family, tmp_path)
    before = tiny.oracle(hf_model, tokens)
    network = load_model(tmp_path, dtype="bfloat16", kernels="torch").network
    for name, bias in hf_model.named_buffers():
        if name.endswith("_bias"):
            assert torch.equal(network.get_buffer(name), bias)
            bias.zero_()
    assert (tiny.oracle(hf_model, tokens) - before).abs().max() > 0.05


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"num_experts_per_tok": 0}, "from 1 to 4"),
        ({"num_experts_per_tok": 5}, "from 1 to 4"),
        ({"n_group": 3}, "do not fit its 8 experts"),
        ({"topk_group": 0}, "do not fit its 8 experts"),
    ],
)
def test_fused_blocks_refuse_routing_that_cannot_be_done(tmp_path, fields, cause):
    tiny.save("glm4_moe", tmp_path, num_hidden_layers=2)
    edit_config(tmp_path, **fields)
    with pytest.raises(ModelError, match=cause):
        load_model(tmp_path, "cpu", kernels="native")


def test_a_window_that_only_the_config_has_is_window_kv(tmp_path):
    tiny.config("mixtral", sliding_window=8).save_pretrained(tmp_path)
    spec = read_spec(str(tmp_path))
    assert spec.window == 8
    assert {part.kind for part in spec.parts} == {StateClass.WINDOW}


def test_a_mistral_config_with_layer_types_is_ministral(tmp_path, check):
    hf_model = tiny.save("ministral", tmp_path)
    edit_config(tmp_path, model_type="mistral", architectures=["MistralForCausalLM"])
    assert check(tmp_path, hf_model).spec.of(StateClass.FULL)


@pytest.mark.parametrize(
    ("family", "tied", "original"),
    [("mistral", False, True), ("mistral", False, False), ("ministral3", True, True)],
)
@pytest.mark.slow
def test_mistrals_multimodal_wrapper_is_served_as_text(tmp_path, check, family, tied, original):
    config = transformers.Mistral3Config(
        text_config=tiny.config(family).to_dict(),
        vision_config=_PIXTRAL | {"model_type": "pixtral", "num_attention_heads": 2},
        image_token_index=1,
        tie_word_embeddings=tied,
    )
    hf_model = tiny.sensitise(transformers.AutoModelForImageTextToText.from_config(config).eval())
    hf_model.save_pretrained(tmp_path, save_original_format=original)
    check(tmp_path, hf_model)
    # Mistral Small leaves this field out. It then defaults to true, though the head is its own.
    edit_config(tmp_path, drop=["tie_word_embeddings"])
    check(tmp_path, hf_model)


def test_glms_prediction_layer_is_left_out(tmp_path, check):
    hf_model = tiny.save("glm4_moe", tmp_path)
    path = tmp_path / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    for name in ("eh_proj", "mlp.experts.0.up_proj", "shared_head.head"):
        weights[f"model.layers.3.{name}.weight"] = torch.ones(32, 64)
    save_file(weights, path)
    edit_config(tmp_path, drop=["num_mtp_layers"], num_nextn_predict_layers=1)
    check(tmp_path, hf_model)
    edit_config(tmp_path, num_nextn_predict_layers=0)
    with pytest.raises(ModelError, match=r"not used.*layers\.3"):
        load_model(tmp_path)


def test_minimaxs_own_field_names_are_followed_or_refused(tmp_path, check):
    hf_model = tiny.save("minimax_m2", tmp_path, rope_theta=100.0)
    own = {"rope_theta": 100, "rotary_dim": 8, "use_qk_norm": True, "qk_norm_type": "per_layer"}
    edit_config(tmp_path, drop=["rope_parameters", "partial_rotary_factor"], **own)
    check(tmp_path, hf_model)
    edit_config(tmp_path, scoring_func="softmax")
    with pytest.raises(ModelError, match="scoring_func: 'softmax'"):
        load_model(tmp_path)
