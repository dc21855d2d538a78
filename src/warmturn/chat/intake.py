"""Checks and measures everything that a client gives a template."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from transformers.utils.chat_template_utils import _plain_template_data

from warmturn.chat.conversation import Conversation, Message, Size
from warmturn.chat.pacing import Pacer
from warmturn.errors import RequestError

_VALUES_BETWEEN_PAUSES = 256
_SCALARS = (bool, int, float, type(None))


def take_in(conversation: Conversation, pacer: Pacer) -> Conversation:
    """Return the conversation with its size, and with nothing in it but JSON's types."""
    intake = _Intake(pacer)
    try:
        messages = tuple(intake.message(message) for message in conversation.messages)
        tools = intake.plain(conversation.tools)
        variables = intake.plain(conversation.variables)
    except RecursionError:
        raise RequestError("a tool, a call or a template variable is nested too deeply") from None
    size = Size(intake.values, intake.characters)
    return replace(conversation, messages=messages, tools=tools, variables=variables, size=size)


def check_unicode(text: str) -> None:
    """The tokenizer takes no lone surrogate, and in a template one would pass for a stamp."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError("the prompt is not valid Unicode: it has a lone surrogate") from None


class _Intake:
    def __init__(self, pacer: Pacer) -> None:
        self.values = 0
        self.characters = 0
        self._pacer = pacer

    def message(self, message: Message) -> Message:
        self._count()
        self._texts(*message.parts, message.reasoning, message.tool_call_id, message.name)
        if not message.tool_calls:
            return message
        calls = []
        for call in message.tool_calls:
            self._texts(call.name, call.id)
            calls.append(replace(call, arguments=self.plain(call.arguments)))
        return replace(message, tool_calls=tuple(calls))

    def plain(self, value: Any) -> Any:
        self._count()
        if type(value) is str:
            self._texts(value)
            return value
        if type(value) in _SCALARS:
            return value
        if isinstance(value, list):
            return [self.plain(item) for item in value]
        if isinstance(value, tuple):
            return tuple(self.plain(item) for item in value)
        if isinstance(value, Mapping):
            return {self.plain(key): self.plain(item) for key, item in value.items()}
        # The Python API can pass any object, and a template must not reach its methods.
        return self.plain(_plain_template_data(value))

    def _texts(self, *texts: str | None) -> None:
        for text in texts:
            if text:
                check_unicode(text)
                self.characters += len(text)

    def _count(self) -> None:
        self.values += 1
        if self.values % _VALUES_BETWEEN_PAUSES == 0:
            self._pacer.pause()
