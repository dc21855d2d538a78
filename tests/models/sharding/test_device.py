"""A sharded model as a GPU runs it: with fused layers, and without waiting for the host."""

import other_device
import pytest
import tiny
import torch
from sharded import Sharded, gap

from warmturn.models import loading
from warmturn.models.loading import UnreadModel
from warmturn.models.sharding import modules
from warmturn.ops.backend import Backend
from warmturn.ops.ranks import Group, Ranks

slow = pytest.mark.slow


class Fusing(Backend):
    fuses_elementwise = True


@slow
@pytest.mark.parametrize("family", ["qwen3_next", "minimax_m2", "granitemoehybrid"])
def test_fused_layers_give_the_logits_of_transformers(tmp_path, drive, tokens, monkeypatch, family):
    monkeypatch.setattr(loading, "choose_backend", lambda *_: Fusing())
    hf_model = tiny.save(family, tmp_path)
    assert gap(Sharded(tmp_path, 2).logits(drive, tokens), tiny.oracle(hf_model, tokens)) < 1e-4


class Twins(Group):
    """Stands for ranks that all compute the same as this one."""

    def all_reduce(self, x):
        return x * self.size

    def all_gather(self, x):
        return torch.stack([x] * self.size)


@slow
def test_a_share_is_all_on_its_device(tmp_path, drive, tokens, monkeypatch):
    # Each rank's heads end inside a quantised block.
    tiny.save("minimax_m2", tmp_path, num_hidden_layers=1, head_dim=24)
    ranks = Ranks(tensor=Twins(rank=1, size=2))

    def logits():
        model = UnreadModel(tmp_path, "cpu", kernels="torch", quantization="int8", ranks=ranks)
        return drive(model.read()).logits(tokens)

    expected = logits()
    with other_device.in_use(monkeypatch):
        assert gap(logits(), expected) < 1e-4


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("family", ["qwen3_5_moe", "minimax_m2", "granitemoehybrid"])
def test_one_gpu_computes_a_share_as_the_cpu_does(tmp_path, drive, tokens, family, quantization):
    tiny.save(family, tmp_path)
    options = {"quantization": quantization, "ranks": Ranks(tensor=Twins(rank=1, size=2))}
    on_gpu = UnreadModel(tmp_path, "cuda", **options).read()
    on_cpu = UnreadModel(tmp_path, "cpu", kernels="torch", **options).read()
    assert gap(drive(on_gpu).logits(tokens), drive(on_cpu).logits(tokens)) < 1e-3


def test_the_modules_between_ranks_never_wait_for_the_host():
    """Nothing can be read from a tensor on the meta device."""
    group = Twins(rank=1, size=4)
    with torch.device("meta"):
        x = torch.empty(1, 5, 8)
        tokens = torch.empty(1, 5, dtype=torch.int64)
        embedding = modules.ShardedEmbedding(torch.nn.Embedding(16, 8), 16, group)
        head = modules.ShardedHead(torch.nn.Linear(8, 16), 61, group)
        norm = modules.NormAcrossRanks(torch.empty(8), 1e-6, group, sections=2)
        widened = modules.Widened(torch.nn.Linear(32, 8), torch.empty(32, dtype=torch.int64))
    assert head(modules.add_up(group, widened(norm(x + embedding(tokens))))).shape == (1, 5, 61)
