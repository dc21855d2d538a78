"""An inference server on which an agent's history is computed once."""

from typing import TYPE_CHECKING

from warmturn.api.results import (
    Change,
    Choice,
    Chunk,
    Explanation,
    Logprob,
    PartialCall,
    PromptLogprob,
    Result,
    ToolCall,
    Usage,
)
from warmturn.errors import (
    ConfigError,
    ContextOverflowError,
    ModelError,
    OverloadedError,
    RequestError,
    WarmturnError,
)

if TYPE_CHECKING:
    from warmturn.api.llm import LLM

__all__ = [
    "LLM",
    "Change",
    "Choice",
    "Chunk",
    "ConfigError",
    "ContextOverflowError",
    "Explanation",
    "Logprob",
    "ModelError",
    "OverloadedError",
    "PartialCall",
    "PromptLogprob",
    "RequestError",
    "Result",
    "ToolCall",
    "Usage",
    "WarmturnError",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        # LLM needs torch, which the cache policy and `--help` do without.
        if name == "LLM":
            from warmturn.api.llm import LLM

            return LLM
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
