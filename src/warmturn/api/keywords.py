"""Turns the keyword arguments of `LLM` into `Settings`."""

from collections.abc import Mapping
from dataclasses import fields
from math import isfinite
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError

from warmturn.errors import ConfigError
from warmturn.settings import SIZE_SETTINGS, Settings, parse_size

_VLLM_HOST_CACHE = "kv_offloading_size"  # vLLM's name for `host_cache`, given in GiB


def read_settings(keywords: Mapping[str, Any]) -> Settings:
    """Return the settings that the keyword arguments describe, or raise ConfigError.

    A value is a string as on the command line, or a Python value. None means the default.
    """
    known = {field.name: field for field in fields(Settings)}
    if unknown := keywords.keys() - known.keys() - {_VLLM_HOST_CACHE}:
        raise ConfigError(f"{min(unknown)} is not a setting: choose from {', '.join(known)}")
    given = {name: value for name, value in keywords.items() if value is not None}
    if _VLLM_HOST_CACHE in given:
        if "host_cache" in given:
            raise ConfigError(f"host_cache and {_VLLM_HOST_CACHE} are the same budget: give one")
        gibibytes = given.pop(_VLLM_HOST_CACHE)
        given["host_cache"] = _size_in_bytes(_VLLM_HOST_CACHE, f"{gibibytes}GiB")
    for name, value in given.items():
        # pydantic would read True as 1, and an empty path as the working folder.
        if value is True and known[name].type is not bool:
            raise ConfigError(f"{name} needs a value, not True")
        if name in ("cache_dir", "record_trace") and value == "":
            raise ConfigError(f"{name} is an empty path")
        if name in SIZE_SETTINGS:
            given[name] = _size_in_bytes(name, value)
        elif isinstance(value, torch.device | torch.dtype):
            given[name] = str(value).removeprefix("torch.")
    try:
        return TypeAdapter(Settings).validate_python(given)
    except ValidationError as error:
        first = error.errors()[0]
        message = first["msg"].removeprefix("Value error, ")
        if first["loc"]:
            message = f"{first['loc'][0]}: {message}"
        raise ConfigError(message) from None


def _size_in_bytes(name: str, size: Any) -> Any:
    """Convert a string such as "4GiB", or a float, to bytes. Leave other values for pydantic."""
    if isinstance(size, float) and isfinite(size):
        return int(size)
    if not isinstance(size, str):
        return size
    try:
        return parse_size(size)
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None
