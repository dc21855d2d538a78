"""Quantised weights are cut between their blocks, and keep their values."""

import pytest
import tiny
import torch
from formats import FORMATS, random_weight
from gguf import GGMLQuantizationType as Type
from gguf_files import small_llama
from prequantized import from_fixture
from sharded import Sharded, gap, load_alone
from torch import nn

from warmturn.models.layers import Experts, Linear
from warmturn.models.sharding.matrices import keep_inputs
from warmturn.models.sharding.mlps import cut_experts
from warmturn.models.sharding.modules import Absent
from warmturn.models.sharding.share import Share
from warmturn.ops.backend import Backend
from warmturn.ops.ranks import Group
from warmturn.ops.weights import Weight

slow = pytest.mark.slow


def shares(size):
    return [Share(Group(rank, size), Backend()) for rank in range(size)]


@pytest.mark.parametrize("name", FORMATS)
def test_heads_may_end_inside_a_block(name):
    torch.manual_seed(0)
    weight = random_weight(FORMATS[name], 8, 768).to(torch.float32)
    x = torch.randn(3, 768)
    total = 0
    for share in shares(4):
        owner = nn.Module()
        owner.out = nn.Module()
        owner.out.weight = weight
        linear = owner.out
        inputs = share.channels(4, 192)
        keep_inputs(owner, "out", inputs, share)
        linear.forward = Linear(share.backend.projection(linear.weight, None)).forward
        total += owner.out(x[:, inputs])
        # Only with columns in a random order must a rank hold nearly all of them.
        assert share.backend.weight_bytes < 0.7 * weight.nbytes or name == "GPTQ"
    assert gap(total, x @ weight.floats().T) < 1e-5


class StoredExperts(nn.Module):
    """Experts as transformers describes them, whose gates have another format than the rest."""

    has_gate = has_bias = is_concatenated = True

    def __init__(self, form):
        super().__init__()
        torch.manual_seed(0)
        gate = random_weight(FORMATS["int8"], 2, 768, 32)
        self.gate_up_proj = Weight.concatenate([gate, random_weight(FORMATS["int4"], 2, 768, 32)])
        self.down_proj = random_weight(form, 2, 32, 768)
        self.gate_up_proj_bias = torch.randn(2, 2 * 768)
        self.down_proj_bias = torch.randn(2, 32)
        self.act_fn = nn.SiLU()

    def _apply_gate(self, x):
        gate, up = x.chunk(2, -1)
        return self.act_fn(gate) * up


@pytest.mark.parametrize("name", ["Q4_K", "GPTQ", "NVFP4", "FP8 channels", "6 bits in odd groups"])
def test_the_parts_of_experts_add_up_and_even_out_over_the_layers(name):
    whole = Backend()
    inputs = torch.randn(3, 32), torch.tensor([[0, 1], [1, 0], [1, 0]]), torch.rand(3, 2)
    expected = Experts(StoredExperts(FORMATS[name]), whole)(*inputs)
    ranks = shares(4)
    for layer in range(4):
        total = 0
        for share in ranks:
            part = cut_experts(StoredExperts(FORMATS[name]), share, layer)
            total += (part if isinstance(part, Absent) else Experts(part, share.backend))(*inputs)
        assert gap(total, expected) < 1e-5
    for share in ranks:
        assert share.backend.weight_bytes == pytest.approx(whole.weight_bytes, rel=0.01)


def assert_as_alone(path, size, drive, tokens, **settings):
    sharded = Sharded(path, size, dtype="float32", **settings)
    alone = load_alone(path, dtype="float32", **settings)
    assert gap(sharded.logits(drive, tokens), drive(alone).logits(tokens)) < 1e-4
    return sharded, alone


def test_a_gguf_file(tmp_path, drive, tokens):
    kinds = [Type.Q4_K, Type.Q6_K, Type.Q8_0]
    path = small_llama(512).quantise(kinds).write(tmp_path / "model.gguf")
    sharded, alone = assert_as_alone(path, 2, drive, tokens)
    assert all(model.weight_bytes < 0.6 * alone.weight_bytes for model in sharded.models)


@slow
@pytest.mark.parametrize("name", ["auto-gptq-4-desc-act", "autoawq", "modelopt-nvfp4-experts"])
def test_a_quantised_checkpoint(tmp_path, drive, tokens, name):
    assert_as_alone(from_fixture(name, tmp_path).folder, 2, drive, tokens)


def test_quantising_at_load_gives_the_weights_of_one_rank(tmp_path, drive, tokens):
    """Neither a rank's heads nor half of the MLP are a whole number of blocks."""
    tiny.save("qwen3", tmp_path, num_hidden_layers=1, head_dim=24)
    assert_as_alone(tmp_path, 2, drive, tokens, quantization="int4", kernels="torch")


@slow
def test_the_packed_cache_keeps_ranks_and_sizes_apart(tmp_path, drive, tokens, monkeypatch):
    monkeypatch.setattr("warmturn.runner.fit._LEAST_PACKED_BYTES", 0)
    monkeypatch.setattr("warmturn.models.checkpoint.packed._LEAST_BYTES", 0)
    folder = tmp_path / "model"
    tiny.save("mixtral", folder, num_hidden_layers=1, intermediate_size=128)
    packed = {"quantization": "int8", "cache_dir": tmp_path / "cache", "packed_cache": 1 << 30}
    if load_alone(folder, **packed).packed_cache is None:
        pytest.skip("needs the native kernels")
    expected = Sharded(folder, 2, quantization="int8").logits(drive, tokens)
    assert Sharded(folder, 2, **packed).logits(drive, tokens).equal(expected)
    again = Sharded(folder, 2, **packed)
    assert again.logits(drive, tokens).equal(expected)
    for model in again.models:
        assert model.packed_cache.reused_bytes == model.mapped_bytes > 0
