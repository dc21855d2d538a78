"""Renders made-up replies, and cuts each out of its prompt."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from warmturn.chat import probes
from warmturn.chat.conversation import Conversation, Message, ToolCall
from warmturn.chat.prompt.template import Template
from warmturn.chat.tools import frames
from warmturn.errors import RequestError

TEXT = "ProbeText"
THOUGHT = probes.THOUGHT
FUNCTIONS = ("probeone", "probetwo")
# The first key sorts after the second, which shows whether a template sorts them.
KEYS = ("zkey", "akey")
VALUES = ("ValueZ", "ValueA")
ARGUMENTS = dict(zip(KEYS, VALUES, strict=True))

_CALL_IDS = ("callAAAAA", "callBBBBB")  # some templates insist on nine letters or digits
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "A key"} for key in KEYS},
    "required": [],
}
_TOOLS = tuple(
    {"type": "function", "function": {"name": name, "description": "-", "parameters": _PARAMETERS}}
    for name in FUNCTIONS
)
_THINKING_ON = {"enable_thinking": True, "thinking": True}
# The number of a call, which some templates write.
_NUMBER = re.compile(r"(?<=[\":])[012]\b")


class Samples:
    """Renders replies with one template. Each is a frame, with holes for the names and the ids."""

    def __init__(self, template: Template, end_markers: Collection[str]) -> None:
        """`end_markers` are the spellings of the tokens at which the model's replies end."""
        self._template = template
        self._end_markers = end_markers
        self.whole_prompt = self._render(probes.USER)[0]
        self.prompt = _after_question(self.whole_prompt)

    def calls(self, *arguments: Mapping[str, Any], text: str = "", thought: str = "") -> str:
        """Return all from the question to the first result, for a reply that has these calls."""
        calls = tuple(map(ToolCall, FUNCTIONS, arguments, _CALL_IDS))
        results = [
            Message("tool", probes.RESULT.parts, tool_call_id=call.id, name=call.name)
            for call in calls
        ]
        reply = Message("assistant", (text,), thought or None, calls)
        rendered, adapted = self._render(probes.USER, reply, *results)
        if sum(message.role == "assistant" for message in adapted) > 1:
            return ""  # the template cannot show all this in one turn
        sample = _after_question(rendered).partition(probes.RESULT.parts[0])[0]
        for name in FUNCTIONS:
            sample = sample.replace(name, frames.NAME)
        for message in adapted:
            for call in message.tool_calls:
                sample = sample.replace(call.id or _CALL_IDS[0], frames.ID)
        return _NUMBER.sub(frames.INDEX, sample)

    def answer(self, thought: str = "") -> str:
        """Return all from the question to the next one, for a reply that has only text."""
        reply = Message("assistant", (TEXT,), thought or None)
        next_question = probes.with_text(probes.USER, "ProbeNext")
        rendered, _ = self._render(probes.USER, reply, next_question)
        return _after_question(rendered).partition("ProbeNext")[0]

    def without_prompt(self, sample: str) -> str:
        """Return a sample without the part that the prompt supplies."""
        return sample.removeprefix(frames.common_start(sample, self.prompt))

    def before_end(self, text: str) -> str | None:
        """Return the text up to the first token that ends a reply, or None if it has none."""
        ends = [text.index(marker) for marker in self._end_markers if marker in text]
        return text[: min(ends)] if ends else None

    def _render(self, *messages: Message) -> tuple[str, tuple[Message, ...]]:
        """Return the text and the adapted messages, or nothing if the template refuses them."""
        try:
            adapted = self._template.adapt(Conversation(messages, _TOOLS, _THINKING_ON))
            return str(self._template.render(adapted)), adapted.messages
        except RequestError:
            return "", ()


def _after_question(text: str) -> str:
    return text.partition(probes.USER.parts[0])[2]
