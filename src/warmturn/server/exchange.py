"""Carries one request through a dialect: reads the body, generates, and writes the reply."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from warmturn.api.caller import Caller
from warmturn.api.generation import Event, Generation
from warmturn.api.results import Chunk, collect
from warmturn.errors import RequestError, WarmturnError
from warmturn.server.dialect import Exchange, Refusal, Site, to_json
from warmturn.server.hints import read_caller

MAX_BODY = 16 << 20
KEEP_ALIVE = 10.0  # the longest silence in a stream, in seconds


async def respond(request: Request, site: Site, tenant: str, dialect: type[Exchange]) -> Response:
    data = await read_json(request)
    caller = read_caller(tenant, request.headers, data)
    exchange = await asyncio.to_thread(dialect, site, data)
    feed = _Feed()
    await feed.start(exchange, caller, request)
    if exchange.streamed:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(_stream(exchange, feed), 200, headers, "text/event-stream")
    chunks = [await feed.next()]
    while not chunks[-1].usage:
        chunks.append(await feed.next())
    body = await asyncio.to_thread(lambda: to_json(exchange.whole(collect(chunks))))
    return Response(body, media_type="application/json")


async def read_json(request: Request) -> Any:
    return await asyncio.to_thread(_parse, await _read_body(request))


class _Feed:
    """Brings a generation's chunks to the event loop, for as long as the client is there."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[Event] = asyncio.Queue()

    async def start(self, exchange: Exchange, caller: Caller, request: Request) -> None:
        generation = await asyncio.to_thread(exchange.start, self._deliver, caller)
        self._watcher = asyncio.create_task(self._watch(request, generation))

    async def next(self) -> Chunk:
        event = await self._events.get()
        if isinstance(event, WarmturnError):
            raise event
        return event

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
    now = asyncio.get_running_loop().time
    yield "".join(exchange.opening())
    due, ended = now() + KEEP_ALIVE, False
    while not ended:
        try:
            async with asyncio.timeout_at(due):
                chunk = await feed.next()
            text, ended = "".join(exchange.events(chunk)), chunk.usage is not None
        except TimeoutError:
            text = exchange.keep_alive()
        except WarmturnError as error:
            text, ended = exchange.failure(Refusal.of(error, healthy=False)), True
        if text:  # a chunk may have nothing to show
            yield text
            due = now() + KEEP_ALIVE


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
