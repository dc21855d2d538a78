"""Validates a Messages request, and makes a `Conversation` of it."""

from dataclasses import replace
from typing import Any, Literal, NamedTuple

from pydantic import Field

from warmturn.api.caller import DEFAULT_CALLER, Caller
from warmturn.api.extensions import Extensions
from warmturn.api.messages import (
    MAX_MESSAGES,
    Format,
    check_conversation,
    constrain_text,
)
from warmturn.api.options import Fields, Options, Stops, validate
from warmturn.api.tools import MAX_TOOLS, ToolMode, ToolName
from warmturn.chat.conversation import Conversation
from warmturn.errors import RequestError
from warmturn.server.dialects.anthropic.blocks import InnerContent, Markable, Turn
from warmturn.server.dialects.anthropic.context_edits import ContextManagement
from warmturn.server.dialects.anthropic.history import read_history
from warmturn.server.dialects.anthropic.tools import Definition, ToolCatalog
from warmturn.server.dialects.base import (
    Json,
    ServedModel,
    TemplateFields,
    asks_for_format,
    refuse_if_asked,
)
from warmturn.server.dialects.sizes import check_sizes

_TOOL_MODES: dict[str, ToolMode] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}
# Claude Code sends the second of these to turn thinking off, if a model refuses the first.
_THINKING_OFF = ("disabled", "between_tools")


class _ToolChoice(Fields):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False


class _Thinking(Fields):
    type: str
    budget_tokens: int | None = Field(None, ge=0)
    display: str | None = None


class _Output(Fields):
    effort: str | None = None
    format: Format | None = None
    task_budget: Any = None


class _Thread(Fields):
    previous_message_id: str | None = None


class _Resumption(Fields):
    token: str | None = None


class ReadPrompt(NamedTuple):
    conversation: Conversation
    applied_edits: list[Json]  # what `context_management` did
    sent_whole: set[str]  # the tools whose calls must not be streamed


class Prompt(Markable, Extensions, TemplateFields):
    """The fields of a Messages request that make up the conversation. `count_tokens` takes them."""

    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: InnerContent = Field([])
    tools: list[Definition] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _Output = _Output()
    output_format: Format = Format()  # the older name of output_config.format
    context_management: ContextManagement = ContextManagement()
    # These are refused if they ask for anything.
    mcp_servers: Any = None
    response_format: Any = None
    thread: _Thread = _Thread()
    resumption: _Resumption = _Resumption()

    def conversation(self, model: ServedModel, caller: Caller = DEFAULT_CALLER) -> Conversation:
        """Return the conversation that these fields describe, or raise RequestError."""
        return self.read(model, caller).conversation

    def read(self, model: ServedModel, caller: Caller = DEFAULT_CALLER) -> ReadPrompt:
        """Like `conversation`, with what else a reply needs to know."""
        self._check()
        tools = ToolCatalog(model, self.tools)
        conversation = read_history(self.system, self.messages, tools)
        if self.cache_control:  # on the request itself, it marks the last message
            *earlier, last = conversation.messages
            conversation = replace(conversation, messages=(*earlier, replace(last, marked=True)))
        conversation = tools.add_tools(self._with_reply_settings(conversation))
        check_conversation(conversation)
        check_sizes(conversation)
        conversation, applied_edits = self.context_management.apply(
            conversation, lambda edited: model.service.count_tokens(edited, caller)
        )
        return ReadPrompt(conversation, applied_edits, tools.sent_whole)

    def _check(self) -> None:
        if self.tool_choice.type == "tool" and self.tool_choice.name is None:
            raise RequestError("a tool_choice of type tool needs a name", "tool_choice")
        resend = "send the whole history in messages"
        refuse_if_asked(
            ("mcp_servers", self.mcp_servers, "connect from the client, and send the tools"),
            *self.template_refusals(),
            ("response_format", asks_for_format(self.response_format), "use output_config.format"),
            ("thread.previous_message_id", self.thread.previous_message_id, resend),
            ("resumption.token", self.resumption.token, resend),
            ("output_config.task_budget", self.output_config.task_budget, "use max_tokens"),
        )

    def _with_reply_settings(self, conversation: Conversation) -> Conversation:
        effort = self.output_config.effort
        for turn in self.messages:  # a system message may change it
            effort = turn.output_config.effort or effort
        thinks = None if self.thinking is None else self.thinking.type not in _THINKING_OFF
        choice = self.tool_choice
        conversation = replace(
            conversation,
            variables=self.template_variables(effort, thinks),
            tool_choice=_TOOL_MODES[choice.type],
            required_tool=choice.name if choice.type == "tool" else None,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            reasoning_budget=self.thinking.budget_tokens if self.thinking and thinks else None,
        )
        conversation = self.shape_reply(conversation)
        reply_format = self.output_config.format or self.output_format
        return constrain_text(conversation, reply_format, "output_config.format", self)


class Body(Prompt):
    """A whole Messages request, apart from the sampling fields that `Options` has."""

    stream: bool = False
    stop_sequences: Stops = Field([])
    # These are refused if they ask for anything.
    compaction: Any = None
    container: Any = None

    def options(self, data: Json) -> Options:
        """Return the options in `data`, the body that this was read from, or raise RequestError."""
        options = validate(Options, data | {"stop": self.stop_sequences or data.get("stop")})
        use_chat = "use /v1/chat/completions"
        refuse_if_asked(
            ("compaction", self.compaction, "ask for a summary in a user message"),
            ("container", self.container, "this server runs no code, so leave it out"),
            ("n", options.n > 1, use_chat),
            ("logprobs", data.get("logprobs"), use_chat),
            ("prompt_logprobs", options.prompt_logprobs is not None, use_chat),
        )
        return options
