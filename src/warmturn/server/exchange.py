"""Carries one request through a dialect: reads the body, generates, and writes the reply."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress
from typing import Any, Protocol

from fastapi import Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from warmturn.api.generation import Deliver, Event, Generation
from warmturn.api.results import Chunk, Result, collect
from warmturn.errors import RequestError, WarmturnError

MAX_BODY = 16 << 20


class Exchange(Protocol):
    """One request in one dialect. It is built from the body, and raises if that is invalid."""

    @property
    def streamed(self) -> bool: ...

    def start(self, deliver: Deliver) -> Generation: ...

    def whole(self, result: Result) -> dict[str, Any]:
        """The body of a reply that is not streamed."""

    def opening(self) -> Iterable[str]:
        """The server-sent events that begin a stream."""

    def events(self, chunk: Chunk) -> Iterable[str]:
        """The events for one chunk. The one with the usage ends the stream."""

    def failure(self, error: WarmturnError) -> Iterable[str]:
        """The events that end a stream early."""


def server_sent(data: dict[str, Any]) -> str:
    # ASCII only, since some clients also split lines at Unicode's separators.
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


async def respond(request: Request, dialect: Callable[[Any], Exchange]) -> Response:
    body = await _read_body(request)
    exchange = await asyncio.to_thread(lambda: dialect(_parse(body)))
    feed = _Feed()
    await feed.start(exchange, request)
    if exchange.streamed:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(_stream(exchange, feed), 200, headers, "text/event-stream")
    chunks = [chunk async for chunk in feed.chunks()]
    return await asyncio.to_thread(lambda: JSONResponse(exchange.whole(collect(chunks))))


class _Feed:
    """Brings a generation's chunks to the event loop, for as long as the client is there."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[Event] = asyncio.Queue()

    async def start(self, exchange: Exchange, request: Request) -> None:
        generation = await asyncio.to_thread(exchange.start, self._deliver)
        self._watcher = asyncio.create_task(self._watch(request, generation))

    async def chunks(self) -> AsyncIterator[Chunk]:
        while True:
            event = await self._events.get()
            if isinstance(event, WarmturnError):
                raise event
            yield event
            if event.usage:
                return

    def _deliver(self, event: Event) -> None:
        with suppress(RuntimeError):  # the loop has closed, and nobody is reading
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    @staticmethod
    async def _watch(request: Request, generation: Generation) -> None:
        # ASGI also reports a disconnect once the response is over, so this ends in every case.
        try:
            while (await request.receive())["type"] != "http.disconnect":
                pass
        finally:
            generation.cancel()


async def _stream(exchange: Exchange, feed: _Feed) -> AsyncIterator[str]:
    yield "".join(exchange.opening())
    try:
        async for chunk in feed.chunks():
            yield "".join(exchange.events(chunk))
    except WarmturnError as error:
        yield "".join(exchange.failure(error))


async def _read_body(request: Request) -> bytearray:
    too_large = HTTPException(413, f"the body is larger than the limit of {MAX_BODY >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > MAX_BODY:
        raise too_large
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > MAX_BODY:
                raise too_large
    except ClientDisconnect:
        raise RequestError("the connection closed before the body ended") from None
    return body


def _parse(body: bytearray) -> Any:
    try:
        # This parser also refuses lone surrogates and very deep nesting.
        return from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
