"""Writes the trace of `serve --record-trace`: keyed hashes and timing, never text or token ids."""

import hashlib
import logging
import os
import secrets
import time
from collections import OrderedDict
from contextlib import ExitStack
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import BinaryIO

import msgspec

from warmturn.core.request import Prompt
from warmturn.core.spec import Tokens
from warmturn.core.tokens import common_length
from warmturn.errors import ConfigError
from warmturn.scheduler import Scheduler, Sequence
from warmturn.settings import Settings
from warmturn.telemetry.trace_format import VERSION, Entry, Header

log = logging.getLogger(__name__)

_REMEMBERED = 32_000_000  # tokens of history that later requests are compared with
_BACKLOG = 16_000_000  # tokens that may wait to be written
_OVERHEAD = 128  # the memory of a run or of a waiting entry, counted in tokens
_CLOSE_SECONDS = 10.0


class Runs:
    """Names each sequence by the runs of tokens that it shares with earlier ones.

    The key of the hashes is never stored, so nobody can test a guess at the text against them.
    """

    def __init__(self, room: int = _REMEMBERED) -> None:
        self._key = secrets.token_bytes(32)
        self._room = room
        # Each run's name and tokens, by the run that it branches from, the position in that run,
        # and its own first token. The least recently used is first.
        self._runs: OrderedDict[tuple[str, int, int], tuple[str, Tokens]] = OrderedDict()

    def name(self, text: str, data: bytes = b"") -> str:
        content = text.encode(errors="surrogatepass") + b"\0" + data
        return hashlib.blake2b(content, key=self._key, digest_size=10).hexdigest()

    def describe(self, salt: str, tokens: Tokens) -> list[tuple[str, int]]:
        """Return the runs that make up `tokens`: each one's name, and how much of it is used."""
        name = self.name(f"salt {salt}")
        used = 0
        path = []
        description = []
        while len(tokens):
            branch = (name, used, int(tokens[0]))
            if branch not in self._runs:
                self._runs[branch] = self.name(f"{name} {used}", tokens.tobytes()), tokens.copy()
                self._room -= len(tokens) + _OVERHEAD
            name, run = self._runs[branch]
            used = common_length(run, tokens)
            tokens = tokens[used:]
            path.append(branch)
            description.append((name, used))
        for branch in reversed(path):  # so that a run is forgotten only after its branches
            self._runs.move_to_end(branch)
        while self._room < 0:
            _, (_, forgotten) = self._runs.popitem(last=False)
            self._room += len(forgotten) + _OVERHEAD
        return description


class Recorder:
    """Owns the trace file and a thread that hashes and writes, so the engine only has to queue."""

    def __init__(self, path: Path, header: Header) -> None:
        self._path = path
        self._file = _open(path, header)
        self._started = time.monotonic()
        self._queue: SimpleQueue[tuple[Entry, Prompt, Tokens] | None] = SimpleQueue()
        # Each of these is written by one thread only, so they need no lock.
        self._queued = 0  # tokens
        self._written = 0  # tokens
        self._dropped = 0  # requests
        self._thread = Thread(target=self._run, name="warmturn-recorder", daemon=True)
        self._thread.start()

    def record(self, sequence: Sequence, stop: str, keep: bool, now: float) -> None:
        """Note a request that is about to be released."""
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
        self._queued += sequence.length + _OVERHEAD
        self._queue.put((entry, sequence.prompt, sequence.tokens.ids))

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        runs = Runs()
        try:
            with self._file:
                for entry, prompt, tokens in iter(self._queue.get, None):
                    entry.runs = runs.describe(repr((prompt.tenant, prompt.salt)), tokens)
                    entry.marks = [(int(at), bool(anchor)) for at, anchor in prompt.marks]
                    entry.subagent = prompt.hints.subagent
                    if prompt.hints.session:
                        entry.session = runs.name(f"session {prompt.hints.session}")
                    _append(self._file, msgspec.json.encode(entry) + b"\n")
                    self._written += len(tokens) + _OVERHEAD
        except OSError as error:
            log.warning("no longer recording, since %s cannot be written: %s", self._path, error)


def header_of(scheduler: Scheduler, settings: Settings, on_cpu: bool) -> Header:
    """Describe the server, so that a simulation of its trace can default to the same one."""
    plan = scheduler.config
    layout = scheduler.cache.config.layout
    lower = {tier.name: tier.capacity for tier in scheduler.cache.config.lower}
    pool = plan.capacity.device_bytes(layout)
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


def _open(path: Path, header: Header) -> BinaryIO:
    """Begin a file that only its owner can read, or go on with an earlier trace."""
    try:
        with ExitStack() as stack:
            flags = os.O_RDWR | os.O_APPEND | os.O_CREAT
            file = stack.enter_context(os.fdopen(os.open(path, flags, 0o600), "a+b", buffering=0))
            gap = b""
            if file.seek(0, os.SEEK_END):
                file.seek(0)
                check_is_trace(path, file)
                file.seek(-1, os.SEEK_END)
                gap = b"" if file.read(1) == b"\n" else b"\n"
            _append(file, gap + msgspec.json.encode(header) + b"\n")
            stack.pop_all()
            return file
    except OSError as error:
        raise ConfigError(f"cannot record to {path}: {error.strerror or error}") from error


def _append(file: BinaryIO, line: bytes) -> None:
    """Write a whole line or none of it."""
    if (written := file.write(line)) < len(line):
        file.truncate(file.tell() - written)
        raise OSError("the disk is full")


def check_is_trace(path: Path, file: BinaryIO) -> None:
    """Raise ConfigError unless `file`, which is open at its start, is empty or a recorded trace."""
    start = file.read(32)
    if start and not start.startswith(b'{"warmturn_trace":'):
        raise ConfigError(f"{path} is not a recorded trace: name a new file")
