"""Serves warmturn's engine as a Dynamo worker. Dynamo does the discovery, routing and transport."""

import asyncio
import gc
import logging
import math
import os
import signal
import tempfile
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import ExitStack, aclosing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from dynamo.common.backend.engine import EngineConfig, LLMEngine, LlmRegistration
from dynamo.common.backend.health_check import build_health_check_payload
from dynamo.common.backend.metrics import register_engine_registry
from dynamo.common.backend.publisher import ComponentSnapshot, ZmqSource
from dynamo.common.backend.worker import Worker, WorkerConfig
from dynamo.common.constants import DisaggregationMode
from dynamo.llm.exceptions import EngineShutdown, InvalidArgument, StreamIncomplete
from prometheus_client import CollectorRegistry, Metric

from warmturn.api.caller import Caller
from warmturn.api.changes import locate_in_raw_prompt
from warmturn.api.generation import Event, Generation, GenerationSpec
from warmturn.api.results import Chunk
from warmturn.core.layout import ceil_div
from warmturn.core.request import Handover, Prompt, Request
from warmturn.engine import Engine
from warmturn.errors import ConfigError, OverloadedError, RequestError, WarmturnError
from warmturn.integrations.dynamo.fields import Body
from warmturn.integrations.dynamo.fleet import SAVE_SECONDS
from warmturn.integrations.dynamo.model_files import front_end_folder
from warmturn.integrations.dynamo.referrals import Referrer
from warmturn.integrations.dynamo.replies import OutputWriter
from warmturn.integrations.dynamo.requests import RequestParser
from warmturn.server.watch.metrics import Metrics
from warmturn.server.watch.request_log import log_request
from warmturn.settings import Settings
from warmturn.telemetry.kv_events import BLOCK_TOKENS

log = logging.getLogger(__name__)

_MODES = {
    "both": DisaggregationMode.AGGREGATED,
    "prefill": DisaggregationMode.PREFILL,
    "decode": DisaggregationMode.DECODE,
}
_CANCELLED_OUTPUT = {"index": 0, "token_ids": [], "finish_reason": "cancelled"}
_HANDOVER_SECONDS = 30.0  # the longest that a prefill waits for its state to reach the remote store
_SCRAPE_SECONDS = 3.0  # the longest that a scrape of the metrics waits for the engine's status
_FAILURE_CHECK_SECONDS = 0.2
_DP_RANK = 0  # a worker has one data-parallel rank

# What the engine's thread tells `generate`: a chunk, an error, or that a prefill request has ended.
_Message = Event | Request


@dataclass(frozen=True)
class Membership:
    """How a worker joins its fleet."""

    name: str  # under which the model is served
    role: str  # "both", "prefill" or "decode"
    namespace: str
    discovery: str
    drain_seconds: float
    tool_call_parser: str | None
    reasoning_parser: str | None


def run(path: Path, settings: Settings, membership: Membership) -> None:
    """Serve the model at `path` until a signal arrives or the engine fails."""
    if membership.role != "both" and not settings.remote_cache:
        raise ConfigError("prefill and decode workers hand state over through --remote-cache")
    shutdown_seconds = math.ceil(membership.drain_seconds + SAVE_SECONDS)
    os.environ.setdefault("DYN_WORKER_GRACEFUL_SHUTDOWN_TIMEOUT", str(shutdown_seconds))
    with tempfile.TemporaryDirectory(prefix="warmturn-") as scratch:
        settings = replace(settings, kv_events=settings.kv_events or f"ipc://{scratch}/events")
        engine = Engine.open(path, settings)
        # After a signal, Dynamo leaves discovery and waits for the routers before it drains.
        engine.allow_late_drain(shutdown_seconds)
        try:
            worker = WarmturnWorker(path, engine, settings, membership)
            gc.freeze()
            log.info("%s", engine.summary)
            asyncio.run(_serve(worker, engine))
        except WarmturnError:
            raise
        except Exception as error:  # Dynamo raises bare Exceptions
            raise WarmturnError(f"Dynamo stopped the worker: {error}") from error
        finally:
            engine.close()
            gc.unfreeze()
    if engine.failure:
        raise WarmturnError(f"the engine has failed, so the worker has stopped: {engine.failure}")


