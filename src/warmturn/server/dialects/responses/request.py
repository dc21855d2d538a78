"""Validates a Responses request, and makes a `Conversation` of it."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from warmturn.api.extensions import Extensions
from warmturn.api.messages import Format, check_conversation, constrain_text
from warmturn.api.options import Fields, Options, validate
from warmturn.api.tools import ToolMode
from warmturn.chat.conversation import Conversation, Message
from warmturn.errors import RequestError
from warmturn.server.dialects.base import (
    TemplateFields,
    asks_for_format,
    refuse_if_asked,
    unsupported,
)
from warmturn.server.dialects.responses.declarations import Declarations, ToolChoice
from warmturn.server.dialects.responses.history import HistoryReader
from warmturn.server.dialects.responses.items import HostedItem, Input
from warmturn.server.dialects.responses.tools import ToolAdapter
from warmturn.server.dialects.sizes import check_sizes

_INCLUDE_LOGPROBS = "message.output_text.logprobs"
_USE_CHAT = "use /v1/chat/completions"
# The variables with which Qwen's and GLM's templates keep the reasoning of earlier turns.
_KEEP_REASONING = {"preserve_thinking": True, "clear_thinking": False}


class _Reasoning(Fields):
    effort: str | None = None
    context: str = "auto"  # whose reasoning the model is shown: "current_turn" or "all_turns"
    mode: str = "standard"


class _TextOptions(Fields):
    format: Format = Format()
    verbosity: str | None = None


class _CacheOptions(Fields):
    prewarm: bool = False


class _Compaction(Fields):
    compact_threshold: int | None = None


class State(TemplateFields):
    """Fields that are refused if set. Most need a server that stores responses or edits input."""

    previous_response_id: str | None = None
    conversation: Any = None
    prompt: Any = None
    background: bool = False
    truncation: Literal["disabled", "auto"] = "disabled"
    moderation: Any = None
    n: int = 1
    top_logprobs: int = 0
    logprobs: Any = None
    prompt_logprobs: Any = None
    response_format: Any = None

    def check(self) -> None:
        """Raise RequestError if the request asks for something that is not served."""
        for name in ("previous_response_id", "conversation", "prompt", "background"):
            if getattr(self, name):
                raise RequestError(
                    f"{name} is not supported, since no responses are stored. Send the whole "
                    "history in input: what was computed before is reused",
                    name,
                )
        if self.truncation == "auto":
            advice = "shorten the history when a request fails with context_length_exceeded"
            raise unsupported("truncation", "automatic truncation", advice)
        refuse_if_asked(
            ("moderation", self.moderation, "leave it out"),
            ("n", self.n != 1, _USE_CHAT),
            ("top_logprobs", self.top_logprobs, _USE_CHAT),
            ("logprobs", self.logprobs, _USE_CHAT),
            ("prompt_logprobs", self.prompt_logprobs is not None, _USE_CHAT),
            *self.template_refusals(),
            ("response_format", asks_for_format(self.response_format), "use text.format"),
        )


class Body(Extensions):
    """The fields of a Responses request that are served, apart from those of `Options`."""

    input: Input
    instructions: str = ""
    tools: Declarations = Field([])
    tool_choice: ToolMode | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    max_tool_calls: int | None = Field(None, ge=0)
    text: _TextOptions = _TextOptions()
    reasoning: _Reasoning = _Reasoning()
    include: list[str] = Field([], max_length=64, fail_fast=True)
    context_management: list[_Compaction] = Field([], max_length=64, fail_fast=True)
    prompt_cache_options: _CacheOptions = _CacheOptions()
    stream: bool = False
    max_output_tokens: int | None = Field(None, ge=-1)
    include_reasoning: bool = True  # vLLM's extension

    @property
    def compact_threshold(self) -> int | None:
        """The length of prompt past which the request asks the server to compact its history."""
        thresholds = [entry.compact_threshold for entry in self.context_management]
        return min(filter(None, thresholds), default=None)

    def check(self) -> None:
        """Raise RequestError if one of these fields has a value that is not served."""
        if _INCLUDE_LOGPROBS in self.include:
            raise unsupported("include", _INCLUDE_LOGPROBS, _USE_CHAT)
        if self.reasoning.mode != "standard":
            raise unsupported("reasoning.mode", 'a reasoning mode other than "standard"')
        last = self.input[-1]
        if isinstance(last, HostedItem) and last.type == "compaction_trigger":
            raise unsupported("input", last.type, "ask the model for a summary")

    def options(self, data: dict[str, Any]) -> Options:
        """Return the sampling options in `data`, the whole body."""
        translated: dict[str, Any] = {"logprobs": None}
        if self.prompt_cache_options.prewarm:
            translated["max_tokens"] = 0
        elif self.max_output_tokens is not None:
            translated["max_tokens"] = self.max_output_tokens
        return validate(Options, data | translated)

    def conversation(self, tools: ToolAdapter) -> Conversation:
        """Return the conversation that these fields describe, or raise RequestError."""
        history = HistoryReader(self.instructions, self.input, tools)
        messages = history.messages
        if not messages:
            raise RequestError("input has no messages: add one", "input")
        if self.reasoning.context == "current_turn":
            messages = _without_earlier_reasoning(messages)
        conversation = Conversation(
            messages=tuple(messages),
            tools=tuple(tools.functions),
            variables=self._variables(history.effort or self.reasoning.effort),
            adaptations=tuple(history.adaptations),
            parallel_tool_calls=self.parallel_tool_calls,
        )
        conversation = self.shape_reply(conversation)
        reply_format = history.format or self.text.format
        conversation = constrain_text(conversation, reply_format, "text.format", self)
        conversation = tools.constrain(conversation, self.tool_choice)
        check_conversation(conversation)
        check_sizes(conversation)
        return conversation

    def _variables(self, effort: str | None) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        if self.text.verbosity:
            variables["verbosity"] = self.text.verbosity
        if self.reasoning.context == "all_turns":
            variables |= _KEEP_REASONING
        return variables | self.template_variables(effort)


def _without_earlier_reasoning(messages: list[Message]) -> list[Message]:
    """Return the messages with no reasoning before the user's last one."""
    turns = [index for index, message in enumerate(messages) if message.role == "user"]
    start = max(turns, default=0)
    return [replace(message, reasoning=None) for message in messages[:start]] + messages[start:]
