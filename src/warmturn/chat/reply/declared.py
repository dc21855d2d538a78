"""Parses a reply with transformers, by the `response_template` that a tokenizer declares."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from warmturn.chat.reply.parsing import Parser, Reasoning
from warmturn.chat.tools.calls import Call, ReplyRules, checked_call
from warmturn.chat.tools.scanner import Reader

_REASONING_FIELDS = ("thinking", "reasoning", "reasoning_content")
_PROMPT_TAIL = 4096  # characters, which is enough to include the generation prompt
_LOOK_BEHIND = 1024  # characters that a response template's pattern may see before its match


def declared_markers(response_template: object, tokens: Sequence[str]) -> set[str]:
    """Return those of `tokens` that a response template names, in a literal or in a pattern."""
    text = str(response_template).replace("\\", "")
    return {token for token in tokens if token in text}


class _LinearParser(ResponseParser):
    """transformers' parser, changed to take time in proportion to the reply's length.

    On every feed, the original copies the whole reply so far and the whole current region. This one
    drops the start of the reply, and owns the region as a list that is joined when it closes.
    """

    def __init__(self, response_template: dict[str, Any], prompt: str, tools: list[Any]) -> None:
        self._region: list[str] = []
        super().__init__(response_template, prompt, tools=tools)

    def _accumulate(self, events: list[dict[str, Any]], text: str) -> None:
        super()._accumulate(events, text)
        self._region.append(self._body)
        self._body = ""

    def _close_current(self, events: list[dict[str, Any]]) -> None:
        self._body = "".join(self._region)
        self._region = []
        super()._close_current(events)

    def _process(self, events: list[dict[str, Any]], eos: bool) -> None:
        super()._process(events, eos)
        if self._pos > 2 * _LOOK_BEHIND:
            self._buffer = self._buffer[self._pos - _LOOK_BEHIND :]
            self._pos = _LOOK_BEHIND


class DeclaredParser(Parser):
    """Turns the events of transformers' parser into pieces of the reply.

    From the first thing that transformers cannot parse, the rest of the reply is text. For that
    case it owns the characters that it has fed to transformers and has not yet sent on.
    """

    def __init__(
        self, response_template: Mapping[str, Any], expected: ReplyRules, prompt: str
    ) -> None:
        super().__init__()
        self._expected = expected
        self._unsent: list[str] = []
        tools = [
            {"type": "function", "function": {"name": name, "parameters": parameters}}
            for name, parameters in expected.tools.items()
        ]
        self._has_ended = False  # the reply has had the one call that it may have
        self._parser: _LinearParser | None = None
        # If the checkpoint's template or the client's schemas are faulty, the reply is text.
        with suppress(Exception):
            self._parser = _LinearParser(dict(response_template), prompt[-_PROMPT_TAIL:], tools)

    def _read(self) -> Reader[None]:
        """Feed the text one character at a time, which shows how much each event has used."""
        scanner = self._scanner
        while self._parser and not self._has_ended:
            character = scanner.take(1)
            if not (character or scanner.ended):
                yield
                continue
            self._unsent.append(character)
            try:
                if character:
                    self._handle(self._parser.feed(character))
                else:
                    self._handle(self._parser.finalize()[1])
                    return
            except Exception:
                self._parser = None
        if not self._has_ended:
            self.thinking = False
            self._output.append("".join(self._unsent))
            yield from super()._read()

    def _handle(self, events: Sequence[Mapping[str, Any]]) -> None:
        for event in events:
            kind = event["type"]
            field = event["field"]
            self.thinking = field in _REASONING_FIELDS and kind != "region_close"
            if field == "tool_calls":
                if kind == "region_close":
                    self._output += self._checked_calls(event["value"])
                    self._unsent = []
                    self._has_ended = self._expected.one_call
            elif kind == "region_chunk":
                text = event["text"]
                self._unsent = ["".join(self._unsent).partition(text)[2]]
                self._output.append(Reasoning(text) if self.thinking else text)
            elif kind == "region_close" and field in _REASONING_FIELDS:
                self._unsent = []

    def _checked_calls(self, value: Any) -> list[Call]:
        """Return the calls in a region's value. Raise if they are malformed or not allowed."""
        listed = value if type(value) is list else [value]
        functions = [call["function"] for call in listed]
        if not self._expected.tools or (self._expected.one_call and len(functions) > 1):
            raise ValueError("not allowed in this reply")
        if self._expected.listed_only and any(
            function["name"] not in self._expected.tools for function in functions
        ):
            raise ValueError("not allowed in this reply")
        return [checked_call(function["name"], function["arguments"]) for function in functions]
