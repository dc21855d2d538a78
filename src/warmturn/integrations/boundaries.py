"""Finds a prompt's message boundaries from its token ids alone.

Dynamo, vLLM and SGLang hand over tokens, and no messages. So this renders a few made-up
conversations once, and learns each *header*: the tokens that the template writes just before one
kind of content. A prompt then gets a mark wherever a header ends. Marks only decide where snapshots
go, so a badly placed one never changes an answer.

The server has the messages, and uses `chat/prompt/marks.py` instead. The probes here are not those
of `chat/probes.py`, because they go straight to transformers, and their texts have to vary.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from itertools import takewhile
from typing import Any

import numpy as np

from warmturn.core.request import Mark
from warmturn.core.spec import Tokens

_MAX_HEADER_TOKENS = 8
_MIN_PLAIN_HEADER_TOKENS = 4  # a shorter header with no added token would match ordinary text
_NEAR_TOKENS = 4  # a mark this few tokens after another is not worth a snapshot
# Ways for content to begin that may merge into one token with the end of a header.
_CONTENT_STARTS = ("\n\nA", "\nA", " A", "  A", "A", "{")
# Each probe is rendered with each of these as all its other text. What stays the same is a header.
_FILLERS = ("Left", "right 7.")

_Message = dict[str, Any]
_Probe = Callable[
    [str, str], list[int]
]  # gives a conversation's tokens, for a filler and a content


class _Content(Enum):
    """What comes after a header."""

    USER = auto()
    TOOL_RESULT = auto()
    REPLY = auto()
    SECOND_PREAMBLE = auto()  # whichever of the system prompt and the tools is rendered second


class Boundaries:
    """Owns the headers of one chat template, and the tokens that tell a call in a reply."""

    def __init__(self, tokenizer: Any) -> None:
        """`tokenizer` is one of transformers'. If it has no chat template, no marks are found."""
        self._tokenizer = tokenizer
        self._added_tokens = set(tokenizer.get_added_vocab().values())
        self._headers: set[tuple[_Content, tuple[int, ...]]] = set()
        self._learn_message_headers()
        self._learn_preamble_header()
        self._learn_reply_headers()
        # A reply with one of these tokens calls a tool.
        self.call_tokens = self._find_call_tokens()
        self._rewrites_replies = self._find_whether_replies_are_rewritten()

    def marks(self, tokens: Tokens) -> tuple[Mark, ...]:
        """Return the marks strictly inside a prompt, in order."""
        starts: dict[_Content, set[int]] = {content: set() for content in _Content}
        for content, header in self._headers:
            starts[content].update(self._header_ends(tokens, header))
        anchors = self._anchors(starts)
        positions = anchors.union(
            starts[_Content.USER], starts[_Content.TOOL_RESULT], starts[_Content.REPLY]
        )
        marks: list[Mark] = []
        for position in sorted(positions):
            if marks and position - marks[-1].position <= _NEAR_TOKENS:
                marks[-1] = Mark(marks[-1].position, marks[-1].anchor or position in anchors)
            elif _NEAR_TOKENS < position < len(tokens):
                marks.append(Mark(position, position in anchors))
        return tuple(marks)

    def _anchors(self, starts: dict[_Content, set[int]]) -> set[int]:
        """Return where the system prompt and the tools end, and where history will be rewritten."""
        # Some templates write a tool's result as a user message, so its header follows a user's.
        results = starts[_Content.TOOL_RESULT]
        users = [
            start
            for start in starts[_Content.USER]
            if results.isdisjoint(range(start + 1, start + _MAX_HEADER_TOKENS))
        ]
        second_preamble = min(starts[_Content.SECOND_PREAMBLE], default=None)
        first_user = min((start for start in users if start > (second_preamble or 0)), default=None)
        anchors = [second_preamble, first_user]
        if self._rewrites_replies:
            last_user = max(users, default=0)
            later_replies = [start for start in starts[_Content.REPLY] if start > last_user]
            anchors.append(min(later_replies, default=None))
        return {anchor for anchor in anchors if anchor is not None}

    def _header_ends(self, tokens: Tokens, header: tuple[int, ...]) -> list[int]:
        """Return the position after each occurrence of `header` in `tokens`."""
        # The search starts from the token that should be rarest: the last added token, if any.
        pivot = max(range(len(header)), key=lambda i: (header[i] in self._added_tokens, i))
        starts = np.flatnonzero(tokens == header[pivot]) - pivot
        starts = starts[(starts >= 0) & (starts <= len(tokens) - len(header))]
        matches = (tokens[starts[:, None] + np.arange(len(header))] == header).all(1)
        ends: list[int] = (starts[matches] + len(header)).tolist()
        return ends

    def _learn_message_headers(self) -> None:
        """Learn the headers of user messages and of tool results, in each place they may come."""

        def first_user(filler: str, content: str) -> list[int]:
            return self._render([_system(filler), _user(content)])

        def first_user_after_tools(filler: str, content: str) -> list[int]:
            return self._render([_system(filler), _user(content)], _tool_name(filler))

        def later_user(filler: str, content: str) -> list[int]:
            return self._render([_user(filler), _assistant(filler), _user(content)])

        def first_result(filler: str, content: str) -> list[int]:
            return self._render([_user(filler), *_tool_round(content)])

        def second_result(filler: str, content: str) -> list[int]:
            return self._render([_user(filler), *_tool_round(filler, content)])

        for probe in (first_user, first_user_after_tools, later_user):
            self._learn(_Content.USER, _prefixes_before_content(probe))
        for probe in (first_result, second_result):
            self._learn(_Content.TOOL_RESULT, _prefixes_before_content(probe))

    def _learn_preamble_header(self) -> None:
        """Learn the header of the system prompt or of the tools, whichever is rendered second."""

        def system_prompt(filler: str, content: str) -> list[int]:
            return self._render([_system(content), _user(filler)], _tool_name(filler))

        before_system = _prefixes_before_content(system_prompt)
        before_tools = []
        for filler in _FILLERS:
            messages = [_system(filler), _user(filler)]
            renderings = [self._render(messages, tool_name) for tool_name in ("read", "Zip")]
            before_tools.append(_before_divergence(renderings))
        if not before_tools[0]:
            return  # the template shows no tools
        tools_come_second = len(before_tools[0]) > len(before_system[0])
        self._learn(_Content.SECOND_PREAMBLE, before_tools if tools_come_second else before_system)

    def _learn_reply_headers(self) -> None:
        """Learn what comes before a reply, after a user's message and after a tool's result."""
        after_user = []
        after_result = []
        for filler in _FILLERS:
            asked = [_user(filler)]
            answered = [*asked, _assistant(filler), _user(filler)]
            called = [*asked, *_tool_round(filler)]
            called_again = [*called, *_tool_round(filler)]
            after_user.append(self._before_conversations_diverge(asked, answered, called))
            # There is no further user message here. It could make the template rewrite the first
            # call, and the renderings would then diverge too early to show the header.
            after_result.append(self._before_conversations_diverge(called, called_again))
        self._learn(_Content.REPLY, after_user)
        self._learn(_Content.REPLY, after_result)

    def _learn(self, content: _Content, prefixes: list[list[int]]) -> None:
        """Record a header: the common end of `prefixes`, which all come just before `content`."""
        header = tuple(_common_suffix(prefixes)[-_MAX_HEADER_TOKENS:])
        for index, token in enumerate(header):
            if token in self._added_tokens:
                # What comes before the first added token depends on the previous message.
                self._headers.add((content, header[index:]))
                return
        if len(header) >= _MIN_PLAIN_HEADER_TOKENS:
            self._headers.add((content, header))

    def _find_call_tokens(self) -> frozenset[int]:
        """Return the added tokens that the template writes for a call, and not for an answer."""
        question = _user("Hello")
        answer = _assistant("Hi")
        call, _ = _tool_round("Done")
        with_call = self._render([question, call], add_generation_prompt=False)
        without_call = {
            *self._render([question, answer], add_generation_prompt=False),
            *self._render([question, answer, question]),
        }
        return frozenset(self._added_tokens.intersection(with_call) - without_call)

    def _find_whether_replies_are_rewritten(self) -> bool:
        """Return whether a new user message changes how the template renders earlier replies."""
        history = [_user("Hello"), *_tool_round("Done")]
        before = self._render(history)
        after = self._render([*history, _assistant("Hi"), _user("Hello")])
        return after[: len(before)] != before

    def _before_conversations_diverge(self, *conversations: list[_Message]) -> list[int]:
        return _before_divergence([self._render(messages) for messages in conversations])

    def _render(
        self,
        messages: list[_Message],
        tool_name: str | None = None,
        add_generation_prompt: bool = True,
    ) -> list[int]:
        """Return a probe's tokens, or an empty list if the template refuses it."""
        tools = None if tool_name is None else [_tool(tool_name)]
        try:
            text = self._tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=add_generation_prompt, tokenize=False
            )
        except Exception:  # a template is a program, and may refuse a probe in any way
            return []
        return list(self._tokenizer.encode(text, add_special_tokens=False))


