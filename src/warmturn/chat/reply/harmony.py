"""Parses gpt-oss's replies, which are in the Harmony format.

A reply is a series of messages. Each has a header that says whether it is reasoning, visible text
or a call:

    <|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Hi<|return|>
"""

import regex

from warmturn.chat.reply.formats import Beginning
from warmturn.chat.reply.parsing import Parser, Reasoning
from warmturn.chat.tools.calls import Call, CallPreview, ReplyRules, checked_call
from warmturn.chat.tools.literals import LiteralReader
from warmturn.chat.tools.scanner import AHEAD, SPACE, Reader

# The model varies the order of a header's parts, and repeats some. So any of them may come.
_HEADER = regex.compile(
    rf"{SPACE}(?:<\|start\|>|<\|channel\|>|to=|assistant(?: to=|<\|channel\|>))"
    r"(?:[^<]|<\|(?:start|channel|constrain)\|>){0,512}+<\|message\|>"
)
_SPEAKER = r"(?:assistant|user)(?![\w.:/-])"
# A function is the recipient even if its `to=` is lost, or comes after one for the assistant.
_RECIPIENT = regex.compile(rf"(?:to=\s*(?!{_SPEAKER})|\b(?=functions\.))([\w.:/-]+)")
_CHANNEL = regex.compile(r"<\|channel\|>\s*(\w+)")
_MORE_FOLLOWS = "<|end|>"  # the other two ends of a message also end the reply
_MESSAGE_ENDS = (_MORE_FOLLOWS, "<|call|>", "<|return|>")
_ANY_END = "|".join(map(regex.escape, _MESSAGE_ENDS))
_CALL_END = regex.compile(rf"{SPACE}\}}?{SPACE}(?:(?P<{AHEAD}>{_ANY_END})|(?P<{AHEAD}>)\Z)")


class HarmonyParser(Parser):
    """Owns the record of which kinds of message came before."""

    def __init__(self, rules: ReplyRules, beginning: Beginning) -> None:
        super().__init__()
        self._rules = rules
        self._is_continued = beginning.is_continued
        self.thinking = beginning.continues_reasoning
        self._kinds_seen: set[type[str]] = set()
        self._in_call = False

    @property
    def in_call(self) -> bool:
        return self._in_call

    def _read(self) -> Reader[None]:
        scanner = self._scanner
        header = None if self._is_continued else (yield from scanner.match(_HEADER))
        while True:
            recipient = header and _RECIPIENT.search(header[0])
            if header and recipient:
                call = yield from self._read_call(recipient[1], header[0])
                if call and self._rules.one_call:
                    return
            elif header:
                channel = _CHANNEL.search(header[0])
                self.thinking = bool(channel and channel[1] == "analysis")
            marker = yield from self._read_message(has_header=bool(header and not recipient))
            self.thinking = False
            if marker != _MORE_FOLLOWS:
                return
            scanner.take(len(marker))
            # Without a valid header, what follows is read as a message of visible text.
            header = yield from scanner.match(_HEADER)

    def _read_message(self, has_header: bool) -> Reader[str | None]:
        """Pass on the rest of a message, and return the marker that ends it."""
        kind = Reasoning if self.thinking else str
        separator = "\n\n" if has_header and kind in self._kinds_seen else ""

        def receive(text: str) -> None:
            nonlocal separator
            if text:
                self._output.append(kind(separator + text))
                self._kinds_seen.add(kind)
                separator = ""

        is_verbatim = self._rules.fixed_form and has_header and not self.thinking
        return (yield from self._scanner.until(() if is_verbatim else _MESSAGE_ENDS, receive))

    def _read_call(self, recipient: str, header: str) -> Reader[Call | None]:
        """Read a call's arguments. Pass an invalid call on as text, with its header."""
        scanner = self._scanner
        rules = self._rules
        name = recipient.removeprefix("functions.")
        if name not in rules.tools:
            name = name.removesuffix(".")
        is_listed = name in rules.tools

        def preview(text: str) -> None:
            if is_listed:
                self._output.append(CallPreview(name, text))

        scanner.start_record()
        self._in_call = True
        try:
            if not rules.tools or (rules.listed_only and not is_listed):
                raise ValueError("not allowed in this reply")
            arguments = yield from LiteralReader(scanner, preview=preview).read_arguments()
            if not (yield from scanner.match(_CALL_END)):
                raise ValueError("something follows the arguments")
            call = checked_call(name, arguments)
        except ValueError:
            call = None
        self._in_call = False
        written = scanner.end_record()
        self._output.append(call or header + written)
        return call
