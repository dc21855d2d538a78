"""Opening GGUF files, and refusing those that are damaged or would be served wrongly."""

import gguf
import gguf_files
import numpy as np
import pytest
import tiny
import torch
from gguf import GGMLQuantizationType as Type
from gguf_files import small_llama

from warmturn.errors import ModelError
from warmturn.models import load_model
from warmturn.models.gguf import read_gguf_config
from warmturn.models.gguf.file import open_gguf


def split(folder, contents=None):
    (contents or small_llama()).write(folder / "model.gguf", split_max_tensors=4)
    return sorted(folder.glob("model-*.gguf"))


def test_the_header_is_read_as_the_package_reads_it(tmp_path):
    contents = small_llama().quantise([Type.Q4_0, Type.Q8_0])
    contents.metadata |= {
        "a": ["", "é", "語" * 9],
        "b": [1.5, 2.0],
        "c": True,
        "d": [-1, 2],
        "e": "x",
    }
    path = contents.write(tmp_path / "model.gguf")
    model, reader = open_gguf(path), gguf.GGUFReader(path)
    fields = {key: field.contents() for key, field in reader.fields.items() if key[:5] != "GGUF."}
    assert dict(model.metadata) == fields
    assert [(t.name, t.offset, t.nbytes, t.shape[::-1]) for t in model.tensors.values()] == [
        (t.name, t.data_offset, t.n_bytes, tuple(t.shape)) for t in reader.tensors
    ]


def test_a_quantised_split_model_gives_the_right_logits(tmp_path, drive, tokens):
    contents = small_llama().quantise([Type.Q4_0, Type.Q5_1, Type.Q8_0, Type.IQ4_NL])
    whole = contents.write(tmp_path / "whole.gguf")
    dequantised = gguf_files.Contents.read(whole).write(tmp_path / "floats.gguf")
    parts = split(tmp_path, contents)
    assert open_gguf(parts[1]).files == tuple(parts)
    logits = drive(load_model(parts[1], "cpu", "float32", kernels="torch")).logits(tokens)
    expected = tiny.oracle(gguf_files.in_transformers(dequantised), tokens)
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def test_parts_that_are_missing_or_do_not_belong_are_named(tmp_path):
    first, second, third = split(tmp_path)
    second.write_bytes(third.read_bytes())
    with pytest.raises(ModelError, match=f"{second.name} is not part 2 of 3"):
        open_gguf(first)
    second.unlink()
    with pytest.raises(ModelError, match=f"{second.name} is not beside it"):
        open_gguf(third)
    with pytest.raises(ModelError, match=r"renamed.gguf is one of 3 parts"):
        open_gguf(first.rename(tmp_path / "renamed.gguf"))


def test_a_file_cut_anywhere_is_truncated(tmp_path):
    data = small_llama().write(tmp_path / "model.gguf").read_bytes()
    for size in [*range(4, 1100, 7), len(data) - 1]:
        cut = tmp_path / f"{size}.gguf"
        cut.write_bytes(data[:size])
        with pytest.raises(ModelError, match=f"{cut.name} is truncated"):
            open_gguf(cut)


def test_a_damaged_header_raises_only_an_error_that_names_the_file(tmp_path):
    path = small_llama().write(tmp_path / "model.gguf")
    data = path.read_bytes()
    config = gguf_files.text_config(path)
    header_bytes = open_gguf(path).tensors["token_embd.weight"].offset
    generator = np.random.default_rng(0)
    refused = 0
    for attempt in range(200):
        damaged = bytearray(data)
        damaged[generator.integers(header_bytes)] ^= 1 << generator.integers(8)
        path = tmp_path / f"{attempt}.gguf"
        path.write_bytes(damaged)
        try:
            read_gguf_config(path)
            gguf_files.read_gguf_weights(path, config)
        except ModelError as error:
            assert path.name in str(error)
            refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (b"<!DOCTYPE html>", "is not a GGUF file"),
        (b"GGUF\0\0\0\3", "is big-endian"),
        (b"GGUF\1\0\0\0", "is GGUF version 1"),
        (b"GGUF\4\0\0\0", "is GGUF version 4"),
    ],
)
def test_a_foreign_file_is_named(start, message, tmp_path):
    (tmp_path / "odd.gguf").write_bytes(start)
    with pytest.raises(ModelError, match=f"odd.gguf {message}"):
        open_gguf(tmp_path / "odd.gguf")


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.type": "adapter"}, "a LoRA adapter"),
        ({"general.type": "mmproj"}, "a vision or audio projector"),
        ({"llama.attention.causal": False}, "llama.attention.causal is False"),
        ({"llama.attention.max_alibi_bias": 8.0}, "max_alibi_bias is 8.0"),
        ({"llama.attention.head_count_kv": [1, 2]}, "differs between layers"),
        ({"llama.attention.head_count": 0}, "does not describe a valid llama model"),
        ({"llama.attention.value_length": 4}, "value_length is 4"),
        ({"llama.block_count": "one"}, "block_count is 'one'"),
        ({"llama.pooling_type": 3}, "pooling_type is 3"),
        ({"llama.rope.dimension_count": 4}, "dimension_count is 4"),
        ({"llama.rope.scaling.type": "longrope"}, "'longrope' scaling"),
        ({"prism.hadamard.version": 1}, "weights are rotated"),
    ],
    ids=str,
)
def test_metadata_that_is_not_handled_is_refused(metadata, message, tmp_path):
    contents = small_llama()
    contents.metadata |= metadata
    with pytest.raises(ModelError, match=f"odd.gguf.*{message}"):
        read_gguf_config(contents.write(tmp_path / "odd.gguf"))


