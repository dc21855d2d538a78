"""Joins a generation on the engine's thread to its client on the event loop."""

import asyncio
import threading
from contextlib import suppress

from warmturn.api.generation import Event, Generation
from warmturn.api.results import Chunk
from warmturn.errors import RequestError, WarmturnError

# Chunks and log probabilities that may wait for a client, beyond what its socket holds.
MAX_BACKLOG = 2**18


class Feed:
    """Brings a generation's chunks to the client, and cancels it when nobody takes them."""

    def __init__(self) -> None:
        self.hung_up = threading.Event()
        self.closed = False
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._generation: Generation | None = None
        self._backlog = 0
        self._ended = False  # the last event has been queued

    def attach(self, generation: Generation) -> None:
        self._generation = generation
        if self.closed:
            generation.cancel()

    def close(self) -> None:
        """The client has gone, or has had its reply."""
        self.closed = True
        if not self._ended:
            self.hung_up.set()
        if self._generation:
            self._generation.cancel()

    def deliver(self, event: Event) -> None:
        """Any thread may call this."""
        with suppress(RuntimeError):  # the loop has closed, and nobody is reading
            self._loop.call_soon_threadsafe(self._put, event)

    async def next(self) -> Chunk:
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
    return sum(1 + len(token.top) for token in chunk.logprobs)
