"""Compiles each grammar once, in a worker that is kept so that its replies can fork from it."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from threading import Lock

from warmturn.chat.grammar.matching.matcher import GrammarError
from warmturn.chat.grammar.matching.workers import (
    POLL_SECONDS,
    CheckWanted,
    Worker,
    WorkerLostError,
    Workers,
)

# Idle entries are kept because an agent sends the same grammar on every turn.
_MAX_IDLE = 32


@dataclass
class _Entry:
    """Owns the worker that has compiled one grammar.

    That worker is only ever forked and follows no reply itself, so no reply can crash it.
    """

    users: int = 0  # threads that hold `lock` or wait for it
    lock: Lock = field(default_factory=Lock)  # guards the fields below
    worker: Worker | None = None
    refusal: str | None = None  # why compiling failed, for the threads that were waiting meanwhile


class CompileCache:
    """Owns an entry for each grammar in use, and for the most recently used others.

    A `key` identifies one grammar. Any thread may call this.
    """

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._lock = Lock()  # guards the fields below, and each entry's `users`
        self._entries: dict[Hashable, _Entry] = {}  # least recently used first
        self._max_idle = _MAX_IDLE

    def compile(self, key: Hashable, grammar: str, check_wanted: CheckWanted) -> None:
        """Compile the grammar, unless that has been done."""
        with self._locked_entry(key, check_wanted) as entry:
            if entry.worker is None:
                entry.worker = self._compile(entry, grammar, check_wanted)

    def fork(self, key: Hashable, grammar: str, check_wanted: CheckWanted) -> Worker:
        """Return a worker that has the compiled grammar. The caller must close it."""
        with self._locked_entry(key, check_wanted) as entry:
            if entry.worker:
                with suppress(WorkerLostError):  # it was killed while idle, so compile again
                    return _fork(entry)
            entry.worker = self._compile(entry, grammar, check_wanted)
            return _fork(entry)

    def close(self) -> None:
        """Close the idle entries' workers now, and each other one when it becomes idle."""
        with self._lock:
            self._max_idle = 0
            self._evict_idle()

    def _compile(self, entry: _Entry, grammar: str, check_wanted: CheckWanted) -> Worker:
        if entry.refusal is not None:
            raise GrammarError(entry.refusal)
        worker = self._workers.start()
        try:
            worker.call(check_wanted, "compile", grammar)
        except GrammarError as error:
            entry.refusal = str(error)
            raise
        return worker

    @contextmanager
    def _locked_entry(self, key: Hashable, check_wanted: CheckWanted) -> Iterator[_Entry]:
        """Find or make the entry for `key`, and hold its lock."""
        with self._lock:
            entry = self._entries.pop(key, None) or _Entry()
            self._entries[key] = entry  # it is now the most recently used
            entry.users += 1
        try:
            while not entry.lock.acquire(timeout=POLL_SECONDS):
                check_wanted()
            try:
                check_wanted()
                yield entry
            finally:
                entry.lock.release()
        finally:
            with self._lock:
                entry.users -= 1
                if not entry.users and entry.worker is None:
                    del self._entries[key]
                self._evict_idle()

    def _evict_idle(self) -> None:
        idle_keys = [key for key, entry in self._entries.items() if not entry.users]
        while len(idle_keys) > self._max_idle:
            oldest = self._entries.pop(idle_keys.pop(0))
            assert oldest.worker
            oldest.worker.close()


def _fork(entry: _Entry) -> Worker:
    """Return a copy of the entry's worker, or the worker itself where it cannot be forked."""
    worker = entry.worker
    assert worker
    entry.worker = None  # a fork that raises has closed the worker, so it must be forgotten
    if not worker.can_fork:
        return worker  # the next reply will have to compile the grammar again
    copy = worker.fork()
    entry.worker = worker
    return copy
