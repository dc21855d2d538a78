"""What a checkpoint's configs declare is understood, or refused by name before any download."""

import json

import pytest

from warmturn.errors import ModelError
from warmturn.models.prequantized import read_scheme


def scheme_of(folder, settings, **config):
    return read_scheme({"quantization_config": settings} | config, folder)


def compressed(stored_as="pack-quantized", **weights):
    groups = {"group_0": {"weights": {"num_bits": 4, "group_size": 128} | weights}}
    return {"quant_method": "compressed-tensors", "format": stored_as, "config_groups": groups}


GPTQ = {"quant_method": "gptq", "bits": 4}
BY_GPTQMODEL = GPTQ | {"meta": {"quantizer": ["gptqmodel:2.0.0"]}}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "packing_format": "auto_round"}
LAYERS = {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "W4A16_NVFP4", "group_size": 16}}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"quant_method": "fp8", "weight_block_size": [64, 128]}, "fp8: FP8 in blocks of 64 x 128"),
        ({"quant_method": "fp8"}, "fp8: FP8 in blocks of 128 x 128 and FP8 per tensor"),
        ({"quant_method": "mxfp8"}, "mxfp8: FP8 in groups of 32"),
        ({"quant_algo": "FP8"}, "modelopt: FP8 per tensor"),
        ({"quant_algo": None, "kv_cache_quant_algo": "FP8"}, "modelopt: no quantised weights"),
        (
            {
                "quant_method": "modelopt",
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": LAYERS,
            },
            "modelopt: FP8 per tensor and NVFP4 in groups of 16",
        ),
        (GPTQ | {"group_size": -1}, "gptq: 4-bit GPTQ per channel"),
        ({"quant_method": "AWQ", "version": "GEMM"}, "awq: 4-bit AWQ in groups of 128"),
        (
            compressed() | {"sparsity_config": {"format": "dense"}, "transform_config": {}},
            "compressed-tensors: 4-bit INT in groups of 128",
        ),
    ],
)
def test_declarations(tmp_path, settings, expected):
    assert str(scheme_of(tmp_path, settings)) == expected
    inner = read_scheme({"text_config": {"quantization_config": settings}}, tmp_path)
    assert inner == scheme_of(tmp_path, settings)


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        (
            "hf_quant_config.json",
            {"quantization": {"quant_algo": "NVFP4"}},
            "NVFP4 in groups of 16",
        ),
        ("quantize_config.json", {"bits": 8, "group_size": 32}, "8-bit GPTQ in groups of 32"),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 64}, "4-bit AWQ in groups of 64"),
    ],
)
def test_a_tools_own_file(tmp_path, name, settings, expected):
    assert read_scheme({}, tmp_path) is None
    (tmp_path / name).write_text(json.dumps(settings))
    assert str(read_scheme({}, tmp_path)).endswith(expected)
    for text in ("{", "[]"):
        (tmp_path / name).write_text(text)
        with pytest.raises(ModelError, match=name):
            read_scheme({}, tmp_path)


def test_the_format_of_zero_points_may_be_only_in_the_tools_own_file(tmp_path):
    first_format = scheme_of(tmp_path, GPTQ)
    second_format = scheme_of(tmp_path, GPTQ | {"checkpoint_format": "gptq_v2"})
    (tmp_path / "quantize_config.json").write_text('{"checkpoint_format": "gptq_v2"}')
    assert scheme_of(tmp_path, GPTQ) == second_format != first_format
    with pytest.raises(ModelError, match="gptq and gptq_v2"):
        scheme_of(tmp_path, GPTQ | {"format": "gptq"})


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "quark"}, "quark"),
        ({"bits": 4, "group_size": 64}, "unnamed"),
        ("fp8", "not a JSON object"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "expert_dtype": "int4"}, "expert_dtype"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "0 x 128"),
        ({"quant_algo": "W4A16_AWQ"}, "W4A16_AWQ"),
        ({"quant_algo": "NVFP4_SVD"}, "NVFP4_SVD"),
        ({"quant_algo": "MIXED_PRECISION"}, "quantized_layers"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "llm-awq"),
        ({"quant_method": "gptq"}, "bits"),
        (GPTQ | {"bits": 5}, "bits 5"),
        (GPTQ | {"group_size": 24}, "groups of 24"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"is_marlin_format": True}, "marlin"),
        (GPTQ | {"pack_dtype": "int16"}, "int16"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"adapter": {"rank": 8}}, "adapter"),
        (GPTQ | {"dynamic": {"+:.*": {"bits": 7}}}, "bits 7"),
        (BY_GPTQMODEL | {"bits": 3, "sym": False}, "asymmetric 3 bits"),
        (AUTO_ROUND | {"packing_format": "auto_round:llm_compressor"}, "llm_compressor"),
        (AUTO_ROUND | {"extra_config": {"a": {"data_type": "mx_fp"}}}, "mx_fp"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config"),
        (compressed() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed("marlin-24"), "marlin-24"),
        (compressed("dense"), "dense"),
        (compressed(num_bits=7), "7-bit"),
        (compressed("float-quantized", num_bits=8, type="float", symmetric=False), "zero points"),
        (compressed(strategy="block"), "block"),
    ],
)
def test_what_is_not_handled_is_refused_by_name(tmp_path, settings, named):
    with pytest.raises(ModelError) as raised:
        scheme_of(tmp_path, settings)
    message = str(raised.value).replace(str(tmp_path), "")
    assert named in message and "config.json" in message


def test_fp8_is_refused_where_the_experts_are_stored_transposed(tmp_path):
    with pytest.raises(ModelError, match="fp8 for gpt-oss"):
        scheme_of(tmp_path, {"quant_method": "fp8"}, model_type="gpt_oss")
