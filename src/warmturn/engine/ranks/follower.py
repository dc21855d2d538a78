"""What each rank but the first does: whatever rank 0 sends it, in order."""

import logging
import shutil
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from threading import Event, Lock, Thread

from warmturn.core.commands import CancelFind, Find
from warmturn.core.step import StepInput
from warmturn.engine.ranks.member import Member
from warmturn.engine.ranks.messages import Begin, Call, Failed, Heartbeat, Result, Stop
from warmturn.errors import RankError, WarmturnError

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 0.25


class Follower:
    """Owns one rank's `Member`, and its end of the connection to rank 0."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._send_lock = Lock()
        self._member: Member | None = None
        self._folder: Path | None = None
        self._has_failed = False  # in a step, which the engine may yet retry on all ranks
        self._is_broken = False  # it has missed some work, so it only waits to be ended
        self._ended = Event()
        self.is_terminated = False  # a signal's handler sets it

    def run(self, is_orphan: Callable[[], bool], orphaned: Callable[[], object]) -> None:
        """Follow rank 0 until it says to stop, or has gone.

        If it goes while this thread is busy, another thread calls `orphaned`.
        """
        watcher = Thread(
            target=self._beat, args=[is_orphan, orphaned], name="warmturn-heartbeat", daemon=True
        )
        watcher.start()
        try:
            self._follow()
        except (EOFError, OSError):
            self._tidy_up()
        finally:
            self._ended.set()
            watcher.join()

    def send(self, message: object) -> bool:
        """Send a message from any thread. Return False if rank 0 has gone."""
        try:
            with self._send_lock:
                self._connection.send(message)
        except OSError:
            return False
        return True

    def leave(self) -> None:
        if self._member:
            self._member.leave()

    def _follow(self) -> None:
        while not isinstance(message := self._connection.recv(), Stop):
            try:
                self._handle(message)
            except Exception as error:
                if not isinstance(error, WarmturnError):
                    log.exception("it has failed")
                self._is_broken = True
                self.send(Failed.of(error))
        if self._member:
            self._member.run(Member.settle)  # rank 0's last collectives may still need this one's
            self._member.run(Member.close)

    def _handle(self, message: Begin | Call | StepInput) -> None:
        if isinstance(message, Begin):
            self._folder = message.folder
            self._member = Member(message.settings, message.rank)
            self._member.report = self._report
        elif self._is_broken or self._member is None:
            return  # it has reported why
        elif isinstance(message, Call):
            self._has_failed = False
            self.send(Result(self._member.run(message.stage)))
        elif self._has_failed:
            self._is_broken = True  # rank 0 has gone on
        else:
            step = _without_finds(message)
            output = self._member.run(lambda member: member.runner.execute(step))
            if output.failure is not None:
                self._has_failed = True
                self.send(Failed(RankError, output.failure))

    def _tidy_up(self) -> None:
        """Rank 0 may have been killed, and so cannot."""
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _report(self, answer: object) -> None:
        self.send(answer)

    def _beat(self, is_orphan: Callable[[], bool], orphaned: Callable[[], object]) -> None:
        while not self._ended.wait(_HEARTBEAT_SECONDS):
            collectives = self._member.collectives if self._member else ()
            if is_orphan() or not self.send(Heartbeat(collectives, self.is_terminated)):
                self._tidy_up()
                orphaned()
                return


def _without_finds(step: StepInput) -> StepInput:
    """Rank 0 searches the remote store for all ranks, so that they resume at the same point."""
    if not step.commands:
        return step
    commands = [command for command in step.commands if not isinstance(command, Find | CancelFind)]
    return replace(step, commands=commands)
