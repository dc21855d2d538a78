"""The engine behind Dynamo's worker interface. Discovery, routing and transport are Dynamo's."""

import asyncio
import gc
import logging
import math
import os
import signal
import tempfile
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from dynamo.common.backend.engine import EngineConfig, LLMEngine, LlmRegistration
from dynamo.common.backend.health_check import build_health_check_payload, is_probe
from dynamo.common.backend.metrics import register_engine_registry
from dynamo.common.backend.publisher import ComponentSnapshot, ZmqSource
from dynamo.common.backend.worker import Worker, WorkerConfig
from dynamo.common.constants import DisaggregationMode
from dynamo.llm.exceptions import EngineShutdown, InvalidArgument, WorkerUnavailable
from prometheus_client import CollectorRegistry, Metric

from warmturn.api.caller import Caller
from warmturn.api.changes import locate_in_raw_prompt
from warmturn.api.generation import Call, Event, Generation
from warmturn.api.results import Chunk
from warmturn.core.request import Handover, Request
from warmturn.engine import Engine
from warmturn.errors import ConfigError, OverloadedError, RequestError, WarmturnError
from warmturn.integrations.dynamo.fleet import SAVE_SECONDS
from warmturn.integrations.dynamo.replies import IdReader, output
from warmturn.integrations.dynamo.requests import Body, Requests
from warmturn.server.watch.line import log_request
from warmturn.server.watch.metrics import Metrics
from warmturn.settings import Settings
from warmturn.telemetry.kv_events import BLOCK_TOKENS

log = logging.getLogger(__name__)

_MODES = {
    "both": DisaggregationMode.AGGREGATED,
    "prefill": DisaggregationMode.PREFILL,
    "decode": DisaggregationMode.DECODE,
}
_CANCELLED = {"index": 0, "token_ids": [], "finish_reason": "cancelled"}
_HANDOVER_SECONDS = 30.0  # the longest that a prefill waits for its state to reach the store
_SCRAPE_SECONDS = 3.0
_FAILURE_CHECK_SECONDS = 0.2


@dataclass(frozen=True)
class Membership:
    """How a worker joins its fleet."""

    name: str
    role: str
    namespace: str
    discovery: str
    drain_seconds: float
    tool_call_parser: str | None
    reasoning_parser: str | None


def run(folder: Path, settings: Settings, membership: Membership) -> None:
    """Serve until a signal comes, or the engine fails."""
    if membership.role != "both" and not settings.remote_cache:
        raise ConfigError("prefill and decode workers hand state over through --remote-cache")
    patience = math.ceil(membership.drain_seconds + SAVE_SECONDS)
    os.environ.setdefault("DYN_WORKER_GRACEFUL_SHUTDOWN_TIMEOUT", str(patience))
    with tempfile.TemporaryDirectory(prefix="warmturn-") as scratch:
        settings = replace(settings, kv_events=settings.kv_events or f"ipc://{scratch}/events")
        engine = Engine.open(folder, settings)
        try:
            worker = WarmturnWorker(folder, engine, settings, membership)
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
    async def stop_on_failure() -> None:
        while not engine.failure:
            await asyncio.sleep(_FAILURE_CHECK_SECONDS)
        # Dynamo's worker has no method to stop it. This signal takes it out of discovery first.
        os.kill(os.getpid(), signal.SIGTERM)

    watcher = asyncio.create_task(stop_on_failure())
    try:
        await Worker(worker, worker.config).run()
    finally:
        watcher.cancel()


