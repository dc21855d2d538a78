"""Carries out the cache's commands: those on the device at once, and the rest in the background.

Each lower tier has several threads that read from it, and one that writes and deletes in order.
"""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from threading import BoundedSemaphore, Event, Lock
from typing import Any

import torch
from torch import Tensor

from warmturn.core.commands import (
    DEVICE,
    Answer,
    CancelFind,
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
from warmturn.errors import UnavailableError, is_transient
from warmturn.store import format
from warmturn.store.copy_streams import CopyStream, copy_stream_for, use_device
from warmturn.store.device_pool import DevicePool
from warmturn.store.extents import Extents, copy_bytes, empty_bytes
from warmturn.store.gathering import Chunk
from warmturn.store.host import HostTier
from warmturn.store.io_threads import IoThreads
from warmturn.store.packing.codecs import ZSTD, Codec, Packed, State, memory_codec
from warmturn.store.packing.device_tier import PackedTier
from warmturn.store.packing.runs import runs_of
from warmturn.store.remote.tier import RemoteTier
from warmturn.store.tier import DurableTier, Tier

log = logging.getLogger(__name__)

READERS = 4  # for each tier
# A codec on a GPU holds an object there several times over, so few copies use it at once.
_DEVICE_CODEC_USERS = 2
# While the model runs on the CPU and nothing waits for a write, writers get this much of one core.
_THROTTLED_CPU = 0.02
_WARN_EVERY = 60.0  # seconds


@dataclass(eq=False)
class _Job:
    """A copy that has been handed to a thread."""

    copy: Copy
    stream: CopyStream
    after: object  # marks the work on the device that the copy must wait for
    # Held while the job touches device pages, and never during I/O.
    lock: Lock = field(default_factory=Lock)
    revoked: bool = False
    packed_bytes: int | None = None  # for the answer


def codec_of(tier: Tier, device: torch.device) -> Codec:
    """Return the codec that packs a tier's objects, for a model on `device`."""
    return memory_codec(device) if isinstance(tier, PackedTier | HostTier) else ZSTD


class CommandExecutor:
    """Owns the lower tiers, their threads, and the copies and queries that those are working on."""

    def __init__(
        self, pool: DevicePool, tiers: Sequence[Tier], report: Callable[[Answer], None]
    ) -> None:
        """`report` is called from a background thread, with the answer to each copy and query."""
        self.pool = pool
        self._report = report
        self.tiers = dict(enumerate(tiers, 1))
        self._device_codec_turns = BoundedSemaphore(_DEVICE_CODEC_USERS)
        threads = partial(IoThreads, prepare=partial(use_device, pool.device))
        self._readers = {tier: threads("warmturn-read", READERS) for tier in self.tiers}
        self._writers = {tier: threads("warmturn-write", 1) for tier in self.tiers}
        self.remote = next((tier for tier in tiers if isinstance(tier, RemoteTier)), None)
        self._queriers = IoThreads("warmturn-ask", READERS if self.remote else 0)
        self._jobs: dict[int, _Job] = {}  # by the copy's id
        self._wanted_queries: set[int] = set()  # those that are queued, and not cancelled
        self._warned = -_WARN_EVERY
        # The link carries both directions at once, and a load should not queue behind an offload.
        self._load_stream = copy_stream_for(pool.device)
        self._offload_stream = copy_stream_for(pool.device)
        self._last_load = dict.fromkeys(self.tiers, 0.0)  # by tier: when its latest load ended
        self._unthrottled = Event()
        self._unthrottled.set()

    def throttle_writes(self, throttle: bool) -> None:
        """Have writes leave the CPU to the model, or else go as fast as they can."""
        throttle = throttle and self.pool.device.type == "cpu"
        if throttle and self._unthrottled.is_set():
            self._unthrottled.clear()
        elif not throttle and not self._unthrottled.is_set():
            self._unthrottled.set()

    def execute(self, commands: Iterable[Command]) -> None:
        for command in commands:
            match command:
                case Copy(source=source, target=target):
                    stream = self._load_stream if target == DEVICE else self._offload_stream
                    job = _Job(command, stream, stream.mark())
                    self._jobs[command.id] = job
                    workers = self._readers[source] if target == DEVICE else self._writers[target]
                    workers.submit(partial(self._run, job))
                case Find() | Survey():
                    self._wanted_queries.add(command.id)
                    self._queriers.submit(partial(self._query, command))
                case CancelFind(find_id):
                    self._wanted_queries.discard(find_id)
                case Revoke(copy_id):
                    if started := self._jobs.get(copy_id):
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
        self._unthrottled.set()
        self.execute([Revoke(copy_id) for copy_id in list(self._jobs)])
        for workers in (self._queriers, *self._readers.values(), *self._writers.values()):
            workers.close(timeout=1.0)
        for tier in self.tiers.values():
            tier.close()

    def _query(self, query: Find | Survey) -> None:
        assert self.remote
        if query.id not in self._wanted_queries:
            return
        self._wanted_queries.discard(query.id)
        records = None
        try:
            records = self.remote.catalog.answer(query)
        except UnavailableError:
            pass  # the client's circuit breaker has logged it
        except Exception as error:
            self._warn("the remote cache could not be searched: %r", error)
        self._report(Found(query.id, records))

    def _warn(self, *message: Any) -> None:
        if time.monotonic() - self._warned > _WARN_EVERY:
            self._warned = time.monotonic()
            log.warning(*message)

    def _run(self, job: _Job) -> None:
        copy = job.copy
        started = time.perf_counter()
        cpu_started = time.thread_time()
        fault = self._move(job)
        ended = time.perf_counter()
        if copy.target == DEVICE:
            # Loads run side by side, so each is charged only the time since the last one ended.
            started = max(started, self._last_load[copy.source])
            self._last_load[copy.source] = ended
        elif fault:
            self.tiers[copy.target].discard(copy.record)
        del self._jobs[copy.id]
        packed_bytes = None if fault else job.packed_bytes
        self._report(Copied(copy.id, max(0.0, ended - started), fault, packed_bytes))
        # Writes to the packed tier are never held back, since their purpose is to free pages.
        target = self.tiers.get(copy.target)
        if target is not None and not isinstance(target, RemoteTier | PackedTier):
            cpu_seconds = time.thread_time() - cpu_started
            self._unthrottled.wait(cpu_seconds / _THROTTLED_CPU)

    def _move(self, job: _Job) -> Fault | None:
        """Do a copy. Return its fault, if it fails."""
        copy = job.copy
        if job.revoked:
            return Fault.SLOW
        fault = Fault.UNWRITTEN  # what an exception would mean at each point below
        try:
            with self._turn(copy), job.stream.current():
                data: State
                if copy.source == DEVICE:
                    data = self._buffer(copy)
                else:
                    fault = Fault.DAMAGED
                    stored = self._read(job)
                    if stored is None:
                        return Fault.SLOW
                    data = self._unpacked(job, stored)
                    fault = Fault.UNWRITTEN
                if copy.pages is not None:
                    assert not isinstance(data, Packed)
                    if not self._copy_pages(job, data):
                        return Fault.SLOW
                if copy.target != DEVICE:
                    self._write(job, data)
        except UnavailableError:
            # The cache asks the remote tier anew for each prompt. But its own index still lists a
            # local tier's object, so it would retry the read at once unless the tier is paused.
            was_reading = fault is Fault.DAMAGED
            if was_reading and self.tiers[copy.source] is not self.remote:
                return Fault.UNREAD
            return Fault.SLOW
        except Exception as error:  # any failure of a tier must cost no more than a miss
            if fault is Fault.DAMAGED and is_transient(error):
                fault = Fault.UNREAD
            self._warn("a cache object is %s and will be recomputed: %r", fault, error)
            return fault
        return None

    def _turn(self, copy: Copy) -> AbstractContextManager[object]:
        """Return what a copy between the device and a tier holds if their codec is the device's."""
        if DEVICE not in (copy.source, copy.target):
            return nullcontext()
        tier = self.tiers[copy.source if copy.target == DEVICE else copy.target]
        if self.pool.device.type == "cpu" or not isinstance(tier, PackedTier | HostTier):
            return nullcontext()
        return self._device_codec_turns

    def _codec(self, tier: int) -> Codec:
        """Return a tier's codec. Making one may run kernels, so only a copy that packs asks."""
        return codec_of(self.tiers[tier], self.pool.device)

    def _buffer(self, copy: Copy) -> Tensor | Extents:
        """Return the memory into which a copy from the device gathers its pages."""
        if copy.pack:
            return empty_bytes(copy.record.nbytes, self._codec(copy.target).device)
        return self.tiers[copy.target].buffer(copy.record)

    def _read(self, job: _Job) -> State | None:
        """Read a copy's source. Return None if that lies in device pages that were taken back."""
        source = self.tiers[job.copy.source]
        if not isinstance(source, PackedTier):
            return source.read(job.copy.record)
        job.stream.wait_for(job.after)
        with job.lock, job.stream.current():
            return None if job.revoked else source.read(job.copy.record)

    def _unpacked(self, job: _Job, data: State) -> State:
        """Return what was read as raw bytes, unless the target is to keep it packed as it is."""
        copy = job.copy
        source = self.tiers[copy.source]
        if not isinstance(data, Packed):
            return data.joined() if isinstance(data, Extents) and copy.target != DEVICE else data
        if copy.target == DEVICE:
            job.packed_bytes = data.nbytes
        elif copy.pack and data.codec is self._codec(copy.target):
            return data
        try:
            return data.codec.unpack(data, copy.record.nbytes)
        except format.DamagedError:
            if isinstance(source, RemoteTier):  # the cache deletes nothing there
                source.objects.remove_damaged(copy.record, format.PACKED)
            raise

    def _write(self, job: _Job, data: State) -> None:
        copy = job.copy
        tier = self.tiers[copy.target]
        if copy.pack and not isinstance(data, Packed):
            runs = runs_of(self.pool.layout, copy.record)
            data = self._codec(copy.target).pack(data, runs) or data
        if isinstance(data, Packed):
            job.packed_bytes = data.nbytes
        if isinstance(tier, PackedTier):
            assert copy.room is not None
            job.stream.wait_for(job.after)  # a step may still be using those pages
            tier.lend(copy.record, copy.room)
        if isinstance(tier, DurableTier) and (keys := tier.vanished(copy.record)):
            self._report(Vanished(copy.target, keys))
        tier.write(copy.record, data)

    def _copy_pages(self, job: _Job, data: Tensor | Extents) -> bool:
        """Copy between the device's pages and `data`, unless the job has been revoked."""
        is_load = job.copy.target == DEVICE
        extents = data if isinstance(data, Extents) else Extents([data])
        job.stream.wait_for(job.after)
        if self.pool.gathers:
            move = _load_chunk if is_load else _offload_chunk
            return all(move(job, chunk, extents) for chunk in self.pool.chunks(job.copy))
        for paged, flat in self.pool.pieces(job.copy, extents):
            with job.lock:
                if job.revoked:
                    return False
                target, source = (paged, flat) if is_load else (flat, paged)
                copy_bytes(target, source)
        return True


def _load_chunk(job: _Job, chunk: Chunk, data: Extents) -> bool:
    staging = chunk.new_staging()
    for staged, stored in data.pair_flat(staging[: chunk.nbytes], chunk.offset):
        job.stream.transfer(staged, stored)
    with job.lock, job.stream.current():
        if job.revoked:
            return False
        chunk.scatter(staging)
    return True


def _offload_chunk(job: _Job, chunk: Chunk, data: Extents) -> bool:
    staging = chunk.new_staging()
    with job.lock, job.stream.current():
        if job.revoked:
            return False
        chunk.gather(staging)
    for staged, stored in data.pair_flat(staging[: chunk.nbytes], chunk.offset):
        job.stream.transfer(stored, staged)
    return True
