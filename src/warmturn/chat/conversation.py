"""The one form that every API dialect's history takes before it is rendered."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Role = Literal["system", "developer", "user", "assistant", "tool"]
INSTRUCTING: tuple[Role, ...] = ("system", "developer")


@dataclass(frozen=True)
class ToolCall:
    name: str
    # Text only where the client's arguments were not a JSON object.
    arguments: Mapping[str, Any] | str
    id: str | None = None


@dataclass(frozen=True)
class Message:
    role: Role
    parts: tuple[str, ...] = ()  # the content's text, in the blocks in which it came
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    name: str | None = None
    marked: bool = False  # the client expects a later prompt to share everything up to its end
    # Where markers begin that the model sampled as tokens. Adapting to a template sets these.
    sampled_in_content: tuple[int, ...] = ()
    sampled_in_reasoning: tuple[int, ...] = ()


@dataclass(frozen=True)
class Size:
    """Of all that a conversation gives its template."""

    values: int = 0  # messages, and the keys and values in tools, calls and variables
    characters: int = 0


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    # Each is {"type": "function", "function": {"name", "description", "parameters"}}.
    tools: tuple[Mapping[str, Any], ...] = ()
    # Further variables for the template, such as `enable_thinking`.
    variables: Mapping[str, Any] = field(default_factory=dict)
    tools_marked: bool = False
    # What the reply must be. `required_tool` names the one function that it must call.
    tool_choice: Literal["auto", "none", "required"] = "auto"
    required_tool: str | None = None
    parallel_tool_calls: bool = True
    response_schema: Mapping[str, Any] | None = None  # a JSON schema
    size: Size = Size()  # adapting to a template measures it
