"""Starts the ranks, and has them all do each stage of the engine's start."""

import ctypes
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from threading import Thread

from warmturn.engine.ranks.followers import Followers
from warmturn.engine.ranks.member import Loader, Member, Stage, T
from warmturn.engine.ranks.messages import Begin, Call, Failed
from warmturn.engine.ranks.processes import FollowerProcess, Launch
from warmturn.errors import ConfigError, ModelError, RankError, WarmturnError
from warmturn.runner.devices import cpu_threads, set_cpu_threads
from warmturn.runner.loading import load
from warmturn.runner.meeting import MEETING_SECONDS, require_ranks
from warmturn.settings import Settings

# The limit on one stage, such as reading the weights or compiling kernels, unless steps have more.
_STAGE_SECONDS = 3600.0
# A rank that sends no heartbeat for as long as a step may take has hung, within these bounds.
_LEAST_SILENCE = 2.0
_MOST_SILENCE = 30.0
_EXPLANATION_SECONDS = 3.0  # for which an error on rank 0 waits for another rank's death to show
_INTERRUPTION_SECONDS = 5.0


class Team:
    """Owns the ranks of one model: rank 0's `Member`, and the followers.

    Making one loads the model on every rank. `launch` and `loader` are for tests.
    """

    def __init__(
        self,
        path: Path,
        settings: Settings,
        launch: Launch = FollowerProcess,
        loader: Loader = load,
    ) -> None:
        require_ranks(settings)
        self.size = settings.world_size
        self.leader = Member(settings, 0)
        self._step_timeout = settings.step_timeout
        self._whole_threads = settings.threads or cpu_threads()
        self._folder = Path(tempfile.mkdtemp(prefix="warmturn-ranks-"))  # only its owner may enter
        self._on_loss: Callable[[WarmturnError], object] = lambda error: None
        self.followers = Followers(self._lost)
        try:
            for rank in range(1, self.size):
                self.followers.add(launch, Begin(settings, rank, self._folder))
            # This also waits for the followers' imports, so that all come to the meeting at once.
            self.each(partial(Member.share_cpu, threads=max(1, self._whole_threads // self.size)))
            self.each(partial(Member.meet, folder=self._folder), MEETING_SECONDS)
            first, *others = self.each(partial(Member.load, loader=loader, path=path))
            if any(other != first for other in others):
                raise ModelError(
                    f"the ranks have not loaded the same model from {path}. If it is being written "
                    "to, start again afterwards"
                )
        except BaseException:
            self.close(at_once=True)
            raise

    def each(self, stage: Stage[T], seconds: float | None = None) -> list[T]:
        """Run a stage of the start on every rank, and return the results by rank.

        Rank 0's runs on another thread, so that a rank's loss is raised at once, even during a long
        read or a collective that will never end.
        """
        limit = seconds or max(_STAGE_SECONDS, self._step_timeout)
        own: Future[T] = Future()
        own.add_done_callback(lambda _: self.followers.notify())
        thread = Thread(target=self._lead, args=[stage, own], name="warmturn-start", daemon=True)

        def too_slow() -> RankError:
            late = ([] if own.done() else [0]) + self.followers.without_result
            return RankError(
                f"the start has hung: {_named(late)} did not finish a stage in {limit:g} seconds. "
                "On GPUs, NCCL_DEBUG=INFO may show why"
            )

        with self.followers.within(limit, too_slow):
            self.followers.send(Call(stage))
            thread.start()
            try:
                self.followers.wait_until(own.done)
            finally:
                if not own.done():
                    _interrupt(thread)
            self._raise_first_cause(own)
            return [own.result(), *self.followers.take_results()]

    def watch(
        self, lost: Callable[[WarmturnError], object], terminated: Callable[[RankError], object]
    ) -> None:
        """The start is over. From now on, call these, from any thread.

        After `lost`, nothing can run or be saved. After `terminated`, all ranks still work.
        """
        self._on_loss = lost
        self.followers.terminated = terminated
        self.followers.longest_silence = min(max(_LEAST_SILENCE, self._step_timeout), _MOST_SILENCE)

    def hung(self, cause: str) -> None:
        """A step has not ended. Lose the team, and blame the ranks that the others wait for."""
        counts = [sum(own) for own in (self.leader.collectives, *self.followers.collectives)]
        behind = [rank for rank, count in enumerate(counts) if count == min(counts)]
        if len(behind) < self.size:
            cause = f"{_named(behind)} has hung: {cause}"
        self.followers.lose(RankError(cause))

    def close(self, at_once: bool = False) -> None:
        """End every rank. The followers first close their tiers, unless that is `at_once`."""
        if not self.followers.close(at_once):
            self.leader.leave()  # or closing could wait behind a collective that cannot end
        try:
            self.leader.run(Member.close)
        finally:
            self._disconnect()
            set_cpu_threads(self._whole_threads)

    def _lead(self, stage: Stage[T], result: Future[T]) -> None:
        try:
            result.set_result(self.leader.run(stage))
        except BaseException as error:
            if not result.done():
                result.set_exception(error)

    def _raise_first_cause(self, own: Future[T]) -> None:
        """If a stage has failed, raise the error that made it fail."""
        error = own.exception() if own.done() else None
        if isinstance(error, ConfigError | ModelError):
            raise error
        if error is not None:
            # A collective raises when another rank dies, and that news may be a moment behind.
            self.followers.wait_until(lambda: False, _EXPLANATION_SECONDS)
        self.followers.require_all()
        if isinstance(error, Exception):
            raise Failed.of(error).error(0) from error

    def _lost(self, error: WarmturnError) -> None:
        # Leaving frees a thread that waits in a collective, and the engine waits for that thread.
        Thread(target=self._disconnect, name="warmturn-leave", daemon=True).start()
        self._on_loss(error)

    def _disconnect(self) -> None:
        self.leader.leave()
        shutil.rmtree(self._folder, ignore_errors=True)


def _named(ranks: list[int]) -> str:
    return " and ".join(f"rank {rank}" for rank in ranks)


def _interrupt(thread: Thread) -> None:
    """Have a thread raise at its next line of Python, as Ctrl-C does to the main thread.

    Otherwise it would go on reading weights that nobody wants, and could crash the interpreter's
    exit.
    """
    assert thread.ident is not None
    interrupt = ctypes.pythonapi.PyThreadState_SetAsyncExc
    interrupt(ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit))
    thread.join(_INTERRUPTION_SECONDS)
