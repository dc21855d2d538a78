"""Takes a request from its route to its response: reads the body, generates, and answers."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from warmturn.api.caller import Caller
from warmturn.api.entries import validate_history
from warmturn.api.generation import Generation
from warmturn.api.image_errors import ImageError
from warmturn.api.image_loader import BASE64_GROWTH, FetchNeeded
from warmturn.api.results import Chunk, collect
from warmturn.api.service import Service
from warmturn.errors import OverloadedError, RequestError, WarmturnError
from warmturn.server.body import check_size_without_images, parse_body, read_body
from warmturn.server.chunk_queue import ChunkQueue, count_logprobs
from warmturn.server.dialects import anthropic
from warmturn.server.dialects.base import ErrorInfo, Json, ServedModel, Translator, to_json
from warmturn.server.dialects.responses import FailedStream
from warmturn.server.hints import read_caller
from warmturn.server.preparation import CpuMeter, Job, PreparationThreads
from warmturn.server.quota import Quota, Take

# For a model that sees, all three grow to make room for a conversation's images.
MAX_BODY = 16 << 20  # bytes of one request's body
MAX_ARRIVING = 128 << 20  # bytes of all the bodies that are still being read
MAX_HELD = 1 << 30  # bytes of all the bodies that have been read, until their responses end
MAX_LOGPROBS = 2**20  # in a response that is not streamed, which is held in memory as a whole
KEEP_ALIVE = 10.0  # the longest silence in a stream, in seconds

# The two quotas grow by this many requests' worth of images.
_LARGEST_BODIES_ARRIVING = 4
_LARGEST_BODIES_HELD = 8
_PARSED_VALUE_BYTES = 64  # about the memory that a parsed JSON value takes, besides its text
_STREAM_TYPE = "text/event-stream"
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

_Result = TypeVar("_Result")


class _Body:
    """Owns a request's body, from when it has been read until the request has started."""

    def __init__(self, size: int, parse: Callable[[], Any], take_bytes: Take) -> None:
        self.size = size  # in bytes
        self.take_bytes = take_bytes  # from the quota for open requests
        self.fetched: dict[str, bytes] = {}  # the files of its image URLs
        self._parse = parse
        self._parsed: list[Any] = []  # empty until it has been parsed

    def data(self) -> Any:
        """Return the parsed JSON. Make the first call on a worker thread."""
        if not self._parsed:
            self._parsed.append(self._parse())
        return self._parsed[0]

    def clear(self) -> None:
        """Free the memory. An error's traceback may keep this object alive for a long time."""
        self._parsed.clear()
        self.fetched.clear()


