"""Finds a prompt's marks: the places where a later prompt may diverge from it.

No code here is specific to a template. It renders a fixed number of variations of the conversation,
and compares them with the prompt. Marks only decide where snapshots go, so a badly placed one never
changes an answer.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

import numpy as np

from warmturn.chat import probes
from warmturn.chat.conversation import SYSTEM_ROLES, Conversation, Message
from warmturn.chat.memo import common_length
from warmturn.chat.pacing import UNPACED, Pacer
from warmturn.chat.prompt.outline import Outline, find_outline
from warmturn.chat.prompt.template import Template
from warmturn.chat.tokens.markers import PromptText
from warmturn.chat.tokens.tokenizer import Encoded, Tokenizer
from warmturn.core.request import Mark
from warmturn.errors import RequestError

# A mark this few tokens after another is not worth a snapshot: the earlier one serves both.
_NEAR_TOKENS = 4
_MAX_CLIENT_MARKS = 4
_MAX_HEADER_TOKENS = 16  # between the end of one message and the content of the next
# New text can change how this many tokens before it are split, and only this many of its characters
# have a say in that.
_LOOKBACK_TOKENS = 6
_LOOKAHEAD_CHARACTERS = 64
_CACHED_ENCODINGS = 256
_FORK_BYTES = 1024  # about the memory of one remembered `_Fork`, with its answer
_CLOSING_SEARCH_CHARACTERS = 4  # the closing of a turn is found by this many at its start
# Ways for content to begin that may merge into one token with the end of a role header.
_CONTENT_STARTS = ("\n\n", "\nA", " A", "  ", "A", "{")

# These probes are compared with a client's messages, so they have a text that no client sends.
_PROBE_TEXT = "WarmturnProbe"
_USER = probes.with_text(probes.USER, _PROBE_TEXT)
_ANSWER = probes.with_text(probes.ANSWER, _PROBE_TEXT)
_RESULT = probes.with_text(probes.RESULT, _PROBE_TEXT)
_CALL = replace(probes.CALL, reasoning=None)
_CALL_WITH_REASONING = replace(probes.CALL, reasoning=_PROBE_TEXT)


# All that decides how many characters keep their tokens at a fork: the text around it, the fork's
# position in that text, and the ways in which another prompt may go on from there.
_Fork = tuple[str, int, tuple[str, ...]]


def find_marks(
    template: Template,
    tokenizer: Tokenizer,
    conversation: Conversation,
    prompt: Encoded,
    outline: Outline | None = None,
    pacer: Pacer = UNPACED,
) -> tuple[Mark, ...]:
    """Return the marks strictly inside `prompt`, in order.

    `conversation` has been adapted to the template, and `prompt` is its rendering.
    """
    finder = _Finder(template, tokenizer, conversation, prompt, pacer)
    outline = outline or find_outline(template, conversation, prompt.text, pacer)
    marks = [*finder.content_starts(outline), *finder.reply_starts(outline), *finder.rewrites()]
    for end in finder.client_marks(outline):
        # One of the marks above usually lies just after, past the next header, and serves as well.
        nearby = [mark.position for mark in marks if 0 <= mark.position - end <= _MAX_HEADER_TOKENS]
        if nearby or end + _MAX_HEADER_TOKENS < len(prompt.tokens):
            marks.append(Mark(min(nearby, default=end), anchor=True))
    finder.remember()
    length = len(prompt.tokens)
    return _merge_close(mark for mark in marks if _NEAR_TOKENS < mark.position < length)


def _merge_close(marks: Iterable[Mark]) -> tuple[Mark, ...]:
    """Sort the marks, and merge each into the one before it if the two are close."""
    merged: list[Mark] = []
    for mark in sorted(marks):
        if merged and mark.position - merged[-1].position <= _NEAR_TOKENS:
            merged[-1] = Mark(merged[-1].position, merged[-1].anchor or mark.anchor)
        else:
            merged.append(mark)
    return tuple(merged)


class _Finder:
    """Finds each kind of mark in one prompt. It owns what it has learned of each fork.

    It works on stamped text, so that a piece is encoded as it was within the whole.
    """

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
        self._earlier_forks: dict[_Fork, int] = conversation.work.get("forks") or {}
        self._forks: dict[_Fork, int] = {}
        markers = prompt.text.markers
        # The pieces are mostly role headers, which repeat.
        self._encode = lru_cache(_CACHED_ENCODINGS)(
            lambda stamped: tokenizer.encode(PromptText(stamped, markers))
        )

    def remember(self) -> None:
        """Leave what has been learned for the history's next turn."""
        self._conversation.work.put("forks", self._forks, _FORK_BYTES * len(self._forks))

    def content_starts(self, outline: Outline) -> Iterator[Mark]:
        """Yield a mark where each message's content starts.

        Those that come right after the system prompt or the tools are anchors.
        """
        messages = self._conversation.sent
        first_non_system = next(
            (i for i, message in enumerate(messages) if message.role not in SYSTEM_ROLES), None
        )
        starts = dict(outline.starts)
        first = min(starts, default=None)
        system_start = None
        if first is not None and messages[first].role in SYSTEM_ROLES:
            system_start = starts.pop(first)
        if system_start is not None and outline.tools is not None:
            # The template may put either first. The second starts where the first has ended.
            second_start = max(system_start, outline.tools)
            yield Mark(self._tokens_before_any_content([second_start])[0], anchor=True)
        positions = self._tokens_before_any_content(list(starts.values()))
        yield from map(Mark, positions, [index == first_non_system for index in starts])

    def client_marks(self, outline: Outline) -> Iterator[int]:
        """Yield the token positions at which the last few messages that the client marked end.

        A client's mark on the tools needs nothing here, since the tools always end in an anchor.
        """
        marked = [i for i, message in enumerate(self._conversation.sent) if message.marked]
        ends = [outline.ends[i] for i in marked[-_MAX_CLIENT_MARKS:] if i in outline.ends]
        yield from self._tokens_before_any_content(ends)

    def reply_starts(self, outline: Outline) -> Iterator[Mark]:
        """Yield a mark where each assistant message diverges from the prompt that asked for it."""
        closings = {
            "user": self._closing_after(_USER),
            "tool": self._closing_after(_USER, _CALL, _RESULT),
        }
        forks = []
        rests = []
        for index, (previous, message) in enumerate(pairwise(self._conversation.sent)):
            previous_end = outline.ends.get(index)
            if message.role != "assistant" or previous_end is None:
                continue
            closing = closings.get(previous.role) or closings["user"]
            # The content's trailing white space comes first, and is twice as long if it is escaped.
            trailing_space = len(previous.parts[0]) - len(previous.parts[0].rstrip())
            search_end = previous_end + 2 * trailing_space + _LOOKAHEAD_CHARACTERS
            found = self._text.find(closing[:_CLOSING_SEARCH_CHARACTERS], previous_end, search_end)
            closing_start = found if found >= 0 else previous_end
            fork, rest = self._divergence(closing_start, closing)
            forks.append(fork)
            rests.append((rest,))
        yield from map(Mark, self._shared_tokens(forks, rests))

    def rewrites(self) -> Iterator[Mark]:
        """Yield an anchor where the rendering changes once a reply and one more message follow.

        Many templates rewrite earlier turns at that time, for example to drop their reasoning.
        """
        conversation = self._conversation
        continuations = [(_ANSWER, _USER)]
        if conversation.tools:
            # A client that sent the last reply's reasoning back will do so again.
            replies = [message for message in conversation.messages if message.role == "assistant"]
            call = _CALL_WITH_REASONING if replies and replies[-1].reasoning else _CALL
            continuations.append((call, _RESULT))
        for number, continuation in enumerate(continuations):
            probe = self._template.adapt_probe(conversation, (_USER, *continuation))
            added = probe.messages[1:]
            if conversation.messages[-1].role == "assistant":
                added = (_USER,)
            messages = (*conversation.messages, *added)
            extended = replace(probe, messages=messages, work=conversation.work)
            if later_text := self._try_render(extended, f"continuation {number}"):
                fork, rest = self._divergence(0, later_text)
                yield Mark(self._shared_tokens([fork], [(rest,)])[0], anchor=True)

    def _closing_after(self, *messages: Message) -> str:
        """Return what follows the last message's content in a prompt of these probe messages."""
        without_tools = replace(self._conversation, tools=())
        text = self._try_render(self._template.adapt_probe(without_tools, messages), "probe")
        return text.rpartition(_PROBE_TEXT)[2].lstrip()

    def _try_render(self, conversation: Conversation, name: str) -> str:
        """Return the conversation's stamped text, which is empty if the template refuses it."""
        try:
            return self._template.render_stamped(conversation, name, self._pacer)
        except RequestError:
            self._pacer.pause()  # this raises again if the cause was that the client has left
            return ""

    def _tokens_before_any_content(self, starts: list[int]) -> list[int]:
        """Return how many tokens stay the same, whatever content begins at each of `starts`."""
        return self._shared_tokens(starts, [_CONTENT_STARTS] * len(starts))

    def _divergence(self, start: int, rest: str) -> tuple[int, str]:
        """Return where `prompt[:start] + rest` differs from the prompt, and how it goes on."""
        if self._text.startswith(rest, start):
            return start + len(rest), ""
        same = common_length(self._text[start : start + len(rest)], rest)
        return start + same, rest[same : same + _LOOKAHEAD_CHARACTERS]

    def _shared_tokens(self, forks: list[int], rests: Sequence[tuple[str, ...]]) -> list[int]:
        """Return how many tokens the prompt shares with `prompt[:fork] + rest`, for each fork.

        Each fork has several short rests, and the worst counts. Only the text around it is encoded.
        """
        prompt = self._prompt
        first_tokens = prompt.counts(np.array(forks, np.int64)) - _LOOKBACK_TOKENS
        starts = np.zeros(len(forks), np.int64)
        starts[first_tokens > 0] = prompt.ends[first_tokens[first_tokens > 0] - 1]
        kept = []
        for start, position, ways in zip(starts.tolist(), forks, rests, strict=True):
            fork = (self._text[start : position + _LOOKAHEAD_CHARACTERS], position - start, ways)
            characters = self._earlier_forks.get(fork)
            if characters is None:
                characters = self._kept_characters(fork)
            self._forks[fork] = characters
            kept.append(characters)
        counts: list[int] = prompt.counts(starts + np.array(kept, np.int64)).tolist()
        return counts

    def _kept_characters(self, fork: _Fork) -> int:
        """Return how many characters before a fork keep their tokens, however the text goes on."""
        self._pacer.pause()
        text, position, rests = fork
        original = self._encode(text)
        tokens = original.tokens.tolist()
        variants = (self._encode(text[:position] + rest).tokens.tolist() for rest in rests)
        same = min(common_length(tokens, variant) for variant in variants)
        return min(original.start(same), position)
