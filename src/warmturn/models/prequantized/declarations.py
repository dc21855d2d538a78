"""Finds how a checkpoint is quantised from its configs, and refuses what would be served wrongly.

Only small files are read, so this can run before the weights are downloaded.
"""

import json
from pathlib import Path
from typing import Any

import msgspec

from warmturn.errors import ModelError
from warmturn.models.advice import damaged, unreadable
from warmturn.models.prequantized.methods import METHODS, Settings, UnsupportedError
from warmturn.models.prequantized.scheme import ALL, Encoding, Scheme

_CONFIG = "config.json"
_MODELOPT = "hf_quant_config.json"
# Older releases of these tools wrote their settings only to a file of their own.
_OWN_FILES = {_MODELOPT: "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
# The files besides config.json that `read_scheme` reads, if they are there.
SCHEME_FILES = tuple(_OWN_FILES)

# These settings add something to the computation, if they are set.
_EXTRA_MATHS = (
    "adapter",
    "hadamard_config",
    "moe_sparsity_config",
    "rotation",
    "rotation_config",
    "spinquant_config",
    "transform_config",
)


def read_scheme(raw_config: dict[str, Any], folder: Path) -> Scheme | None:
    """Return how the checkpoint in `folder` is quantised, or None if it does not say that it is."""
    found = _find_settings(raw_config, folder)
    if found is None:
        return None
    path, settings = found
    if "expert_dtype" in raw_config:  # DeepSeek V4 has it beside its other settings
        settings = {"expert_dtype": raw_config["expert_dtype"] or "fp8"} | settings
    method = _method_of(settings)
    try:
        if method not in METHODS:
            raise UnsupportedError(f"the method {method!r}" if method else "an unnamed method")
        for key in _EXTRA_MATHS:
            if settings.get(key):
                raise UnsupportedError(f"{method} with {key}")
        encodings = frozenset(METHODS[method](settings))
        for encoding in encodings:
            _check_block(encoding)
        # gpt-oss stores its experts transposed, which a square matrix's shape would not reveal.
        if raw_config.get("model_type") == "gpt_oss" and method in ("fp8", "mxfp8"):
            raise UnsupportedError(f"{method} for gpt-oss")
    except UnsupportedError as error:
        raise ModelError(
            f"{path} says that the weights are quantised in a way that is not supported: {error}. "
            "Use another checkpoint of this model"
        ) from None
    except msgspec.ValidationError as error:
        raise damaged(f"the {method} settings in {path} are not valid: {error}") from error
    return Scheme(method, encodings)


def _find_settings(raw_config: dict[str, Any], folder: Path) -> tuple[Path, Settings] | None:
    """Return the quantisation settings, after the path of the file that has them."""
    in_config = _config_settings(raw_config, folder / _CONFIG)
    for name, method in _OWN_FILES.items():
        is_other_method = in_config and _method_of(in_config) != method
        if is_other_method or not (folder / name).is_file():
            continue
        own = _read_own_file(folder / name)
        if in_config:
            # config.json may have only some of the settings, and lack the format of zero points.
            return folder / _CONFIG, own | in_config
        if own:
            return folder / name, {"quant_method": method} | own
    return (folder / _CONFIG, in_config) if in_config else None


def _config_settings(raw_config: dict[str, Any], path: Path) -> Settings:
    for config in (raw_config, raw_config.get("text_config")):
        for key in ("quantization_config", "compression_config"):
            if isinstance(config, dict) and config.get(key):
                return _as_object(config[key], f"{key} in {path}")
    return {}


def _read_own_file(path: Path) -> Settings:
    try:
        settings = _as_object(json.loads(path.read_bytes()), str(path))
    except (OSError, ValueError, RecursionError) as error:
        raise unreadable(f"cannot read {path}: {error}") from error
    if path.name == _MODELOPT and "quantization" in settings:
        return _as_object(settings["quantization"] or {}, f"quantization in {path}")
    return settings


def _as_object(value: object, where: str) -> Settings:
    if not isinstance(value, dict):
        raise damaged(f"{where} is not a JSON object")
    return value


def _method_of(settings: Settings) -> str:
    method = str(settings.get("quant_method") or "").lower()
    if method.startswith("modelopt") or (not method and "quant_algo" in settings):
        return "modelopt"
    if not method and (settings.get("load_in_4bit") or settings.get("load_in_8bit")):
        return "bitsandbytes"
    return method


def _check_block(encoding: Encoding) -> None:
    outputs, inputs = encoding.block
    kernels_take_it = inputs in (ALL, 16) or (inputs > 0 and inputs % 32 == 0)
    if not kernels_take_it or not (outputs == ALL or outputs > 0):
        raise UnsupportedError(f"{encoding} (a group must be 16 inputs, or a multiple of 32)")
