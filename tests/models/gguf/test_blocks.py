"""Every type gives exactly the values that the gguf package does."""

import logging

import gguf
import gguf_files
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf_files import Contents, random_blocks, small_llama

from warmturn.errors import ModelError
from warmturn.models.gguf.blocks import BLOCK_TYPES
from warmturn.models.gguf.file import open_gguf
from warmturn.models.gguf.sources import source_of
from warmturn.ops.weights import Weight, as_floats

WIDENED = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0"]


@pytest.mark.parametrize("name", [*(kind.name for kind in BLOCK_TYPES), *WIDENED])
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 7, 3)], ids=["one block", "experts"])
def test_random_blocks_keep_their_values(name, shape, tmp_path):
    kind = Type[name]
    generator = np.random.default_rng(kind.value)
    experts, outputs, _ = shape
    data = random_blocks(kind, np.prod(shape), generator).reshape(experts, outputs, -1)
    path = Contents("llama", tensors={"w": (kind, data)}).write(tmp_path / "blocks.gguf")
    source = source_of(open_gguf(path).tensors["w"])
    expected = torch.from_numpy(gguf.dequantize(data, kind))
    assert Weight.of(source).floats().equal(expected)
    rows = torch.from_numpy(generator.integers(0, outputs, 5))
    assert as_floats(source.read(experts - 1, rows)).equal(expected[-1, rows])
    assert (source.format == torch.float32) == (name in WIDENED)


def test_mxfp4_and_nvfp4_scales_are_exact_over_their_range():
    for kind, scales in ((Type.MXFP4, 256), (Type.NVFP4, 128)):
        blocks = np.full((scales, gguf.GGML_QUANT_SIZES[kind][1]), 0x19, np.uint8)
        blocks[:, 0] = np.arange(scales)
        values = BLOCK_TYPES[kind].unpack(torch.from_numpy(blocks)).floats()
        assert values.equal(torch.from_numpy(gguf.dequantize(blocks, kind)))


def test_nvfp4_is_multiplied_by_its_tensor_scale(tmp_path):
    contents = small_llama(64).quantise([Type.NVFP4])
    contents.tensors["blk.0.ffn_up.scale"] = np.float32([0.375])
    contents.tensors["blk.0.ffn_up.input_scale"] = np.float32([7])
    weights = gguf_files.weights_of(contents.write(tmp_path / "model.gguf"))
    unscaled = gguf.dequantize(contents.tensors["blk.0.ffn_up.weight"][1], Type.NVFP4)
    expected = torch.from_numpy(unscaled) * 0.375
    assert weights["model.layers.0.mlp.up_proj.weight"].floats().equal(expected)


def test_a_type_without_kernels_says_once_what_it_costs(tmp_path, caplog):
    contents = small_llama(256)
    embedding = np.zeros((4096, 256), np.float32)
    contents.tensors["token_embd.weight"] = Type.TQ2_0, gguf.quantize(embedding, Type.TQ2_0)
    path = contents.write(tmp_path / "ternary.gguf")
    with caplog.at_level(logging.WARNING):
        gguf_files.weights_of(path)
        gguf_files.weights_of(path)
    (message,) = caplog.messages
    assert all(part in message for part in ("ternary.gguf", "TQ2_0", "2.0 MiB", "0.3 MiB"))


def test_a_type_that_cannot_be_read_is_refused(tmp_path):
    contents = small_llama()
    contents.tensors["blk.0.ffn_up.weight"] = np.zeros((32, 32), np.int32)
    with pytest.raises(ModelError, match=r"odd.gguf stores blk.0.ffn_up.weight as I32"):
        gguf_files.weights_of(contents.write(tmp_path / "odd.gguf"))
