"""Learns how a model writes its replies from how its chat template renders one."""

import re
from dataclasses import dataclass

from warmturn.chat import probes
from warmturn.chat.conversation import Conversation
from warmturn.chat.prompt.template import Template
from warmturn.chat.tools import calls
from warmturn.chat.tools.calls import Notation
from warmturn.errors import RequestError

_THINK_TAGS = ("<think>", "</think>")
_GEMMA_THINK_TAGS = ("<|channel>thought", "<channel|>")
_HARMONY_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|end|>", "<|return|>")
# The pattern by which each notation is recognised in a rendering of `probes.FULL_CALL`.
_NOTATION_PATTERNS = (
    (calls.HARMONY, r"to=functions\.probe"),
    (calls.XML, r"<tool_call>\s*<function=probe>"),
    (calls.JSON, r'<tool_call>\s*\{\s*"name": ?"probe"'),
    # The first LFM2 template renders no calls, and leaves that to the client. It does list tools.
    (calls.PYTHONIC, r"<\|tool_call_start\|>\[probe\(|<\|tool_list_start\|>"),
    (calls.GEMMA, r"<\|tool_call>call:probe"),
    (calls.BARE_JSON, r'\{"name": "probe", "parameters": \{"key"'),
)
_TEXT_BEFORE_CALL = "ProbeText"
_PROMPT_TAIL = 64  # characters, which is enough for a think marker and the white space after it


@dataclass(frozen=True)
class ReplyFormat:
    """How one model writes a reply: optional reasoning, then visible text and calls."""

    notation: Notation | None = None  # of its calls, if that is a known one
    think_markers: tuple[str, str] = _THINK_TAGS  # they open and close reasoning
    can_think: bool = False  # whether the model may open reasoning by itself
    # The white space that the template adds, and that is therefore not part of the reply.
    before_reasoning: str = "\n"
    after_reasoning: str = "\n"
    before_text: str = "\n\n"  # when reasoning came first
    after_text: str = ""  # when a call follows

    @property
    def markers(self) -> set[str]:
        """Return every string with a meaning in this format that may be a special token."""
        opening, closing = self.think_markers
        # Gemma 4 opens reasoning with a special token and then a plain word.
        markers = {opening.removesuffix("thought"), closing}
        if self.notation:
            markers |= {self.notation.opening, self.notation.closing, *self.notation.quotes}
        if self.notation is calls.HARMONY:
            markers.update(_HARMONY_MARKERS)
        return markers - {""}

    def is_thinking(self, prompt: str) -> bool:
        """Return whether the prompt ends inside reasoning that the template has opened."""
        opening, _ = self.think_markers
        return prompt[-_PROMPT_TAIL:].rstrip().endswith(opening)

    def may_think(self, prompt: str) -> bool:
        """Return whether the reply to the prompt may begin by opening reasoning."""
        return self.can_think and not prompt[-_PROMPT_TAIL:].rstrip().endswith(self.think_markers)


def find_format(template: Template) -> ReplyFormat:
    """Return the format that the template shows for a reply with reasoning, text and a call."""
    # Some templates refuse a message that has both reasoning and text.
    text = _render_call(template, _TEXT_BEFORE_CALL) or _render_call(template, "")
    notation = _find_notation(text)
    after_text = ""
    if notation:
        gap = re.search(rf"{_TEXT_BEFORE_CALL}(\s*){re.escape(notation.opening)}", text)
        after_text = gap[1] if gap else ""
    for think_markers in (_THINK_TAGS, _GEMMA_THINK_TAGS):
        opening, closing = map(re.escape, think_markers)
        if gaps := re.search(rf"{opening}(\s*){probes.THOUGHT}(\s*){closing}(\s*)", text):
            return ReplyFormat(
                notation,
                think_markers,
                can_think=True,
                before_reasoning=gaps[1],
                after_reasoning=gaps[2],
                before_text=gaps[3],
                after_text=after_text,
            )
    if notation is calls.GEMMA:
        # Gemma 4's first template, which GGUF files still hold, drops the reasoning of a history.
        return ReplyFormat(
            notation, _GEMMA_THINK_TAGS, can_think=True, before_text="", after_text=after_text
        )
    return ReplyFormat(notation, after_text=after_text)


def _find_notation(text: str) -> Notation | None:
    for notation, pattern in _NOTATION_PATTERNS:
        if re.search(pattern, text):
            return notation
    return None


def _render_call(template: Template, text_before_call: str) -> str:
    """Return the text of a probe with a call in it, which is empty if the template refuses it."""
    call = probes.with_text(probes.FULL_CALL, text_before_call)
    conversation = Conversation((probes.USER, call, probes.FULL_RESULT), (probes.TOOL,))
    try:
        return template.render(template.adapt(conversation))
    except RequestError:
        return ""
