"""Parses gpt-oss's replies, which are in the Harmony format.

A reply is a series of messages. Each has a header that says whether it is reasoning, visible text
or a call:

    <|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Hi<|return|>
"""

import re

from warmturn.chat.reply.parsing import Parser, Reasoning, ReplyRules
from warmturn.chat.tools.calls import HARMONY

# A call's recipient may come before the channel or after it.
_HEADER = re.compile(
    r"(?:<\|start\|>assistant)?(?: to=(?P<to_before>[^\s<]+))? ?<\|channel\|>(?P<channel>\w+)"
    r"(?: to=(?P<to_after>[^\s<]+))? ?(?:<\|constrain\|>)?\w*"
)
_HEADER_STARTS = ("<|start|>", "<|channel|>", " to=")
_HEADER_END = "<|message|>"
_MAX_HEADER = 512  # characters
_MORE_FOLLOWS = "<|end|>"  # the other two ends of a message also end the reply
_MESSAGE_ENDS = (_MORE_FOLLOWS, "<|call|>", "<|return|>")


class HarmonyParser(Parser):
    """Owns the call that is being read, and the record of which kinds of message came before."""

    def __init__(self, expected: ReplyRules) -> None:
        super().__init__()
        self._expected = expected
        self._state = self._header
        self._has_reasoning = False
        self._has_text = False
        self._separator = ""  # goes before this message's text, if one of its kind came before
        # The call that is being read.
        self._call_name = ""
        self._call_header = ""

    def _header(self) -> bool:
        """Read a header. Without a valid one, the input is read as a message of visible text."""
        has_start = self._leading_marker(*_HEADER_STARTS) is not None
        if not has_start and self._may_become(*_HEADER_STARTS):
            return False
        end = self._input.find(_HEADER_END, 0, _MAX_HEADER)
        if has_start and end < 0 and len(self._input) < _MAX_HEADER and not self._last:
            return False  # the rest of the header has yet to come
        self._state = self._message
        self._separator = ""
        if end < 0 or not (header := _HEADER.fullmatch(self._input, 0, end)):
            return True
        header_text, _ = self._take_until(_HEADER_END)
        if recipient := header["to_before"] or header["to_after"]:
            self._call_name = recipient.removeprefix("functions.")
            self._call_header = header_text + _HEADER_END
            self._state = self._call
            return True
        self.thinking = header["channel"] == "analysis"
        continues_its_kind = self._has_reasoning if self.thinking else self._has_text
        if continues_its_kind:
            self._separator = "\n\n"
        if self._expected.json and not self.thinking:
            self._state = self._verbatim
        return True

    def _message(self) -> bool:
        """Pass on the body of a message of reasoning or of visible text."""
        text, marker = self._take_until(*_MESSAGE_ENDS)
        if text:
            text = self._separator + text
            self._separator = ""
            if self.thinking:
                self._output.append(Reasoning(text))
                self._has_reasoning = True
            else:
                self._output.append(text)
                self._has_text = True
        if marker is None:
            return False
        self.thinking = False
        self._state = self._header
        self.done = marker != _MORE_FOLLOWS
        return True

    def _call(self) -> bool:
        """Collect a call's body. If it is not a valid call, pass it on as text, with its header."""
        ended = self._take_call_body(HARMONY, *_MESSAGE_ENDS)
        if ended is None:
            return False
        body, marker = ended
        tools = self._expected.tools
        calls = HARMONY.read(f"{self._call_name} {body}", tools) if tools else []
        if calls:
            self._output += calls
        else:
            self._output.append(self._call_header + body)
        self._state = self._header
        self.done = marker != _MORE_FOLLOWS or bool(calls and self._expected.one_call)
        return True