class WarmturnWorker(LLMEngine):  # type: ignore[misc]
    def __init__(self, folder: Path, engine: Engine, settings: Settings, it: Membership) -> None:
        self._folder, self._engine, self._settings, self._it = folder, engine, settings, it
        self._requests, self._metrics = Requests(folder, engine.vocab_size), Metrics()
        self._running: dict[str, Generation] = {}
        self._load: Any = None
        device_tokens = engine.scheduler_config.capacity.pages * engine.layout.page_tokens
        self._blocks = max(1, device_tokens // BLOCK_TOKENS)
        self._prompt_tokens = self._cached_tokens = 0
        self.config = WorkerConfig(
            namespace=it.namespace,
            component="prefill" if it.role == "prefill" else "backend",
            model_name=str(folder),
            served_model_name=it.name,
            discovery_backend=it.discovery,
            tool_call_parser=it.tool_call_parser,
            reasoning_parser=it.reasoning_parser,
            disaggregation_mode=_MODES[it.role],
        )

    @classmethod
    async def from_args(cls, argv: list[str] | None = None) -> Any:
        raise ConfigError("start a worker with `warmturn worker`")

    async def start(self, worker_id: int) -> Any:
        plan = self._engine.scheduler_config
        limits = LlmRegistration(
            context_length=self._engine.context_length,
            kv_cache_block_size=BLOCK_TOKENS,
            total_kv_blocks=self._blocks,
            max_num_seqs=plan.capacity.running,
            max_num_batched_tokens=plan.step_tokens,
        )
        return EngineConfig(str(self._folder), self._it.name, llm=limits)

    async def generate(self, request: Body, context: Any) -> AsyncGenerator[dict[str, Any], None]:
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Event | Request]()

        def post(event: Event | Request) -> None:
            loop.call_soon_threadsafe(events.put_nowait, event)

        caller, stopped = Caller(), context.async_killed_or_stopped()
        stopped.add_done_callback(lambda _: caller.hung_up.set())
        try:
            call = await asyncio.to_thread(self._call, request, post, caller)
            generation = self._running[context.id()] = Generation(self._engine, call)
        except WarmturnError as error:
            stopped.cancel()
            if not context.is_stopped():
                raise self._translated(error) from None
            yield dict(_CANCELLED)
            return
        prompt, sampling, _ = call.replies[0]
        # Until it hears this, the router takes the whole prefill for a wait that others would have,
        # and sends their sessions elsewhere. Here short prefills go first, so they have none.
        context.notify_first_token()
        stopped.add_done_callback(lambda _: generation.cancel())
        self._report_load()
        try:
            held: dict[int, list[Chunk]] = {}
            while True:
                if isinstance(event := await events.get(), WarmturnError):
                    if not context.is_stopped():
                        raise self._translated(event)
                    yield dict(_CANCELLED)
                    return
                if isinstance(event, Request):
                    await self._shared(event)
                    continue
                held.setdefault(event.index, []).append(event)
                # Dynamo reads nothing after a stop token, or after a prefill's first output.
                stops = any(token.id in sampling.stop_tokens for token in event.logprobs)
                if (stops or prompt.handover is Handover.SEND) and not event.finish_reason:
                    continue
                out = output(held.pop(event.index), sampling.logprobs is not None)
                if prompt.handover is Handover.SEND:
                    out["disaggregated_params"] = {"warmturn": "remote"}
                if event.usage and prompt.cacheable:
                    self._prompt_tokens += event.usage.prompt_tokens
                    self._cached_tokens += event.usage.cached_tokens
                yield out
                if event.usage:
                    return
        finally:
            stopped.cancel()
            generation.cancel()
            self._running.pop(context.id(), None)
            self._report_load()

    async def abort(self, context: Any) -> None:
        if generation := self._running.get(context.id()):
            generation.cancel()

    async def is_quiescent(self) -> bool:
        return not self._running

    async def cleanup(self) -> None:
        await asyncio.to_thread(self._engine.drain, self._it.drain_seconds)
        await asyncio.to_thread(self._engine.close)
        await asyncio.to_thread(self._requests.close)

    async def kv_event_sources(self) -> list[Any]:
        endpoint = str(self._settings.kv_events)
        return [ZmqSource(endpoint.replace("//*:", "//127.0.0.1:"))]

    async def health_check_payload(self) -> Any:
        return build_health_check_payload(bos_token_id=0)

    async def register_prometheus(self, metrics: Any) -> None:
        registry = CollectorRegistry()
        registry.register(self)
        register_engine_registry(metrics, registry, prefix_filters=["warmturn_"])

    def collect(self) -> Iterator[Metric]:
        with suppress(TimeoutError, OverloadedError):
            self._metrics.status = self._engine.status().result(_SCRAPE_SECONDS)
        yield from self._metrics.registry.collect()

    def component_metrics_dp_ranks(self) -> list[int]:
        return [0]

    def attach_snapshot_publisher(self, publisher: Any) -> None:
        self._load = publisher
        self._report_load()

    def _call(self, request: Body, post: Any, caller: Caller) -> Call:
        started = time.monotonic()
        prompt, samplings = self._requests.read(request, caller)
        if is_probe(request):
            prompt = replace(prompt, cacheable=False)
        elif self._it.role == "prefill":
            prompt = replace(prompt, handover=Handover.SEND)
            samplings = [replace(samplings[0], max_tokens=1, stop_tokens=frozenset())]
        elif request.get("prefill_result"):
            prompt = replace(prompt, handover=Handover.RECEIVE)
        tokenizer, calls = self._requests.tokenizer, self._requests.boundaries.call_tokens
        replies = [
            (prompt, each, IdReader(n, tokenizer, calls)) for n, each in enumerate(samplings)
        ]
        caller = replace(caller, session=prompt.hints.session, subagent=prompt.hints.subagent)
        observers = [log_request, self._metrics.observe] if prompt.cacheable else []
        locate = locate_in_raw_prompt
        call = Call(replies, len(replies), caller, post, observers, started, locate)
        if prompt.handover is Handover.SEND:
            call = replace(call, completed=lambda ended, chunks: post(ended))
        return call

    async def _shared(self, request: Request) -> None:
        """Whatever has not reached the store by the end of this, the decode worker computes."""
        done, loop = asyncio.Event(), asyncio.get_running_loop()
        self._engine.when_shared(request, partial(loop.call_soon_threadsafe, done.set))
        with suppress(TimeoutError):
            await asyncio.wait_for(done.wait(), _HANDOVER_SECONDS)

    def _translated(self, error: WarmturnError) -> Exception:
        """Dynamo moves a request to another worker after the last two kinds."""
        kind: type[Exception] = RuntimeError
        if isinstance(error, RequestError):
            kind = InvalidArgument
        elif not self._engine.healthy:
            kind = EngineShutdown
        elif isinstance(error, OverloadedError):
            kind = WorkerUnavailable
        return kind(str(error))

    def _report_load(self) -> None:
        if self._load:
            used = sum(-(-each.prompt_tokens // BLOCK_TOKENS) for each in self._running.values())
            hits = self._cached_tokens / self._prompt_tokens if self._prompt_tokens else None
            usage = min(1.0, used / self._blocks)
            self._load.publish(0, ComponentSnapshot(used, self._blocks, usage, 0, hits))
