"""Gives a chat template the variables that transformers would, and stamps the markers it writes."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from jinja2 import TemplateSyntaxError

from warmturn.chat import probes
from warmturn.chat.conversation import Message, ToolCall
from warmturn.chat.pacing import UNPACED, Pacer
from warmturn.chat.prompt.compiled import CompiledTemplate, Watch, strings_in
from warmturn.chat.tokens.markers import NO_MARKERS, Markers, find_markers

Fields = Mapping[str, Any]  # a message, a tool or a call, as a template sees it

# The place in a format string where a value goes.
_PLACEHOLDER = re.compile(r"%s|%\(\w+\)s|\{\w*\}")
# Conversations and their tools, which between them have every kind of turn.
_PROBES: tuple[tuple[list[Message], list[Fields]], ...] = (
    ([probes.USER, replace(probes.ANSWER, reasoning=probes.THOUGHT), probes.USER], []),
    ([probes.SYSTEM, probes.USER], []),
    ([probes.USER, probes.FULL_CALL, probes.FULL_RESULT], [probes.TOOL]),
)


class Renderer:
    """Owns a checkpoint's compiled templates, and the `markers` that are stamped in them.

    All the text that it returns is stamped: see `tokens/markers.py`.
    """

    def __init__(self, source: Any, hf_tokenizer: Any, markers_as_text: bool) -> None:
        """`source` is one template, several by name, or None.

        Without `markers_as_text` nothing is stamped, so a client's text can spell markers.
        """
        by_name = source if isinstance(source, dict) else {"default": source}
        # An editor may have saved a byte order mark, which would start every prompt.
        self._sources: dict[str, str] = {
            name: by_name[name].removeprefix("\N{BYTE ORDER MARK}")
            for name in ("default", "tool_use")
            if by_name.get(name)
        }
        self._hf_tokenizer = hf_tokenizer
        if markers_as_text:
            self._compile_with_stamps()
        else:
            self._compile(NO_MARKERS, marker_prefixes=set())

    def fields(self, messages: Sequence[Message], pacer: Pacer = UNPACED) -> list[Fields]:
        """Return the messages in the form that `render` takes."""
        fields = []
        for message in messages:
            pacer.pause()
            fields.append(self._message_fields(message))
        return fields

    def reads(self, variable: str) -> bool:
        """Return whether any of the templates may read the variable."""
        return any(variable in template.names for template in self._compiled.values())

    def render(
        self,
        messages: list[Fields],
        tools: list[Fields],
        variables: Fields,
        watch: Watch = lambda steps, pieces: None,
        add_generation_prompt: bool = True,
    ) -> str:
        """Run the template. It is a program, so this may raise any exception."""
        name = "tool_use" if tools and "tool_use" in self._sources else "default"
        if name not in self._compiled:
            raise ValueError(self._syntax_errors.get(name, "there is no default template"))
        all_variables = {
            **self._special_tokens,
            **variables,
            "messages": messages,
            "tools": tools or None,
            "documents": None,
            "add_generation_prompt": add_generation_prompt,
        }
        return self._compiled[name].run(all_variables, watch)

    def try_render(
        self, messages: list[Fields], tools: list[Fields], add_generation_prompt: bool = True
    ) -> str:
        """Return the text of a probe, which is empty if the template refuses it."""
        try:
            return self.render(messages, tools, {}, add_generation_prompt=add_generation_prompt)
        except Exception:  # a template is a program, and can fail in any way
            return ""

    def _compile_with_stamps(self) -> None:
        strings = self._template_strings()
        literal_text = "\0".join(strings)
        self._compile(find_markers(self._hf_tokenizer, literal_text), marker_prefixes=set())
        # Some templates assemble a marker from pieces, as in '<|' + role + '|>'. Such a marker
        # comes out of a probe without a stamp. Its first piece then has to be stamped.
        outputs = [self.try_render(self.fields(messages), tools) for messages, tools in _PROBES]
        probed_text = "\0".join(outputs)
        markers = find_markers(self._hf_tokenizer, literal_text + probed_text)
        if assembled := markers.unstamped_in(probed_text):
            prefixes = [_first_piece(marker, strings) for marker in assembled]
            self._compile(markers, {prefix for prefix in prefixes if prefix is not None})

    def _template_strings(self) -> list[str]:
        strings = []
        for source in self._sources.values():
            with suppress(TemplateSyntaxError):  # `_compile` records the error
                strings += strings_in(source)
        return strings

    def _compile(self, markers: Markers, marker_prefixes: set[str]) -> None:
        """Compile the templates with stamps on `markers`, and on strings that end in a prefix.

        `marker_prefixes` are the first pieces of the markers that a template assembles.
        """

        def stamp(string: str) -> str:
            string = markers.stamp(string)
            end = len(_before_placeholder(string))
            starts = {
                end - len(prefix) for prefix in marker_prefixes if string.endswith(prefix, 0, end)
            }
            return markers.stamp_at(string, sorted(starts))

        self.markers = markers
        named = self._hf_tokenizer.special_tokens_map
        self._special_tokens = {name: markers.stamp(token) for name, token in named.items()}
        self._compiled: dict[str, CompiledTemplate] = {}
        # A broken template fails each conversation and not the start-up, so raw prompts still work.
        self._syntax_errors: dict[str, str] = {}
        for name, source in self._sources.items():
            try:
                self._compiled[name] = CompiledTemplate(source, stamp)
            except TemplateSyntaxError as error:
                self._syntax_errors[name] = str(error)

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


def _before_placeholder(string: str) -> str:
    """Return a template's string up to its first placeholder, or all of it if it has none."""
    return _PLACEHOLDER.split(string, maxsplit=1)[0]


def _first_piece(marker: str, strings: Sequence[str]) -> str | None:
    """Return the longest proper prefix of `marker` that a template's string ends with, or None."""
    fixed_parts = [_before_placeholder(string) for string in strings]
    for length in range(len(marker) - 1, 0, -1):
        prefix = marker[:length]
        if any(part.endswith(prefix) for part in fixed_parts):
            return prefix
    return None
