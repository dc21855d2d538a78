"""Reads messages and tools in the Chat Completions form, which the Python API also takes.

The other dialects build on the public pieces, so that one history always renders the same tokens.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, field_validator
from pydantic_core import from_json

from warmturn.api.options import Fields
from warmturn.chat.conversation import Conversation, Message, Role, ToolCall
from warmturn.errors import RequestError

MAX_MESSAGES = 16384
MAX_TOOLS = 2048
MAX_PARTS = 4096  # of one message

_MEDIA = ("image", "audio", "video", "file", "document")

ToolName = Annotated[str, Field(min_length=1, max_length=256)]
Mode = Literal["auto", "none", "required"]


def text_parts(kind: str, parts: Any) -> BeforeValidator:
    """Lets a string stand for `parts`, a list, as one part of type `kind`. Refuses media."""

    def read(content: Any) -> Any:
        if isinstance(content, str):
            return [{"type": kind, "text": content}]
        for part in content[:MAX_PARTS] if isinstance(content, list | tuple) else ():
            found = str(part.get("type"))[:64] if isinstance(part, Mapping) else ""
            if any(word in found for word in _MEDIA):
                raise ValueError(
                    "only text is served, not images, audio or files "
                    f"(found a part of type {found!a})"
                )
        return content

    return BeforeValidator(read, json_schema_input_type=str | parts)


def define_tool(name: str, description: str | None, parameters: Any) -> dict[str, Any]:
    """Templates print this, so the order of its keys is part of the prompt."""
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def read_arguments(arguments: Any) -> Any:
    """A model may have written broken JSON. That stays text, for the template to judge."""
    if not isinstance(arguments, str):
        return arguments
    try:
        parsed = from_json(arguments.strip() or "{}")
    except (TypeError, ValueError):
        return arguments
    return parsed if isinstance(parsed, dict) else arguments


def template_variables(
    given: Mapping[str, Any], effort: str | None, thinking: bool | None = None
) -> dict[str, Any]:
    """Add a request's reasoning settings under the names that templates know. `given` wins."""
    if effort == "none":
        effort, thinking = None, False
    variables = {"reasoning_effort": effort or None, "enable_thinking": thinking}
    return {**{name: value for name, value in variables.items() if value is not None}, **given}


def checked(conversation: Conversation) -> Conversation:
    """Refuse what no dialect allows."""
    if len(conversation.messages) > MAX_MESSAGES:
        raise RequestError(f"a history may have at most {MAX_MESSAGES} messages", "messages")
    if len(conversation.tools) > MAX_TOOLS:
        raise RequestError(f"a request may have at most {MAX_TOOLS} tools", "tools")
    names = [tool["function"]["name"] for tool in conversation.tools]
    if conversation.tool_choice == "required" and not names:
        raise RequestError("tool_choice asks for a call, but there are no tools", "tool_choice")
    if (name := conversation.required_tool) is not None and name not in names:
        raise RequestError(f"tool_choice names {name!a}, which is not in tools", "tool_choice")
    return conversation


class Format(Fields):
    """What the reply's text must be."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    given: dict[str, Any] | None = Field(default=None, alias="schema")

    def read(self, param: str) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.given is None:
            raise RequestError(f"{param}: json_schema needs a schema", param)
        return self.given


class _Schema(Fields):
    given: dict[str, Any] = Field(alias="schema")


class _ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema | None = None

    def read(self) -> dict[str, Any] | None:
        schema = self.json_schema.given if self.json_schema else None
        return Format(type=self.type, schema=schema).read("response_format")


class _Invocation(Fields):
    name: str
    arguments: str | dict[str, Any] = ""


class _Call(Fields):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Invocation

    def read(self) -> ToolCall:
        return ToolCall(self.function.name, read_arguments(self.function.arguments), self.id)


class _Text(Fields):
    type: Literal["text"]
    text: str
    cache_control: dict[str, Any] | None = None


class _Refusal(Fields):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")
    cache_control: dict[str, Any] | None = None


_Parts = Annotated[
    list[Annotated[_Text | _Refusal, Field(discriminator="type")]],
    Field(max_length=MAX_PARTS, fail_fast=True),
]


class _Message(Fields):
    role: Role
    content: Annotated[_Parts, text_parts("text", _Parts)] = Field([])
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] = Field([], max_length=MAX_PARTS, fail_fast=True)
    tool_call_id: str | None = None
    name: str | None = None

    def read(self) -> Message:
        return Message(
            self.role,
            tuple(part.text for part in self.content),
            self.reasoning_content or self.reasoning or None,
            tuple(call.read() for call in self.tool_calls),
            self.tool_call_id,
            self.name,
            marked=any(part.cache_control for part in self.content),
        )


class _Function(Fields):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(Fields):
    type: Literal["function"] = "function"
    function: _Function
    cache_control: dict[str, Any] | None = None


class _Choice(Fields):
    type: Literal["function"] = "function"
    function: _Function


class History(Fields):
    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[_Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Mode | _Choice = "auto"
    parallel_tool_calls: bool = True
    response_format: _ResponseFormat = _ResponseFormat()
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field({})

    @field_validator("messages", mode="before")
    @classmethod
    def _accept_sdk_objects(cls, messages: Any) -> Any:
        if not isinstance(messages, list | tuple):
            return messages
        return [m.model_dump() if isinstance(m, BaseModel) else m for m in messages]

    def conversation(self) -> Conversation:
        choice, functions = self.tool_choice, [tool.function for tool in self.tools]
        conversation = Conversation(
            tuple(message.read() for message in self.messages),
            tuple(define_tool(f.name, f.description, f.parameters) for f in functions),
            template_variables(self.chat_template_kwargs, self.reasoning_effort),
            tools_marked=any(tool.cache_control for tool in self.tools),
            tool_choice=choice if isinstance(choice, str) else "required",
            required_tool=None if isinstance(choice, str) else choice.function.name,
            parallel_tool_calls=self.parallel_tool_calls,
            response_schema=self.response_format.read(),
        )
        return checked(conversation)
