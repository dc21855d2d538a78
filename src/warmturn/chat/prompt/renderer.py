"""Gives a chat template the variables that transformers would, and stamps the markers it writes."""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from typing import Any

from jinja2 import TemplateSyntaxError

from warmturn.chat import probes
from warmturn.chat.conversation import Message, Role
from warmturn.chat.memo import NO_WORK, Work
from warmturn.chat.pacing import UNPACED, Pacer
from warmturn.chat.prompt.compiled import MAIN_RENDERING, CompiledTemplate, strftime_now, strings_in
from warmturn.chat.prompt.fields import (
    Fields,
    Form,
    fields_bytes,
    find_form,
    insert_texts,
    message_fields,
)
from warmturn.chat.prompt.runs import Watch
from warmturn.chat.tokens.markers import NO_MARKERS, Markers, find_markers, only_markers

FIXED_DATE = date(2025, 1, 1)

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

    def __init__(
        self,
        source: Any,
        hf_tokenizer: Any,
        markers_as_text: bool,
        image_tokens: Collection[str] = (),
    ) -> None:
        """`source` is one template, several by name, or None.

        Without `markers_as_text` a client's text can spell markers. Only `image_tokens` are then
        stamped, since a spelled one would take a real image's features.
        """
        by_name = source if isinstance(source, dict) else {"default": source}
        # An editor may have saved a byte order mark, which would start every prompt.
        self._sources: dict[str, str] = {
            name: by_name[name].removeprefix("\N{BYTE ORDER MARK}")
            for name in ("default", "tool_use")
            if by_name.get(name)
        }
        self._hf_tokenizer = hf_tokenizer
        self._strings = self._template_strings()
        literal_text = "\0".join(self._strings)
        if markers_as_text:
            markers = find_markers(hf_tokenizer, literal_text, image_tokens)
        else:
            markers = only_markers(hf_tokenizer, image_tokens) if image_tokens else NO_MARKERS
        self._compile(markers, marker_prefixes=set())
        self._form = find_form(self._try_form)
        if markers_as_text:
            self._stamp_assembled_markers(literal_text, image_tokens)
        # The unstamped text of a probe with a tool. It is empty if the template shows no tools.
        with_tools = self.markers.unstamp(self.probe([probes.USER], [probes.TOOL]))
        self.prompt_with_tools = with_tools if "probe" in with_tools else ""

    def fields(
        self,
        messages: Sequence[Message],
        pacer: Pacer = UNPACED,
        work: Work = NO_WORK,
        rendering: str = MAIN_RENDERING,
    ) -> list[Fields]:
        """Return the messages in the form that `render` takes."""

        def convert(_: int, message: Message) -> Fields:
            pacer.pause()
            return message_fields(message, self._form, self.markers)

        return work.map(
            f"fields of {rendering}", convert, messages, fields_bytes, f"fields of {MAIN_RENDERING}"
        )

    def give_images_as_parts(self, roles: frozenset[Role]) -> None:
        """Set the roles whose images the template takes. Call this before the first request."""
        self._form = replace(self._form, roles_with_image_parts=roles)

    def reads(self, variable: str) -> bool:
        """Return whether any of the templates may read the variable."""
        return any(variable in template.names for template in self._compiled.values())

    def has_string(self, string: str) -> bool:
        """Return whether any of the templates has this string as a constant."""
        return string in self._strings

    def render(
        self,
        messages: list[Fields],
        tools: list[Fields],
        variables: Fields,
        watch: Watch = lambda steps, pieces: None,
        add_generation_prompt: bool = True,
        work: Work = NO_WORK,
        rendering: str = MAIN_RENDERING,
    ) -> str:
        """Run the template. It is a program, so this may raise any exception."""
        name = "tool_use" if tools and "tool_use" in self._sources else "default"
        if name not in self._compiled:
            raise ValueError(self._syntax_errors.get(name, "there is no default template"))
        defaults = self._special_tokens
        if self._form.llama_cpp_variables:
            functions = json.dumps(tools, indent=2, ensure_ascii=False) if tools else ""
            now = variables.get("strftime_now", strftime_now)
            defaults = {**defaults, "functions": functions, "datetime": now("%b %d %Y")}
        all_variables = {
            **defaults,
            **variables,
            "tools": tools if tools or self._form.tools_always_a_list else None,
            "documents": None,
            "add_generation_prompt": add_generation_prompt,
        }

        def run(shown: list[Fields]) -> str:
            return self._compiled[name].run(
                {**all_variables, "messages": shown}, watch, work, rendering
            )

        if self._form.calls_opening:
            return insert_texts(messages, self._form.calls_opening, run, work.nonce())
        return run(messages)

    def try_render(
        self,
        messages: list[Fields],
        tools: list[Fields],
        add_generation_prompt: bool = True,
        variables: Fields | None = None,
    ) -> str:
        """Return the text of a probe, which is empty if the template refuses it."""
        # Probes are compared with each other, so the time must not move between them.
        fixed = {"strftime_now": FIXED_DATE.strftime, **(variables or {})}
        try:
            return self.render(messages, tools, fixed, add_generation_prompt=add_generation_prompt)
        except Exception:  # a template is a program, and can fail in any way
            return ""

    def probe(
        self, messages: Sequence[Message], tools: list[Fields], variables: Fields | None = None
    ) -> str:
        """As `try_render`, for messages that are not yet fields."""
        return self.try_render(self.fields(messages), tools, variables=variables)

    def _stamp_assembled_markers(self, literal_text: str, image_tokens: Collection[str]) -> None:
        # Some templates assemble a marker from pieces, as in '<|' + role + '|>'. Such a marker
        # comes out of a probe without a stamp. Its first piece then has to be stamped.
        probed_text = "\0".join(self.probe(messages, tools) for messages, tools in _PROBES)
        markers = find_markers(self._hf_tokenizer, literal_text + probed_text, image_tokens)
        if assembled := markers.unstamped_in(probed_text):
            prefixes = [_first_piece(marker, self._strings) for marker in assembled]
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

    def _try_form(self, form: Form, messages: Sequence[Message], tools: list[Fields]) -> str:
        """Return a probe's text without stamps. It sets `_form`, so only `__init__` may use it."""
        self._form = form
        return self.markers.unstamp(self.probe(messages, tools))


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
