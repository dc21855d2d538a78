"""The engine's thread, and the thread-safe way in."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Event, Lock, Thread
from typing import Any, Self

from warmturn.core.commands import Answer
from warmturn.core.layout import Layout
from warmturn.core.request import Prompt, Request
from warmturn.engine.build import assemble
from warmturn.engine.failures import BrokenModelError
from warmturn.engine.status import Status, capacities, status_of
from warmturn.engine.watchdog import Watchdog
from warmturn.errors import ContextOverflowError, OverloadedError, RequestError, WarmturnError
from warmturn.models import Model
from warmturn.runner.loading import load
from warmturn.runner.sampler import check_sampling
from warmturn.runner.speculation.paired import Paired
from warmturn.scheduler import SchedulerConfig
from warmturn.scheduler.fairness import may_queue
from warmturn.settings import Settings, format_size
from warmturn.telemetry.recorder import Recorder, header_of

log = logging.getLogger(__name__)

_TICK = 0.1  # seconds between looks at requests that wait
_IDLE = 3600.0
_FLUSH_SECONDS = 45.0
_FLUSH_STALL = 10.0


class Engine:
    def __init__(self, model: Model | Paired, settings: Settings, **tuning: Any) -> None:
        # Everything that the engine's thread must do comes through here.
        self._inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self.stepper = assemble(model, settings, self._answered, **tuning)
        if settings.record_trace:
            header = header_of(self.stepper.scheduler, settings, model.device.type == "cpu")
            self.stepper.recorder = Recorder(settings.record_trace.expanduser(), header)
        self.vocab_size, self.context_length = model.vocab_size, self.stepper.context
        self._max_queue = settings.max_queue
        self._lock = Lock()
        self._arriving: dict[Request, None] = {}  # submitted, and not yet the scheduler's
        self._asked: set[Future[Status]] = set()
        self._closing = self._draining = False
        self.failure: str | None = None  # why it stopped, if nobody asked it to
        self._stopped = Event()  # its thread has ended, or has hung
        self.stepper.wake = partial(self._inbox.put, lambda: None)
        self._watchdog = Watchdog(settings.step_timeout, partial(self._hung, settings.step_timeout))
        Thread(target=self._run, name="warmturn-engine", daemon=True).start()

    @classmethod
    def open(cls, folder: Path, settings: Settings) -> Self:
        return cls(load(folder, settings), settings)

    @property
    def healthy(self) -> bool:
        return not (self._closing or self._draining)

    @property
    def has_requests(self) -> bool:
        return bool(self.stepper.leases)

    @property
    def scheduler_config(self) -> SchedulerConfig:
        return self.stepper.scheduler.config

    @property
    def layout(self) -> Layout:
        return self.stepper.cache.layout

    @property
    def summary(self) -> str:
        model, sizes = self.stepper.model, capacities(self.stepper.scheduler).items()
        budgets = ", ".join(f"{name} cache {format_size(size)}" for name, size in sizes)
        budgets += ", and a remote cache" * bool(self.stepper.store.remote)
        dtype = str(model.dtype).removeprefix("torch.")
        if model.backend.bits:
            dtype += f" with int{model.backend.bits} weights"
        return f"{dtype} on {model.device}, context {self.context_length}, {budgets}"

    def submit(self, requests: Sequence[Request]) -> None:
        """Queue all of one tenant's requests, or raise and queue none."""
        for request in requests:
            self._check(request)
        if len(requests) > self._max_queue:
            raise RequestError(f"{len(requests)} replies exceed the queue's {self._max_queue}", "n")
        with self._lock:
            if self.failure:
                raise OverloadedError(f"the engine has stopped: {self.failure}")
            if not self.healthy:
                raise OverloadedError("the server is shutting down")
            queued = Counter(request.prompt.tenant for request in self._arriving)
            queued.update(lease.tenant for lease in self.stepper.scheduler.waiting.copy())
            tenant = requests[0].prompt.tenant
            if not may_queue(queued, tenant, len(requests), self._max_queue):
                raise OverloadedError(f"the queue is full: it holds {self._max_queue} requests")
            self._arriving.update(dict.fromkeys(requests))
            self._inbox.put(partial(self._add, requests))

    def cancel(self, request: Request) -> None:
        self._inbox.put(partial(self.stepper.end, request, "cancelled"))

    def warm(self, prompt: Prompt, after: Request) -> None:
        """While idle, compute what the session of an ended request is expected to begin with."""
        self._inbox.put(partial(self.stepper.idle.offer, prompt, after))

    def when_shared(self, request: Request, done: Callable[[], object]) -> None:
        """Call `done`, on the engine's thread, once an ended request's remote writes are over."""
        remote, visits = self.stepper.cache.remote, self.stepper.idle.visits
        self._inbox.put(lambda: remote.when_shared(visits.get(request), done))

    def status(self, tenant: str | None = None) -> Future[Status]:
        """Answered between two steps. It fails with OverloadedError once the engine has stopped."""
        future: Future[Status] = Future()
        with self._lock:
            if self._closing:
                future.set_exception(OverloadedError("the server is shutting down"))
            else:
                self._asked.add(future)
                self._inbox.put(partial(self._answer, future, tenant))
        return future

    def drain(self, seconds: float) -> None:
        """Take no more requests, and wait for those that have been taken, or until closed."""
        self._draining, deadline = True, time.monotonic() + seconds
        while (self._arriving or self.stepper.leases) and time.monotonic() < deadline:
            if self._closing:
                return
            time.sleep(_TICK / 2)

    def close(self) -> None:
        """End what runs, and write what the disk lacks."""
        with self._lock:
            self._closing = True
        self.stepper.wake()
        self._stopped.wait()

    def _check(self, request: Request) -> None:
        tokens = request.prompt.tokens
        if not len(tokens):
            raise RequestError("the prompt is empty", "prompt")
        if len(tokens) >= self.context_length:
            raise ContextOverflowError(len(tokens), self.context_length - 1)
        if tokens.min() < 0 or tokens.max() >= self.vocab_size:
            raise RequestError(f"token ids must be from 0 to {self.vocab_size - 1}", "prompt")
        check_sampling(request.sampling, self.vocab_size)

    def _add(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self.stepper.add(request)
            with self._lock:
                del self._arriving[request]

    def _answer(self, future: Future[Status], tenant: str | None) -> None:
        status = status_of(self.stepper.scheduler, tenant)
        self._asked.remove(future)
        if future.set_running_or_notify_cancel():
            future.set_result(status)

    def _answered(self, answer: Answer) -> None:
        self._inbox.put(lambda: self.stepper.cache.answered(answer, time.monotonic()))

    def _run(self) -> None:
        try:
            failure = self._serve()
            if not self._stopped.is_set():
                self._receive(0)
                self.stepper.end_all(failure)
                # A forward pass never writes to a resume point, so these outlast a broken model.
                self._flush()
        except BaseException as error:  # a library's panic is no Exception
            # The cache's books can no longer be trusted, so nothing more is served or stored.
            log.exception("the engine has stopped")
            self._abandon(self._fail(repr(error)))
        finally:
            try:
                self.stepper.close()
            finally:
                self._watchdog.close()
                self._stopped.set()

    def _serve(self) -> WarmturnError | None:
        """Step until the engine is closed or its model breaks. Return the error for that."""
        try:
            while not self._closing:
                ran = self.stepper.step()
                self._receive(0 if ran else self._idle_seconds())
        except BrokenModelError as error:
            log.error("the engine has stopped: %s", error)
            return self._fail(str(error))
        return None

    def _hung(self, seconds: float) -> None:
        """On the watchdog's thread. The cache belongs to the hung one, so nothing can be saved."""
        error = self._fail(f"a step has not ended after {seconds:g} seconds (--step-timeout)")
        log.error("%s", error)
        self._abandon(error)
        self._stopped.set()

    def _fail(self, cause: str) -> WarmturnError:
        """Take no more requests. Return the error for those that have been taken."""
        with self._lock:
            self.failure = self.failure or cause
            self._closing = True
        return WarmturnError(f"the engine has stopped: {cause}")

    def _idle_seconds(self) -> float:
        """How long to wait for a message, when no step can run."""
        longest = _TICK if self.stepper.busy else _IDLE
        return min(longest, max(0.001, self.stepper.cache.wake_time() - time.monotonic()))

    def _receive(self, timeout: float) -> bool:
        """Do what other threads have asked, waiting up to `timeout` for the first."""
        try:
            with self._watchdog.resting():
                first = self._inbox.get(timeout=timeout)
        except Empty:
            return False
        first()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()
        return True

    def _flush(self) -> None:
        cache, deadline = self.stepper.cache, time.monotonic() + _FLUSH_SECONDS
        self.stepper.store.pace(gently=False)
        cache.save_all()
        self.stepper.sync()
        while cache.busy and time.monotonic() < deadline and self._receive(_FLUSH_STALL):
            self.stepper.sync()
        if cache.busy:
            log.warning("a tier was too slow to save the whole cache")

    def _abandon(self, error: WarmturnError) -> None:
        for request in self._arriving | self.stepper.leases:
            with suppress(Exception):
                request.listener.finish(error)
        for future in list(self._asked):
            if future.set_running_or_notify_cancel():
                future.set_exception(OverloadedError(str(error)))