class RequestHandler:
    """Serves the POST routes. It owns the quotas and the worker threads that requests share."""

    def __init__(self, model: ServedModel, multi_tenant: bool, max_requests: int) -> None:
        self._model = model
        self._open_requests = Quota(max_requests, multi_tenant, f"{max_requests} open requests")
        self._image_room = 0  # the bytes that a conversation's body may have beyond `MAX_BODY`
        if model.service.images:
            self._image_room = int(BASE64_GROWTH * model.service.settings.max_total_image_bytes)
        arriving = MAX_ARRIVING + _LARGEST_BODIES_ARRIVING * self._image_room
        held = MAX_HELD + _LARGEST_BODIES_HELD * self._image_room
        self._arriving_bytes = Quota(
            arriving, multi_tenant, f"{arriving >> 20} MiB of unread bodies"
        )
        self._held_bytes = Quota(held, multi_tenant, f"{held >> 20} MiB of open requests")
        self._generating: set[ChunkQueue] = set()  # one for each request that is being answered
        self._threads = PreparationThreads(multi_tenant, lambda: bool(self._generating))
        # The event loop keeps only weak references to its tasks.
        self._disconnect_watchers: set[asyncio.Task[None]] = set()

    async def respond(self, request: Request, tenant: str, dialect: type[Translator]) -> Response:
        """Start the generation that a request asks for, and return a stream or the whole result."""
        queue = ChunkQueue()
        try:
            async with self._admit(request, tenant, queue, dialect.takes_token_ids) as body:
                start = partial(self._start, request, tenant, dialect, body, queue)
                translator, generation = await self._with_fetching(start, body, queue)
        except FailedStream as failure:
            return Response(failure.events, 200, _STREAM_HEADERS, _STREAM_TYPE)
        queue.attach(generation)
        if not queue.closed:
            self._generating.add(queue)
        if translator.streamed:
            events = _stream_events(translator, queue)
            return StreamingResponse(events, 200, _STREAM_HEADERS, _STREAM_TYPE)
        chunks = await _gather_chunks(queue)
        text = await asyncio.to_thread(lambda: to_json(translator.response_body(collect(chunks))))
        return Response(text, media_type="application/json")

    async def count_tokens(self, request: Request, tenant: str) -> int:
        """Return the length of the prompt that an Anthropic Messages request would have."""

        def count(data: Any, caller: Caller) -> int:
            prompt = validate_history(anthropic.Prompt, data, "messages", self._model.memo(caller))
            conversation = prompt.conversation(self._model, caller)
            return self._model.service.count_tokens(conversation, caller)

        return await self._run_tokenizer(request, tenant, count, takes_token_ids=False)

    async def convert(
        self,
        request: Request,
        tenant: str,
        conversion: Callable[[Service, Any, Caller], Json],
        takes_token_ids: bool = False,
    ) -> Response:
        """Answer a request to turn text into tokens, or tokens into text."""

        def answer(data: Any, caller: Caller) -> str:
            return to_json(conversion(self._model.service, data, caller))

        text = await self._run_tokenizer(request, tenant, answer, takes_token_ids)
        return Response(text, media_type="application/json")

    async def _run_tokenizer(
        self,
        request: Request,
        tenant: str,
        work: Callable[[Any, Caller], _Result],
        takes_token_ids: bool,
    ) -> _Result:
        """Do a request that generates nothing. `work` gets its parsed body, on a worker thread."""
        queue = ChunkQueue()  # no chunks will come, but it learns of a disconnect
        async with self._admit(request, tenant, queue, takes_token_ids) as body:

            def run(meter: CpuMeter) -> _Result:
                # All of this is charged, unlike the tokenising in `_start`. Tokenising takes a core
                # from the running requests, and a client that only counts never waits for a reply,
                # so it could otherwise keep every core busy.
                data = body.data()
                caller = read_caller(tenant, request.headers, data)
                return work(data, replace(caller, hung_up=queue.hung_up, fetched=body.fetched))

            job = partial(self._threads.run, tenant, Job.COUNT, body.size, queue.hung_up, run)
            return await self._with_fetching(job, body, queue)

    async def _with_fetching(
        self, prepare: Callable[[], Awaitable[_Result]], body: _Body, queue: ChunkQueue
    ) -> _Result:
        """Prepare a request. If it stops for its image URLs, fetch them and prepare it again.

        The wait holds no worker thread, so a slow host delays no other request.
        """
        try:
            try:
                return await prepare()
            except FetchNeeded as needed:
                wanted = needed.wanted
            assert self._model.service.images is not None
            fetching = self._model.service.images.fetcher.fetch(
                wanted, queue.hung_up, body.take_bytes
            )
            body.fetched.update(await asyncio.wrap_future(fetching))
            return await prepare()
        except ImageError as error:
            raise await asyncio.to_thread(error.with_field, body.data()) from None

    async def _start(
        self,
        request: Request,
        tenant: str,
        dialect: type[Translator],
        body: _Body,
        queue: ChunkQueue,
    ) -> tuple[Translator, Generation]:
        """Parse the body and start the generation, on worker threads.

        A request that needs a grammar starts on threads of its own, because compiling one may take
        seconds. Only parsing shows whether it does, so such a request changes threads in between.
        """
        # Hands the parsed request from the first step to the second. It is a list so that it can
        # be emptied: an error's traceback keeps this frame alive, perhaps for a long time.
        parsed: list[tuple[Translator, Caller]] = []

        def start(meter: CpuMeter) -> tuple[Translator, Generation]:
            translator, caller = parsed.pop()
            caller.raise_if_hung_up()
            self._check_healthy()
            generation = meter.run_uncharged(lambda: translator.start(queue.deliver, caller))
            return translator, generation

        def parse_and_maybe_start(meter: CpuMeter) -> tuple[Translator, Generation] | None:
            data = body.data()
            caller = read_caller(tenant, request.headers, data)
            caller = replace(caller, hung_up=queue.hung_up, fetched=body.fetched)
            translator = dialect(self._model, data, caller)
            parsed.append((translator, caller))
            if translator.needs_grammar:
                return None
            return start(meter)

        run = self._threads.run
        try:
            started = await run(tenant, Job.PROMPT, body.size, queue.hung_up, parse_and_maybe_start)
            if started is None:
                started = await run(tenant, Job.GRAMMAR, body.size, queue.hung_up, start)
            return started
        finally:
            parsed.clear()

    @asynccontextmanager
    async def _admit(
        self, request: Request, tenant: str, queue: ChunkQueue, takes_token_ids: bool
    ) -> AsyncIterator[_Body]:
        """Read the body within the quotas, and yield it. A disconnect from then on closes `queue`.

        If the `with` block raises, the request gives its quotas back at once. Otherwise it keeps
        them until its response is over.
        """
        with self._arriving_bytes.claim(tenant) as take_arriving_bytes:
            max_bytes = MAX_BODY if takes_token_ids else MAX_BODY + self._image_room
            raw_body = await read_body(request, max_bytes, take_arriving_bytes)

        with ExitStack() as claims:
            take_requests = claims.enter_context(self._open_requests.claim(tenant))
            take_requests(1)
            take_bytes = claims.enter_context(self._held_bytes.claim(tenant))
            take_bytes(len(raw_body))

            def parse() -> Any:
                self._check_healthy()
                data, value_count = parse_body(raw_body, takes_token_ids)
                check_size_without_images(data, len(raw_body), MAX_BODY)
                raw_body.clear()
                take_bytes(value_count * _PARSED_VALUE_BYTES)
                return data

            watcher = asyncio.create_task(self._close_on_disconnect(request, queue))
            self._disconnect_watchers.add(watcher)
            watcher.add_done_callback(self._disconnect_watchers.discard)
            body = _Body(len(raw_body), parse, take_bytes)
            try:
                yield body
            finally:
                raw_body.clear()
                body.clear()
            lasting_claims = claims.pop_all()
            watcher.add_done_callback(lambda _: lasting_claims.close())

    def _check_healthy(self) -> None:
        if not self._model.service.healthy:
            raise OverloadedError("the server is shutting down")

    async def _close_on_disconnect(self, request: Request, queue: ChunkQueue) -> None:
        # ASGI also reports a disconnect once the response is over, so this task always ends.
        try:
            while (await request.receive())["type"] != "http.disconnect":
                pass
        finally:
            queue.close()
            self._generating.discard(queue)


