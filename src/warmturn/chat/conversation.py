"""The one form that every API dialect's history takes before it is rendered."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Role = Literal["system", "developer", "user", "assistant", "tool"]
SYSTEM_ROLES: tuple[Role, ...] = ("system", "developer")


@dataclass(frozen=True)
class ToolCall:
    name: str
    # This is a string only if the client's arguments were not a JSON object.
    arguments: Mapping[str, Any] | str
    id: str | None = None


@dataclass(frozen=True)
class Message:
    role: Role
    parts: tuple[str, ...] = ()  # the content's text, one string for each block the client sent
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    name: str | None = None
    # The client expects a later prompt to share everything up to the end of this message.
    marked: bool = False
    # The character positions of the markers that the model sampled as single tokens.
    # `Template.adapt` sets these: see `prompt/sampled_markers.py`.
    sampled_in_content: tuple[int, ...] = ()
    sampled_in_reasoning: tuple[int, ...] = ()


@dataclass(frozen=True)
class Size:
    """How much data a conversation gives its template."""

    values: int = 0  # messages, plus the keys and values in tools, calls and variables
    characters: int = 0


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    # Each is {"type": "function", "function": {"name", "description", "parameters"}}.
    tools: tuple[Mapping[str, Any], ...] = ()
    # Further variables for the template, such as `enable_thinking`.
    variables: Mapping[str, Any] = field(default_factory=dict)
    tools_marked: bool = False  # as `Message.marked`, for the end of the tools
    # The next four fields constrain the reply.
    tool_choice: Literal["auto", "none", "required"] = "auto"
    required_tool: str | None = None  # the name of the one function that the reply must call
    parallel_tool_calls: bool = True
    response_schema: Mapping[str, Any] | None = None  # a JSON schema
    size: Size = Size()  # `Template.adapt` sets this
