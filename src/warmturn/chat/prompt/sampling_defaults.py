"""Reads the sampling settings that a checkpoint recommends."""

import json
from pathlib import Path
from typing import Any

from gguf import Keys

from warmturn.chat.tokens.formats.gguf import gguf_end_tokens
from warmturn.chat.tokens.tokenizer import Tokenizer
from warmturn.core.request import Sampling
from warmturn.errors import ModelError
from warmturn.models.gguf.file import GgufModel, open_gguf

_FIELDS = ("temperature", "top_p", "top_k", "min_p", "presence_penalty", "repetition_penalty")
_GGUF_KEYS = {
    "temperature": Keys.General.SAMPLING_TEMP,
    "top_p": Keys.General.SAMPLING_TOP_P,
    "top_k": Keys.General.SAMPLING_TOP_K,
    "min_p": Keys.General.SAMPLING_MIN_P,
    "repetition_penalty": Keys.General.SAMPLING_PENALTY_REPEAT,
}
_FLOAT32_DECIMALS = 6  # a GGUF file holds 0.95 as 0.949999988


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in a checkpoint's JSON file, or an empty one if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (OSError, TypeError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error


def default_sampling(path: Path, tokenizer: Tokenizer) -> Sampling:
    """Return a model's sampling settings, with all its end tokens as the stop tokens."""
    if path.is_file():
        fields, ends = _from_gguf(open_gguf(path), tokenizer)
    else:
        fields, ends = _from_folder(path)
    end_tokens = [*ends, tokenizer.hf_tokenizer.eos_token_id]
    stop_tokens = frozenset(token for token in end_tokens if token is not None)
    return Sampling(**fields, stop_tokens=stop_tokens)


def _from_folder(folder: Path) -> tuple[dict[str, Any], list[Any]]:
    generation = read_json(folder / "generation_config.json")
    fields = {name: generation[name] for name in _FIELDS if generation.get(name) is not None}
    if generation.get("do_sample") is False:
        fields["temperature"] = 0.0
    eos = generation.get("eos_token_id")
    if eos is None:
        config = read_json(folder / "config.json")
        text_config = config.get("text_config") or {}
        eos = config.get("eos_token_id", text_config.get("eos_token_id"))
    return fields, eos if isinstance(eos, list) else [eos]


def _from_gguf(model: GgufModel, tokenizer: Tokenizer) -> tuple[dict[str, Any], list[Any]]:
    fields = {}
    for name, key in _GGUF_KEYS.items():
        if key in model.metadata:
            value = model.metadata[key]
            if not isinstance(value, int | float):
                raise ModelError(f"{model.path} is damaged: its {key} is not a number")
            fields[name] = round(value, _FLOAT32_DECIMALS)
    return fields, list(gguf_end_tokens(model, tokenizer.hf_tokenizer))
