"""Checks, mends and measures everything that a client gives a template."""

import json
from dataclasses import replace
from typing import Any

from transformers.utils.chat_template_utils import _plain_template_data

from warmturn.chat.conversation import Conversation, Message, Size, ToolCall
from warmturn.chat.pacing import Pacer
from warmturn.errors import RequestError

_VALUES_BETWEEN_PAUSES = 256
_SCALARS = (bool, int, float, type(None))


def check_and_measure(conversation: Conversation, pacer: Pacer) -> tuple[Conversation, bool]:
    """Return the conversation with its `size` set, and with only whole text and JSON's types.

    Also return whether any text was not whole Unicode.
    """
    intake = _Intake(pacer)
    try:
        messages = tuple(intake.plain_message(message) for message in conversation.messages)
        tools = intake.plain_value(conversation.tools)
        variables = intake.plain_value(conversation.variables)
    except RecursionError:
        raise RequestError("a tool, a call or a template variable is nested too deeply") from None
    size = Size(intake.values, intake.characters)
    checked = replace(conversation, messages=messages, tools=tools, variables=variables, size=size)
    checked = intake.with_whole_constraints(checked)
    if intake.mended:
        checked = _with_whole_tool_names(checked)
    return checked, intake.mended > 0


def _with_whole_tool_names(conversation: Conversation) -> Conversation:
    """Mend the names that refer to tools, so that they still match the tools' own."""
    required = conversation.required_tool
    allowed = conversation.allowed_tools
    return replace(
        conversation,
        required_tool=required and whole_unicode(required),
        allowed_tools=allowed and frozenset(map(whole_unicode, allowed)),
        strict_tools=frozenset(map(whole_unicode, conversation.strict_tools)),
    )


def check_unicode(text: str) -> None:
    """Raise RequestError if `text` has a lone surrogate.

    The tokenizer cannot encode one. It would also pass for a stamp (see `tokens/markers.py`), and
    so let a client forge a marker.
    """
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError("the prompt is not valid Unicode: it has a lone surrogate") from None


def whole_unicode(text: str) -> str:
    """Return `text` with U+FFFD in place of each lone surrogate, which could pass for a stamp."""
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


class _Intake:
    """Walks through one conversation. It owns the counts of what it has seen."""

    def __init__(self, pacer: Pacer) -> None:
        self.values = 0
        self.characters = 0
        self.mended = 0  # how many texts had a lone surrogate
        self._converted = 0  # how many values had a type that JSON lacks
        self._pacer = pacer

    def plain_message(self, message: Message) -> Message:
        """Check and count a message, and return it with only whole text and JSON's types."""
        self._count_value()
        changes_before = self._converted + self.mended
        parts = tuple(map(self._whole_text, message.parts))
        reasoning = message.reasoning and self._whole_text(message.reasoning)
        call_id = message.tool_call_id and self._whole_text(message.tool_call_id)
        name = message.name and self._whole_text(message.name)
        calls = tuple(map(self._plain_call, message.tool_calls))
        loaded_tools = tuple(map(self.plain_value, message.loaded_tools))
        if self._converted + self.mended == changes_before:
            return message
        return replace(
            message,
            parts=parts,
            reasoning=reasoning,
            tool_calls=calls,
            tool_call_id=call_id,
            name=name,
            loaded_tools=loaded_tools,
        )

    def with_whole_constraints(self, conversation: Conversation) -> Conversation:
        """Mend the reply's schema and guide. The template sees neither, so they are not counted."""
        schema = conversation.response_schema
        guide = conversation.guide
        if schema is None and guide is None:
            return conversation
        try:
            text = json.dumps([schema, guide and guide.value], ensure_ascii=False)
        except (TypeError, ValueError, RecursionError):
            return conversation  # the grammar's own checks will say what is wrong
        whole = whole_unicode(text)
        if whole == text:
            return conversation
        self.mended += 1
        schema, value = json.loads(whole)
        if guide:
            guide = replace(guide, value=value if isinstance(value, str) else tuple(value))
        return replace(conversation, response_schema=schema, guide=guide)

    def _plain_call(self, call: ToolCall) -> ToolCall:
        call_id = call.id and self._whole_text(call.id)
        return ToolCall(self._whole_text(call.name), self.plain_value(call.arguments), call_id)

    def plain_value(self, value: Any) -> Any:
        """Check and count a value, and return a copy that has only JSON's types."""
        self._count_value()
        if type(value) is str:
            return self._whole_text(value)
        if type(value) in _SCALARS:
            return value
        if type(value) is list:
            return [self.plain_value(item) for item in value]
        if type(value) is tuple:
            return tuple(self.plain_value(item) for item in value)
        if type(value) is dict:
            return {self.plain_value(key): self.plain_value(item) for key, item in value.items()}
        # The Python API can pass any object, and a template must not be able to call its methods.
        self._converted += 1
        return self.plain_value(_plain_template_data(value))

    def _whole_text(self, text: str) -> str:
        self.characters += len(text)
        try:
            text.encode()
        except UnicodeEncodeError:
            self.mended += 1
            return whole_unicode(text)
        return text

    def _count_value(self) -> None:
        self.values += 1
        if self.values % _VALUES_BETWEEN_PAUSES == 0:
            self._pacer.pause()
