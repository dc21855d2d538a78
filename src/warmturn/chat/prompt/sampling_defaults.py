"""Reads the sampling settings that a checkpoint recommends."""

import json
from pathlib import Path
from typing import Any

from warmturn.chat.tokens.tokenizer import Tokenizer
from warmturn.core.request import Sampling
from warmturn.errors import ModelError

_FIELDS = ("temperature", "top_p", "top_k", "min_p", "presence_penalty", "repetition_penalty")


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in a checkpoint's JSON file, or an empty one if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (OSError, TypeError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error


def default_sampling(folder: Path, tokenizer: Tokenizer) -> Sampling:
    """Return the checkpoint's sampling settings, with all its end tokens as the stop tokens."""
    generation = read_json(folder / "generation_config.json")
    fields = {name: generation[name] for name in _FIELDS if generation.get(name) is not None}
    if generation.get("do_sample") is False:
        fields["temperature"] = 0.0
    eos = generation.get("eos_token_id")
    if eos is None:
        config = read_json(folder / "config.json")
        text_config = config.get("text_config") or {}
        eos = config.get("eos_token_id", text_config.get("eos_token_id"))
    configured = eos if isinstance(eos, list) else [eos]
    end_tokens = [*configured, tokenizer.hf_tokenizer.eos_token_id]
    stop_tokens = frozenset(token for token in end_tokens if token is not None)
    return Sampling(**fields, stop_tokens=stop_tokens)
