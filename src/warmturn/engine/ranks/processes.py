"""Starts a follower's process, and ends it."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from warmturn.errors import RankError


class Launched(Protocol):
    """A running follower. Tests run one as a thread."""

    def ending(self, seconds: float) -> str | None:
        """Wait so long for it to end. Return how it did, or None if it is still running."""

    def kill(self) -> None: ...


# Takes a rank and its end of the connection, which it must close.
Launch = Callable[[int, socket.socket], Launched]


class FollowerProcess:
    """Owns one follower's process.

    That is a new interpreter. A fork would copy torch's threads and locks, and `multiprocessing`
    would run the user's main script again.
    """

    def __init__(self, rank: int, connection: socket.socket) -> None:
        arguments = map(str, (rank, connection.fileno(), os.getpid()))
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        try:
            with connection:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", str(__package__), *arguments],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[connection.fileno()],
                    env=environment,
                    process_group=0,  # so that it gets no Ctrl-C
                )
        except OSError as error:
            raise RankError(f"rank {rank} could not be started: {error}") from error

    def ending(self, seconds: float) -> str | None:
        try:
            status = self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        if status >= 0:
            return f"it exited with status {status}"
        name = f"signal {-status}"
        with suppress(ValueError):
            name = signal.Signals(-status).name
        hint = ", as the system does when memory runs out" if name == "SIGKILL" else ""
        return f"it was killed by {name}{hint}"

    def kill(self) -> None:
        self._process.kill()