def test_another_architecture_is_refused_with_the_supported_ones(tmp_path):
    contents = small_llama()
    contents.architecture = "mamba"
    with pytest.raises(ModelError, match=r"odd.gguf has the architecture 'mamba'.*qwen35moe"):
        read_gguf_config(contents.write(tmp_path / "odd.gguf"))


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("blk.0.ffn_up.scale", (1,), "does not use: blk.0.ffn_up.scale"),
        ("rope_factors_long.weight", (4,), "does not use: rope_factors_long.weight"),
        ("blk.0.attn_q_norm.weight", (8,), "not used"),
        ("blk.1.attn_norm.weight", (32,), "not used"),
        ("blk.0.attn_qkv.weight", (64, 32), "stored twice"),
        ("blk.0.attn_q.weight", (30, 32), "do not fit its metadata"),
        ("blk.0.attn_v.weight", (32, 32), "shape"),
        ("blk.0.attn_v.weight", None, "missing"),
    ],
)
def test_tensors_that_do_not_belong_are_refused(name, shape, message, tmp_path):
    contents = small_llama()
    contents.tensors.pop(name, None)
    if shape:
        contents.tensors[name] = np.ones(shape, np.float32)
    with pytest.raises(ModelError, match=f"odd.gguf.*{message}"):
        load_model(contents.write(tmp_path / "odd.gguf"), "cpu")


@pytest.mark.parametrize(
    ("kinds", "dtype"),
    [
        ([Type.F32], "float32"),
        ([Type.F16], "float16"),
        ([Type.BF16], "bfloat16"),
        ([Type.F16, Type.Q8_0], "bfloat16"),
    ],
)
def test_the_dtype_is_that_of_the_matrices(kinds, dtype, tmp_path):
    path = small_llama().quantise(kinds).write(tmp_path / "model.gguf")
    assert read_gguf_config(path)["dtype"] == dtype


def test_an_f16_gemma_does_not_run_in_float16_which_it_would_overflow(tmp_path):
    contents = small_llama().quantise([Type.F16])
    contents.architecture = "gemma3"
    contents.metadata = {k.replace("llama", "gemma3"): v for k, v in contents.metadata.items()}
    assert read_gguf_config(contents.write(tmp_path / "model.gguf"))["dtype"] == "bfloat16"


@pytest.mark.parametrize(("multiplier", "scaling"), [(0.0, 1 + np.log(64) / 10), (1.0, 1)])
def test_yarn_from_mistrals_own_format_scales_attention_as_it_says(multiplier, scaling, tmp_path):
    contents = small_llama()
    yarn = {"type": "yarn", "factor": 64.0, "original_context_length": 64}
    yarn["yarn_log_multiplier"] = multiplier
    contents.metadata |= {f"llama.rope.scaling.{key}": value for key, value in yarn.items()}
    model = gguf_files.in_transformers(contents.write(tmp_path / "model.gguf"))
    assert model.model.rotary_emb.attention_scaling == pytest.approx(scaling)


def test_llama_3_scaling_is_known_by_its_divisors(tmp_path):
    contents = small_llama()
    contents.metadata["llama.rope.freq_base"] = 5e5
    contents.metadata["llama.context_length"] = 131072
    # The third of the wavelengths 6.3, 167, 4443 and 118,000 is between the bands.
    contents.tensors["rope_freqs.weight"] = np.float32([1, 1, 3.292262, 32])
    rope = read_gguf_config(contents.write(tmp_path / "model.gguf"))["rope_parameters"]
    assert (rope["rope_type"], rope["factor"]) == ("llama3", 32)
