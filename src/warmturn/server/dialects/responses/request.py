"""Reads a Responses request."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from warmturn.api.messages import (
    MAX_MESSAGES,
    MAX_PARTS,
    MAX_TOOLS,
    Format,
    Mode,
    ToolName,
    checked,
    read_arguments,
    template_variables,
    text_parts,
)
from warmturn.api.options import Fields, Salt
from warmturn.chat.conversation import Conversation, Message, ToolCall
from warmturn.errors import RequestError
from warmturn.server.dialects.base import unpack, unsupported
from warmturn.server.dialects.responses.tools import INPUT, Declaration, Toolbox, flat_name
from warmturn.server.dialects.sizes import within_limits

MAX_ITEMS = 2 * MAX_MESSAGES  # an assistant message is several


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

    def read(self) -> Message:
        return Message(self.role, tuple(part.text for part in self.content))


class _ReasoningItem(Fields):
    type: Literal["reasoning"]
    content: _Parts = Field([])
    summary: _Parts = Field([])
    encrypted_content: str = ""

    def read(self) -> Message:
        text = "".join(part.text for part in self.content) or unpack(self.encrypted_content)
        summary = "\n\n".join(part.text for part in self.summary)
        return Message("assistant", reasoning=text or summary or None)


class _CallItem(Fields):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""

    def read(self) -> Message:
        custom = self.type == "custom_tool_call"
        arguments = {INPUT: self.input} if custom else read_arguments(self.arguments)
        call = ToolCall(flat_name(self.namespace, self.name), arguments, self.call_id)
        return Message("assistant", tool_calls=(call,))


class _OutputItem(Fields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: _Content

    def read(self) -> Message:
        return Message("tool", tuple(part.text for part in self.output), tool_call_id=self.call_id)


def _typed(item: Any) -> Any:
    kind = item.get("type") if isinstance(item, Mapping) else ""
    if kind == "item_reference":
        raise ValueError("no items are stored, so send the item itself, not a reference")
    return {**item, "type": "message"} if kind is None else item


def _listed(items: Any) -> Any:
    return [{"role": "user", "content": items}] if isinstance(items, str) else items


_Item = _MessageItem | _ReasoningItem | _CallItem | _OutputItem
_Items = Annotated[
    list[Annotated[_Item, Field(discriminator="type"), BeforeValidator(_typed)]],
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
    """What would need a server that keeps responses, or that alters the input."""

    previous_response_id: str | None = None
    conversation: Any = None
    prompt: Any = None
    background: bool = False
    truncation: Literal["disabled", "auto"] = "disabled"
    top_logprobs: int = 0

    def check(self) -> None:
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
    input: Annotated[_Items, BeforeValidator(_listed, json_schema_input_type=str | _Items)]
    instructions: str = ""
    tools: list[Declaration] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Mode | _Chosen = "auto"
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

    def conversation(self, toolbox: Toolbox) -> Conversation:
        messages = [Message("system", (self.instructions,))] if self.instructions else []
        for item in self.input:
            message = item.read()
            if messages and _goes_on(messages[-1], message):
                last = messages.pop()
                parts, calls = last.parts + message.parts, last.tool_calls + message.tool_calls
                if max(len(calls), len(parts)) > MAX_PARTS:
                    raise RequestError(
                        f"input: more than {MAX_PARTS} calls or parts in one reply", "input"
                    )
                message = replace(last, parts=parts, tool_calls=calls)
            messages.append(message)
        choice = self.tool_choice
        named = None if isinstance(choice, str) else flat_name(choice.namespace, choice.name)
        conversation = Conversation(
            tuple(messages),
            tuple(toolbox.functions),
            template_variables(self.chat_template_kwargs, self.reasoning.effort),
            tool_choice=choice if isinstance(choice, str) else "required",
            required_tool=named,
            parallel_tool_calls=self.parallel_tool_calls,
            response_schema=self.text.format.read("text.format"),
        )
        return within_limits(checked(conversation))


def _goes_on(last: Message, item: Message) -> bool:
    """One reply is several items: its reasoning, its text and each call."""
    if last.role != "assistant" or item.role != "assistant" or item.reasoning:
        return False
    return bool(last.tool_calls) or not (last.parts and item.parts)
