"""Carries a generation's chunks from the engine's thread to its client on the event loop."""

import asyncio
import threading
from contextlib import suppress

from warmturn.api.generation import Event, Generation
from warmturn.api.results import Chunk
from warmturn.errors import RequestError, WarmturnError

# How many chunks and log probabilities may wait for one client, beyond what its socket holds.
MAX_BACKLOG = 2**18


class ChunkQueue:
    """Owns the chunks that wait for one client, and the signal that the client has gone.

    It cancels the generation if the client disconnects or reads too slowly. Only `deliver` and
    `hung_up` may be used away from the event loop.
    """

    def __init__(self) -> None:
        self.hung_up = threading.Event()  # set if the queue closes before the generation ends
        self.closed = False
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._generation: Generation | None = None
        self._backlog = 0  # the chunks and log probabilities in `_events`
        self._ended = False  # whether the last event has been queued

    def attach(self, generation: Generation) -> None:
        """Set the generation that `close` cancels. If the client has gone already, cancel it."""
        self._generation = generation
        if self.closed:
            generation.cancel()

    def close(self) -> None:
        """Cancel whatever still runs, because the client has gone or has had its response."""
        self.closed = True
        if not self._ended:
            self.hung_up.set()
        if self._generation:
            self._generation.cancel()

    def deliver(self, event: Event) -> None:
        """Queue a chunk or an error. Any thread may call this, and it never blocks."""
        with suppress(RuntimeError):  # the event loop has closed, so nobody is reading
            self._loop.call_soon_threadsafe(self._put, event)

    async def get(self) -> Chunk:
        """Wait for the next chunk, or raise the error that ended the generation."""
        event = await self._events.get()
        if isinstance(event, WarmturnError):
            raise event
        self._backlog -= 1 + count_logprobs(event)
        return event

    def _put(self, event: Event) -> None:
        if self._ended:
            return
        if isinstance(event, Chunk):
            self._backlog += 1 + count_logprobs(event)
        if self._backlog > MAX_BACKLOG:
            self.close()
            event = RequestError(
                f"the stream was read too slowly: more than the limit of {MAX_BACKLOG} chunks "
                "and log probabilities were waiting"
            )
        self._ended = isinstance(event, WarmturnError) or event.usage is not None
        self._events.put_nowait(event)


def count_logprobs(chunk: Chunk) -> int:
    """Return how many log probabilities a chunk has, counting each token's alternatives."""
    return sum(1 + len(token.top) for token in chunk.logprobs)
