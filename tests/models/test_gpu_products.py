"""Whole models on a GPU's products, against transformers. Without a GPU, in the interpreter."""

import pytest
import tiny
import torch
from gguf import GGMLQuantizationType
from gguf_files import small_llama
from links import EagerStream, LateLink
from mixtures import DEVICE, Products

from warmturn.models import layers, offload
from warmturn.models.loading import UnreadModel
from warmturn.ops import select
from warmturn.ops.cuda.products_experts import GpuMixture

pytest.importorskip("triton")
from warmturn.ops.cuda import products_triton

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.usefixtures("interpreter")]
ON_GPU = DEVICE.type == "cuda"
WITH_EXPERTS = [
    *("gemma4", "glm4_moe", "gpt_oss", "granitemoehybrid", "kimi_linear", "lara_mini", "lfm2_moe"),
    *("minimax_m2", "mixtral", "nemotron_h", "qwen3_5_moe", "qwen3_moe", "qwen3_next"),
]
# What gives a family's tiny model experts, if it has none.
SPARSE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
CHANGES = {"gemma4": SPARSE | {"moe_intermediate_size": 16}}


@pytest.fixture
def load(monkeypatch):
    def load(path, checks=ON_GPU, **options):
        with monkeypatch.context() as patch:
            patch.setattr(select, "_new_backend", lambda *_: Products(checks))
            return UnreadModel(path, DEVICE.type, "float32", **options).read()

    return load


@pytest.fixture
def logits(drive, tokens):
    """Return the logits of a short prefill and of one step of decode."""

    def logits(model):
        driver = drive(model, pages=8)
        where = driver.open(4)
        return torch.cat(
            [driver.run(driver.span(tokens, *cut, *where)) for cut in [(0, 3), (3, 4)]]
        )

    return logits


def kernels_of(model):
    return set().union(*model.backend.chooser.chosen.values())


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_each_family_s_activation_has_a_kernel(family):
    hf_model = tiny.build(family, **CHANGES.get(family, {}))
    experts = next(filter(layers.is_experts, hf_model.modules()))
    mixture = layers.Experts(experts, Products()).mix
    assert isinstance(mixture, GpuMixture) and mixture.activation.formula
    x = torch.randn(2, 40, device=DEVICE) * 8  # past gpt-oss's limit
    found = products_triton.activate(x, mixture.activation)
    torch.testing.assert_close(found, mixture.activation.function(x), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("family", WITH_EXPERTS if ON_GPU else ["gpt_oss"])
def test_a_model_with_experts_equals_transformers(tmp_path, load, logits, tokens, family):
    small = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "intermediate_size": 24}
    hf_model = tiny.save(family, tmp_path, **CHANGES.get(family, {}) if ON_GPU else small)
    model = load(tmp_path, checks=True)
    torch.testing.assert_close(logits(model), tiny.oracle(hf_model, tokens[:4]), atol=1e-4, rtol=0)
    assert kernels_of(model) == {"Triton"}


@pytest.mark.parametrize("mode", ["uva", "prefetch"] if ON_GPU else ["uva"])
def test_quantised_experts_equal_torch_and_keep_their_bits_when_offloaded(
    tmp_path, monkeypatch, load, logits, mode
):
    link = LateLink(EagerStream())
    if not ON_GPU:
        monkeypatch.setattr(offload, "open_link", lambda device: link)
        monkeypatch.setattr(offload, "require_offloading_device", lambda device: None)
    tiny.save("mixtral", tmp_path, num_hidden_layers=4 if ON_GPU else 1, intermediate_size=32)
    options = {"quantization": "int4"}
    in_torch = UnreadModel(tmp_path, DEVICE.type, "float32", kernels="torch", **options).read()
    resident = logits(load(tmp_path, **options))
    torch.testing.assert_close(resident, logits(in_torch), atol=1e-4, rtol=0)
    model = load(tmp_path, weight_offload=mode, weight_offload_size=1, **options)
    assert logits(model).equal(resident)
    assert model.weight_bytes == in_torch.weight_bytes and kernels_of(model) == {"Triton"}
    assert model.backend.may_capture == (mode == "uva")
    assert ON_GPU or link.blocks


@pytest.mark.skipif(not ON_GPU, reason="too large for the interpreter")
def test_a_gguf_file_equals_torch(tmp_path, load, logits):
    kinds = [GGMLQuantizationType[name] for name in ("Q6_K", "Q4_K", "IQ4_XS", "MXFP4", "Q8_0")]
    path = small_llama(width=256).quantise(kinds).write(tmp_path / "model.gguf")
    model = load(path)
    expected = logits(UnreadModel(path, "cpu", "float32", kernels="torch").read())
    torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=0)
    assert kernels_of(model) == {"Triton"}
