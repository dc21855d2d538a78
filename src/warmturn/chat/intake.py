"""Checks and measures everything that a client gives a template."""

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
        self._converted = 0  # values of other types than JSON's
        self._pacer = pacer

    def message(self, message: Message) -> Message:
        self._count()
        self._texts(*message.parts, message.reasoning, message.tool_call_id, message.name)
        converted = self._converted
        arguments = []
        for call in message.tool_calls:
            self._texts(call.name, call.id)
            arguments.append(self.plain(call.arguments))
        if self._converted == converted:
            return message
        pairs = zip(message.tool_calls, arguments, strict=True)
        calls = tuple(replace(call, arguments=plain) for call, plain in pairs)
        return replace(message, tool_calls=calls)

    def plain(self, value: Any) -> Any:
        self._count()
        if type(value) is str:
            self._texts(value)
            return value
        if type(value) in _SCALARS:
            return value
        if type(value) is list:
            return [self.plain(item) for item in value]
        if type(value) is tuple:
            return tuple(self.plain(item) for item in value)
        if type(value) is dict:
            return {self.plain(key): self.plain(item) for key, item in value.items()}
        # The Python API can pass any object, and a template must not reach its methods.
        self._converted += 1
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
