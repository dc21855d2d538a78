"""Turns the keyword arguments of `LLM` into `Settings`."""

from collections.abc import Mapping
from dataclasses import fields
from difflib import get_close_matches
from math import isfinite
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError

from warmturn.api.preflight import prepare_machine
from warmturn.errors import ConfigError
from warmturn.settings import (
    SIZE_SETTINGS,
    Settings,
    lmcache_url,
    naming,
    offloads_to_lmcache,
    parse_dtype,
    parse_kv_cache_dtype,
    parse_size,
)

_VLLM_HOST_CACHE = "kv_offloading_size"  # vLLM's name for `host_cache`, given in GiB
_VLLM_BACKEND = "kv_offloading_backend"
# Other keywords of vLLM's `LLM`, with the settings that an error suggests in their place.
_VLLM_KEYWORDS = {
    "max_model_len": "max_context",
    "max_num_seqs": "max_running",
    "max_num_batched_tokens": "step_tokens",
    "gpu_memory_utilization": "device_cache",
}


def read_settings(keywords: Mapping[str, Any]) -> Settings:
    """Return the settings that the keyword arguments describe, or raise ConfigError.

    A value is a string as on the command line, or a Python value. None means the default.
    The settings are also checked against this machine, whose threads they set.
    """
    settings = _validate(keywords)
    prepare_machine(settings)
    return settings


def _validate(keywords: Mapping[str, Any]) -> Settings:
    known = {field.name: field for field in fields(Settings)}
    if unknown := keywords.keys() - known.keys() - {_VLLM_HOST_CACHE, _VLLM_BACKEND}:
        raise ConfigError(f"{min(unknown)} is not a setting: {_suggest(min(unknown), list(known))}")
    given = {name: value for name, value in keywords.items() if value is not None}
    if offloads_to_lmcache(given.pop(_VLLM_BACKEND, None)):
        url = str(given.get("remote_cache", ""))
        given["remote_cache"] = lmcache_url(url, given.pop(_VLLM_HOST_CACHE, None))
    if _VLLM_HOST_CACHE in given:
        if "host_cache" in given:
            raise ConfigError(f"host_cache and {_VLLM_HOST_CACHE} are the same budget: give one")
        gibibytes = given.pop(_VLLM_HOST_CACHE)
        given["host_cache"] = _size_in_bytes(_VLLM_HOST_CACHE, f"{gibibytes}GiB")
    for name, value in given.items():
        # pydantic would read True as 1, and an empty path as the working folder.
        if value is True and known[name].type not in (bool, bool | None):
            raise ConfigError(f"{name} needs a value, not True")
        if name in ("cache_dir", "record_trace", "chat_template", "mmproj") and value == "":
            raise ConfigError(f"{name} is an empty path")
        if name in SIZE_SETTINGS:
            given[name] = _size_in_bytes(name, value)
        elif isinstance(value, torch.device | torch.dtype):
            given[name] = str(value).removeprefix("torch.")
        elif name == "dtype" and isinstance(value, str):
            given[name] = parse_dtype(value)
        if name == "kv_cache_dtype" and isinstance(given[name], str):
            given[name] = parse_kv_cache_dtype(given[name])
    try:
        return TypeAdapter(Settings).validate_python(given)
    except ValidationError as error:
        first = error.errors()[0]
        message = first["msg"].removeprefix("Value error, ")
        if first["loc"]:
            message = f"{first['loc'][0]}: {message}"
        raise ConfigError(message) from None


def _suggest(unknown: str, known: list[str]) -> str:
    if unknown in _VLLM_KEYWORDS:
        return f"use {_VLLM_KEYWORDS[unknown]}"
    if nearest := get_close_matches(unknown, known, n=1):
        return f"did you mean {nearest[0]}?"
    return f"choose from {', '.join(known)}"


def _size_in_bytes(name: str, size: Any) -> Any:
    """Convert a string such as "4GiB", or a float, to bytes. Leave other values for pydantic."""
    if isinstance(size, float) and isfinite(size):
        return int(size)
    if not isinstance(size, str):
        return size
    with naming(name):
        return parse_size(size)
