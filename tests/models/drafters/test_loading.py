"""Recognising a trained drafter, refusing a wrong one, and its part in the fingerprint."""

import json

import pytest
import tiny
import torch
from hub import FakeHub
from ranked import checkpoint
from rig import pair
from safetensors.torch import load_file, save_file
from trained import config_of, paired, save, usual, usual_folder, windows

from warmturn.api.preflight import check_model
from warmturn.core.layout import Layout
from warmturn.errors import ModelError
from warmturn.models import load_model
from warmturn.models.config import parse_config
from warmturn.models.drafters.loading import peek_drafter_config
from warmturn.settings import Settings

DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
PARTIAL = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}


@pytest.fixture
def no_reading(monkeypatch):
    monkeypatch.delattr("warmturn.models.loading.UnreadModel.read")


@pytest.mark.parametrize(
    ("kind", "options", "said"),
    [
        ("eagle3", {"layer": {"hidden_size": 32}}, "another model: its hidden size is 32"),
        ("dflash", {"layer": {"vocab_size": 130}}, "another model: it knows 130 tokens"),
        ("dspark", {"taps": (1, 3)}, r"another model: it reads the layers \[1, 3\]"),
        ("eagle3", {"taps": None}, r"another model: it reads the layers \[2, 1, -1\]"),
        ("eagle3", {"speculators_model_type": "peagle"}, "'peagle', which is not supported"),
        ("eagle3", {"quantization_config": {"bits": 4}}, "quantised weights"),
        ("eagle3", {"target_hidden_size": 96}, "target_hidden_size"),
        ("eagle3", {"layer": windows(1, 0)}, "both sliding and full"),
        ("eagle3", {"layer": {"model_type": "mistral"}}, "type 'mistral'"),
        ("eagle3", {"layer": {"hidden_act": "relu"}}, "activation 'relu'"),
        ("eagle3", {"layer": {"rope_parameters": DYNAMIC}}, "type 'dynamic'"),
        ("eagle3", {"layer": {"rope_parameters": PARTIAL}}, "partial_rotary_factor"),
        ("eagle3", {"layer": {"num_hidden_layers": 10**9}}, "num_hidden_layers of 1000000000"),
        ("eagle3", {"layer": {"head_dim": 10**12}}, "head_dim"),
        ("eagle3", {"layer": {"num_key_value_heads": 3}}, "do not fit together"),
        ("eagle3", {"layer": {"hidden_size": "wide"}}, "no valid transformer_layer_config"),
        ("eagle3", {"fc_norm": True, "norm_before_fc": True}, "both set"),
        ("eagle3", {"draft_vocab_size": 129}, "exceeds vocab_size"),
        ("dflash", {"mask_token_id": None}, "mask_token_id"),
        ("dflash", {"mask_token_id": 128}, "not in the vocabulary"),
        ("dflash", {"block_size": 1}, "no place for a draft"),
        ("dspark", {"markov_head_type": "deep"}, "markov_head_type"),
        ("dspark", {"markov_rank": 0}, "needs a markov_rank"),
    ],
)
def test_a_config_is_refused_before_any_weights_are_needed(kind, options, said, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config_of(kind, **options)))
    with pytest.raises(ModelError, match=said):
        check_model(str(checkpoint("llama")), Settings(draft_model=tmp_path))
    with pytest.raises(ModelError, match=said):
        paired(tmp_path, "llama")


def test_a_target_with_several_residual_streams_is_refused(tmp_path):
    target = parse_config(tiny.config("llama").to_dict() | {"hc_count": 4}, tmp_path)
    with pytest.raises(ModelError, match="several hidden states"):
        peek_drafter_config(str(usual_folder("eagle3"))).taps(target)


