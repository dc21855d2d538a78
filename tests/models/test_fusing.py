"""The GPU's fused layers against transformers. torch stands in for their kernels."""

import numpy as np
import pytest
import tiny
import torch

from warmturn.core.layout import Layout
from warmturn.models import load_model, loading
from warmturn.ops.backend import Backend
from warmturn.ops.cuda.capture import HostSyncDetector
from warmturn.ops.memory import Memory
from warmturn.runner.made_up_steps import MadeUpSteps
from warmturn.scheduler.budget import Capacity
from warmturn.store.device_pool import DevicePool


class Fusing(Backend):
    fuses_elementwise = True


def load(folder, monkeypatch, backend, **options):
    monkeypatch.setattr(loading, "choose_backend", lambda *_: backend)
    return load_model(folder, "cpu", "float32", **options)


def prefill(model):
    """Return 21 tokens and their logits."""
    layout = Layout(model.spec)
    pool = DevicePool(layout, 64, 1, model.device)
    pool.restore_state(0, None)
    span = MadeUpSteps(layout, Capacity(64, 1, 0, 32), 32, model.vocab_size).span(0, 0, 21, 21)
    return span.tokens, model.forward([span], Memory(32, pool.tensors, pool.columns))


@pytest.mark.parametrize("family", tiny.families(quick=("qwen3_next",)))
def test_a_fused_model_matches_the_oracle(family, tmp_path, monkeypatch):
    oracle = tiny.save(family, tmp_path)
    model = load(tmp_path, monkeypatch, Fusing())
    tokens, logits = prefill(model)
    torch.testing.assert_close(logits, tiny.oracle(oracle, tokens), atol=1e-4, rtol=0)
    for name, module in model.network.named_modules():
        kind = type(module).__name__
        is_fused_router = kind.endswith("Router") and family not in ("deepseek_v4", "gemma4")
        if kind.endswith("RMSNorm") or is_fused_router:
            assert "ops" in module.forward.func.__annotations__, f"{name} is not fused"


def test_quantised_layers_are_not_joined_with_gates_that_stay_exact(tmp_path, monkeypatch):
    config = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
    tiny.save("qwen3_5", tmp_path, linear_num_value_heads=16, **config)
    plain, fused = (
        load(tmp_path, monkeypatch, kind(), quantization="int4") for kind in (Backend, Fusing)
    )
    torch.testing.assert_close(prefill(fused)[1], prefill(plain)[1], atol=1e-4, rtol=0)
    assert fused.weight_bytes == plain.weight_bytes
    delta_net = fused.network.model.layers[0].linear_attn.hf_layer
    products = [name for name, _ in delta_net.named_children() if name.startswith("in_proj")]
    assert products == ["in_proj_qkv", "in_proj_b"]


def test_a_dynamic_rotation_reads_no_position_on_the_host(tmp_path, monkeypatch):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    oracle = tiny.save("llama", tmp_path, num_hidden_layers=1, rope_parameters=rope)
    model = load(tmp_path, monkeypatch, Fusing())
    arguments = torch.zeros(1), torch.from_numpy(np.array([[0, 4095]]))
    with HostSyncDetector(model.device):
        angles = model.network.model.rotary_emb(*arguments)
    torch.testing.assert_close(angles, oracle.model.rotary_emb(*arguments))
