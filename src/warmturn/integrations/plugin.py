"""What every plug-in needs of the engine that it runs in."""

import inspect
import logging
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from warmturn.errors import ConfigError
from warmturn.integrations.boundaries import Boundaries

log = logging.getLogger(__name__)

TESTED = {"vllm": ("0.35.0",), "sglang": ("1.0.1",)}


def require_version(engine: str) -> None:
    found = version(engine)
    if found.partition("+")[0] not in TESTED[engine]:
        tested = ", ".join(TESTED[engine])
        raise ConfigError(f"warmturn's plug-ins are tested with {engine} {tested}, not {found}")


def require(owner: Any, members: Mapping[str, str | None]) -> None:
    """Refuse an engine in which `owner` lacks a member, or a method has other parameters."""
    name = getattr(owner, "__name__", type(owner).__name__)
    for member, expected in members.items():
        if not hasattr(owner, member):
            raise ConfigError(f"this engine's interface has changed: {name} has no {member}")
        if expected is not None:
            names = inspect.signature(getattr(owner, member)).parameters
            if (found := " ".join(each for each in names if each != "self")) != expected:
                raise ConfigError(
                    f"this engine's interface has changed: {name}.{member} takes ({found}), "
                    f"where warmturn expects ({expected})"
                )


def load_boundaries(path: str | None, **options: Any) -> Boundaries | None:
    """From the engine's own tokenizer and its chat template."""
    try:
        from transformers import AutoTokenizer

        if path:
            return Boundaries(AutoTokenizer.from_pretrained(path, **options))
    except Exception as error:  # tokenizers raises bare Exceptions
        log.warning("cannot load the tokenizer, so no message boundary is known: %s", error)
    return None


def stop_reason(boundaries: Boundaries | None, reason: str, reply: Sequence[int]) -> str:
    calls = boundaries and reason == "stop" and not boundaries.call_tokens.isdisjoint(reply)
    return "tool_use" if calls else reason
