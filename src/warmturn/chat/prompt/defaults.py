"""What a checkpoint says about how to sample from it."""

import json
from pathlib import Path
from typing import Any

from warmturn.chat.tokens.tokenizer import Tokenizer
from warmturn.core.request import Sampling
from warmturn.errors import ModelError

_FIELDS = ("temperature", "top_p", "top_k", "min_p", "presence_penalty", "repetition_penalty")


def read_json(path: Path) -> dict[str, Any]:
    """The object in an optional file of a checkpoint."""
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (OSError, TypeError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error


def default_sampling(folder: Path, tokenizer: Tokenizer) -> Sampling:
    generation = read_json(folder / "generation_config.json")
    fields = {name: generation[name] for name in _FIELDS if generation.get(name) is not None}
    if generation.get("do_sample") is False:
        fields["temperature"] = 0.0
    ends = generation.get("eos_token_id")
    if ends is None:
        config = read_json(folder / "config.json")
        ends = config.get("eos_token_id", (config.get("text_config") or {}).get("eos_token_id"))
    ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.stock.eos_token_id]
    return Sampling(**fields, stop_tokens=frozenset(end for end in ends if end is not None))
