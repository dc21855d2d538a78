"""Translates each quantisation method's settings to the encodings that they allow."""

from collections.abc import Callable, Iterator
from typing import Any

from msgspec import Struct, convert

from warmturn.models.prequantized.scheme import (
    ALL,
    PER_CHANNEL,
    PER_TENSOR,
    Encoding,
    Layout,
    ZeroShift,
)

Settings = dict[str, Any]

_NVFP4 = Encoding("NVFP4", 4, (1, 16))
_MXFP4 = Encoding("MXFP4", 4, (1, 32))
_MXFP8 = Encoding("FP8", 8, (1, 32))
_FP8_PER_TENSOR = Encoding("FP8", 8, PER_TENSOR)
_FP8_PER_CHANNEL = Encoding("FP8", 8, PER_CHANNEL)


class UnsupportedError(Exception):
    """The settings are valid, but warmturn cannot serve them. The message names which."""


def _require(name: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise UnsupportedError(f"{name} {value!r}")


class _Fp8(Struct):
    fmt: str = "e4m3"
    weight_block_size: tuple[int, int] | None = (128, 128)
    expert_dtype: str = "fp8"


def _fp8(settings: Settings) -> Iterator[Encoding]:
    fp8 = convert(settings, _Fp8)
    _require("FP8 with the fmt", fp8.fmt, "e4m3", "float8_e4m3fn")
    _require("FP8 with the expert_dtype", fp8.expert_dtype, "fp8", "fp4")
    # GPTQModel names its tensors as transformers does, but divides by the scales.
    _require("FP8 with the weight_scale_semantics", settings.get("weight_scale_semantics"), None)
    if fp8.weight_block_size:
        yield Encoding("FP8", 8, fp8.weight_block_size)
    # With no size, transformers means its default, and other tools mean one scale for a tensor.
    # `modules_to_convert` lists embeddings, which always have one scale.
    if not settings.get("weight_block_size") or settings.get("modules_to_convert"):
        yield _FP8_PER_TENSOR
    # DeepSeek V4 has FP4 experts beside its FP8 matrices, and NVIDIA's copies convert only those.
    if settings.get("moe_quant_algo"):
        yield from _modelopt(settings)
    elif fp8.expert_dtype == "fp4":
        yield _MXFP4


class _CompressedWeights(Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[int, int] | None = None
    actorder: str | bool | None = None


class _CompressedGroup(Struct):
    weights: _CompressedWeights | None = None
    format: str | None = None


class _Sparsity(Struct):
    format: str = "dense"  # the zeros are stored like any other weight


class _Compressed(Struct):
    config_groups: dict[str, _CompressedGroup] | None = None
    format: str | None = None
    sparsity_config: _Sparsity | None = None


def _compressed_tensors(settings: Settings) -> Iterator[Encoding]:
    config = convert(settings, _Compressed)
    if config.sparsity_config:
        _require("the sparsity format", config.sparsity_config.format, "dense")
    for group in (config.config_groups or {}).values():
        if weights := group.weights:
            layout = _compressed_layout(weights, group.format or config.format)
            yield Encoding(
                layout,
                8 if layout == "INT8" else weights.num_bits,
                _compressed_block(weights),
                weights.symmetric,
                reordered=weights.actorder in (True, "group", "dynamic"),
            )


def _compressed_layout(weights: _CompressedWeights, stored_as: str | None) -> Layout:
    kind = weights.type.lower()
    if kind == "float" and not weights.symmetric:
        raise UnsupportedError("float weights with zero points")
    match stored_as, kind, weights.num_bits:
        case "pack-quantized", "int", 2 | 3 | 4 | 5 | 6 | 8:
            return "INT"
        case "int-quantized" | "naive-quantized", "int", bits if bits <= 8:
            return "INT8"
        case "float-quantized" | "naive-quantized" | "mxfp8-quantized", "float", 8:
            return "FP8"
        case "nvfp4-pack-quantized", "float", 4:
            return "NVFP4"
        case "mxfp4-pack-quantized", "float", 4:
            return "MXFP4"
    raise UnsupportedError(f"{weights.num_bits}-bit {kind} weights in the format {stored_as!r}")


def _compressed_block(weights: _CompressedWeights) -> tuple[int, int]:
    strategy = weights.strategy or ("group" if weights.group_size else "tensor")
    match strategy.lower():
        case "tensor":
            return PER_TENSOR
        case "channel":
            return PER_CHANNEL
        case "group" | "tensor_group" if weights.group_size:
            return (1, weights.group_size)
        case "block" if weights.block_structure:
            return weights.block_structure
    raise UnsupportedError(f"the strategy {strategy!r}, with no size for its groups or blocks")


class _ModelOptLayer(Struct):
    quant_algo: str | None = None  # None if only the KV cache is quantised
    group_size: int | None = None


class _ModelOptMixed(Struct):
    quantized_layers: dict[str, _ModelOptLayer]


def _modelopt(settings: Settings) -> Iterator[Encoding]:
    layers = [convert(settings, _ModelOptLayer)]
    if layers[0].quant_algo == "MIXED_PRECISION":
        layers = list(convert(settings, _ModelOptMixed).quantized_layers.values())
    for layer in layers:
        match (layer.quant_algo or "").upper():
            case "":
                pass
            case "FP8":
                yield _FP8_PER_TENSOR
            case "FP8_PER_CHANNEL_PER_TOKEN":
                yield _FP8_PER_CHANNEL
            case "FP8_PB_WO":
                side = layer.group_size or 128
                yield Encoding("FP8", 8, (side, side))
            case "MXFP8":
                yield _MXFP8
            case "NVFP4" | "W4A16_NVFP4" | "NVFP4_AWQ":
                yield Encoding("NVFP4", 4, (1, layer.group_size)) if layer.group_size else _NVFP4
            case "MXFP4" | "W4A16_MXFP4" | "W4A8_MXFP4_FP8":
                yield _MXFP4
            case "W8A16":
                yield Encoding("INT8", 8, PER_CHANNEL)
            case _:
                raise UnsupportedError(f"ModelOpt's {layer.quant_algo}")


class _Integers(Struct):
    """The settings that AWQ, GPTQ and AutoRound share, for a model or for some of its modules."""

    bits: int
    group_size: int = 128
    sym: bool = False  # the zero points are then read, which is right in either case
    desc_act: bool = False
    static_groups: bool = False
    data_type: str = "int"
    pack_dtype: str = "int32"


class _Overrides(Struct):
    """GPTQModel's and AutoRound's settings for single modules, by their names or patterns."""

    dynamic: dict[str, Settings | bool] | None = None
    extra_config: dict[str, Settings] | None = None


def _integers(settings: Settings, layout: Layout, zero_shift: ZeroShift) -> Iterator[Encoding]:
    overrides = convert(settings, _Overrides)
    changes = [*(overrides.dynamic or {}).values(), *(overrides.extra_config or {}).values()]
    for change in [{}, *(change for change in changes if isinstance(change, dict))]:
        given = {key: value for key, value in (settings | change).items() if value is not None}
        module = convert(given, _Integers)
        if module.bits >= 16:  # it was left in floats
            continue
        widths = (4,) if layout == "AWQ" else (2, 3, 4, 8)
        _require(f"{layout} with bits", module.bits, *widths)
        _require(f"{layout} with the data_type", module.data_type, "int", "int_sym", "int_asym")
        _require(f"{layout} with the pack_dtype", module.pack_dtype, "int32")
        shift = zero_shift
        if shift == "word" and module.bits == 3:
            # GPTQModel's releases shift these by different amounts. If the zero points must all
            # be in the middle, the wrong amount is noticed when they are read.
            if not module.sym:
                raise UnsupportedError("GPTQModel's asymmetric 3 bits, unless in gptq_v2")
            shift = "each"
        reordered = module.desc_act and not module.static_groups and module.group_size != ALL
        yield Encoding(
            layout,
            module.bits,
            (1, module.group_size),
            module.sym,
            reordered and layout == "GPTQ",
            shift,
        )


def _awq(settings: Settings) -> Iterator[Encoding]:
    for key in ("version", "format", "checkpoint_format"):
        _require(f"AWQ with the {key}", str(settings.get(key) or "gemm").lower(), "gemm")
    if settings.get("backend") == "llm-awq":
        raise UnsupportedError("AWQ with the backend 'llm-awq'")
    old_names = {"bits": settings.get("w_bit", 4), "group_size": settings.get("q_group_size")}
    return _integers(old_names | settings | {"sym": False}, "AWQ", "none")


def _gptq(settings: Settings) -> Iterator[Encoding]:
    named = {
        str(settings[key]).lower() for key in ("format", "checkpoint_format") if settings.get(key)
    }
    stored_as = " and ".join(sorted(named)) or "gptq"
    _require("GPTQ in the format", stored_as, "gptq", "gptq_v2")
    if settings.get("is_marlin_format"):
        raise UnsupportedError("GPTQ in the format 'marlin'")
    if stored_as == "gptq_v2":
        return _integers(settings, "GPTQ", "none")
    meta = settings.get("meta")
    by_gptqmodel = isinstance(meta, dict) and "gptqmodel" in str(meta.get("quantizer"))
    return _integers(settings, "GPTQ", "word" if by_gptqmodel else "each")


def _auto_round(settings: Settings) -> Iterator[Encoding]:
    match settings.get("packing_format"):
        case "auto_round:auto_gptq":
            return _integers(settings, "GPTQ", "each")
        case "auto_round" | "auto_round:gptqmodel":
            return _integers(settings, "GPTQ", "none")
        case "auto_round:auto_awq":
            return _integers(settings, "AWQ", "none")
        case other:
            raise UnsupportedError(f"AutoRound with the packing_format {other!r}")


# By the `quant_method` that a config gives.
METHODS: dict[str, Callable[[Settings], Iterator[Encoding]]] = {
    "auto-round": _auto_round,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": lambda _: iter([_FP8_PER_CHANNEL]),
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": lambda _: iter([_MXFP4]),
    "mxfp8": lambda _: iter([_MXFP8]),
}
