"""Rows are read in any order, and tensors that do not fit their declaration are refused."""

import numpy as np
import pytest
import torch
from prequantized import from_fixture

from warmturn.errors import ModelError
from warmturn.models import load_model
from warmturn.models.prequantized import by_columns
from warmturn.models.prequantized.unpacking import unpack

UP = "model.layers.0.mlp.up_proj"
EXPERT = "model.layers.0.mlp.experts.1.up_proj"


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_unpacking_reads_a_stream_of_bits(bits):
    random = np.random.default_rng(bits)
    for count in random.integers(1, 100, 10):
        codes = random.integers(2**bits, size=(3, count), dtype=np.uint8)
        stream = np.unpackbits(codes[..., None], axis=2, count=bits, bitorder="little")
        packed = np.packbits(stream.reshape(3, -1), axis=1, bitorder="little")
        assert unpack(torch.from_numpy(packed), bits, count).tolist() == codes.tolist()


@pytest.mark.parametrize(
    "name", ["autoawq", "auto-gptq-3-asymmetric", "gptqmodel-v1", "modelopt-mixed"]
)
def test_any_rows_in_any_order(tmp_path, monkeypatch, name):
    checkpoint = from_fixture(name, tmp_path)
    monkeypatch.setattr(by_columns, "_BAND_WEIGHTS", 1)  # a band is then 32 outputs
    weights = checkpoint.read()
    generator = torch.Generator().manual_seed(0)
    for key in checkpoint.quantised:
        (source,) = weights[key].sources
        for count in (1, 5, 70):
            rows = torch.randint(source.outputs, (count,), generator=generator)
            assert source.read(0, rows).floats().equal(checkpoint.values[key][rows])


@pytest.mark.parametrize("name", ["autoawq", "gptqmodel-v2"])
def test_a_transposed_matrix_is_read_once(tmp_path, monkeypatch, name):
    checkpoint = from_fixture(name, tmp_path)
    monkeypatch.setattr(by_columns, "_BAND_WEIGHTS", 1)
    sizes = []
    read_transposed = by_columns._read_transposed

    def counted(tensor, columns):
        result = read_transposed(tensor, columns)
        sizes.append(result.nbytes)
        return result

    monkeypatch.setattr(by_columns, "_read_transposed", counted)
    (source,) = checkpoint.read()[f"{UP}.weight"].sources
    for rows in torch.arange(source.outputs).split(5):
        source.read(0, rows)
    stored = [checkpoint.tensors[f"{UP}.{part}"] for part in ("qweight", "qzeros", "scales")]
    assert sum(sizes) == sum(tensor.nbytes for tensor in stored)


def dropped(tensor):
    return None


@pytest.mark.parametrize(
    ("name", "key", "change", "fault"),
    [
        ("modelopt-fp8", f"{UP}.weight_scale", dropped, "no scales"),
        ("modelopt-fp8", f"{UP}.weight", dropped, "no quantised weights"),
        ("modelopt-fp8", f"{UP}.weight", torch.Tensor.bfloat16, "no quantised weights"),
        ("modelopt-fp8", f"{UP}.weight", lambda t: t.to(torch.float8_e5m2), "e5m2"),
        ("modelopt-fp8", f"{UP}.weight", lambda t: t.view(torch.int8), "declares"),
        ("modelopt-fp8", f"{UP}.weight_scale", lambda t: t.expand(96, 1), "declares"),
        ("modelopt-fp8", f"{UP}.weight_scale", torch.Tensor.int, "must be float32"),
        ("modelopt-fp8", f"{UP}.weight_scale", lambda t: t / 0, "infinite"),
        ("modelopt-fp8", f"{UP}.weight_scale_inv", lambda _: torch.ones(1), "exactly one"),
        ("modelopt-fp8", f"{UP}.weight_scale_2", lambda _: torch.ones(1), "no meaning"),
        ("modelopt-nvfp4-experts", f"{EXPERT}.weight_scale_2", dropped, "weight_scale_2"),
        ("modelopt-nvfp4-experts", f"{EXPERT}.weight_scale_2", lambda t: t.expand(2), "shape"),
        ("modelopt-nvfp4-experts", f"{EXPERT}.weight_scale", torch.t, "declares"),
        ("autoawq", f"{UP}.qzeros", dropped, "qzeros"),
        ("autoawq", f"{UP}.qweight", lambda t: t[:, 1:], "shape"),
        ("autoawq", f"{UP}.scales", lambda t: t[1:], "declares"),
        ("auto-gptq-4-desc-act", f"{UP}.g_idx", dropped, "no g_idx"),
        ("auto-gptq-4-desc-act", f"{UP}.g_idx", torch.zeros_like, "32 inputs in each"),
        ("auto-gptq-4-desc-act", f"{UP}.qzeros", lambda t: t + 0x11111111, "gptq_v2"),
        ("auto-gptq-3-asymmetric", f"{UP}.g_idx", lambda t: t.flip(0), "desc_act"),
        ("compressed-tensors-actorder", f"{UP}.weight_g_idx", dropped, "no g_idx"),
        ("compressed-tensors-actorder", f"{UP}.weight_shape", lambda t: t * 2, "do not make"),
    ],
)
def test_a_module_that_does_not_fit_is_refused_by_name(tmp_path, name, key, change, fault):
    checkpoint = from_fixture(name, tmp_path)
    changed = change(checkpoint.tensors.pop(key, None))
    if changed is not None:
        checkpoint.tensors[key] = changed
    matrix = key.rpartition(".")[0] + ".weight"
    with pytest.raises(ModelError, match=f"{matrix} in .*model.safetensors: .*{fault}"):
        checkpoint.save().read()[matrix].floats()


def test_missing_zero_points_are_refused(tmp_path):
    checkpoint = from_fixture("compressed-tensors-actorder", tmp_path)
    settings = checkpoint.settings()
    settings["config_groups"]["group_0"]["weights"]["symmetric"] = False
    checkpoint.declare(settings)
    with pytest.raises(ModelError, match="no zero points"):
        checkpoint.read()


def test_group_sizes_that_the_shapes_cannot_tell_apart_are_refused(tmp_path):
    checkpoint = from_fixture("gptqmodel-v2", tmp_path)
    checkpoint.tensors[f"{UP}.qweight"] = torch.zeros(24, 96, dtype=torch.int32)  # 192 inputs
    sizes = {"+:a": {"group_size": 96}, "+:b": {"group_size": 128}, "+:c": {"bits": 3}}
    checkpoint.declare(checkpoint.settings() | {"dynamic": sizes})
    with pytest.raises(ModelError, match="several"):
        checkpoint.save().read()


def test_only_a_bias_of_zeros_may_be_left_over(tmp_path):
    checkpoint = from_fixture("auto-gptq-4-desc-act", tmp_path)
    assert not checkpoint.tensors[f"{UP}.bias"].any()
    load_model(tmp_path)
    checkpoint.tensors[f"{UP}.bias"][3] = 1
    with pytest.raises(ModelError, match=f"not used.*{UP}.bias"):
        load_model(checkpoint.save().folder)


def test_the_format_of_zero_points_is_in_the_fingerprint(tmp_path):
    from_fixture("auto-gptq-3-asymmetric", tmp_path)
    first = load_model(tmp_path).fingerprint
    path = tmp_path / "quantize_config.json"
    path.write_text(path.read_text().replace("{", '{"checkpoint_format": "gptq_v2", '))
    assert load_model(tmp_path).fingerprint != first
