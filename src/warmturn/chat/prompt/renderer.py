"""Gives a chat template the variables that transformers would, with its own markers stamped."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from jinja2 import TemplateSyntaxError

from warmturn.chat.conversation import Message, ToolCall
from warmturn.chat.pacing import UNPACED, Pacer
from warmturn.chat.prompt.program import Program, Watch, strings_in
from warmturn.chat.tokens.markers import NO_MARKERS, Markers, find_markers

Fields = Mapping[str, Any]

# Where a format string takes its first value.
_PLACEHOLDER = re.compile(r"%s|%\(\w+\)s|\{\w*\}")
_CALL_ID = "call12345"  # some templates insist on nine letters or digits
_USER = Message("user", ("Hello",))
_ANSWER = Message("assistant", ("Hi",), "Hmm")
_CALL = Message("assistant", ("",), "Hmm", (ToolCall("probe", {"key": "value"}, _CALL_ID),))
_RESULT = Message("tool", ("Done",), tool_call_id=_CALL_ID, name="probe")
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
_TOOL = {
    "type": "function",
    "function": {"name": "probe", "description": "A probe", "parameters": _PARAMETERS},
}
# Histories and their tools, which between them show every kind of turn.
_PROBES: tuple[tuple[list[Message], list[Fields]], ...] = (
    ([_USER, _ANSWER, _USER], []),
    ([Message("system", ("Hello",)), _USER], []),
    ([_USER, _CALL, _RESULT], [_TOOL]),
)


class Renderer:
    """What it returns is stamped text: see `markers.py`."""

    def __init__(self, source: Any, tokenizer: Any, markers_as_text: bool) -> None:
        """`source` is a template, several by name, or None. `tokenizer` is transformers' own."""
        by_name = source if isinstance(source, dict) else {"default": source}
        self._sources: dict[str, str] = {
            name: by_name[name] for name in ("default", "tool_use") if by_name.get(name)
        }
        self._tokenizer = tokenizer
        strings = self._strings()
        written = "\0".join(strings)
        self._compile(find_markers(tokenizer, written) if markers_as_text else NO_MARKERS, set())
        if not markers_as_text:
            return
        # Some templates put a marker together, as in '<|' + role + '|>'. That shows in a rendering.
        probed = "\0".join(self.attempt(self.fields(each), tools) for each, tools in _PROBES)
        markers = find_markers(tokenizer, written + probed)
        if assembled := markers.unstamped_in(probed):
            self._compile(markers, {_longest_head(marker, strings) for marker in assembled} - {""})

    def fields(self, messages: Sequence[Message], pacer: Pacer = UNPACED) -> list[Fields]:
        fields = []
        for message in messages:
            pacer.pause()
            fields.append(self._message_fields(message))
        return fields

    def reads(self, variable: str) -> bool:
        return any(variable in program.names for program in self._programs.values())

    def render(
        self,
        messages: list[Fields],
        tools: list[Fields],
        variables: Fields,
        watch: Watch = lambda steps, pieces: None,
        ask: bool = True,
    ) -> str:
        """With `ask`, the text ends where the assistant's reply begins. This may raise anything."""
        name = "tool_use" if tools and "tool_use" in self._sources else "default"
        if name not in self._programs:
            raise ValueError(self._faults.get(name, "there is no default template"))
        given = {
            **self._special_tokens,
            **variables,
            "messages": messages,
            "tools": tools or None,
            "documents": None,
            "add_generation_prompt": ask,
        }
        return self._programs[name].run(given, watch)

    def attempt(self, messages: list[Fields], tools: list[Fields], ask: bool = True) -> str:
        """Render a probe, or return "" if the template refuses it."""
        try:
            return self.render(messages, tools, {}, ask=ask)
        except Exception:  # a template is a program, and can fail in any way
            return ""

    def _strings(self) -> list[str]:
        strings = []
        for source in self._sources.values():
            with suppress(TemplateSyntaxError):  # `_compile` keeps the error
                strings += strings_in(source)
        return strings

    def _compile(self, markers: Markers, heads: set[str]) -> None:
        """`heads` are the first pieces of the markers that the template puts together."""

        def stamp(string: str) -> str:
            string = markers.stamp(string)
            end = len(_before_a_value(string))
            starts = {end - len(head) for head in heads if string.endswith(head, 0, end)}
            return markers.stamp_at(string, sorted(starts))

        self.markers = markers
        named = self._tokenizer.special_tokens_map
        self._special_tokens = {name: markers.stamp(token) for name, token in named.items()}
        self._programs: dict[str, Program] = {}
        # A broken template fails each conversation, and raw prompts are still served.
        self._faults: dict[str, str] = {}
        for name, source in self._sources.items():
            try:
                self._programs[name] = Program(source, stamp)
            except TemplateSyntaxError as error:
                self._faults[name] = str(error)

    def _message_fields(self, message: Message) -> Fields:
        content = self.markers.stamp_at("".join(message.parts), message.sampled_in_content)
        reasoning = message.reasoning
        if reasoning:
            reasoning = self.markers.stamp_at(reasoning, message.sampled_in_reasoning)
        # A template may print a whole message, so the keys are in transformers' order.
        fields = {
            "thinking": reasoning,
            "role": message.role,
            "content": content,
            "reasoning_content": reasoning,
            "tool_calls": [_call_fields(call) for call in message.tool_calls] or None,
            "tool_call_id": message.tool_call_id,
            "name": message.name,
        }
        return {key: value for key, value in fields.items() if value is not None}


def _call_fields(call: ToolCall) -> Fields:
    fields = {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    return fields if call.id is None else {"id": call.id, **fields}


def _before_a_value(string: str) -> str:
    """As much of a template's string as is written before a value may follow."""
    return _PLACEHOLDER.split(string, maxsplit=1)[0]


def _longest_head(marker: str, strings: Sequence[str]) -> str:
    """The longest beginning of `marker` that one of the template's strings ends with."""
    endings = [_before_a_value(string) for string in strings]
    heads = (marker[:length] for length in range(len(marker) - 1, 0, -1))
    return next((head for head in heads if any(each.endswith(head) for each in endings)), "")
