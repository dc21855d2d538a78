"""Keeps a mid-conversation system message where the client put it.

Many templates refuse such a message, drop it, or move it to the top. It cannot be passed off as a
user message either: that would be a new query, and templates drop the reasoning before one. So for
such a template the conversation is rendered without these messages. Each is then inserted between
two turns, framed as the template frames a system prompt.

All text here is stamped, so a marker that a client spells is not mistaken for the start of a turn.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from warmturn.chat import probes
from warmturn.chat.conversation import SYSTEM_ROLES, Message, Role
from warmturn.chat.memo import Work
from warmturn.chat.prompt.adapting.edits import edited_bytes, with_stamps
from warmturn.chat.prompt.compiled import MAIN_RENDERING
from warmturn.chat.tokens.markers import Markers

# Renders messages, with the generation prompt if its second argument is true. A probe's text is
# empty if the template refuses it.
Render = Callable[[Sequence[Message], bool], str]

# A tag such as `<|im_start|>`. If it is a marker, it has a stamp in place of its "<".
_TAG = re.compile(r"[<\ud800-\udfff][^<>\s\ud800-\udfff]+>")
_LATER_SYSTEM_TEXT = "ProbeReminder"


class _Frame(NamedTuple):
    """What a template writes around a message's content, within the message's turn."""

    turn_start: str | None  # the tag that begins every turn, if the template has one
    before: str
    after: str


# If no turns can be told apart, a system message is appended to the content before it.
_NO_TURNS = _Frame(None, "\n\n", "")


class SystemMessagePlacer:
    """Owns what probes showed of one template: the roles that it misplaces, and a turn's frame."""

    def __init__(self, render_probe: Render, markers: Markers, probe_dates: Sequence[str]) -> None:
        self._markers = markers
        self._misplaced_roles = {
            role for role in SYSTEM_ROLES if not _keeps_in_place(render_probe, role)
        }
        self.kept_roles = set(SYSTEM_ROLES) - self._misplaced_roles
        self._frame = _system_frame(render_probe, probe_dates)

    def render(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool,
        run_template: Render,
        work: Work,
        rendering: str,
    ) -> str:
        """Render `messages` with `run_template`, and insert those that it would misplace."""
        kept, held_back = self._split(messages)
        if not held_back:
            return run_template(messages, add_generation_prompt)
        # A tag shows where each message ends that has a system message to follow it.
        nonce = "a" + work.nonce()
        followed = sorted(held_back)
        tagged = work.map(
            f"tagged {nonce} of {rendering}",
            lambda number, message: _with_end_tag(message, f"{nonce}{number}x"),
            [kept[index] for index in followed],
            edited_bytes,
            like=f"tagged {nonce} of {MAIN_RENDERING}",
        )
        for index, message in zip(followed, tagged, strict=True):
            kept[index] = message
        head, *rest = re.split(nonce + r"(\d+)x", run_template(kept, add_generation_prompt))
        pieces = [head]
        turn_start, before, after = self._frame
        waiting: list[str] = []  # texts that go in before the next turn
        for digits, piece in zip(rest[::2], rest[1::2], strict=True):
            waiting += held_back.pop(followed[int(digits)], ())
            next_turn = 0 if turn_start is None else piece.find(turn_start)
            if next_turn >= 0:
                framed = "".join(before + text + after for text in waiting)
                piece = piece[:next_turn] + framed + piece[next_turn:]
                waiting = []
            pieces.append(piece)
        if held_back:
            raise ValueError("it leaves out the message that a system message follows")
        # No turn begins after these. If the reply is to go on in the same turn, they can only be
        # appended to the content before them.
        if add_generation_prompt:
            pieces.insert(-1, "".join(_NO_TURNS.before + text for text in waiting))
        else:
            pieces += [before + text + after for text in waiting]
        return "".join(pieces)

    def _split(self, messages: Sequence[Message]) -> tuple[list[Message], dict[int, list[str]]]:
        """Return the messages for the template, and the texts of the system messages held back.

        The texts are keyed by the index, in the first list, of the message that they follow.
        """
        first = next((i for i, each in enumerate(messages) if each.role not in SYSTEM_ROLES), 0)
        if self._misplaced_roles.isdisjoint(map(attrgetter("role"), messages[first:])):
            return list(messages), {}
        kept: list[Message] = []
        held_back: dict[int, list[str]] = {}
        past_system_prompt = False
        for message in messages:
            if message.role not in SYSTEM_ROLES:
                past_system_prompt = True
            previous = len(kept) - 1
            if past_system_prompt and message.role in self._misplaced_roles:
                text = with_stamps(message, self._markers).parts[0]
                held_back.setdefault(previous, []).append(text.strip())
                continue
            if message.role == "tool" and previous in held_back:
                # Nothing may come between a call and its results, so the texts move past this one.
                held_back[previous + 1] = held_back.pop(previous)
            kept.append(message)
        return kept, held_back


def _with_end_tag(message: Message, tag: str) -> Message:
    """Return the message with `tag` before its trailing white space, which many templates trim."""
    content = "".join(message.parts)
    body = content.rstrip()
    return replace(message, parts=(f"{body}{tag}{content[len(body) :]}",))


def _keeps_in_place(render_probe: Render, role: Role) -> bool:
    """Return whether the template shows a later `role` message in place, with no earlier change."""
    inserted = Message(role, (_LATER_SYSTEM_TEXT,))
    opening = [probes.SYSTEM, probes.USER]
    if not render_probe(opening, True):
        opening = [probes.USER]
    # The messages before it and after it, for each place where it may come.
    places: list[tuple[list[Message], list[Message]]] = [
        ([*opening, probes.ANSWER], [probes.USER]),
        (opening, []),
        ([*opening, probes.CALL, probes.RESULT], []),
    ]
    for earlier, later in places:
        head, last_content, _ = render_probe([*earlier, *later], True).partition(
            earlier[-1].parts[0]
        )
        if not last_content:
            continue  # the template does not show this conversation even without it
        text = render_probe([*earlier, inserted, *later], True)
        if not (text.startswith(head + last_content) and _LATER_SYSTEM_TEXT in text[len(head) :]):
            return False
    return True


def _system_frame(render_probe: Render, probe_dates: Sequence[str]) -> _Frame:
    """Return the frame of the template's system turn, or of its user turn if it has none."""
    user_turn = render_probe([probes.USER], False)
    generation_prompt = render_probe([probes.USER], True).removeprefix(user_turn)
    tag = _TAG.match(generation_prompt)
    if not (user_turn and tag):
        return _NO_TURNS
    turn_start = tag[0]
    user_frame = _frame_of(probes.USER, user_turn + turn_start, turn_start)
    if user_frame is None:
        return _NO_TURNS
    with_system = render_probe([probes.SYSTEM, probes.USER], True)
    system_frame = _frame_of(probes.SYSTEM, with_system, turn_start)
    # Some templates have no system turn, and put the system prompt in the first user turn.
    # Others print the date in it, and a probe's date is a false one.
    if system_frame is None:
        return user_frame
    framing = system_frame.before + system_frame.after
    if any(text in framing for text in (probes.USER.parts[0], *probe_dates)):
        return user_frame
    return system_frame


def _frame_of(message: Message, text: str, turn_start: str) -> _Frame | None:
    """Return the message's frame in `text`, or None unless it lies between two starts of turns."""
    head, content, tail = text.partition(message.parts[0])
    if not content or turn_start not in head or turn_start not in tail:
        return None
    return _Frame(turn_start, head[head.rindex(turn_start) :], tail[: tail.index(turn_start)])
