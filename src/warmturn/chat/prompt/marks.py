"""Finds a prompt's marks: the places where a later prompt may diverge from it.

No code here is specific to a template. It renders a fixed number of variations of the conversation,
and compares them with the prompt. Marks only decide where snapshots go, so a badly placed one never
changes an answer.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

from warmturn.chat import probes
from warmturn.chat.conversation import SYSTEM_ROLES, Conversation, Message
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
    return _merge_close(mark for mark in marks if _NEAR_TOKENS < mark.position < len(prompt.tokens))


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
    """Finds each kind of mark in one prompt. It owns a cache of encoded pieces of that prompt.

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
        markers = prompt.text.markers
        # The pieces are mostly role headers, which repeat.
        self._encode = lru_cache(_CACHED_ENCODINGS)(
            lambda stamped: tokenizer.encode(PromptText(stamped, markers))
        )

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
            yield Mark(self._tokens_before_any_content(second_start), anchor=True)
        for index, start in starts.items():
            yield Mark(self._tokens_before_any_content(start), anchor=index == first_non_system)

    def client_marks(self, outline: Outline) -> Iterator[int]:
        """Yield the token positions at which the last few messages that the client marked end.

        A client's mark on the tools needs nothing here, since the tools always end in an anchor.
        """
        marked = [i for i, message in enumerate(self._conversation.sent) if message.marked]
        for index in marked[-_MAX_CLIENT_MARKS:]:
            if index in outline.ends:
                yield self._tokens_before_any_content(outline.ends[index])

    def reply_starts(self, outline: Outline) -> Iterator[Mark]:
        """Yield a mark where each assistant message diverges from the prompt that asked for it."""
        closings = {
            "user": self._closing_after(_USER),
            "tool": self._closing_after(_USER, _CALL, _RESULT),
        }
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
            yield Mark(self._shared_tokens(closing_start, closing))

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
        for continuation in continuations:
            probe = self._template.adapt_probe(conversation, (_USER, *continuation))
            added = probe.messages[1:]
            if conversation.messages[-1].role == "assistant":
                added = (_USER,)
            extended = replace(probe, messages=(*conversation.messages, *added))
            if later_text := self._try_render(extended):
                yield Mark(self._shared_tokens(0, later_text), anchor=True)

    def _closing_after(self, *messages: Message) -> str:
        """Return what follows the last message's content in a prompt of these probe messages."""
        without_tools = replace(self._conversation, tools=())
        text = self._try_render(self._template.adapt_probe(without_tools, messages))
        return text.rpartition(_PROBE_TEXT)[2].lstrip()

    def _try_render(self, conversation: Conversation) -> str:
        """Return the conversation's stamped text, which is empty if the template refuses it."""
        try:
            return self._template.render(conversation, self._pacer).stamped
        except RequestError:
            self._pacer.pause()  # this raises again if the cause was that the client has left
            return ""

    def _tokens_before_any_content(self, start: int) -> int:
        """Return how many tokens stay the same, whatever content begins at character `start`."""
        return min(self._shared_tokens_at(start, content) for content in _CONTENT_STARTS)

    def _shared_tokens(self, start: int, rest: str) -> int:
        """Return how many tokens the prompt shares with the text `prompt[:start] + rest`."""
        same = _common_length(self._text[start : start + len(rest)], rest)
        return self._shared_tokens_at(start + same, rest[same : same + _LOOKAHEAD_CHARACTERS])

    def _shared_tokens_at(self, fork: int, rest: str) -> int:
        """Return how many tokens the prompt shares with `prompt[:fork] + rest`, for a short `rest`.

        Only the text around `fork` is encoded again.
        """
        self._pacer.pause()
        prompt = self._prompt
        start = prompt.start(prompt.count(fork) - _LOOKBACK_TOKENS)
        original = self._encode(self._text[start : fork + _LOOKAHEAD_CHARACTERS])
        variant = self._encode(self._text[start:fork] + rest)
        same = _common_length(original.tokens.tolist(), variant.tokens.tolist())
        return prompt.count(min(start + original.start(same), fork))


def _common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the length of the common prefix.

    A binary search over slices keeps the comparisons in C, and their total length linear.
    """
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
