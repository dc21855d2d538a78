"""Finds the places where a later prompt may part from this one.

Nothing here knows a template. It renders a fixed number of variations on the conversation, and
compares them with the prompt. Marks only steer snapshots, so a poor one never changes an answer.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

from warmturn.chat.conversation import Conversation, Message, ToolCall
from warmturn.chat.pacing import UNPACED, Pacer
from warmturn.chat.prompt.outline import Outline, find_outline
from warmturn.chat.prompt.template import Template
from warmturn.chat.tokens.markers import PromptText
from warmturn.chat.tokens.tokenizer import Encoded, Tokenizer
from warmturn.core.request import Mark
from warmturn.errors import RequestError

# A mark this few tokens after another is not worth a snapshot: the earlier one serves both.
_NEAR = 4
_CLIENT_MARKS = 4
_HEADER = 16  # tokens between one message and the next one's content, at most
# Text can change how this many tokens before it are split, and only this many characters matter.
_BACK = 6
_AHEAD = 64
_REMEMBERED = 256  # encodings of such text
# Ways for content to begin that may merge with the end of a role header.
_OPENINGS = ("\n\n", "\nA", " A", "  ", "A", "{")

_PROBE = "WarmturnProbe"
_CALL_ID = "call12345"  # some templates insist on nine letters or digits
_USER = Message("user", (_PROBE,))
_RESULT = Message("tool", (_PROBE,), tool_call_id=_CALL_ID)
_ANSWER = Message("assistant", (_PROBE,))
_CALL = Message("assistant", ("",), tool_calls=(ToolCall("probe", {}, _CALL_ID),))


def find_marks(
    template: Template,
    tokenizer: Tokenizer,
    conversation: Conversation,
    prompt: Encoded,
    outline: Outline | None = None,
    pacer: Pacer = UNPACED,
) -> tuple[Mark, ...]:
    """Return the marks strictly inside `prompt`, an adapted conversation's rendering, in order."""
    finder = _Finder(template, tokenizer, conversation, prompt, pacer)
    outline = outline or find_outline(template, conversation, prompt.text, pacer)
    found = [*finder.contents(outline), *finder.replies(outline), *finder.rewrites()]
    for end in finder.client_marks(outline):
        # One of the marks above usually lies just after, past the next header, and serves as well.
        after = [mark.position for mark in found if 0 <= mark.position - end <= _HEADER]
        if after or end + _HEADER < len(prompt.tokens):
            found.append(Mark(min(after, default=end), anchor=True))
    marks: list[Mark] = []
    for mark in sorted(mark for mark in found if _NEAR < mark.position < len(prompt.tokens)):
        if marks and mark.position - marks[-1].position <= _NEAR:
            marks[-1] = Mark(marks[-1].position, marks[-1].anchor or mark.anchor)
        else:
            marks.append(mark)
    return tuple(marks)


class _Finder:
    """It works on stamped text, so that a piece of the prompt is encoded as it was in the whole."""

    def __init__(
        self,
        template: Template,
        tokenizer: Tokenizer,
        conversation: Conversation,
        prompt: Encoded,
        pacer: Pacer,
    ) -> None:
        self._template = template
        self._conversation = conversation
        self._prompt = prompt
        self._text = prompt.text.stamped
        self._pacer = pacer
        markers = prompt.text.markers
        # Role headers repeat.
        self._encode = lru_cache(_REMEMBERED)(
            lambda stamped: tokenizer.encode(PromptText(stamped, markers))
        )

    def contents(self, outline: Outline) -> Iterator[Mark]:
        """Where each message's content starts. Anchors end the system prompt and the tools."""
        messages = self._conversation.messages
        opening = next(
            (i for i, m in enumerate(messages) if m.role not in ("system", "developer")), None
        )
        starts = dict(outline.starts)
        # Of the system prompt and the tools, the one rendered second starts where the first ends.
        system = starts.pop(0, None) if opening != 0 else None
        if system is not None and outline.tools is not None:
            yield Mark(self._before_any_content(max(system, outline.tools)), anchor=True)
        for index, start in starts.items():
            yield Mark(self._before_any_content(start), anchor=index == opening)

    def client_marks(self, outline: Outline) -> Iterator[int]:
        """The ends of the last few messages that the client marked. The tools have an anchor."""
        marked = [i for i, message in enumerate(self._conversation.messages) if message.marked]
        for index in marked[-_CLIENT_MARKS:]:
            if index in outline.ends:
                yield self._before_any_content(outline.ends[index])

    def replies(self, outline: Outline) -> Iterator[Mark]:
        """Where each assistant message parts from the prompt that asked for it."""
        # What follows the last message's content in a prompt.
        closings = {
            "user": self._render(_USER).rpartition(_PROBE)[2].lstrip(),
            "tool": self._render(_USER, _CALL, _RESULT).rpartition(_PROBE)[2].lstrip(),
        }
        for index, (before, message) in enumerate(pairwise(self._conversation.messages)):
            if message.role != "assistant" or (end := outline.ends.get(index)) is None:
                continue
            closing = closings.get(before.role) or closings["user"]
            space = len(before.parts[0]) - len(before.parts[0].rstrip())
            start = self._text.find(closing[:_NEAR], end, end + 2 * space + _AHEAD)
            yield Mark(self._parting(max(start, end), closing))

    def rewrites(self) -> Iterator[Mark]:
        """Where the rendering changes once the reply and one more message follow."""
        conversation = self._conversation
        futures = [(_ANSWER, _USER)]
        if conversation.tools:
            # A client that sent the last reply's reasoning back will do so again.
            replies = [m for m in conversation.messages if m.role == "assistant"]
            reasoning = _PROBE if replies and replies[-1].reasoning else None
            futures.append((replace(_CALL, reasoning=reasoning), _RESULT))
        for future in futures:
            if later := self._render(*conversation.messages, *future, tools=True):
                yield Mark(self._parting(0, later), anchor=True)

    def _render(self, *messages: Message, tools: bool = False) -> str:
        probe = replace(self._conversation, messages=messages)
        try:
            probe = probe if tools else replace(probe, tools=())
            return self._template.render(probe, self._pacer).stamped
        except RequestError:
            self._pacer.pause()  # raises again, if it was the client that left
            return ""

    def _before_any_content(self, start: int) -> int:
        return min(self._shared(start, opening) for opening in _OPENINGS)

    def _parting(self, start: int, rest: str) -> int:
        """How many tokens the prompt shares with its first `start` characters, then `rest`."""
        same = _common_length(self._text[start : start + len(rest)], rest)
        return self._shared(start + same, rest[same : same + _AHEAD])

    def _shared(self, fork: int, rest: str) -> int:
        """As `_parting`, for a short `rest`. Only the text around the fork is encoded again."""
        self._pacer.pause()
        prompt = self._prompt
        start = prompt.start(prompt.count(fork) - _BACK)
        ours = self._encode(self._text[start : fork + _AHEAD])
        theirs = self._encode(self._text[start:fork] + rest)
        same = _common_length(ours.tokens.tolist(), theirs.tokens.tolist())
        return prompt.count(min(start + ours.start(same), fork))


def _common_length(a: Sequence[object], b: Sequence[object]) -> int:
    """The length of the common prefix. Halving keeps the comparisons in C, and linear in all."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
