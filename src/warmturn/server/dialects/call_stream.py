"""Works out which pieces of its tool calls a stream has yet to send."""

from collections.abc import Container
from typing import NamedTuple

from warmturn.api.results import Chunk


class CallPiece(NamedTuple):
    """The next part of a call's arguments. A call that was not streamed is one piece."""

    id: str
    name: str
    arguments: str
    first: bool
    last: bool  # the call is whole with this piece


class CallStream:
    """Follows one reply's calls. It owns how much of the unfinished call has been sent."""

    def __init__(self, sent_whole: Container[str] = ()) -> None:
        self._sent_whole = sent_whole  # the names of the tools whose calls are not streamed
        self._open_id: str | None = None
        self._characters_sent = 0

    @property
    def in_call(self) -> bool:
        """Whether a call is partly sent."""
        return self._open_id is not None

    def abandons_call(self, chunk: Chunk) -> bool:
        """Return whether `chunk` goes on to something else while a call is partly sent."""
        if not self.in_call:
            return False
        if chunk.tool_calls:
            return chunk.tool_calls[0].id != self._open_id
        if chunk.partial_call and chunk.partial_call.id != self._open_id:
            return True
        return bool(chunk.text or chunk.reasoning)

    def pieces(self, chunk: Chunk) -> list[CallPiece]:
        """Return what to send of the chunk's calls, and count it as sent."""
        pieces = []
        for call in chunk.tool_calls:
            first = call.id != self._open_id
            rest = call.arguments if first else call.arguments[self._characters_sent :]
            pieces.append(CallPiece(call.id, call.name, rest, first, last=True))
            self._open_id = None
        partial = chunk.partial_call
        # A call never begins with an empty piece, since clients take no arguments to mean `{}`.
        if partial and partial.arguments and partial.name not in self._sent_whole:
            first = partial.id != self._open_id
            if first:
                self._open_id = partial.id
                self._characters_sent = 0
            self._characters_sent += len(partial.arguments)
            pieces.append(CallPiece(partial.id, partial.name, partial.arguments, first, last=False))
        return pieces
