"""Turns messages and tools in the Chat Completions form into a `Conversation`.

The Python API takes this form too. The server's other API dialects build on the helpers here, so
that a conversation renders to the same tokens whichever API it arrives through.

The names of the pydantic models, private ones included, are schema names in /openapi.json.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, field_validator

from warmturn.api.content import MAX_PARTS as MAX_PARTS
from warmturn.api.content import Content, adaptations_of
from warmturn.api.options import Fields
from warmturn.api.surrogates import mend, parse_json
from warmturn.chat.conversation import Conversation, Message, Role, ToolCall
from warmturn.errors import RequestError

MAX_MESSAGES = 16384
MAX_TOOLS = 2048

# A content part whose type has one of these words in it is not text.
_MEDIA_WORDS = ("image", "audio", "video", "file", "document")
_MAX_TYPE_LENGTH = 64  # characters of a part's type that are checked, and quoted in an error

ToolName = Annotated[str, Field(min_length=1, max_length=256), BeforeValidator(mend)]
ToolMode = Literal["auto", "none", "required"]


def text_parts(text_type: str, list_annotation: Any) -> BeforeValidator:
    """Return a validator for content that is either a string or a list of parts.

    The validator turns a string into one part whose type is `text_type`, and refuses media parts.
    `list_annotation` is the type of the list, for the OpenAPI document.
    """

    def read(content: Any) -> Any:
        if isinstance(content, str):
            return [{"type": text_type, "text": content}]
        if isinstance(content, list | tuple):
            for part in content[:MAX_PARTS]:
                _refuse_media(part)
        return content

    return BeforeValidator(read, json_schema_input_type=str | list_annotation)


def _refuse_media(part: Any) -> None:
    if not isinstance(part, Mapping):
        return
    part_type = str(part.get("type"))[:_MAX_TYPE_LENGTH]
    if any(word in part_type for word in _MEDIA_WORDS):
        raise ValueError(
            f"only text is served, not images, audio or files (found a part of type {part_type!a})"
        )


def define_tool(name: str, description: str | None, parameters: Any) -> dict[str, Any]:
    """Return a tool's definition in the form that chat templates take.

    Templates print it as JSON, so the order of the keys is part of the prompt.
    """
    function: dict[str, Any] = {"name": name}
    if description is not None:
        function["description"] = description
    if parameters is not None:
        function["parameters"] = parameters
    return {"type": "function", "function": function}


def read_arguments(arguments: Any) -> Any:
    """Parse the arguments of an earlier tool call, if they are a JSON object in a string.

    The model may have written broken JSON. That stays a string, which the template may accept.
    """
    if not isinstance(arguments, str):
        return arguments
    try:
        parsed = parse_json(arguments.strip() or "{}").as_sent
    except ValueError:
        return arguments
    return parsed if isinstance(parsed, dict) else arguments


def template_variables(
    template_kwargs: Mapping[str, Any], effort: str | None, thinking: bool | None = None
) -> dict[str, Any]:
    """Return the chat template's variables for a request.

    The reasoning settings get the names that templates know. `template_kwargs` overrides them.
    """
    variables: dict[str, Any] = {}
    if effort == "none":
        thinking = False
    elif effort:
        variables["reasoning_effort"] = effort
    if thinking is not None:
        variables["enable_thinking"] = thinking
    variables.update(template_kwargs)
    return variables


def check_conversation(conversation: Conversation) -> None:
    """Raise RequestError if the conversation breaks a rule that all the APIs share."""
    if len(conversation.messages) > MAX_MESSAGES:
        raise RequestError(f"a history may have at most {MAX_MESSAGES} messages", "messages")
    if len(conversation.all_tools) > MAX_TOOLS:
        raise RequestError(f"a request may have at most {MAX_TOOLS} tools", "tools")
    names = [tool["function"]["name"] for tool in conversation.all_tools]
    if conversation.tool_choice == "required" and not names:
        raise RequestError("tool_choice asks for a call, but there are no tools", "tool_choice")
    required = conversation.required_tool
    if required is not None and required not in names:
        raise RequestError(f"tool_choice names {required!a}, which is not in tools", "tool_choice")


class Format(Fields):
    """The form that the reply's text must have."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    definition: dict[str, Any] | None = Field(default=None, alias="schema")

    def response_schema(self, param: str) -> dict[str, Any] | None:
        """Return the reply's JSON schema, or None for free text. Errors name the field `param`."""
        if self.type == "text":
            return None
        if self.type == "json_object":
            return {"type": "object"}
        if self.definition is None:
            raise RequestError(f"{param}: json_schema needs a schema", param)
        return self.definition


class _Schema(Fields):
    definition: dict[str, Any] = Field(alias="schema")


class _ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema | None = None

    def response_schema(self) -> dict[str, Any] | None:
        schema = self.json_schema.definition if self.json_schema else None
        return Format(type=self.type, schema=schema).response_schema("response_format")


class _Invocation(Fields):
    name: str
    arguments: str | dict[str, Any] = ""


class _Call(Fields):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Invocation

    def to_tool_call(self) -> ToolCall:
        return ToolCall(self.function.name, read_arguments(self.function.arguments), self.id)


class _Message(Fields):
    role: Role
    content: Content = Field([])
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] = Field([], max_length=MAX_PARTS, fail_fast=True)
    tool_call_id: str | None = None
    name: str | None = None

    def to_message(self) -> Message:
        return Message(
            role=self.role,
            parts=tuple(part.text for part in self.content),
            reasoning=self.reasoning_content or self.reasoning or None,
            tool_calls=tuple(call.to_tool_call() for call in self.tool_calls),
            tool_call_id=self.tool_call_id,
            name=self.name,
            marked=any(part.marked for part in self.content),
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
    """The fields of a Chat Completions request that make up the conversation."""

    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[_Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolMode | _Choice = "auto"
    parallel_tool_calls: bool = True
    response_format: _ResponseFormat = _ResponseFormat()
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field({})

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
        tools = tuple(
            define_tool(tool.function.name, tool.function.description, tool.function.parameters)
            for tool in self.tools
        )
        if isinstance(self.tool_choice, str):
            tool_mode = self.tool_choice
            required_tool = None
        else:
            tool_mode = "required"
            required_tool = self.tool_choice.function.name
        conversation = Conversation(
            messages=tuple(message.to_message() for message in self.messages),
            tools=tools,
            variables=template_variables(self.chat_template_kwargs, self.reasoning_effort),
            tools_marked=any(tool.cache_control for tool in self.tools),
            adaptations=adaptations_of(part for entry in self.messages for part in entry.content),
            tool_choice=tool_mode,
            required_tool=required_tool,
            parallel_tool_calls=self.parallel_tool_calls,
            response_schema=self.response_format.response_schema(),
        )
        check_conversation(conversation)
        return conversation
