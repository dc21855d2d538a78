"""A pool of background threads for I/O."""

from collections.abc import Callable
from queue import SimpleQueue
from threading import Thread


class IoThreads:
    """Owns a queue of jobs and the threads that run them.

    The threads are daemons, unlike a `ThreadPoolExecutor`'s, so a hung drive cannot keep the
    process alive.
    """

    def __init__(self, name: str, count: int, prepare: Callable[[], object] = lambda: None) -> None:
        """Each thread calls `prepare` before its first job."""
        self._prepare = prepare
        # None tells one thread to stop.
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._threads = [Thread(target=self._work, name=name, daemon=True) for _ in range(count)]
        for thread in self._threads:
            thread.start()

    def submit(self, job: Callable[[], None]) -> None:
        """Queue a job. It must not raise, since that would end its thread."""
        self._jobs.put(job)

    def close(self, timeout: float) -> None:
        """Stop after the queued jobs, waiting up to `timeout` seconds for each thread."""
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join(timeout)

    def _work(self) -> None:
        self._prepare()
        while (job := self._jobs.get()) is not None:
            job()
