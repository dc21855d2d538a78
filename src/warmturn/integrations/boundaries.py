"""Finds a prompt's message boundaries from its token ids alone.

Dynamo, vLLM and SGLang hand over no messages. So this renders a few made-up conversations once, and
learns which tokens the template puts before each kind of content. Marks only steer snapshots, so a
poor one never changes an answer.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from itertools import takewhile
from typing import Any

import numpy as np

from warmturn.core.request import Mark
from warmturn.core.spec import Tokens

_LEAD = 8  # tokens
_NEAR = 4  # a mark this few tokens after another is not worth a snapshot
# Ways for content to begin that may merge with the end of a header.
_OPENINGS = ("\n\nA", "\nA", " A", "  A", "A", "{")
_FILLERS = ("Left", "right 7.")

_Message = dict[str, Any]


class _Before(Enum):
    USER = auto()
    RESULT = auto()
    REPLY = auto()
    HEAD = auto()  # whichever of the system prompt and the tools is rendered second


def _say(role: str, text: str) -> _Message:
    return {"role": role, "content": text}


def _round(*results: str) -> list[_Message]:
    """A call for each result. Some templates insist on ids of nine letters or digits."""
    ids = [f"call1234{number}" for number in range(len(results))]
    function = {"name": "probe", "arguments": {}}
    calls = [{"id": each, "type": "function", "function": function} for each in ids]
    thought = dict.fromkeys(("reasoning_content", "thinking"), "Think")
    answers = [
        {**_say("tool", text), "tool_call_id": each}
        for each, text in zip(ids, results, strict=True)
    ]
    return [{**_say("assistant", ""), **thought, "tool_calls": calls}, *answers]


def _tools(name: str) -> list[_Message]:
    parameters = {"type": "object", "properties": {name: {"type": "string", "description": name}}}
    function = {"name": name, "description": name, "parameters": parameters}
    return [{"type": "function", "function": function}]


def _common(lists: Sequence[list[int]]) -> list[int]:
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*lists, strict=False))
    return [column[0] for column in columns]


def _shared(renderings: Sequence[list[int]]) -> list[int]:
    """The tokens before they part, or none if they do not."""
    found = [tokens for tokens in renderings if tokens]
    if all(tokens == found[0] for tokens in found):
        return []
    return _common(found)


class Boundaries:
    def __init__(self, tokenizer: Any) -> None:
        """`tokenizer` is transformers' own. Without a chat template, nothing is ever found."""
        self._tokenizer = tokenizer
        self._added = set(tokenizer.get_added_vocab().values())
        self._leads: set[tuple[_Before, tuple[int, ...]]] = set()
        self._learn_contents()
        asked = [_say("user", "Hello")]
        answered = [*asked, _say("assistant", "Hi")]
        calling = [*asked, *_round("Done")]
        # A reply with one of these tokens calls a tool.
        self.call_tokens = frozenset(
            self._added.intersection(self._render(calling[:2], ask=False))
            - {*self._render(answered, ask=False), *self._render(answered + asked)}
        )
        before, after = self._render(calling), self._render([*calling, *answered[::-1]])
        self._rewrites = after[: len(before)] != before

    def marks(self, tokens: Tokens) -> tuple[Mark, ...]:
        found: dict[_Before, set[int]] = {kind: set() for kind in _Before}
        for kind, lead in self._leads:
            found[kind].update(self._ends(tokens, lead))
        results = found[_Before.RESULT]
        # Some templates write a tool's result as a user message.
        users = [at for at in found[_Before.USER] if results.isdisjoint(range(at + 1, at + _LEAD))]
        head = min(found.pop(_Before.HEAD), default=0)
        anchors = {head, min((at for at in users if at > head), default=0)}
        if self._rewrites:
            asked = max(users, default=0)
            anchors.add(min((at for at in found[_Before.REPLY] if at > asked), default=0))
        marks: list[Mark] = []
        for at in sorted(anchors.union(*found.values())):
            if marks and at - marks[-1].position <= _NEAR:
                marks[-1] = Mark(marks[-1].position, marks[-1].anchor or at in anchors)
            elif _NEAR < at < len(tokens):
                marks.append(Mark(at, at in anchors))
        return tuple(marks)

    def _ends(self, tokens: Tokens, lead: tuple[int, ...]) -> list[int]:
        """Where each occurrence of `lead` ends. The search starts from its rarest token."""
        pivot = max(range(len(lead)), key=lambda index: (lead[index] in self._added, index))
        starts = np.flatnonzero(tokens == lead[pivot]) - pivot
        starts = starts[(starts >= 0) & (starts <= len(tokens) - len(lead))]
        matches = (tokens[starts[:, None] + np.arange(len(lead))] == lead).all(1)
        ends: list[int] = (starts[matches] + len(lead)).tolist()
        return ends

    def _learn_contents(self) -> None:
        def before(render: Callable[[str, str], list[int]]) -> list[list[int]]:
            """For each filler of all other text, the tokens that come before some content."""
            return [_shared([render(other, each) for each in _OPENINGS]) for other in _FILLERS]

        def user(text: str) -> _Message:
            return _say("user", text)

        def opening(system: str, first: str, tool: str | None = None) -> list[int]:
            return self._render([_say("system", system), user(first)], tool)

        def later(other: str, *rest: _Message) -> list[int]:
            return self._render([user(other), *rest])

        self._learn(_Before.USER, before(opening))
        self._learn(_Before.USER, before(lambda other, text: opening(other, text, other[:4])))
        self._learn(_Before.USER, before(lambda o, x: later(o, _say("assistant", o), user(x))))
        self._learn(_Before.RESULT, before(lambda other, text: later(other, *_round(text))))
        self._learn(_Before.RESULT, before(lambda other, text: later(other, *_round(other, text))))
        systems = before(lambda other, text: opening(text, other, other[:4]))
        tools = [_shared([opening(o, o, name) for name in ("read", "Zip")]) for o in _FILLERS]
        if tools[0]:
            self._learn(_Before.HEAD, max(systems, tools, key=lambda heads: len(heads[0])))
        for after_a_call in (False, True):
            heads = []
            for other in _FILLERS:
                history = _round(other) if after_a_call else []
                futures = [_say("assistant", other), user(other)], _round(other)
                renderings = [later(other, *history, *rest) for rest in ((), *futures)]
                # A history that the next user message rewrites parts too early to tell anything.
                heads.append(_shared(renderings[::2] if history else renderings))
            self._learn(_Before.REPLY, heads)

    def _learn(self, kind: _Before, heads: list[list[int]]) -> None:
        lead = tuple(_common([head[::-1] for head in heads]))[:_LEAD][::-1]
        # What precedes a header's first special token depends on the message before.
        special = [index for index, token in enumerate(lead) if token in self._added]
        if special or len(lead) >= _NEAR:
            self._leads.add((kind, lead[special[0] if special else 0 :]))

    def _render(
        self, messages: list[_Message], tool: str | None = None, ask: bool = True
    ) -> list[int]:
        try:
            text = self._tokenizer.apply_chat_template(
                messages, tools=tool and _tools(tool), add_generation_prompt=ask, tokenize=False
            )
        except Exception:  # a template is a program, and may refuse a probe in any way
            return []
        return list(self._tokenizer.encode(text, add_special_tokens=False))
