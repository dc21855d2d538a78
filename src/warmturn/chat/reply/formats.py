"""Describes how one model writes a reply. `probing/` works this out from its chat template."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

from warmturn.chat.prompt.sampled_markers import COMMON_REPLY_MARKERS, ReplyMarkers
from warmturn.chat.tools import frames
from warmturn.chat.tools.calls import ReplyRules
from warmturn.chat.tools.notation import Notation
from warmturn.chat.tools.syntax import PYTHON_TAG, Syntax

THINK_TAGS = ("<think>", "</think>")
THINKING_WORD = re.compile("think|thought|reason", re.IGNORECASE)

_HARMONY_TAGS = "<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|> <|return|>"
_PROMPT_TAIL = 128  # characters, which is enough for a think marker and the white space after it


@dataclass(frozen=True)
class Beginning:
    """Where a reply begins: after its prompt, which may end in a part of the reply itself."""

    prompt: str
    continues_reasoning: bool = False
    continued_text: str | None = None  # the visible text that the reply goes on from

    @property
    def is_continued(self) -> bool:
        return self.continues_reasoning or self.continued_text is not None


@dataclass(frozen=True)
class ReplyFormat:
    """Optional reasoning, then visible text and calls."""

    notation: Notation | None = None  # of its calls, if they can be read
    think_markers: tuple[str, str] = THINK_TAGS  # they open and close reasoning
    can_think: bool = False  # whether the model may open reasoning by itself
    # What the template adds, and what is therefore not part of the reply. This is white space,
    # except that `after_text` may have tags.
    before_reasoning: str = "\n"
    after_reasoning: str = "\n"
    before_text: str = "\n\n"  # when reasoning came first
    after_text: str = ""  # when a call follows
    # The tags that some templates put around the visible text. The first opening is an answer's.
    text_openings: tuple[str, ...] = ()
    text_closings: tuple[str, ...] = ()
    is_harmony: bool = False  # gpt-oss's format, in which a reply is a series of messages

    @cached_property
    def syntax(self) -> Syntax | None:
        return Syntax(self.notation, self.after_text) if self.notation else None

    @property
    def text(self) -> str:
        """All the fixed text of the format, in which to look for its special tokens."""
        texts = [*self.think_markers, self.after_text, *self.text_openings, *self.text_closings]
        if self.notation:
            texts += [self.notation.text, PYTHON_TAG]
        if self.is_harmony:
            texts.append(_HARMONY_TAGS)
        return "\n".join(texts)

    @property
    def reply_markers(self) -> ReplyMarkers:
        """The tags that the model samples in a reply, and that a client may send back as text."""
        common = COMMON_REPLY_MARKERS
        if self.is_harmony:
            return common  # its calls and its reasoning are whole turns
        opening, closing = map(frames.TAG.findall, self.think_markers)
        openings = set(opening) if len(opening) == 1 else set()
        reasoning_closings = set(closing) if len(closing) == 1 else set()
        closings = set()
        others = set()
        notation = self.notation
        # Some formats build calls from the tags of turns, which a client must not be able to forge.
        if notation and not notation.shares_tags_with_turns:
            first = frames.TAG.findall(notation.opening + notation.head)[:1]
            last = frames.TAG.findall(notation.tail + notation.closing)[-1:]
            openings.update(first)
            closings.update(last)
            others.update(frames.TAG.findall(replace(notation, ending="").text))
        return ReplyMarkers(
            common.openings | openings,
            common.closings | closings,
            common.reasoning_closings | reasoning_closings,
            common.others | others,
        )

    def begins_thinking(self, beginning: Beginning) -> bool:
        """Return whether a reply begins inside reasoning, which its prompt has opened."""
        if beginning.is_continued or self.is_harmony:
            return beginning.continues_reasoning
        return beginning.prompt[-_PROMPT_TAIL:].rstrip().endswith(self.think_markers[0])

    def may_think(self, beginning: Beginning) -> bool:
        """Return whether a reply may begin by opening reasoning."""
        opening, closing = self.think_markers
        tail = beginning.prompt[-_PROMPT_TAIL:].rstrip()
        # Some formats close reasoning as they close any message, such as the prompt's last.
        names_reasoning = THINKING_WORD.search(closing) or opening in tail
        has_marker = tail.endswith(opening) or (tail.endswith(closing) and names_reasoning)
        return self.can_think and not (has_marker or beginning.is_continued)

    def end_of_reasoning(self, rules: ReplyRules) -> str:
        """Return what to put in the model's mouth, so that it stops reasoning and answers."""
        if not self.is_harmony:
            return self.after_reasoning + self.think_markers[1]
        # Unless its next channel is chosen for it, the model may begin to reason again.
        may_call = rules.tools and not rules.fixed_form
        return "<|end|><|start|>assistant<|channel|>" + ("commentary" if may_call else "final")