async def _serve(worker: "WarmturnWorker", engine: Engine) -> None:
    """Run Dynamo's worker, and stop it if the engine fails."""

    async def stop_on_failure() -> None:
        while not engine.failure:
            await asyncio.sleep(_FAILURE_CHECK_SECONDS)
        # Dynamo's worker has no method that stops it. On this signal it leaves discovery, so that
        # no more requests are routed here, and then stops.
        os.kill(os.getpid(), signal.SIGTERM)

    watcher = asyncio.create_task(stop_on_failure())
    try:
        await Worker(worker, worker.config).run()
    finally:
        watcher.cancel()


class WarmturnWorker(LLMEngine):  # type: ignore[misc]
    """Implements Dynamo's `LLMEngine` with warmturn's engine.

    It owns the generations in flight, the metrics, and the totals from which the load and hit rate
    are reported to Dynamo.
    """

    def __init__(
        self, path: Path, engine: Engine, settings: Settings, membership: Membership
    ) -> None:
        self._engine = engine
        self._settings = settings
        self._membership = membership
        self._parser = RequestParser(path, engine.vocab_size)
        self._folder = front_end_folder(path, self._parser.tokenizer)
        self._metrics = Metrics()
        self._referrer = Referrer(engine, membership.name, self._metrics.registry)
        self._open_requests = 0  # those that it serves, and those that it has referred
        self._running: dict[str, Generation] = {}  # by Dynamo's id for the request
        self._load_publisher: Any = None
        device_tokens = engine.scheduler_config.capacity.pages * engine.layout.page_tokens
        self._total_blocks = max(1, device_tokens // BLOCK_TOKENS)
        self._prompt_tokens = 0
        self._cached_tokens = 0
        self.config = WorkerConfig(
            namespace=membership.namespace,
            component="prefill" if membership.role == "prefill" else "backend",
            model_name=str(self._folder),
            served_model_name=membership.name,
            discovery_backend=membership.discovery,
            tool_call_parser=membership.tool_call_parser,
            reasoning_parser=membership.reasoning_parser,
            disaggregation_mode=_MODES[membership.role],
        )

    @classmethod
    async def from_args(cls, argv: list[str] | None = None) -> Any:
        raise ConfigError("start a worker with `warmturn worker`")

    async def start(self, worker_id: int) -> Any:
        """Return the model's name and limits, for Dynamo to register."""
        scheduler_config = self._engine.scheduler_config
        limits = LlmRegistration(
            context_length=self._engine.context_length,
            kv_cache_block_size=BLOCK_TOKENS,
            total_kv_blocks=self._total_blocks,
            max_num_seqs=scheduler_config.capacity.running,
            max_num_batched_tokens=scheduler_config.step_tokens,
        )
        return EngineConfig(str(self._folder), self._membership.name, llm=limits)

    async def on_endpoint_ready(self, endpoint: Any) -> None:
        self._referrer.worker_id = endpoint.connection_id()
        # With prefill and decode apart, every turn's state is in the store, where any can find it.
        if self._membership.role == "both":
            await self._referrer.connect(endpoint)

    async def generate(self, request: Body, context: Any) -> AsyncGenerator[dict[str, Any], None]:
        """Yield Dynamo's outputs for one request, from this worker or from one better placed."""
        if answer := self._referrer.answer(request):
            yield answer
            return
        started = time.monotonic()
        self._open_requests += 1
        try:
            prompt = await asyncio.to_thread(self._parser.prompt, request)
            is_referred = False
            async with aclosing(self._referrer.pass_on(request, prompt, context)) as outputs:
                async for output in outputs:
                    is_referred = True
                    yield output
            if not is_referred:
                async with aclosing(self._serve(request, prompt, context, started)) as outputs:
                    async for output in outputs:
                        yield output
        except WarmturnError as error:
            if not context.is_stopped():
                raise self._dynamo_error(error) from None
            yield dict(_CANCELLED_OUTPUT)
        finally:
            self._open_requests -= 1

    async def abort(self, context: Any) -> None:
        if generation := self._running.get(context.id()):
            generation.cancel()

    async def is_quiescent(self) -> bool:
        return not self._open_requests

    async def cleanup(self) -> None:
        await asyncio.to_thread(self._engine.drain, self._membership.drain_seconds)
        await asyncio.to_thread(self._engine.close)
        await asyncio.to_thread(self._parser.close)

    async def kv_event_sources(self) -> list[Any]:
        # A publisher may bind every interface with `*`, but a subscriber needs an address.
        endpoint = str(self._settings.kv_events)
        return [ZmqSource(endpoint.replace("//*:", "//127.0.0.1:"))]

    async def health_check_payload(self) -> Any:
        return build_health_check_payload(bos_token_id=0)

    async def register_prometheus(self, metrics: Any) -> None:
        registry = CollectorRegistry()
        registry.register(self)
        register_engine_registry(metrics, registry, prefix_filters=["warmturn_"])

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics for Prometheus. If the engine does not answer, use its last status."""
        with suppress(TimeoutError, OverloadedError):
            self._metrics.status = self._engine.status().result(_SCRAPE_SECONDS)
        yield from self._metrics.registry.collect()

    def component_metrics_dp_ranks(self) -> list[int]:
        return [_DP_RANK]

    def attach_snapshot_publisher(self, publisher: Any) -> None:
        """Take the publisher of this worker's load. "Snapshot" is Dynamo's word for one report."""
        self._load_publisher = publisher
        self._report_load()

    async def _serve(
        self, request: Body, prompt: Prompt, context: Any, started: float
    ) -> AsyncGenerator[dict[str, Any], None]:
        """Yield the outputs of this worker's own engine, for all the replies to a request."""
        loop = asyncio.get_running_loop()
        messages = asyncio.Queue[_Message]()

        def post(message: _Message) -> None:
            loop.call_soon_threadsafe(messages.put_nowait, message)

        caller = Caller(session=prompt.hints.session, subagent=prompt.hints.subagent)
        stopped = context.async_killed_or_stopped()
        stopped.add_done_callback(lambda _: caller.hung_up.set())
        with ExitStack() as on_exit:
            on_exit.callback(stopped.cancel)
            observer = on_exit.enter_context(self._referrer.serving(prompt))
            call = await asyncio.to_thread(
                self._prepare_call, request, prompt, post, caller, started
            )
            generation = Generation(
                self._engine, replace(call, observers=[*call.observers, observer])
            )
            self._running[context.id()] = generation
            on_exit.callback(self._report_load)
            on_exit.callback(self._running.pop, context.id(), None)
            on_exit.callback(generation.cancel)
            stopped.add_done_callback(lambda _: generation.cancel())
            # Until the router hears of the first token, it assumes that any other request here
            # would wait for this whole prefill, and sends other sessions away from their cache.
            # warmturn runs short prefills first, so they would not wait. So it is told at once.
            context.notify_first_token()
            self._report_load()
            async for output in self._outputs(request, call, messages):
                yield output

    async def _outputs(
        self, request: Body, call: GenerationSpec, messages: asyncio.Queue[_Message]
    ) -> AsyncGenerator[dict[str, Any], None]:
        """Turn the engine's messages into Dynamo's outputs, until the last reply has ended."""
        prompt, sampling, _ = call.replies[0]
        hands_over = prompt.handover is Handover.SEND
        writer = OutputWriter(request, self._referrer.worker_id)
        unsent: dict[int, list[Chunk]] = {}  # by the index of their reply
        while True:
            message = await messages.get()
            if isinstance(message, WarmturnError):
                raise message
            if isinstance(message, Request):
                await self._wait_for_handover(message)
                continue
            chunk = message
            unsent.setdefault(chunk.index, []).append(chunk)
            # Dynamo reads nothing after a stop token, or after a prefill's first output. So such a
            # chunk is held back, and sent together with the reply's last one.
            has_stop_token = any(token.id in sampling.stop_tokens for token in chunk.logprobs)
            if (has_stop_token or hands_over) and not chunk.finish_reason:
                continue
            output = writer.write(unsent.pop(chunk.index))
            if hands_over:
                output["disaggregated_params"] = {"warmturn": "remote"}
            if chunk.usage and prompt.cacheable:
                self._prompt_tokens += chunk.usage.prompt_tokens
                self._cached_tokens += chunk.usage.cached_tokens
            yield output
            if chunk.usage:  # only the last chunk of the last reply has it
                return

    def _prepare_call(
        self,
        request: Body,
        prompt: Prompt,
        post: Callable[[_Message], None],
        caller: Caller,
        started: float,
    ) -> GenerationSpec:
        """Parse a request, and adapt it to this worker's role. Compiling a grammar may block."""
        replies = self._parser.replies(request, prompt, caller)
        is_probe = not prompt.cacheable
        if self._membership.role == "prefill" and not is_probe:
            prompt = replace(prompt, handover=Handover.SEND)
            sampling, processor = replies[0]
            one_token = replace(
                sampling, max_tokens=1, min_tokens=0, stop_tokens=frozenset(), prompt_logprobs=None
            )
            replies = [(one_token, processor)]
        elif request.get("prefill_result"):
            prompt = replace(prompt, handover=Handover.RECEIVE)
        # Dynamo's health probes are neither logged nor counted.
        observers = [] if is_probe else [log_request, self._metrics.observe]
        call = GenerationSpec(
            [(prompt, sampling, processor) for sampling, processor in replies],
            len(replies),
            caller,
            post,
            observers,
            started,
            locate_in_raw_prompt,
            self._parser.tokenizer.token_bytes,
        )
        if prompt.handover is Handover.SEND:
            call = replace(call, completed=lambda ended, chunks: post(ended))
        return call

    async def _wait_for_handover(self, request: Request) -> None:
        """Wait, for a limited time, until a prefill's state has reached the remote store.

        The decode worker computes whatever has not arrived by then.
        """
        written = asyncio.Event()
        loop = asyncio.get_running_loop()
        self._engine.when_uploaded(request, partial(loop.call_soon_threadsafe, written.set))
        with suppress(TimeoutError):
            await asyncio.wait_for(written.wait(), _HANDOVER_SECONDS)

    def _dynamo_error(self, error: WarmturnError) -> Exception:
        """Return the exception to raise to Dynamo.

        After EngineShutdown or StreamIncomplete, Dynamo moves the request to another worker. Its
        WorkerUnavailable is only for front ends: from a worker, it reaches the client as a 500.
        """
        kind: type[Exception] = RuntimeError
        if isinstance(error, RequestError):
            kind = InvalidArgument
        elif not self._engine.healthy:
            kind = EngineShutdown
        elif isinstance(error, OverloadedError):
            kind = StreamIncomplete
        return kind(str(error))

    def _report_load(self) -> None:
        """Tell Dynamo how many blocks the running prompts take, and the hit rate so far."""
        if not self._load_publisher:
            return
        used_blocks = sum(
            ceil_div(generation.prompt_tokens, BLOCK_TOKENS)
            for generation in self._running.values()
        )
        usage = min(1.0, used_blocks / self._total_blocks)
        hit_rate = self._cached_tokens / self._prompt_tokens if self._prompt_tokens else None
        load = ComponentSnapshot(used_blocks, self._total_blocks, usage, _DP_RANK, hit_rate)
        self._load_publisher.publish(_DP_RANK, load)
