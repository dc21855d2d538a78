"""Prefill that nobody has asked for yet. It runs only while the engine has nothing else."""

from collections import deque
from weakref import WeakKeyDictionary

from warmturn.cache import Lease
from warmturn.cache.index.nodes import Visit
from warmturn.core.request import Prompt, Request
from warmturn.scheduler import Scheduler

_BACKLOG = 32  # prompts


class IdleWork:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.visits: WeakKeyDictionary[Request, Visit] = WeakKeyDictionary()  # of ended requests
        self._pending: deque[tuple[Prompt, Visit]] = deque(maxlen=_BACKLOG)
        self._running: tuple[Lease, tuple[Prompt, Visit]] | None = None

    @property
    def lease(self) -> Lease | None:
        return self._running[0] if self._running else None

    def offer(self, prompt: Prompt, after: Request) -> None:
        """Expect the session of `after` to come back with a prompt that begins with this one."""
        if visit := self.visits.get(after):
            self._pending.append((prompt, visit))

    def start(self, now: float) -> None:
        """Begin the newest prompt whose session has not come back yet."""
        while self._pending and not self._running:
            prompt, visit = entry = self._pending.pop()
            if not visit.followed:
                self._running = self._scheduler.add(prompt, now, ahead_of=visit), entry

    def stop(self, now: float, keep: bool = True) -> None:
        """Give way, keeping what is done. The rest is taken up again later."""
        if self._running:
            (lease, entry), self._running = self._running, None
            if keep and lease.position < lease.length:
                self._pending.append(entry)
            self._scheduler.finish(lease, "stop", now, keep)
