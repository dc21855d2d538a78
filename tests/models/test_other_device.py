"""Each tensor is on the right device. These tests need no GPU: the device is simulated."""

import shutil

import other_device
import pytest
import tiny
import torch
from gguf import GGMLQuantizationType
from gguf_files import small_llama

from warmturn.models import offload
from warmturn.models.loading import UnreadModel
from warmturn.ops import backend
from warmturn.ops.reference.quantized import read_narrow

pytestmark = pytest.mark.slow
needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
IN_PLACE = {"weight_offload": "uva", "weight_offload_size": 20_000}


@pytest.fixture
def check(monkeypatch, drive, tokens):
    monkeypatch.setattr(offload, "require_offloading_device", lambda device: None)
    monkeypatch.setattr(offload, "open_link", lambda device: other_device.InPlaceLink())

    def logits(path, **options):
        model = UnreadModel(path, "cpu", "float32", kernels="torch", **options).read()
        return model.device, drive(model, pages=8).logits(tokens[:12])

    def check(path, quantization=None, **placement):
        _, expected = logits(path, quantization=quantization)
        with other_device.in_use(monkeypatch):
            device, actual = logits(path, quantization=quantization, **placement)
        assert device == other_device.DEVICE
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)

    return check


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma4", {}),
        ("deepseek_v4", {}),
        ("glm_moe_dsa", {}),
        ("kimi_linear", {}),
        ("lara_mini", {"quantization": "int8"}),
        ("gpt_oss", {"quantization": "int4"} | IN_PLACE),
        pytest.param("gpt_oss", {"cpu_experts": True}, marks=needs_compiler),
    ],
)
def test_a_checkpoint_gives_the_logits_of_the_cpu(tmp_path, check, family, options):
    tiny.save(family, tmp_path)
    check(tmp_path, **options)


@pytest.mark.parametrize("options", [{}, IN_PLACE])
def test_a_gguf_file_gives_the_logits_of_the_cpu(tmp_path, check, options):
    kinds = [GGMLQuantizationType[name] for name in ("Q6_K", "Q4_K", "IQ4_XS", "MXFP4", "Q8_0")]
    check(small_llama(width=256).quantise(kinds).write(tmp_path / "model.gguf"), **options)


def test_weights_that_are_left_on_the_host_are_noticed(tmp_path, check, monkeypatch):
    def on_host(source, expert, device):
        return read_narrow(source, expert, torch.device("cpu"))

    monkeypatch.setattr(backend, "read_narrow", on_host)
    tiny.save("llama", tmp_path)
    with pytest.raises(RuntimeError, match="two devices"):
        check(tmp_path, quantization="int8")
