"""Parses a reply with transformers, by the `response_template` that a tokenizer declares."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from warmturn.chat.reply.parsing import Expected, Parser, Reasoning
from warmturn.chat.tools.calls import checked_call

_REASONING = ("thinking", "reasoning", "reasoning_content")
_PROMPT_END = 4096  # characters, which hold the generation prompt
_LOOK_BEHIND = 1024  # characters that a template's pattern may see before its match


def declared_markers(declared: object, tokens: Sequence[str]) -> set[str]:
    """The added tokens that a response template names, in a literal or in a pattern."""
    text = str(declared).replace("\\", "")
    return {token for token in tokens if token in text}


class _LinearParser(ResponseParser):
    """transformers' parser, in time that is in proportion to the reply.

    At each feed, that one copies the reply so far and the region so far. This one forgets the
    start of the reply, and joins a region only when it closes.
    """

    def __init__(self, declared: dict[str, Any], prompt: str, tools: list[Any]) -> None:
        self._region: list[str] = []
        super().__init__(declared, prompt, tools=tools)

    def _accumulate(self, events: list[dict[str, Any]], text: str) -> None:
        super()._accumulate(events, text)
        self._region.append(self._body)
        self._body = ""

    def _close_current(self, events: list[dict[str, Any]]) -> None:
        self._body, self._region = "".join(self._region), []
        super()._close_current(events)

    def _process(self, events: list[dict[str, Any]], eos: bool) -> None:
        super()._process(events, eos)
        if self._pos > 2 * _LOOK_BEHIND:
            self._buffer = self._buffer[self._pos - _LOOK_BEHIND :]
            self._pos = _LOOK_BEHIND


class DeclaredParser(Parser):
    """From the first thing that transformers cannot parse, the rest of the reply is text."""

    def __init__(self, declared: Mapping[str, Any], expected: Expected, prompt: str) -> None:
        super().__init__()
        self._expected = expected
        self._unsent: list[str] = []
        tools = [
            {"type": "function", "function": {"name": name, "parameters": parameters}}
            for name, parameters in expected.tools.items()
        ]
        try:
            self._parser = _LinearParser(dict(declared), prompt[-_PROMPT_END:], tools)
        except Exception:  # the template is the checkpoint's, and the schemas are the client's
            return
        self._state = self._feed

    def _feed(self) -> bool:
        # A character at a time, so that it is known what each event has used up.
        text, self._input = self._input, ""
        for at, character in enumerate([*text, *[""] * self._last]):
            self._unsent.append(character)
            try:
                events = self._parser.feed(character) if character else self._parser.finalize()[1]
                for event in events:
                    self._output += list(self._pieces(event))
            except Exception:
                self._input = "".join(self._unsent) + text[at + 1 :]
                self.thinking, self._state = False, self._verbatim
                return True
            if self.done:
                break
        return False

    def _pieces(self, event: Mapping[str, Any]) -> Iterator[Any]:
        kind, field = event["type"], event["field"]
        self.thinking = field in _REASONING and kind != "region_close"
        if field != "tool_calls":
            if kind == "region_chunk":
                self._unsent = ["".join(self._unsent).partition(event["text"])[2]]
                yield Reasoning(event["text"]) if self.thinking else event["text"]
            elif kind == "region_close" and field in _REASONING:
                self._unsent = []
        elif kind == "region_close":
            value = event["value"]
            functions = [call["function"] for call in (value if type(value) is list else [value])]
            if not self._expected.tools or (self._expected.one_call and len(functions) > 1):
                raise ValueError("not allowed in this reply")
            yield from [checked_call(each["name"], each["arguments"]) for each in functions]
            self._unsent, self.done = [], self._expected.one_call
