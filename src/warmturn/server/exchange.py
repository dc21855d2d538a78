"""Carries one request through a dialect: reads the body, generates, and writes the reply."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from warmturn.api.caller import Caller
from warmturn.api.generation import Generation
from warmturn.api.options import validate
from warmturn.api.results import Chunk, collect
from warmturn.errors import OverloadedError, RequestError, WarmturnError
from warmturn.server.body import parse_body, read_body
from warmturn.server.budget import Budget
from warmturn.server.dialects import anthropic
from warmturn.server.dialects.base import Exchange, Refusal, Site, to_json
from warmturn.server.feed import Feed, count_logprobs
from warmturn.server.hints import read_caller
from warmturn.server.preparation import Job, Meter, Preparation

MAX_BODY = 16 << 20
MAX_ARRIVING = 128 << 20  # of bodies that are still being read
MAX_HELD = 1 << 30  # of whole bodies, from then until their replies end
MAX_LOGPROBS = 2**20  # in a reply that is not streamed, which is held and written as one piece
KEEP_ALIVE = 10.0  # the longest silence in a stream, in seconds

_VALUE_BYTES = 64  # about what a parsed JSON value takes, besides its text


class _Body(NamedTuple):
    size: int  # in bytes
    parse: Callable[[], Any]  # call it once, on a thread


class Exchanges:
    """Owns the budgets and threads of all open requests, which several tenants may share."""

    def __init__(self, site: Site, shared: bool, max_requests: int) -> None:
        self._site = site
        self._requests = Budget(max_requests, shared, f"{max_requests} open requests")
        self._arriving = Budget(MAX_ARRIVING, shared, f"{MAX_ARRIVING >> 20} MiB of unread bodies")
        self._held = Budget(MAX_HELD, shared, f"{MAX_HELD >> 20} MiB of open requests")
        self._replying: set[Feed] = set()
        self._preparation = Preparation(shared, lambda: bool(self._replying))
        self._watchers: set[asyncio.Task[None]] = set()  # the loop keeps only weak references

    async def respond(self, request: Request, tenant: str, dialect: type[Exchange]) -> Response:
        feed = Feed()
        async with self._admit(request, tenant, feed, dialect.takes_token_ids) as body:
            exchange, generation = await self._start(request, tenant, dialect, body, feed)
        feed.attach(generation)
        if not feed.closed:
            self._replying.add(feed)
        if exchange.streamed:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(_stream(exchange, feed), 200, headers, "text/event-stream")
        chunks = await _gather(feed)
        whole = await asyncio.to_thread(lambda: to_json(exchange.whole(collect(chunks))))
        return Response(whole, media_type="application/json")

    async def count_tokens(self, request: Request, tenant: str) -> int:
        feed = Feed()
        async with self._admit(request, tenant, feed, token_ids=False) as body:

            def count(meter: Meter) -> int:
                # Nothing is excused. Tokenising takes a core from the streams, and a count has no
                # reply to wait for, so a client could otherwise keep every core busy.
                conversation = validate(anthropic.Prompt, body.parse()).conversation(self._site)
                caller = Caller(tenant, hung_up=feed.hung_up)
                return self._site.service.count_tokens(conversation, caller)

            return await self._preparation.run(tenant, Job.COUNT, body.size, feed.hung_up, count)

    async def _start(
        self, request: Request, tenant: str, dialect: type[Exchange], body: _Body, feed: Feed
    ) -> tuple[Exchange, Generation]:
        """Only parsing shows whether a request needs a grammar. If so, it changes threads then."""
        parsed: list[tuple[Exchange, Caller]] = []

        def start(meter: Meter) -> tuple[Exchange, Generation]:
            exchange, caller = parsed.pop()
            caller.check_present()
            self._check_healthy()
            return exchange, meter.excuse(lambda: exchange.start(feed.deliver, caller))

        def parse_and_start(meter: Meter) -> tuple[Exchange, Generation] | None:
            data = body.parse()
            caller = replace(read_caller(tenant, request.headers, data), hung_up=feed.hung_up)
            exchange = dialect(self._site, data)
            parsed.append((exchange, caller))
            return None if exchange.needs_grammar else start(meter)

        run = self._preparation.run
        try:
            started = await run(tenant, Job.PROMPT, body.size, feed.hung_up, parse_and_start)
            return started or await run(tenant, Job.GRAMMAR, body.size, feed.hung_up, start)
        finally:
            parsed.clear()  # a refusal's traceback keeps this frame, perhaps for a long time

    @asynccontextmanager
    async def _admit(
        self, request: Request, tenant: str, feed: Feed, token_ids: bool
    ) -> AsyncIterator[_Body]:
        """Read the body, for the block to prepare. A hang-up closes `feed`.

        The request holds its budgets until the block fails, or else until the response is over.
        """
        with self._arriving.claim(tenant) as take:
            body = await read_body(request, MAX_BODY, take)

        with ExitStack() as claims:
            claims.enter_context(self._requests.claim(tenant))(1)
            hold = claims.enter_context(self._held.claim(tenant))
            hold(len(body))

            def parse() -> Any:
                self._check_healthy()
                data, values = parse_body(body, token_ids)
                body.clear()
                hold(values * _VALUE_BYTES)
                return data

            watcher = asyncio.create_task(self._watch(request, feed))
            self._watchers.add(watcher)
            watcher.add_done_callback(self._watchers.discard)
            try:
                yield _Body(len(body), parse)
            finally:
                body.clear()
            kept = claims.pop_all()
            watcher.add_done_callback(lambda _: kept.close())

    def _check_healthy(self) -> None:
        if not self._site.service.healthy:
            raise OverloadedError("the server is shutting down")

    async def _watch(self, request: Request, feed: Feed) -> None:
        # ASGI also reports a disconnect once the response is over, so this ends in every case.
        try:
            while (await request.receive())["type"] != "http.disconnect":
                pass
        finally:
            feed.close()
            self._replying.discard(feed)


async def _gather(feed: Feed) -> list[Chunk]:
    chunks: list[Chunk] = []
    logprobs = 0
    while not (chunks and chunks[-1].usage):
        chunks.append(await feed.next())
        logprobs += count_logprobs(chunks[-1])
        if logprobs > MAX_LOGPROBS:
            raise RequestError(
                f"the reply has more than the limit of {MAX_LOGPROBS} log probabilities: stream "
                "it, or ask for fewer",
                "logprobs",
            )
    return chunks


async def _stream(exchange: Exchange, feed: Feed) -> AsyncIterator[str]:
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
