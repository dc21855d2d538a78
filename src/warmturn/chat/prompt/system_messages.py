"""Keeps a system message in mid-conversation, an aside, where the client put it.

Many templates refuse one, drop it or move it to the top. Passed off as a user message, it would be
a new query, before which templates drop reasoning. So such a template renders the conversation
without its asides, and each goes in between two turns, framed as the template frames a system
prompt.
"""

import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace

from warmturn.chat.conversation import INSTRUCTING, Message, Role, ToolCall

# Renders messages, with the generation prompt or without. It gives "" where the template refuses.
# All text here is stamped, so a marker that a client spells is not mistaken for a turn.
Probe = Callable[[Sequence[Message], bool], str]

# A tag. If it is a marker, then a stamp stands for its "<".
_OPENER = re.compile(r"[<\ud800-\udfff][^<>\s\ud800-\udfff]+>")
_CALL_ID = "call12345"  # some templates insist on nine letters or digits
_SYSTEM = Message("system", ("ProbeSystem",))
_USER = Message("user", ("ProbeUser",))
_ANSWER = Message("assistant", ("ProbeAnswer",))
_CALL = Message("assistant", ("",), "ProbeThought", (ToolCall("probe", {}, _CALL_ID),))
_RESULT = Message("tool", ("ProbeResult",), tool_call_id=_CALL_ID)


class Asides:
    def __init__(self, probe: Probe) -> None:
        self._displaced = {role for role in INSTRUCTING if not _keeps(probe, role)}
        # The token that begins every turn. Without one, an aside joins the message before it.
        self._opener, self._frame = "", ("\n\n", "")
        closed, asking = probe([_USER], False), probe([_USER], True)
        opener = _OPENER.match(asking.removeprefix(closed))
        if closed and opener and (user := _frame(closed + opener[0], _USER, opener[0])):
            system = _frame(probe([_SYSTEM, _USER], True), _SYSTEM, opener[0])
            # Some templates have no system turn, and put that text in the first user turn.
            own_turn = system and _USER.parts[0] not in "".join(system)
            self._opener, self._frame = opener[0], system if system and own_turn else user

    def render(self, messages: Sequence[Message], apply: Callable[[Sequence[Message]], str]) -> str:
        """Render `messages` with `apply`, the template."""
        kept, asides = self._split(messages)
        if not asides:
            return apply(messages)
        nonce = "a" + secrets.token_hex(8)
        for index in asides:
            # The tag goes inside the trailing white space, which many templates trim.
            content = "".join(kept[index].parts)
            body = content.rstrip()
            tagged = f"{body}{nonce}{index}x{content[len(body) :]}"
            kept[index] = replace(kept[index], parts=(tagged,))
        head, *rest = re.split(nonce + r"(\d+)x", apply(kept))
        pieces = [head]
        due: list[str] = []
        before, after = self._frame
        for number, piece in zip(rest[::2], rest[1::2], strict=True):
            due += [before + text + after for text in asides.pop(int(number), ())]
            if (turn := piece.find(self._opener)) >= 0:
                piece = piece[:turn] + "".join(due) + piece[turn:]
                due = []
            pieces.append(piece)
        if asides or due:
            raise ValueError("it leaves out the message that a system message follows")
        return "".join(pieces)

    def _split(self, messages: Sequence[Message]) -> tuple[list[Message], dict[int, list[str]]]:
        """What the template gets, and the asides by the index there of the message they follow."""
        kept: list[Message] = []
        asides: dict[int, list[str]] = {}
        begun = False
        for message in messages:
            begun = begun or message.role not in INSTRUCTING
            last = len(kept) - 1
            if begun and message.role in self._displaced:
                asides.setdefault(last, []).append("".join(message.parts).strip())
                continue
            if message.role == "tool" and last in asides:  # nothing parts a call from its results
                asides[last + 1] = asides.pop(last)
            kept.append(message)
        return kept, asides


def _keeps(probe: Probe, role: Role) -> bool:
    """Whether the template itself shows an aside in place, and changes nothing before it."""
    aside = Message(role, ("ProbeAside",))
    for earlier, later in (([_ANSWER], [_USER]), ([], []), ([_CALL, _RESULT], [])):
        earlier = [_SYSTEM, _USER, *earlier]
        head, last, _ = probe([*earlier, *later], True).partition(earlier[-1].parts[0])
        text = probe([*earlier, aside, *later], True)
        if last and not (text.startswith(head + last) and aside.parts[0] in text[len(head) :]):
            return False
    return True


def _frame(text: str, message: Message, opener: str) -> tuple[str, str] | None:
    """What stands before and after the message's content, within its turn."""
    head, content, tail = text.partition(message.parts[0])
    if not content or opener not in head or opener not in tail:
        return None
    return head[head.rindex(opener) :], tail[: tail.index(opener)]
