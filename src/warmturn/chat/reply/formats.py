"""Learns how a model writes its replies from how its template renders one."""

import re
from dataclasses import dataclass

from warmturn.chat.conversation import Conversation, Message, ToolCall
from warmturn.chat.prompt.template import Template
from warmturn.chat.tools import calls
from warmturn.chat.tools.calls import Notation
from warmturn.errors import RequestError

_THINK = ("<think>", "</think>")
_THOUGHT_MARKERS = (_THINK, ("<|channel>thought", "<channel|>"))
_HARMONY_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|end|>", "<|return|>")
# What tells each notation in a rendered call to `probe`.
_SIGNS = (
    (calls.HARMONY, r"to=functions\.probe"),
    (calls.XML, r"<tool_call>\s*<function=probe>"),
    (calls.JSON, r'<tool_call>\s*\{\s*"name": ?"probe"'),
    # The first LFM2 template lists tools, and leaves it to the client to write calls back.
    (calls.PYTHONIC, r"<\|tool_call_start\|>\[probe\(|<\|tool_list_start\|>"),
    (calls.GEMMA, r"<\|tool_call>call:probe"),
    (calls.BARE_JSON, r'\{"name": "probe", "parameters": \{"key"'),
)


@dataclass(frozen=True)
class Format:
    notation: Notation | None = None
    think: tuple[str, str] = _THINK  # the markers around reasoning
    thinks: bool = False  # whether the model may open them itself
    # The white space that the template adds, and that is therefore no part of the reply.
    before_reasoning: str = "\n"
    after_reasoning: str = "\n"
    before_text: str = "\n\n"  # when reasoning came first
    after_text: str = ""  # when a call follows

    @property
    def markers(self) -> set[str]:
        """Everything with a meaning that a tokenizer may hold as a special token."""
        found = {self.think[0].removesuffix("thought"), self.think[1]}
        if self.notation:
            found |= {self.notation.opening, self.notation.closing, *self.notation.quotes}
        if self.notation is calls.HARMONY:
            found.update(_HARMONY_MARKERS)
        return found - {""}

    def is_thinking(self, prompt: str) -> bool:
        """Whether a prompt ends inside reasoning."""
        return prompt[-64:].rstrip().endswith(self.think[0])

    def may_think(self, prompt: str) -> bool:
        """Whether the reply to a prompt may open reasoning."""
        return self.thinks and not prompt[-64:].rstrip().endswith(self.think)


def find_format(template: Template) -> Format:
    # Some templates refuse reasoning and text in one message.
    text = _render(template, "ProbeText") or _render(template, "")
    notation = next((each for each, sign in _SIGNS if re.search(sign, text)), None)
    gap = notation and re.search(rf"ProbeText(\s*){re.escape(notation.opening)}", text)
    after_text = gap[1] if gap else ""
    for think in _THOUGHT_MARKERS:
        opening, closing = map(re.escape, think)
        if gaps := re.search(rf"{opening}(\s*)ProbeThought(\s*){closing}(\s*)", text):
            return Format(notation, think, True, gaps[1], gaps[2], gaps[3], after_text)
    return Format(notation, after_text=after_text)


def _render(template: Template, text: str) -> str:
    call = ToolCall("probe", {"key": "value"}, "call12345")
    messages = (
        Message("user", ("Hello",)),
        Message("assistant", (text,), "ProbeThought", (call,)),
        Message("tool", ("Done",), tool_call_id=call.id, name=call.name),
    )
    properties = {"key": {"type": "string", "description": "A key."}}
    parameters = {"type": "object", "properties": properties}
    function = {"name": "probe", "description": "A probe.", "parameters": parameters}
    conversation = Conversation(messages, ({"type": "function", "function": function},))
    try:
        return template.render(template.adapt(conversation))
    except RequestError:
        return ""
