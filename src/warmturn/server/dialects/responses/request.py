"""Validates a Responses request, and makes a `Conversation` of it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from warmturn.api.messages import (
    MAX_MESSAGES,
    MAX_PARTS,
    MAX_TOOLS,
    Format,
    ToolMode,
    ToolName,
    check_conversation,
    read_arguments,
    template_variables,
    text_parts,
)
from warmturn.api.options import Fields, Salt
from warmturn.chat.conversation import Conversation, Message, ToolCall
from warmturn.errors import RequestError
from warmturn.server.dialects.base import unpack_reasoning, unsupported
from warmturn.server.dialects.responses.tools import (
    CUSTOM_INPUT,
    Declaration,
    ToolAdapter,
    flat_name,
)
from warmturn.server.dialects.sizes import check_sizes

MAX_ITEMS = 2 * MAX_MESSAGES  # more, because one assistant message takes several items


class _Words(Fields):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class _Declined(Fields):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


_Parts = Annotated[
    list[Annotated[_Words | _Declined, Field(discriminator="type")]],
    Field(max_length=MAX_PARTS, fail_fast=True),
]
_Content = Annotated[_Parts, text_parts("input_text", _Parts)]


class _MessageItem(Fields):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content

    def to_message(self) -> Message:
        return Message(self.role, tuple(part.text for part in self.content))


class _ReasoningItem(Fields):
    type: Literal["reasoning"]
    content: _Parts = Field([])
    summary: _Parts = Field([])
    encrypted_content: str = ""

    def to_message(self) -> Message:
        """Return a message with the fullest form of the reasoning that the client sent back."""
        reasoning = "".join(part.text for part in self.content)
        if not reasoning:
            reasoning = unpack_reasoning(self.encrypted_content)
        if not reasoning:
            reasoning = "\n\n".join(part.text for part in self.summary)
        return Message("assistant", reasoning=reasoning or None)


class _CallItem(Fields):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""

    def to_message(self) -> Message:
        is_custom = self.type == "custom_tool_call"
        arguments = {CUSTOM_INPUT: self.input} if is_custom else read_arguments(self.arguments)
        call = ToolCall(flat_name(self.namespace, self.name), arguments, self.call_id)
        return Message("assistant", tool_calls=(call,))


class _OutputItem(Fields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: _Content

    def to_message(self) -> Message:
        return Message("tool", tuple(part.text for part in self.output), tool_call_id=self.call_id)


def _default_item_type(item: Any) -> Any:
    """Treat an item with no type as a message, and refuse a reference to a stored item."""
    if not isinstance(item, Mapping):
        return item
    item_type = item.get("type")
    if item_type == "item_reference":
        raise ValueError("no items are stored, so send the item itself, not a reference")
    return {**item, "type": "message"} if item_type is None else item


def _text_as_message(items: Any) -> Any:
    """Treat an input that is a string as one user message."""
    return [{"role": "user", "content": items}] if isinstance(items, str) else items


_Item = _MessageItem | _ReasoningItem | _CallItem | _OutputItem
_Items = Annotated[
    list[Annotated[_Item, Field(discriminator="type"), BeforeValidator(_default_item_type)]],
    Field(min_length=1, max_length=MAX_ITEMS, fail_fast=True),
]


class _Chosen(Fields):
    type: Literal["function", "custom"]
    name: ToolName
    namespace: str | None = None


class _Reasoning(Fields):
    effort: str | None = None


class _TextOptions(Fields):
    format: Format = Format()


class State(Fields):
    """Fields that are refused if set. Most need a server that stores responses or edits input."""

    previous_response_id: str | None = None
    conversation: Any = None
    prompt: Any = None
    background: bool = False
    truncation: Literal["disabled", "auto"] = "disabled"
    top_logprobs: int = 0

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
            raise unsupported("truncation", "automatic truncation")
        if self.top_logprobs:
            raise unsupported("top_logprobs", "top_logprobs in this API")


class Body(Fields):
    """The fields of a Responses request that are served."""

    input: Annotated[_Items, BeforeValidator(_text_as_message, json_schema_input_type=str | _Items)]
    instructions: str = ""
    tools: list[Declaration] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolMode | _Chosen = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _Reasoning = _Reasoning()
    include: list[str] = Field([], max_length=64, fail_fast=True)
    chat_template_kwargs: dict[str, Any] = Field({})
    stream: bool = False
    max_tokens: int | None = Field(None, ge=1, alias="max_output_tokens")
    temperature: float | None = None
    top_p: float | None = None
    cache_salt: Salt = ""

    def conversation(self, tools: ToolAdapter) -> Conversation:
        """Return the conversation that these fields describe, or raise RequestError."""
        messages = []
        if self.instructions:
            messages.append(Message("system", (self.instructions,)))
        for item in self.input:
            message = item.to_message()
            if messages and _continues_reply(messages[-1], message):
                messages[-1] = _join(messages[-1], message)
            else:
                messages.append(message)
        if isinstance(self.tool_choice, str):
            tool_mode = self.tool_choice
            required_tool = None
        else:
            tool_mode = "required"
            required_tool = flat_name(self.tool_choice.namespace, self.tool_choice.name)
        conversation = Conversation(
            messages=tuple(messages),
            tools=tuple(tools.functions),
            variables=template_variables(self.chat_template_kwargs, self.reasoning.effort),
            tool_choice=tool_mode,
            required_tool=required_tool,
            parallel_tool_calls=self.parallel_tool_calls,
            response_schema=self.text.format.response_schema("text.format"),
        )
        check_conversation(conversation)
        check_sizes(conversation)
        return conversation


def _continues_reply(previous: Message, message: Message) -> bool:
    """Return whether `message` is a further piece of the assistant's reply in `previous`.

    This API splits one reply into several items: its reasoning, its text and each tool call.
    """
    if previous.role != "assistant" or message.role != "assistant":
        return False
    if message.reasoning:
        return False  # reasoning always begins a reply
    if previous.tool_calls:
        return True
    return not (previous.parts and message.parts)  # two texts in a row are two replies


def _join(previous: Message, message: Message) -> Message:
    parts = previous.parts + message.parts
    calls = previous.tool_calls + message.tool_calls
    if max(len(calls), len(parts)) > MAX_PARTS:
        raise RequestError(f"input: more than {MAX_PARTS} calls or parts in one reply", "input")
    return replace(previous, parts=parts, tool_calls=calls)
