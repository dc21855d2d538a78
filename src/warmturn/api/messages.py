"""Turns messages and tools in the Chat Completions form into a `Conversation`.

The Python API takes this form too. The server's other API dialects build on the helpers here, so
that a conversation renders to the same tokens whichever API it arrives through.

The names of the pydantic models, private ones included, are schema names in /openapi.json.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, Discriminator, Field, Tag, field_validator

from warmturn.api.chat_form import AllowedToolsChoice, ChatMessage, ChatTool
from warmturn.api.extensions import Extensions
from warmturn.api.guides import Guides
from warmturn.api.options import Fields
from warmturn.api.tools import MAX_TOOLS, ToolMode
from warmturn.chat.conversation import Conversation, Guide
from warmturn.errors import RequestError

MAX_MESSAGES = 16384


def check_conversation(conversation: Conversation) -> None:
    """Raise RequestError if the conversation breaks a rule that all the APIs share."""
    if len(conversation.messages) > MAX_MESSAGES:
        raise RequestError(f"a history may have at most {MAX_MESSAGES} messages", "messages")
    tools = conversation.all_tools
    if len(tools) > MAX_TOOLS:
        raise RequestError(f"a request may have at most {MAX_TOOLS} tools", "tools")
    names = {tool["function"]["name"] for tool in tools}
    allowed = names if conversation.allowed_tools is None else conversation.allowed_tools
    required = conversation.required_tool
    chosen = allowed if required is None else {required}
    if unknown := chosen - names:
        message = f"tool_choice names {min(unknown)!a}, which is not in tools"
        raise RequestError(message, "tool_choice")
    if required is not None and required not in allowed:
        raise RequestError(f"tool_choice names {required!a}, which was removed", "tool_choice")
    if conversation.tool_choice == "required" and not allowed:
        message = "tool_choice asks for a call, but there are no tools to call"
        raise RequestError(message, "tool_choice")


def constrain_text(
    conversation: Conversation, reply_format: "Format", param: str, guides: Guides
) -> Conversation:
    """Return the conversation with the form that its reply must have, or raise RequestError.

    `reply_format` is the API's own way to give that form, in the field `param`.
    """
    schema = reply_format.response_schema(param)
    form = guides.form()
    if form is None:
        return replace(conversation, response_schema=schema)
    if schema is not None:
        other = form.param if isinstance(form, Guide) else "a guide's JSON schema"
        raise RequestError(f"{param} and {other} both constrain the reply: give one", param)
    if isinstance(form, Guide):
        return replace(conversation, guide=form)
    return replace(conversation, response_schema=form)


class Format(Fields):
    """The form that the reply's text must have."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    definition: dict[str, Any] | None = Field(default=None, alias="schema")

    def response_schema(self, param: str) -> dict[str, Any] | None:
        """Return the reply's JSON schema, or None for free text. Errors name the field `param`."""
        if self.type == "text":
            return None
        if self.type == "json_object":
            return self.definition or {"type": "object"}  # llama.cpp's clients may give a schema
        if self.definition is None:
            raise RequestError(f"{param}: json_schema needs a schema", param)
        return self.definition


class _Schema(Fields):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Format):
    json_schema: _Schema | None = None

    def flattened(self) -> Format:
        """Return this format as the other APIs give it, with the schema at the top."""
        schema = self.json_schema.definition if self.json_schema else self.definition
        return Format(type=self.type, schema=schema)


def _kind_of_choice(choice: Any) -> str:
    if not isinstance(choice, Mapping):
        return "mode"
    return "allowed" if choice.get("type") == "allowed_tools" else "named"


_ToolChoice = Annotated[
    Annotated[ToolMode, Tag("mode")]
    | Annotated[ChatTool, Tag("named")]
    | Annotated[AllowedToolsChoice, Tag("allowed")],
    Discriminator(_kind_of_choice),
]


class _ReasoningSettings(Fields):
    """OpenRouter's `reasoning`, or the `thinking` of DeepSeek's and Z.ai's APIs."""

    type: str | None = None
    enabled: bool | None = None
    effort: str | None = None
    budget: int | None = Field(
        default=None, ge=0, validation_alias=AliasChoices("budget_tokens", "max_tokens")
    )

    @property
    def thinks(self) -> bool | None:
        return self.enabled if self.type is None else self.type != "disabled"


class History(Extensions):
    """The fields of a Chat Completions request that make up the conversation."""

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[ChatTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat()
    verbosity: str | None = None
    reasoning: _ReasoningSettings = Field(
        _ReasoningSettings(), validation_alias=AliasChoices("reasoning", "thinking")
    )

    @field_validator("reasoning", mode="before")
    @classmethod
    def _accept_a_switch(cls, reasoning: Any) -> Any:
        return {"enabled": reasoning} if isinstance(reasoning, bool) else reasoning

    @field_validator("messages", mode="before")
    @classmethod
    def _accept_sdk_objects(cls, messages: Any) -> Any:
        if not isinstance(messages, list | tuple):
            return messages
        return [
            message.model_dump() if isinstance(message, BaseModel) else message
            for message in messages
        ]

    def conversation(self) -> Conversation:
        """Return the conversation that these fields describe, or raise RequestError."""
        tools = [tool.details for tool in self.tools]
        adaptations = [sentence for entry in self.messages for sentence in entry.adaptations]
        variables = self.template_variables(self.reasoning.effort, self.reasoning.thinks)
        if self.verbosity:
            variables.setdefault("verbosity", self.verbosity)
        conversation = Conversation(
            messages=tuple(entry.message for entry in self.messages),
            tools=tuple(tool.definition() for tool in tools),
            variables=variables,
            tools_marked=any(tool.cache_control for tool in self.tools),
            adaptations=tuple(dict.fromkeys(adaptations)),
            strict_tools=frozenset(tool.name for tool in tools if tool.strict),
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_budget=self.reasoning.budget,
        )
        conversation = self._choose_tools(self.shape_reply(conversation))
        reply_format = self.response_format.flattened()
        conversation = constrain_text(conversation, reply_format, "response_format", self)
        check_conversation(conversation)
        return conversation

    def _choose_tools(self, conversation: Conversation) -> Conversation:
        choice = self.tool_choice
        if isinstance(choice, str):
            return replace(conversation, tool_choice=choice)
        if isinstance(choice, ChatTool):
            return replace(conversation, tool_choice="required", required_tool=choice.details.name)
        names = frozenset(tool.details.name for tool in choice.allowed_tools.tools)
        return replace(conversation, tool_choice=choice.allowed_tools.mode, allowed_tools=names)
