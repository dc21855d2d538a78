"""Writes the trace of `serve --record-trace`: keyed hashes and timing, never text or token ids."""

import logging
import time
from contextlib import closing
from pathlib import Path
from queue import SimpleQueue
from threading import Thread

from warmturn.scheduler import Scheduler, Sequence
from warmturn.settings import Settings
from warmturn.telemetry.entries import Describer, Ended
from warmturn.telemetry.trace_file import TraceFile
from warmturn.telemetry.trace_format import VERSION, Entry, Header

log = logging.getLogger(__name__)

_REMEMBERED = 32_000_000  # tokens of history that later requests are compared with
_BACKLOG = 16_000_000  # tokens that may wait to be written
_OVERHEAD = 128  # the memory of a waiting entry, counted in tokens
_CLOSE_SECONDS = 10.0


class Recorder:
    """Owns the trace file and a thread that hashes and writes, so the engine only has to queue."""

    def __init__(self, path: Path, header: Header) -> None:
        self._path = path
        self._file = TraceFile(path, header)
        self._started = time.monotonic()
        self._queue: SimpleQueue[tuple[Entry, Ended] | None] = SimpleQueue()
        # Each of these is written by one thread only, so they need no lock.
        self._queued = 0  # tokens
        self._written = 0  # tokens
        self._dropped = 0  # requests
        self._thread = Thread(target=self._run, name="warmturn-recorder", daemon=True)
        self._thread.start()

    def record(self, sequence: Sequence, stop: str, keep: bool, now: float) -> None:
        """Note a request, or a stretch of idle prefill, that is about to be released."""
        if not self._thread.is_alive():
            return
        if self._queued - self._written > _BACKLOG:
            self._dropped += 1
            if self._dropped == 1:
                log.warning("%s is slow to write, so the trace lacks some requests", self._path)
            return
        allocation = sequence.allocation
        reuse = allocation.reuse
        entry = Entry(
            arrived=round(sequence.arrived_at - self._started, 6),
            ended=round(now - self._started, 6),
            runs=[],
            prompt=len(sequence.prompt.tokens),
            stop=stop,
            cached=reuse.cached_tokens if reuse else None,
            reached=allocation.position if sequence.is_ready else allocation.furthest,
            kept=keep,
        )
        visit = allocation.visit
        verdict = allocation.link.verdict
        if sequence.is_idle_work:
            if not visit.number or not keep or not entry.reached:
                return  # it has left nothing for a later request
            entry.idle = visit.number
        ended = Ended(sequence.prompt, sequence.tokens.ids, verdict, visit.history_id or 0)
        self._queued += sequence.length + _OVERHEAD
        self._queue.put((entry, ended))

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        describer = Describer(_REMEMBERED)
        try:
            with closing(self._file):
                for entry, ended in iter(self._queue.get, None):
                    describer.complete(entry, ended)
                    self._file.append(entry)
                    self._written += len(ended.tokens) + _OVERHEAD
        except OSError as error:
            log.warning("no longer recording, since %s cannot be written: %s", self._path, error)


def header_of(scheduler: Scheduler, settings: Settings, on_cpu: bool) -> Header:
    """Describe the server, so that a simulation of its trace can default to the same one."""
    plan = scheduler.config
    layout = scheduler.cache.config.layout
    ranks = scheduler.cache.config.ranks
    lower = {tier.name: tier.capacity * ranks for tier in scheduler.cache.config.lower}
    pool = plan.capacity.device_bytes(layout) * ranks
    unified = on_cpu and "host" not in lower
    host = min(settings.host_cache, pool - 1) if unified else lower.get("host", 0)
    return Header(
        warmturn_trace=VERSION,
        started=round(time.time(), 3),
        device_cache=pool - host if unified else pool,
        host_cache=host,
        disk_cache=lower.get("disk", 0),
        unified=unified,
        policy=settings.policy,
        dtype=settings.dtype,
        kv_cache_dtype=settings.kv_cache_dtype,
        snapshot_dtype=settings.snapshot_dtype,
        page_tokens=layout.page_tokens,
        step_tokens=plan.step_tokens,
        decode_interval=plan.decode_interval,
        max_running=settings.max_running,
        scheduling=settings.scheduling,
        pack=settings.pack,
    )