async def _gather_chunks(queue: ChunkQueue) -> list[Chunk]:
    """Wait for all of a generation's chunks, for a response that is not streamed."""
    chunks = []
    logprob_count = 0
    while True:
        chunk = await queue.get()
        chunks.append(chunk)
        logprob_count += count_logprobs(chunk)
        if logprob_count > MAX_LOGPROBS:
            raise RequestError(
                f"the reply has more than the limit of {MAX_LOGPROBS} log probabilities: stream "
                "it, or ask for fewer",
                "logprobs",
            )
        if chunk.usage:
            return chunks


def _chunk_text(translator: Translator, chunk: Chunk) -> str:
    return "".join(translator.chunk_events(chunk))


async def _stream_events(translator: Translator, queue: ChunkQueue) -> AsyncIterator[str]:
    """Yield a generation's server-sent events, with a keep-alive event in each long silence."""
    now = asyncio.get_running_loop().time
    yield "".join(translator.opening_events())
    keep_alive_at = now() + KEEP_ALIVE
    ended = False
    while not ended:
        try:
            async with asyncio.timeout_at(keep_alive_at):
                chunk = await queue.get()
            if chunk.prompt_logprobs:
                # There may be very many, so they are not formatted on the event loop.
                text = await asyncio.to_thread(_chunk_text, translator, chunk)
            else:
                text = _chunk_text(translator, chunk)
            ended = chunk.usage is not None
        except TimeoutError:
            text = translator.keep_alive_event()
        except WarmturnError as error:
            text = translator.error_event(ErrorInfo.from_exception(error, healthy=False))
            ended = True
        if text:  # a chunk may make no event, as when the request hides the reasoning
            yield text
            keep_alive_at = now() + KEEP_ALIVE
