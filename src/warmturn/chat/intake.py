"""Checks and measures everything that a client gives a template."""

from dataclasses import replace
from typing import Any

from transformers.utils.chat_template_utils import _plain_template_data

from warmturn.chat.conversation import Conversation, Message, Size
from warmturn.chat.pacing import Pacer
from warmturn.errors import RequestError

_VALUES_BETWEEN_PAUSES = 256
_SCALARS = (bool, int, float, type(None))


def check_and_measure(conversation: Conversation, pacer: Pacer) -> Conversation:
    """Return the conversation with its `size` set, and all its data converted to JSON's types."""
    intake = _Intake(pacer)
    try:
        messages = tuple(intake.plain_message(message) for message in conversation.messages)
        tools = intake.plain_value(conversation.tools)
        variables = intake.plain_value(conversation.variables)
    except RecursionError:
        raise RequestError("a tool, a call or a template variable is nested too deeply") from None
    size = Size(intake.values, intake.characters)
    return replace(conversation, messages=messages, tools=tools, variables=variables, size=size)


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
    """Return `text` with U+FFFD in place of each lone surrogate."""
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


class _Intake:
    """Walks through one conversation. It owns the counts of what it has seen."""

    def __init__(self, pacer: Pacer) -> None:
        self.values = 0
        self.characters = 0
        self._converted = 0  # how many values had a type that JSON lacks
        self._pacer = pacer

    def plain_message(self, message: Message) -> Message:
        """Check and count a message, and return it with only JSON's types in its calls."""
        self._count_value()
        self._check_texts(*message.parts, message.reasoning, message.tool_call_id, message.name)
        converted_before = self._converted
        arguments = []
        for call in message.tool_calls:
            self._check_texts(call.name, call.id)
            arguments.append(self.plain_value(call.arguments))
        if self._converted == converted_before:
            return message
        pairs = zip(message.tool_calls, arguments, strict=True)
        calls = tuple(replace(call, arguments=plain) for call, plain in pairs)
        return replace(message, tool_calls=calls)

    def plain_value(self, value: Any) -> Any:
        """Check and count a value, and return a copy that has only JSON's types."""
        self._count_value()
        if type(value) is str:
            self._check_texts(value)
            return value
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

    def _check_texts(self, *texts: str | None) -> None:
        for text in texts:
            if text:
                check_unicode(text)
                self.characters += len(text)

    def _count_value(self) -> None:
        self.values += 1
        if self.values % _VALUES_BETWEEN_PAUSES == 0:
            self._pacer.pause()
