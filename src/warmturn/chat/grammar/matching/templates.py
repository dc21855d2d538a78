"""Compiles each grammar once, in a worker that is kept so that its replies can fork from it."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from threading import Lock

from warmturn.chat.grammar.matching.matcher import GrammarError
from warmturn.chat.grammar.matching.workers import (
    POLL,
    CheckWanted,
    Worker,
    WorkerLostError,
    Workers,
)

_KEPT = 32  # idle templates. An agent sends the same grammar on every turn


@dataclass
class _Template:
    """A worker that has compiled a grammar. It follows no reply, so no reply can spoil it."""

    users: int = 0  # threads that hold the lock or wait for it
    lock: Lock = field(default_factory=Lock)  # guards the fields below
    worker: Worker | None = None
    refusal: str | None = None  # for those who waited while the grammar failed to compile


class Templates:
    """Any thread may call this. A `key` stands for one grammar."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._lock = Lock()  # guards the fields below, and each template's `users`
        self._templates: dict[Hashable, _Template] = {}  # least recently used first
        self._most_idle = _KEPT

    def compile(self, key: Hashable, grammar: str, check_wanted: CheckWanted) -> None:
        """Compile the grammar, unless that has been done."""
        with self._use(key, check_wanted) as template:
            if template.worker is None:
                template.worker = self._compile(template, grammar, check_wanted)

    def fork(self, key: Hashable, grammar: str, check_wanted: CheckWanted) -> Worker:
        """A worker that has the compiled grammar. The caller must close it."""
        with self._use(key, check_wanted) as template:
            if template.worker:
                with suppress(WorkerLostError):  # it was killed while it was idle
                    return _fork(template)
            template.worker = self._compile(template, grammar, check_wanted)
            return _fork(template)

    def close(self) -> None:
        with self._lock:
            self._most_idle = 0
            self._trim()

    def _compile(self, template: _Template, grammar: str, check_wanted: CheckWanted) -> Worker:
        if template.refusal is not None:
            raise GrammarError(template.refusal)
        worker = self._workers.start()
        try:
            worker.call(check_wanted, "compile", grammar)
        except GrammarError as error:
            template.refusal = str(error)
            raise
        return worker

    @contextmanager
    def _use(self, key: Hashable, check_wanted: CheckWanted) -> Iterator[_Template]:
        with self._lock:
            template = self._templates.pop(key, None) or _Template()
            self._templates[key] = template
            template.users += 1
        try:
            while not template.lock.acquire(timeout=POLL):
                check_wanted()
            try:
                check_wanted()
                yield template
            finally:
                template.lock.release()
        finally:
            with self._lock:
                template.users -= 1
                if not template.users and template.worker is None:
                    del self._templates[key]
                self._trim()

    def _trim(self) -> None:
        idle = [key for key, template in self._templates.items() if not template.users]
        while len(idle) > self._most_idle:
            oldest = self._templates.pop(idle.pop(0))
            assert oldest.worker
            oldest.worker.close()


def _fork(template: _Template) -> Worker:
    assert template.worker
    worker, template.worker = template.worker, None  # a fork that raises has closed it
    if not worker.can_fork:
        return worker  # so the next reply has to compile again
    copy = worker.fork()
    template.worker = worker
    return copy