def _prefixes_before_content(probe: _Probe) -> list[list[int]]:
    """Return, for each filler, the probe's tokens before its content, however that begins."""
    prefixes = []
    for filler in _FILLERS:
        renderings = [probe(filler, content) for content in _CONTENT_STARTS]
        prefixes.append(_before_divergence(renderings))
    return prefixes


def _before_divergence(renderings: Sequence[list[int]]) -> list[int]:
    """Return the tokens before the renderings diverge, or an empty list if they never do."""
    accepted = [tokens for tokens in renderings if tokens]
    if all(tokens == accepted[0] for tokens in accepted):
        return []
    return _common_prefix(accepted)


def _common_prefix(lists: Sequence[list[int]]) -> list[int]:
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*lists, strict=False))
    return [column[0] for column in columns]


def _common_suffix(lists: Sequence[list[int]]) -> list[int]:
    return _common_prefix([tokens[::-1] for tokens in lists])[::-1]


def _system(text: str) -> _Message:
    return {"role": "system", "content": text}


def _user(text: str) -> _Message:
    return {"role": "user", "content": text}


def _assistant(text: str) -> _Message:
    return {"role": "assistant", "content": text}


def _tool_round(*results: str) -> list[_Message]:
    """Return an assistant message with one call for each result, and then the results."""
    calls = []
    result_messages = []
    for number, text in enumerate(results):
        call_id = f"call1234{number}"  # some templates insist on nine letters or digits
        function = {"name": "probe", "arguments": {}}
        calls.append({"id": call_id, "type": "function", "function": function})
        result_messages.append({"role": "tool", "content": text, "tool_call_id": call_id})
    # Templates read the reasoning under one name or the other.
    reasoning = {"reasoning_content": "Think", "thinking": "Think"}
    return [{**_assistant(""), **reasoning, "tool_calls": calls}, *result_messages]


def _tool(name: str) -> dict[str, Any]:
    """Return a tool in which all the free text is `name`."""
    parameters = {"type": "object", "properties": {name: {"type": "string", "description": name}}}
    function = {"name": name, "description": name, "parameters": parameters}
    return {"type": "function", "function": function}


def _tool_name(filler: str) -> str:
    """Return the start of a filler, which is only letters and so is a valid name."""
    return filler[:4]
