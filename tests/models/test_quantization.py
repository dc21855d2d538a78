import re

import pytest
import tiny
import torch
from gguf import GGMLQuantizationType as Type
from gguf_files import small_llama
from parameters import slow

from warmturn.errors import ConfigError
from warmturn.models import layers, load_model
from warmturn.ops.reference import quantized
from warmturn.ops.reference.quantized import QuantizedMatrix
from warmturn.ops.rounding import GROUP, quantize
from warmturn.runner.loading import load
from warmturn.settings import Settings


def test_eight_bits_round_to_the_nearest_step(monkeypatch):
    monkeypatch.setattr(quantized, "_CPU_TILE_ELEMENTS", 700)
    torch.manual_seed(0)
    weight = torch.randn(50, 3 * GROUP + 5) * torch.logspace(-6, 3, 50)[:, None]
    weight[7], weight[9, :GROUP] = 0, 0
    rounded_groups = quantize(weight, 8).floats().split(GROUP, 1)
    for exact, rounded in zip(weight.split(GROUP, 1), rounded_groups, strict=True):
        assert ((rounded - exact).abs() <= exact.abs().amax(1, keepdim=True) / 252).all()


def test_four_bits_beat_scaling_by_the_largest_weight():
    torch.manual_seed(0)
    weight = torch.distributions.StudentT(5).sample((500, GROUP))
    step = weight.gather(1, weight.abs().argmax(1, keepdim=True)) / -8
    plain = (weight / step).round().clamp(-8, 7) * step
    assert (quantize(weight, 4).floats() - weight).norm() < 0.98 * (plain - weight).norm()
    assert not quantize(torch.zeros(3, 40), 4).floats().any()


@pytest.mark.parametrize("family", ["qwen3_5_moe", *slow("gemma3", "gpt_oss")])
@pytest.mark.parametrize("bits", [8, 4])
def test_a_model_is_transformers_on_the_rounded_weights(tmp_path, drive, tokens, family, bits):
    hf_model = tiny.save(family, tmp_path)
    options = {"quantization": f"int{bits}"}
    model = load_model(tmp_path, kernels="torch", **options)
    unquantised = ("gate", "router", "shared_expert_gate", "in_proj_a", "in_proj_b")
    for name, module in hf_model.requires_grad_(False).named_modules():
        matrices = []
        if layers.is_experts(module):
            for stack in (module.gate_up_proj, module.down_proj):
                matrices.extend(stack.mT if module.is_transposed else stack)
        elif isinstance(module, torch.nn.Linear) and name.split(".")[-1] not in unquantised:
            matrices = [module.weight]
        for matrix in matrices:
            matrix.copy_(quantize(matrix, 8 if name == "lm_head" else bits).floats())
    expected = hf_model(torch.from_numpy(tokens)[None]).logits[0]
    torch.testing.assert_close(drive(model).logits(tokens), expected, atol=2e-4, rtol=0)
    # The native kernels round the activations too, which can send a token to another expert.
    errors = (drive(load_model(tmp_path, **options)).logits(tokens) - expected).norm(dim=1)
    assert (errors / expected.norm(dim=1)).median() < 0.1


def test_quantisation_changes_the_fingerprint_and_the_size(tmp_path):
    tiny.save("llama", tmp_path)
    models = [
        load(tmp_path, Settings(quantization=quantization, kernels="torch", disk_cache=0))
        for quantization in (None, "int8", "int4")
    ]
    assert len({model.fingerprint for model in models}) == 3
    assert models[0].weight_bytes / 2 > models[1].weight_bytes > models[2].weight_bytes
    assert isinstance(models[1].network.lm_head.project, QuantizedMatrix)


def test_a_warning_says_that_a_quantised_file_gets_no_smaller(tmp_path, caplog):
    floats = small_llama().write(tmp_path / "floats.gguf")
    narrow = small_llama().quantise([Type.Q8_0]).write(tmp_path / "narrow.gguf")
    load_model(floats, kernels="torch", quantization="int4")
    plain = load_model(narrow, kernels="torch")
    assert not caplog.text
    rounded = load_model(narrow, kernels="torch", quantization="int4")
    assert rounded.weight_bytes == plain.weight_bytes
    assert re.search(r"narrow.gguf is already .* take (.+) with int4, and \1 ", caplog.text)


def test_a_tied_embedding_is_held_once(tmp_path):
    hf_model = tiny.save("gemma3", tmp_path)
    assert hf_model.lm_head.weight is hf_model.get_input_embeddings().weight
    network = load_model(tmp_path, quantization="int8").network
    assert network.get_input_embeddings().table is network.lm_head.project
    assert all(weight.dim() == 1 for weight in network.parameters())


@pytest.mark.parametrize("option", [{"quantization": "fp8"}, {"kernels": "fast"}])
def test_unknown_choices_are_refused(option):
    with pytest.raises(ConfigError, match=f"{next(iter(option))} must be"):
        Settings(**option)
