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
from threading import Event, Lock, Thread, current_thread
from typing import Any, Self

from warmturn.core.commands import Answer
from warmturn.core.images import ImageFormat
from warmturn.core.request import Prompt, Request
from warmturn.engine.build import build_loop
from warmturn.engine.checks import (
    blend_refusal_of,
    check_prompt_images,
    check_request,
    check_room_to_blend,
)
from warmturn.engine.failures import BrokenModelError
from warmturn.engine.ranks.team import Team
from warmturn.engine.status import Status, capacities, status_of
from warmturn.engine.watchdog import Watchdog
from warmturn.errors import OverloadedError, RankError, RequestError, WarmturnError
from warmturn.models import Model
from warmturn.runner.devices import on_device, rank_devices
from warmturn.runner.image_encoder import vision_of
from warmturn.runner.loading import load
from warmturn.runner.speculation.paired import Paired, approximations_of
from warmturn.scheduler import Scheduler
from warmturn.scheduler.fairness import may_queue
from warmturn.settings import Settings, format_size

log = logging.getLogger(__name__)

# When no step can run, the thread sleeps at most this many seconds: if requests wait, and if not.
_TICK = 0.1
_IDLE = 3600.0
# At shutdown, saving the cache may take this many seconds, and this many without any progress.
_FLUSH_SECONDS = 45.0
_FLUSH_STALL = 10.0
# After a rank is lost, the engine's thread has this long to notice. It may be stuck on a GPU.
_NOTICE_SECONDS = 3.0


