"""Carries out the cache's commands: those on the device at once, and the rest in the background."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from threading import Event, Lock
from typing import Any

from torch import Tensor

from warmturn.core.commands import (
    DEVICE,
    Answer,
    ClonePages,
    Command,
    Copied,
    Copy,
    Delete,
    Fault,
    Find,
    Found,
    Poison,
    RestoreState,
    Revoke,
    SaveState,
    Survey,
    Vanished,
)
from warmturn.errors import UnavailableError, is_passing
from warmturn.store.copy_streams import lane_for
from warmturn.store.device_pool import DevicePool
from warmturn.store.disk import DiskTier
from warmturn.store.extents import Extents
from warmturn.store.remote.tier import RemoteTier
from warmturn.store.tier import Tier
from warmturn.store.workers import Workers

log = logging.getLogger(__name__)

_READERS = 4
_WRITER_SHARE = 0.02  # of one core, while steps run on the CPU and nothing waits for a write
_WARN_EVERY = 60.0  # seconds


@dataclass(eq=False)
class _Job:
    copy: Copy
    after: object  # the work on the device that it must follow
    # Held while the job touches device pages, and never during I/O.
    lock: Lock = field(default_factory=Lock)
    revoked: bool = False


class CommandExecutor:
    def __init__(
        self, pool: DevicePool, tiers: Sequence[Tier], report: Callable[[Answer], None]
    ) -> None:
        """`report` is called from a background thread, once for each copy and each question."""
        self.pool, self._report = pool, report
        self.tiers = dict(enumerate(tiers, 1))
        self._readers = {tier: Workers("warmturn-read", _READERS) for tier in self.tiers}
        self._writers = {tier: Workers("warmturn-write", 1) for tier in self.tiers}
        self.remote = next((tier for tier in tiers if isinstance(tier, RemoteTier)), None)
        self._askers = Workers("warmturn-ask", _READERS if self.remote else 0)
        self._jobs: dict[Copy, _Job] = {}
        self._warned = -_WARN_EVERY
        self._lane = lane_for(pool.device)
        self._last_load = dict.fromkeys(self.tiers, 0.0)  # when it ended
        self._hurry = Event()
        self._hurry.set()

    def pace(self, gently: bool) -> None:
        """Have writes leave the cores to the step, or go as fast as they can."""
        if gently and self.pool.device.type == "cpu":
            self._hurry.clear()
        else:
            self._hurry.set()

    def execute(self, commands: Iterable[Command]) -> None:
        for command in commands:
            match command:
                case Copy(source=source, target=target):
                    job = self._jobs[command] = _Job(command, self._lane.mark())
                    workers = self._readers[source] if target == DEVICE else self._writers[target]
                    workers.submit(partial(self._run, job))
                case Find() | Survey():
                    self._askers.submit(partial(self._ask, command))
                case Revoke(copy):
                    if started := self._jobs.get(copy):
                        with started.lock:
                            started.revoked = True
                case Delete(tier, key):
                    self._writers[tier].submit(partial(self.tiers[tier].delete, key))
                case ClonePages(source, target):
                    self.pool.clone(source, target)
                case SaveState(slot, pages):
                    self.pool.save_state(slot, pages)
                case RestoreState(slot, pages):
                    self.pool.restore_state(slot, pages)
                case Poison(pages):
                    self.pool.poison(pages)

    def close(self) -> None:
        self._hurry.set()
        self.execute([Revoke(copy) for copy in list(self._jobs)])
        for workers in (self._askers, *self._readers.values(), *self._writers.values()):
            workers.close(timeout=1.0)
        for tier in self.tiers.values():
            tier.close()

    def _ask(self, question: Find | Survey) -> None:
        assert self.remote
        if isinstance(question, Find) and question.late:
            return
        records = None
        try:
            records = self.remote.catalog.answer(question)
        except UnavailableError:
            pass  # the breaker has logged it
        except Exception as error:
            self._warn("the remote cache could not be searched: %r", error)
        self._report(Found(question, records))

    def _warn(self, *message: Any) -> None:
        if time.monotonic() - self._warned > _WARN_EVERY:
            self._warned = time.monotonic()
            log.warning(*message)

    def _run(self, job: _Job) -> None:
        copy, started, busy = job.copy, time.perf_counter(), time.thread_time()
        fault, ended = self._move(job), time.perf_counter()
        if copy.target == DEVICE:
            # Loads run side by side, so each is charged only the time since the last one ended.
            started = max(started, self._last_load[copy.source])
            self._last_load[copy.source] = ended
        elif fault:
            self.tiers[copy.target].discard(copy.record)
        del self._jobs[copy]
        self._report(Copied(copy, max(0.0, ended - started), fault))
        if copy.target != DEVICE and self.tiers[copy.target] is not self.remote:
            self._hurry.wait((time.thread_time() - busy) / _WRITER_SHARE)

    def _move(self, job: _Job) -> Fault | None:
        copy, record = job.copy, job.copy.record
        if job.revoked:
            return Fault.SLOW
        fault = Fault.UNWRITTEN
        try:
            if copy.source == DEVICE:
                data = self.tiers[copy.target].buffer(record)
            else:
                fault = Fault.DAMAGED
                data = self.tiers[copy.source].read(record)
                fault = Fault.UNWRITTEN
                if copy.target != DEVICE and isinstance(data, Extents):
                    data = data.joined()
            if copy.pages is not None and not self._exchange(job, data):
                return Fault.SLOW
            if copy.target != DEVICE:
                self._write(copy, data)
        except UnavailableError:
            return Fault.SLOW
        except Exception as error:  # whatever a tier does, it costs no more than a miss
            if fault is Fault.DAMAGED and is_passing(error):
                fault = Fault.UNREAD
            self._warn("a cache object is %s and will be recomputed: %r", fault, error)
            return fault
        return None

    def _write(self, copy: Copy, data: Tensor | Extents) -> None:
        tier = self.tiers[copy.target]
        if isinstance(tier, DiskTier) and (keys := tier.vanished(copy.record)):
            self._report(Vanished(copy.target, keys))
        tier.write(copy.record, data)

    def _exchange(self, job: _Job, data: Tensor | Extents) -> bool:
        """Copy between the device's pages and `data`, unless the job has been revoked."""
        inward = job.copy.target == DEVICE
        extents = data if isinstance(data, Extents) else Extents([data])
        for paged, flat in self.pool.pieces(job.copy, extents):
            with job.lock:
                if job.revoked:
                    return False
                target, source = (paged, flat) if inward else (flat, paged)
                self._lane.copy(target, source, job.after)
        return True
