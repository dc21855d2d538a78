"""Turns the tensors of each quantised module into one weight, which is not read yet."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from warmturn.models.checkpoint.tensors import FileTensor, Weights
from warmturn.models.prequantized import by_rows
from warmturn.models.prequantized.by_columns import Band, TransposedMatrix
from warmturn.models.prequantized.module import FLOAT_SCALES, Module
from warmturn.models.prequantized.scheme import Scheme
from warmturn.ops.weights import Source, Weight, as_floats

log = logging.getLogger(__name__)

# The last parts of the names of a module's quantised tensors, apart from `weight`.
_PARTS = {
    *("weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx"),
    *("weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale"),
    *("qweight", "qzeros", "scales", "g_idx", "pre_quant_scale"),
}
# A stack of experts is not a module, so its parts' names extend its own.
_STACK_PART = re.compile(r"(.*\.experts\.(?:gate_up|up|down)_proj)_(blocks|scales|scale_inv)")
# These say how to quantise activations and the KV cache, which stay at a higher precision here.
_ACTIVATION_PART = re.compile(
    r"(input|output|q|k|v|kv|prob)_(scale|global_scale|zero_point)"
    r"|input_scale_ub|(\w+_proj_)?activation_scale"
)
# Fusing projections reads from a few matrices in turn.
_BANDS_KEPT = 4


def read_weights(tensors: Mapping[str, FileTensor], scheme: Scheme) -> Weights:
    """Return a checkpoint's tensors, with each quantised module's as its one `weight`."""
    weights: dict[str, Weight | Tensor] = {}
    read_band = lru_cache(_BANDS_KEPT)(TransposedMatrix.band)
    widened = []
    for name, parts in _by_matrix(tensors).items():
        if parts.keys() == {"weight"} and parts["weight"].is_float:
            weights[name] = parts["weight"].as_value()
            continue
        module = Module(name, parts, scheme)
        if "pre_quant_scale" in parts:
            weights[name] = Weight.of(_with_input_scales(module, read_band))
            widened.append(name)
        else:
            weights[name] = Weight.of(_source(module, read_band))
    if widened:
        log.warning(
            "%d matrices, such as %s, have a pre_quant_scale. They are dequantised, and take as "
            "much memory as unquantised ones",
            len(widened),
            widened[0],
        )
    return weights


def _by_matrix(tensors: Mapping[str, FileTensor]) -> dict[str, dict[str, FileTensor]]:
    """Sort tensors by the weight that they belong to. Any other tensor is its own `weight`."""
    matrices: dict[str, dict[str, FileTensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        module, _, last = name.rpartition(".")
        if last in _PARTS:
            matrices[f"{module}.weight"][last] = tensor
        elif last == "scale" and _is_quantised(tensors.get(f"{module}.weight")):
            # This is DeepSeek V4's name. Other modules have a parameter of their own that has it.
            matrices[f"{module}.weight"]["weight_scale"] = tensor
        elif module.endswith(".experts") and (found := _STACK_PART.fullmatch(name)):
            part = "weight_scale_inv" if found[2] == "scale_inv" else found[2]
            matrices[found[1]][part] = tensor
        elif not _ACTIVATION_PART.fullmatch(last):
            matrices[name]["weight"] = tensor
    return matrices


def _is_quantised(codes: FileTensor | None) -> bool:
    return codes is not None and not codes.is_float


def _source(module: Module, read_band: Callable[[TransposedMatrix, int], Band]) -> Source:
    """Return a module's matrix, in the layout that the names and types of its tensors show."""
    parts = module.parts
    if "qweight" in parts:
        return TransposedMatrix(module).source(read_band)
    codes = parts.get("weight_packed") or parts.get("blocks") or parts.get("weight")
    if codes is None or codes.is_float:
        raise module.error("it has scales or other such tensors, but no quantised weights")
    if len(parts) == 1:
        raise module.error("it has no scales")
    if codes.dtype == torch.float8_e4m3fn:
        return by_rows.fp8_source(module)
    scales = parts.get("weight_scale") or parts.get("weight_scale_inv")
    if codes.dtype == torch.int8 and scales and not scales.is_float:
        return by_rows.mxfp4_source(module)  # DeepSeek V4 stores its pairs of FP4 codes as int8
    if codes.dtype in (torch.int8, torch.int32):
        return by_rows.integer_source(module)
    if codes.dtype != torch.uint8:
        raise module.error(f"weights of the type {codes.dtype} are not supported")
    if scales and scales.dtype == torch.float8_e4m3fn:
        return by_rows.nvfp4_source(module)
    return by_rows.mxfp4_source(module)


def _with_input_scales(
    module: Module, read_band: Callable[[TransposedMatrix, int], Band]
) -> Source:
    """Return the matrix of a module whose inputs are first multiplied by its `pre_quant_scale`.

    No quantised format has a scale for each input, so the product is given as floats.
    """
    scales = module.part("pre_quant_scale", dtypes=FLOAT_SCALES)
    others = {name: part for name, part in module.parts.items() if part is not scales}
    if not others:
        raise module.error("it has scales or other such tensors, but no quantised weights")
    source = _source(replace(module, parts=others), read_band)
    module.check_shape(scales, (source.inputs,))
    return source.converted(
        torch.float32, lambda rows: as_floats(rows) * module.finite(scales.read()).float()
    )