@pytest.mark.parametrize(
    "fields", [{"draft_vocab_size": 40}, {"dflash_config": {"target_layer_ids": [0, 1]}}]
)
def test_a_drafter_in_its_authors_own_format_is_not_taken_for_a_model(fields, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny.config("llama").to_dict() | fields))
    with pytest.raises(ModelError, match="not in the format of the speculators package"):
        check_model(str(checkpoint("llama")), Settings(draft_model=tmp_path))


@pytest.mark.parametrize(
    ("proposed", "given", "expected"),
    [(4, {}, False), (5, {}, True), (4, {"sample_from_anchor": True}, True)],
)
def test_an_early_dspark_drafts_after_its_anchor(proposed, given, expected, tmp_path):
    about = {"proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": proposed}]}
    config = config_of("dspark", block_size=5, speculators_config=about, **given)
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert peek_drafter_config(str(tmp_path)).options.sample_from_anchor is expected


def with_tensor(name, value):
    """A drafter in which one tensor is replaced, added, or with None removed."""
    folder = save("eagle3")
    weights = load_file(folder / "model.safetensors") | {name: value}
    kept = {name: weight for name, weight in weights.items() if weight is not None}
    save_file(kept, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("d2t", None, "missing: d2t"),
        ("lm_head.weight", torch.full((40, 64), torch.nan), "missing: lm_head.weight"),
        ("input_norm.weight", torch.ones(192), "not a part of the drafter.*input_norm"),
        ("fc.weight", torch.ones(64, 128), "not of the shape.*fc.weight"),
        ("fc.weight", torch.ones(64, 192, dtype=torch.int8), "quantised"),
        ("d2t", torch.full((40,), 100), "d2t names a token"),
    ],
)
def test_tensors_that_do_not_suit_the_config_are_refused(name, value, said, no_reading):
    with pytest.raises(ModelError, match=said):
        paired(with_tensor(name, value), "llama")


def test_without_an_embedding_it_shares_the_targets():
    shared = paired(with_tensor("embed_tokens.weight", None), "llama")
    assert shared.weight_bytes == usual("eagle3", "llama").weight_bytes - 128 * 64 * 4
    tokens = torch.tensor([3, 127])
    expected = pair("llama")[0].get_input_embeddings()(tokens)
    assert torch.equal(shared.drafter.vocabulary.embed(tokens.to(shared.device)).cpu(), expected)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU puts up with wider rows")
@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
def test_its_state_does_not_widen_the_rows_of_the_pool(kv_cache_dtype):
    folder = save("eagle3", layer=windows(1, 1) | {"num_key_value_heads": 8})
    model = paired(folder, "llama", kv_cache_dtype=kv_cache_dtype)
    assert Layout(model.spec).row_bytes == Layout(model.target.spec).row_bytes
    assert Layout(model.spec).replay_tokens == 3 * 5  # its two layers, and its hidden states


def test_the_fingerprint_has_its_weights_and_options_but_not_its_place():
    first = usual("eagle3", "llama").fingerprint
    assert paired(save("eagle3"), "llama").fingerprint == first
    others = [
        load_model(checkpoint("llama"), dtype="float32"),
        paired(save("eagle3", seed=1), "llama"),
        paired(save("eagle3", taps=(0, 1, 2)), "llama"),
        paired(save("eagle3", norm_before_residual=True), "llama"),
        paired(save("eagle3", layer={"rope_theta": 500.0}), "llama"),
    ]
    assert len({first, *(model.fingerprint for model in others)}) == 1 + len(others)


def test_a_drafter_on_the_hub_is_downloaded_only_if_it_suits(tmp_path, monkeypatch):
    hub = FakeHub(monkeypatch, tmp_path, {"main": save("dflash", taps=(1, 3))})
    with pytest.raises(ModelError, match="another model"):
        paired("owner/name", "llama")
    assert "model.safetensors" not in hub.fetched
    local = paired(hub.revisions["main"], "gemma3")
    assert paired("owner/name", "gemma3").fingerprint == local.fingerprint
    assert "model.safetensors" in hub.fetched