class Engine:
    """Owns the engine's thread and its inbox.

    Only that thread touches the step loop, the scheduler and the cache. Other threads put a
    function in the inbox, which the engine's thread calls between two steps.
    """

    def __init__(
        self, model: Model | Paired, settings: Settings, team: Team | None = None, **tuning: Any
    ) -> None:
        """For `team`, and for `tuning`, which is for tests, see `build_loop`."""
        self._inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._loop = build_loop(model, settings, self._answered, self._wake, team=team, **tuning)
        self._team = team
        self.scheduler_config = self._loop.scheduler.config
        self.layout = self._loop.cache.config.layout
        self.events = self._loop.events  # the publisher of KV events, if the settings ask for one
        self.vocab_size = model.vocab_size
        self.context_length = self.scheduler_config.capacity.context
        self.blend_refusal = blend_refusal_of(model)  # no prompt may have a blend, if this is set
        vision = vision_of(model)
        # How a prompt must show its images, or else why it may have none.
        self.image_format: ImageFormat | None = None if isinstance(vision, str) else vision.format
        self.image_refusal = vision if isinstance(vision, str) else None
        self.approximations = approximations_of(model)  # which every reply names
        self.summary = _summary(model, self._loop.scheduler)
        self.failure: str | None = None  # why it stopped, if nobody asked it to
        self._max_queue = settings.max_queue
        self._lock = Lock()
        self._arriving: dict[Request, None] = {}  # submitted, but not yet in the scheduler
        self._status_requests: set[Future[Status]] = set()
        self._draining = False
        self._closing = False
        self._has_abandoned = False
        self._stopped = Event()  # set when its thread has ended, or has hung
        self._watchdog = Watchdog(settings.step_timeout, partial(self._hung, settings.step_timeout))
        run = on_device(model.device)(self._run)
        self._thread = Thread(target=run, name="warmturn-engine", daemon=True)
        if team:
            team.watch(self._rank_lost, self._rank_terminated)
        self._thread.start()

    @classmethod
    def open(cls, folder: Path, settings: Settings) -> Self:
        if settings.world_size == 1:
            with on_device(rank_devices(settings)[0]):
                return cls(load(folder, settings), settings)
        team = Team(folder, settings)
        try:
            return cls(team.leader.model, settings, team)
        except BaseException:
            team.close(at_once=True)
            raise

    @property
    def healthy(self) -> bool:
        return not (self._closing or self._draining)

    @property
    def has_requests(self) -> bool:
        return bool(self._loop.sequences)

    def submit(self, requests: Sequence[Request]) -> None:
        """Queue all of one tenant's requests, or raise and queue none."""
        for request in requests:
            check_request(request, self.vocab_size, self.context_length)
            check_prompt_images(request.prompt, self.image_refusal)
            check_room_to_blend(request.prompt, self._loop.cache)
        if len(requests) > self._max_queue:
            raise RequestError(f"{len(requests)} replies exceed the queue's {self._max_queue}", "n")
        with self._lock:
            if self.failure:
                raise OverloadedError(f"the engine has stopped: {self.failure}")
            if not self.healthy:
                raise OverloadedError("the server is shutting down")
            queued = Counter(request.prompt.tenant for request in self._arriving)
            queued.update(
                sequence.prompt.tenant for sequence in self._loop.scheduler.waiting.copy()
            )
            tenant = requests[0].prompt.tenant
            if not may_queue(queued, tenant, len(requests), self._max_queue):
                raise OverloadedError(f"the queue is full: it holds {self._max_queue} requests")
            self._arriving.update(dict.fromkeys(requests))
            self._inbox.put(partial(self._add, requests))

    def cancel(self, request: Request) -> None:
        self._inbox.put(partial(self._loop.end, request, "cancelled"))

    def prefill_when_idle(self, prompt: Prompt, after: Request) -> None:
        """While idle, compute `prompt`, with which the turn after an ended request should begin."""
        with suppress(RequestError):  # such as a prompt that ends with an image
            check_prompt_images(prompt, self.image_refusal)
            self._inbox.put(partial(self._loop.prefill_when_idle, prompt, after))

    def when_uploaded(self, request: Request, done: Callable[[], object]) -> None:
        """Call `done`, on the engine's thread, once an ended request's remote writes are over."""
        self._inbox.put(partial(self._loop.when_uploaded, request, done))

    def status(self, tenant: str | None = None) -> Future[Status]:
        """Ask for the status between two steps. That fails with OverloadedError after a stop."""
        future: Future[Status] = Future()
        with self._lock:
            if self._closing:
                future.set_exception(OverloadedError("the server is shutting down"))
            else:
                self._status_requests.add(future)
                self._inbox.put(partial(self._report_status, future, tenant))
        return future

    def allow_late_drain(self, seconds: float) -> None:
        """Say that this process may take so long from a SIGTERM to `drain`.

        The other ranks often get the signal too, and until then that must not count as a failure.
        """
        if self._team:
            self._team.followers.termination_seconds = seconds

    def drain(self, seconds: float) -> None:
        """Take no more requests, and wait for those that have been taken, or until closed."""
        self._draining = True
        self._inbox.put(self._loop.scheduler.drain)
        deadline = time.monotonic() + seconds
        while (self._arriving or self._loop.sequences) and time.monotonic() < deadline:
            if self._closing:
                return
            time.sleep(_TICK / 2)

    def close(self) -> None:
        """End what runs, and write what the disk lacks."""
        with self._lock:
            self._closing = True
        self._wake()
        self._stopped.wait()

    def _add(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._loop.add(request)
            with self._lock:
                del self._arriving[request]

    def _report_status(self, future: Future[Status], tenant: str | None) -> None:
        status = status_of(self._loop.scheduler, tenant)
        self._status_requests.remove(future)
        if future.set_running_or_notify_cancel():
            future.set_result(status)

    def _wake(self) -> None:
        self._inbox.put(lambda: None)

    def _answered(self, answer: Answer) -> None:
        self._inbox.put(lambda: self._loop.cache.answered(answer, time.monotonic()))

    def _run(self) -> None:
        try:
            failure = self._serve()
            if not self._stopped.is_set():
                self._receive(0)
                self._loop.end_all(failure)
                # A forward pass never writes to a resume point, so even a broken model leaves
                # the cache sound.
                self._flush()
        except RankError as error:
            self._give_up(str(error))
        except BaseException as error:  # a panic in a Rust library is not an Exception
            # The cache may now be inconsistent, so nothing more is served or saved.
            log.exception("the engine has stopped")
            self._abandon(self._fail(repr(error)))
        finally:
            try:
                self._loop.close()
            finally:
                self._watchdog.close()
                self._stopped.set()

    def _serve(self) -> WarmturnError | None:
        """Step until the engine is closed or its model breaks. Return the error for that."""
        try:
            while not self._closing:
                ran = self._loop.step()
                self._receive(0 if ran else self._idle_seconds())
        except BrokenModelError as error:
            log.error("the engine has stopped: %s", error)
            return self._fail(str(error))
        return self._fail(self.failure) if self.failure else None

    def _hung(self, seconds: float) -> None:
        """Called on the watchdog's thread. The hung thread owns the cache, so nothing is saved."""
        cause = f"a step has not ended after {seconds:g} seconds (--step-timeout)"
        if self._team:
            self._team.hung(cause)  # which calls `_rank_lost` with a cause that names the rank
        self._give_up(cause)
        self._stopped.set()

    def _rank_lost(self, error: WarmturnError) -> None:
        """Called on any thread. No object can be whole any more, so nothing is saved."""
        if current_thread() is self._thread:
            return  # it is about to raise the error

        def stop() -> None:
            raise error

        self._inbox.put(stop)
        if not self._stopped.wait(_NOTICE_SECONDS):
            self._give_up(str(error))
            self._stopped.set()

    def _rank_terminated(self, error: RankError) -> None:
        """Called on another thread. Stop and save, unless the server has had the signal too."""
        if self.healthy:
            log.error("%s", self._fail(str(error)))
            self._wake()

    def _give_up(self, cause: str) -> None:
        if not self._has_abandoned:
            error = self._fail(cause)
            log.error("%s", error)
            self._abandon(error)

    def _fail(self, cause: str) -> WarmturnError:
        """Take no more requests. Return the error for those that have been taken."""
        with self._lock:
            self.failure = self.failure or cause
            self._closing = True
        return WarmturnError(f"the engine has stopped: {cause}")

    def _idle_seconds(self) -> float:
        """How long to wait for a message, when no step can run."""
        longest = _TICK if self._loop.busy else _IDLE
        return min(longest, max(0.001, self._loop.cache.wake_time() - time.monotonic()))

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
        """Write all that the disk lacks, for as long as the writes make progress."""
        cache = self._loop.cache
        deadline = time.monotonic() + _FLUSH_SECONDS
        cache.save_all()
        self._loop.flush_commands()
        while cache.busy and time.monotonic() < deadline and self._receive(_FLUSH_STALL):
            self._loop.flush_commands()
        if cache.busy:
            log.warning("a tier was too slow to save the whole cache")

    def _abandon(self, error: WarmturnError) -> None:
        """Fail every request and status request, without touching the scheduler or the cache."""
        with self._lock:
            if self._has_abandoned:
                return
            self._has_abandoned = True
        for request in self._arriving | self._loop.sequences:
            with suppress(Exception):
                request.listener.finish(error)
        for future in list(self._status_requests):
            if future.set_running_or_notify_cancel():
                future.set_exception(OverloadedError(str(error)))


def _place(model: Model | Paired) -> str:
    ranks = model.ranks
    if ranks.world.size == 1:
        return str(model.device)
    sizes = {"tensor parallel": ranks.tensor.size, "layer split": ranks.layers.size}
    ways = ", ".join(f"{way} {size}" for way, size in sizes.items() if size > 1)
    return f"{ranks.world.size} {model.device.type} ranks ({ways})"


def _summary(model: Model | Paired, scheduler: Scheduler) -> str:
    """Describe the model and the cache in one line, for the log."""
    dtype = str(model.dtype).removeprefix("torch.")
    if model.backend.bits:
        dtype += f" with float weights rounded to int{model.backend.bits}"
    if approximations := approximations_of(model):
        dtype += f" (approximate: {', '.join(approximations)})"
    parts = [f"{dtype} on {_place(model)}", f"context {scheduler.config.capacity.context}"]
    parts += [f"{name} cache {format_size(size)}" for name, size in capacities(scheduler).items()]
    if scheduler.cache.config.remote:
        parts.append("and a remote cache")
    if not isinstance(vision := vision_of(model), str):
        parts.insert(1, f"vision tower {format_size(vision.tower.weight_bytes)}")
    return ", ".join(parts)
