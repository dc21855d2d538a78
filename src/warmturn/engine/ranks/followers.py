"""Rank 0's connections to the other ranks. It notices one that dies, hangs or fails."""

import logging
import pickle
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from threading import Condition, Thread
from typing import Any

from warmturn.core.commands import Answer
from warmturn.engine.ranks.messages import Failed, Heartbeat, Logged, Result, Stop
from warmturn.engine.ranks.processes import Launch, Launched
from warmturn.errors import RankError, WarmturnError

log = logging.getLogger(__name__)

_TICK = 0.1
# After one rank has failed, the others have this long to fail alike. Or a death may explain it.
GRACE_SECONDS = 5.0
# After a rank's SIGTERM, the server has this long to act on a signal of its own.
_TERMINATION_SECONDS = 3.0
_STARTING_SILENCE = 300.0  # a follower sends no heartbeat while it imports torch
_EXIT_STATUS_SECONDS = 2.0  # between the end of a process's socket and that of the process
_STOP_SECONDS = 15.0


@dataclass(eq=False)
class _Alarm:
    """Calls `ring` after so many seconds, unless it is removed first."""

    seconds: float
    ring: Callable[[], object]


@dataclass(eq=False)
class _Peer:
    rank: int
    launched: Launched
    socket: socket.socket
    connection: Connection  # on a duplicate of that socket
    silent_seconds: float = 0.0
    heartbeat: Heartbeat = field(default_factory=lambda: Heartbeat((), False))
    result: Result | None = None  # of the last `Call`
    failure: _Alarm | None = None  # set from its `Failed` until that is forgiven


