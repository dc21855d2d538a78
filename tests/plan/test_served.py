"""A model that warmturn serves is simulated with the server's state, wherever it is found."""

from pathlib import Path

import pytest
from hub import FakeHub

from warmturn.models import read_spec
from warmturn.plan.planner import plan_model

FP8_KV = {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}


@pytest.mark.parametrize(
    "changes",
    [
        {"quantization_config": FP8_KV},
        {"model_type": "mistral", "sliding_window": 4096},
        {"kv_cache_bits": 16},
    ],
    ids=["declared fp8 KV", "a window as long as the context", "a field that nothing reads"],
)
@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_the_state_is_the_servers(save, changes, dtype):
    path = save("dense", **changes)
    assert plan_model(path, dtype=dtype).shape.spec == read_spec(path, dtype)


@pytest.mark.parametrize("ranks", [1, 2])
def test_only_the_engines_take_the_type_of_kv_from_the_checkpoint(save, ranks):
    path = save("dense", quantization_config=FP8_KV)
    described = plan_model(path, tensor_parallel_size=ranks).to_json()
    assert described["bytes_per_token"] == 4 * 2 * 2 * 32
    assert described["in_warmturn"]["bytes_per_token"] == 4 * 2 * 2 * 32 * 2


@pytest.mark.parametrize(("activation", "is_served"), [("silu", True), ("gelu", False)])
def test_a_model_that_only_a_layer_refuses_is_still_planned(save, activation, is_served):
    path = save("pooled_index", hidden_act=activation)
    assert plan_model(path).to_json()["served"] == is_served


def test_a_field_that_the_server_ignores_gets_a_note(save):
    assert "ignore 'kv_cache_bits'" in plan_model(save("dense", kv_cache_bits=16)).lines()[-1]


@pytest.mark.parametrize("name", ["dense", "latent"])
def test_a_hub_id_is_planned_without_its_weights(save, name, tmp_path, monkeypatch):
    (tmp_path / "repo").mkdir()
    path = save(name, "repo/config.json")
    (tmp_path / "repo/model.safetensors").write_bytes(b"weights")
    hub = FakeHub(monkeypatch, tmp_path / "hub", {"main": Path(path).parent})
    assert plan_model("owner/name").to_json() == plan_model(path).to_json()
    assert hub.fetched == ["config.json"]
