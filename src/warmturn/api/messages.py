"""Reads messages and tools in the Chat Completions form, which the Python API also takes."""

from typing import Any, Literal

from pydantic import BaseModel, Field, field_validator
from pydantic_core import from_json

from warmturn.api.options import Fields
from warmturn.chat.conversation import Conversation, Message, Role, ToolCall

MAX_MESSAGES = 16384
MAX_TOOLS = 2048


class _Function(Fields):
    name: str
    arguments: Any = ""


class _Call(Fields):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Function

    def read(self) -> ToolCall:
        arguments = self.function.arguments
        if isinstance(arguments, str):
            # A model may have written broken JSON. It stays text, for the template to judge.
            try:
                parsed = from_json(arguments.strip() or "{}")
            except (TypeError, ValueError):
                parsed = None
            arguments = parsed if isinstance(parsed, dict) else arguments
        return ToolCall(self.function.name, arguments, self.id)


class _Message(Fields):
    role: Role
    content: tuple[str, ...] = ()
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    name: str | None = None

    @field_validator("content", mode="plain")
    @classmethod
    def _read_content(cls, content: Any) -> tuple[str, ...]:
        if isinstance(content, str):
            return (content,)
        if not isinstance(content, list | tuple):
            raise ValueError("must be a string, a list of text parts or null")
        return tuple(_part_text(part) for part in content)

    def read(self) -> Message:
        reasoning = self.reasoning_content or self.reasoning or None
        calls = tuple(call.read() for call in self.tool_calls)
        return Message(self.role, self.content, reasoning, calls, self.tool_call_id, self.name)


def _part_text(part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if not isinstance(kind, str):
        raise ValueError("each part must be an object with a type")
    if kind not in ("text", "refusal"):
        raise ValueError(
            f"only text is served, not images, audio or files (found a part of type {kind[:64]!a})"
        )
    if not isinstance(text := part.get(kind), str):
        raise ValueError(f"a {kind} part needs a string in its {kind} field")
    return text


class History(Fields):
    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    # Left as they came: templates print them, so the order of their keys is part of the prompt.
    tools: list[dict[str, Any]] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    chat_template_kwargs: dict[str, Any] = Field({})

    @field_validator("messages", mode="before")
    @classmethod
    def _accept_sdk_objects(cls, messages: Any) -> Any:
        if not isinstance(messages, list | tuple):
            return messages
        return [m.model_dump() if isinstance(m, BaseModel) else m for m in messages]

    @field_validator("tools")
    @classmethod
    def _check_tools(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for index, tool in enumerate(tools):
            function = tool.get("function")
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise ValueError(f"tool {index} must be a function with a name")
        return tools

    def conversation(self) -> Conversation:
        messages = tuple(message.read() for message in self.messages)
        return Conversation(messages, tuple(self.tools), self.chat_template_kwargs)