class Followers:
    """Owns the followers, a thread that reads from each, and one that keeps the time.

    The first fault is *the loss*. No collective can end after it, so all followers are then killed.
    """

    def __init__(self, lost: Callable[[WarmturnError], object]) -> None:
        """`lost` is called once, from any thread, after `loss` is set."""
        self.loss: WarmturnError | None = None
        self._lost = lost
        # The owner may replace these. They are called from the threads here.
        self.answered: Callable[[Answer], object] = lambda answer: None
        self.terminated: Callable[[RankError], object] = self.lose
        self.termination_seconds = _TERMINATION_SECONDS
        self.longest_silence = _STARTING_SILENCE
        self._peers: list[_Peer] = []
        self._alarms: set[_Alarm] = set()
        self._changed = Condition()  # guards the alarms, and announces results and the loss
        self._is_closing = False
        Thread(target=self._keep_time, name="warmturn-ranks", daemon=True).start()

    def add(self, launch: Launch, first_message: object) -> None:
        """Start the next rank."""
        rank = len(self._peers) + 1
        near, far = socket.socketpair()
        for end in (near, far):
            end.setblocking(True)  # the program may have set a default timeout for sockets
        peer = _Peer(rank, launch(rank, far), near, Connection(near.dup().detach()))
        self._peers.append(peer)
        Thread(target=self._read, args=[peer], name="warmturn-rank", daemon=True).start()
        with suppress(OSError):
            peer.connection.send(first_message)

    def send(self, message: object) -> None:
        """Send a message to all. One thread at a time may call this."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        for peer in self._peers:
            with suppress(OSError):  # its reader will find out why
                peer.connection.send_bytes(data)

    def take_results(self) -> list[Any]:
        """Wait for each follower's result of the last `Call`. Raise the loss, if there is one."""
        self.wait_until(lambda: all(peer.result for peer in self._peers))
        self.require_all()
        values = [peer.result.value for peer in self._peers if peer.result]
        for peer in self._peers:
            peer.result = None
        return values

    def wait_until(self, is_done: Callable[[], bool], seconds: float | None = None) -> None:
        """Wait for that, or for the loss. Call `notify` after changing what it reads."""
        with self._changed:
            self._changed.wait_for(lambda: self.loss is not None or is_done(), seconds)

    def notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def require_all(self) -> None:
        if self.loss is not None:
            raise self.loss

    @property
    def without_result(self) -> list[int]:
        return [peer.rank for peer in self._peers if peer.result is None]

    @property
    def collectives(self) -> list[tuple[int, ...]]:
        """Each follower's counts of collectives, as of its last heartbeat."""
        return [peer.heartbeat.collectives for peer in self._peers]

    def forgive(self) -> None:
        """The followers that have failed are in step with the others after all."""
        with self._changed:
            for peer in self._peers:
                if peer.failure:
                    self._alarms.discard(peer.failure)
                    peer.failure = None

    @contextmanager
    def within(self, seconds: float, error: Callable[[], WarmturnError]) -> Iterator[None]:
        """Make that error the loss, if the block takes longer."""
        alarm = self._set_alarm(seconds, lambda: self.lose(error()))
        try:
            yield
        finally:
            with self._changed:
                self._alarms.discard(alarm)

    def lose(self, error: WarmturnError) -> None:
        with self._changed:
            if self.loss is not None or self._is_closing:
                return
            self.loss = error
            self._changed.notify_all()
        for peer in self._peers:
            _kill(peer)
        self._lost(error)

    def close(self, at_once: bool = False) -> bool:
        """End the followers. Return whether they finished their work, and needed no killing."""
        with self._changed:
            if self._is_closing:
                return False
            self._is_closing = True
        has_stopped = not at_once and self.loss is None and self._stop()
        for peer in self._peers:
            _kill(peer)
        for peer in self._peers:
            peer.launched.ending(_EXIT_STATUS_SECONDS)
            peer.socket.close()
        return has_stopped

    def _stop(self) -> bool:
        # A follower that has hung may have let its socket fill up, and the send would then wait.
        Thread(target=self.send, args=[Stop()], name="warmturn-stop", daemon=True).start()
        deadline = time.monotonic() + _STOP_SECONDS
        endings = (
            peer.launched.ending(max(0.0, deadline - time.monotonic())) for peer in self._peers
        )
        return all(endings)

    def _set_alarm(self, seconds: float, ring: Callable[[], object]) -> _Alarm:
        alarm = _Alarm(seconds, ring)
        with self._changed:
            self._alarms.add(alarm)
        return alarm

    def _read(self, peer: _Peer) -> None:
        try:
            while True:
                self._handle(peer, peer.connection.recv())
        except (EOFError, OSError):
            how = peer.launched.ending(_EXIT_STATUS_SECONDS) or "its connection has closed"
            self.lose(RankError(f"rank {peer.rank} has died: {how}"))
        except Exception as error:
            log.exception("a message from rank %d could not be handled", peer.rank)
            self.lose(Failed.of(error).error(peer.rank))

    def _handle(self, peer: _Peer, message: Any) -> None:
        peer.silent_seconds = 0.0
        if isinstance(message, Heartbeat):
            if message.is_terminated and not peer.heartbeat.is_terminated:
                error = RankError(f"rank {peer.rank} was told to stop, by a SIGTERM")
                self._set_alarm(self.termination_seconds, lambda: self.terminated(error))
            peer.heartbeat = message
        elif isinstance(message, Logged):
            log.log(message.level, "rank %d: %s", peer.rank, message.text)
        elif isinstance(message, Result):
            peer.result = message
            self.notify()
        elif isinstance(message, Failed):
            failure = message.error(peer.rank)
            if not isinstance(failure, RankError):
                self.lose(failure)  # a refusal at the start, which nothing else can explain
            elif peer.failure is None:
                peer.failure = self._set_alarm(GRACE_SECONDS, lambda: self.lose(failure))
        else:
            self.answered(message)

    def _keep_time(self) -> None:
        # It counts its own ticks, so that time in which the whole process was paused is left out.
        while self.loss is None and not self._is_closing:
            time.sleep(_TICK)
            with self._changed:
                for alarm in self._alarms:
                    alarm.seconds -= _TICK
                due = [alarm for alarm in self._alarms if alarm.seconds <= 0]
                self._alarms.difference_update(due)
            for alarm in sorted(due, key=lambda alarm: alarm.seconds):
                alarm.ring()
            for peer in self._peers:
                peer.silent_seconds += _TICK
                if peer.silent_seconds > self.longest_silence:
                    silence = f"it has been silent for {self.longest_silence:g} seconds"
                    self.lose(RankError(f"rank {peer.rank} has hung: {silence}"))


def _kill(peer: _Peer) -> None:
    peer.launched.kill()
    with suppress(OSError):
        peer.socket.shutdown(socket.SHUT_RDWR)  # which also ends a send that waits for it
