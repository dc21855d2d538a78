"""Puts the messages of a history into an order of roles that the template accepts.

Each message is tried after a short shape (see `abilities.py`) that stands for the history before
it. If the template refuses it there or leaves it out, it is joined to the message before, or a
short message of the other role goes between the two.
"""

import sys
from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import takewhile

from warmturn.chat.conversation import SYSTEM_ROLES, Message, Role
from warmturn.chat.prompt.adapting import notes
from warmturn.chat.prompt.adapting.abilities import Abilities
from warmturn.chat.prompt.adapting.edits import join, prepend
from warmturn.chat.prompt.adapting.tool_rounds import Turn

_USER_FILLER = Message("user", ("Continue.",))
_FILLERS = (
    (Turn("U", _USER_FILLER), notes.USER_ADDED),
    (Turn("A", Message("assistant", ("(no reply)",))), notes.ASSISTANT_ADDED),
)
_EMPTY = "(no text)"
_RESULT_HEADER = "Tool result:\n"
# What usually follows each kind of message, up to the user's next one.
_SEQUELS = {"U": "", "A": "U", "C": "TAU", "T": "AU", "O": "AU"}


def with_a_user(messages: list[Message], abilities: Abilities, noted: set[str]) -> list[Message]:
    """Add a user's message after the system prompt, if there is none and the template needs one."""
    roles = {message.role for message in messages}
    if "user" in roles or "assistant" not in roles:
        return messages
    leading = list(takewhile(lambda message: message.role in SYSTEM_ROLES, messages))
    if abilities.shows("SA" if leading else "A"):
        return messages
    noted.add(notes.USER_ADDED)
    return [*leading, _USER_FILLER, *messages[len(leading) :]]


class TurnOrder:
    """Owns one history as far as it has been put in order, and the shape that stands for it."""

    def __init__(self, abilities: Abilities, kept_roles: Collection[Role], noted: set[str]) -> None:
        """`kept_roles` are the system roles that the template itself shows in mid-conversation."""
        self._abilities = abilities
        self._kept_roles = kept_roles
        self._noted = noted
        self._done: list[Message] = []
        self._last: list[Message] = []  # these will be joined into the message after those
        self._shape = ""
        self._waiting: list[Turn] = []  # system messages, until it is known what follows them

    def copy(self, noted: set[str]) -> "TurnOrder":
        other = TurnOrder(self._abilities, self._kept_roles, noted)
        other._done = self._done.copy()
        other._last = self._last.copy()
        other._shape = self._shape
        other._waiting = self._waiting.copy()
        return other

    @property
    def nbytes(self) -> int:
        return sum(map(sys.getsizeof, (self._done, self._last, self._waiting)))

    def extend(self, turns: Iterable[Turn]) -> None:
        for turn in turns:
            if turn.message.role not in SYSTEM_ROLES:
                self._add(turn)
            elif self._shape in ("", "S"):
                self._begin_message(turn.message)
                self._shape = "S"
            else:
                self._waiting.append(turn)

    def finish(self, ends_open: bool) -> list[Message]:
        """Return the messages in order. With `ends_open`, an assistant's last one stays last."""
        self._place_waiting("" if ends_open else "AU")  # the reply is what follows them
        is_open = ends_open and self._shape.endswith(("A", "C"))
        if not is_open and not self._abilities.shows(self._shape):
            self._add_filler("")
        last = join(self._last)
        return [*self._done, last if ends_open else self._filled(last)]

    def _add(self, turn: Turn) -> None:
        letter, message = turn
        if letter == "T" and self._shape.endswith("T"):
            self._push(turn)  # a further result of parallel calls
            return
        if letter == "T" and not self._shape.endswith("C"):
            letter = "O"
        following = letter + _SEQUELS[letter]
        if letter == "C" and not self._abilities.shows("UCTAU"):
            following = "C"
        if self._place_waiting(following) or self._abilities.shows(self._shape + following):
            self._push(Turn(letter, message))
        elif letter in "TO":
            self._noted.add(notes.RESULT_AS_USER)
            message = replace(message, role="user", tool_call_id=None, name=None)
            self._add(Turn("U", prepend(_RESULT_HEADER, message)))
        elif self._can_join(turn):
            self._noted.add(notes.MESSAGES_JOINED)
            self._last.append(message)
            self._shape = _extend(self._shape[:-1], letter)
        else:
            self._add_filler(following)
            self._push(turn)

    def _can_join(self, turn: Turn) -> bool:
        if turn.letter == "C":
            shows_text = self._abilities.shows("UXT") and self._abilities.shows("UYT")
            return shows_text and self._shape.endswith("A")
        return self._shape.endswith(turn.letter)

    def _add_filler(self, following: str) -> None:
        """Add the short message after which the template takes `following`, if there is one."""
        for filler, note in _FILLERS:
            if self._abilities.shows(self._shape + filler.letter + following):
                self._noted.add(note)
                self._push(filler)
                return

    def _place_waiting(self, following: str) -> bool:
        """Add the waiting system messages. Return whether they fitted before `following` as such.

        Where they do not, they become the user's, and so keep their place between two messages.
        """
        waiting = self._waiting
        if not waiting:
            return False
        self._waiting = []
        # The template does not see the others: see `system_messages.py`.
        kept = sorted({turn.letter for turn in waiting if turn.message.role in self._kept_roles})
        if self._abilities.shows(self._shape + "".join(kept) + following):
            for turn in waiting:
                self._begin_message(turn.message)
            return True
        self._noted.add(notes.SYSTEM_AS_USER)
        for turn in waiting:
            self._add(Turn("U", replace(turn.message, role="user")))
        return False

    def _push(self, turn: Turn) -> None:
        self._begin_message(turn.message)
        self._shape = _extend(self._shape, turn.letter)

    def _begin_message(self, message: Message) -> None:
        if self._last:
            self._done.append(self._filled(join(self._last)))
        self._last = [message]

    def _filled(self, message: Message) -> Message:
        """Return the message, with a placeholder if it is blank and the template refuses that."""
        content = message.parts[0]
        if message.tool_calls or (content and not content.isspace()):
            return message
        if self._abilities.accepts_blank(message.role, " " if content else ""):
            return message
        self._noted.add(notes.EMPTY_FILLED)
        return prepend(_EMPTY, message)


def _extend(shape: str, letter: str) -> str:
    """Return the shape that stands for a history once it has one more message.

    It keeps only what templates look at: whether there is a system prompt, a user's message and an
    answer since that, and how the history ends. So there are few shapes, and each is probed once.
    """
    system = "S" if "S" in shape else ""
    user = "U" if "U" in shape else ""
    answer = "A" if "A" in shape else ""
    if letter == "U":
        return system + "U"
    if letter == "A":
        return system + user + "A"
    if letter == "C":
        return system + user + answer + "C"
    return shape if letter in shape else shape + letter
