"""The server's side of the worker processes."""

import logging
import os
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe
from threading import Lock

from warmturn.chat.matching.matcher import MAX_MEMORY, GrammarError
from warmturn.chat.matching.vocabulary import Vocabulary
from warmturn.errors import OverloadedError
from warmturn.settings import format_size

log = logging.getLogger(__name__)

_KEPT = 16  # idle workers. An agent sends the same grammar on every turn
_POLL = 0.02  # seconds between looks at whether an answer is still wanted
_PATIENCE = 120.0  # seconds, for a process that gets no CPU and so never reaches its limit on that
_EXIT_PATIENCE = 5.0
# What it says of a grammar, when one of these signals ends its worker.
_CAUSES = {
    signal.SIGPROF: "it takes too much CPU time",
    signal.SIGABRT: f"it needs more than {format_size(MAX_MEMORY)} of memory",
    signal.SIGSEGV: "its references or patterns are nested too deeply",
    signal.SIGBUS: "its references or patterns are nested too deeply",
}

# Raises once nobody wants the answer any more.
CheckWanted = Callable[[], object]


class WorkerLostError(OverloadedError):
    """A worker was killed from outside, or could not start. Another may do better."""


class Worker:
    """One thread at a time may use it."""

    def __init__(self, channel: Connection, lifeline: socket.socket) -> None:
        self._channel, self._lifeline = channel, lifeline

    def call(self, check_wanted: CheckWanted, method: str, *arguments: object) -> list[bytes]:
        """Call a method of the worker's `Matcher`. If this raises, the worker has been closed."""
        try:
            answer = self._exchange(check_wanted, (method, arguments))
            if isinstance(answer, GrammarError):
                raise answer
        except BaseException:
            self.close()
            raise
        return answer

    def close(self) -> None:
        """Have the supervisor kill it, whatever it is doing."""
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)
        self._lifeline.close()
        self._channel.close()

    def _exchange(self, check_wanted: CheckWanted, message: object) -> list[bytes] | GrammarError:
        deadline = time.monotonic() + _PATIENCE
        try:
            self._channel.send(message)
            while not self._channel.poll(_POLL):
                check_wanted()
                if time.monotonic() > deadline:
                    raise OverloadedError("the server is too busy to enforce the schema")
            answer: list[bytes] | GrammarError = self._channel.recv()
        except (EOFError, OSError):
            raise self._why_it_ended() from None
        return answer

    def _why_it_ended(self) -> Exception:
        with suppress(EOFError, OSError), Connection(os.dup(self._lifeline.fileno())) as lifeline:
            self._lifeline.shutdown(socket.SHUT_WR)
            if lifeline.poll(_EXIT_PATIENCE) and (cause := _CAUSES.get(-lifeline.recv())):
                return GrammarError(cause)
        return WorkerLostError("the process that enforces the schema was lost")


class Workers:
    """Starts workers, and keeps those that were used last. Any thread may call it."""

    def __init__(self, vocabulary: Callable[[], Vocabulary]) -> None:
        self._vocabulary = vocabulary
        self._starting = Lock()  # guards the supervisor, which starts with the first grammar
        self._supervisor: _Supervisor | None = None
        self._closed = False
        self._keeping = Lock()
        self._idle: list[tuple[Hashable, Worker]] = []  # oldest first

    def start(self) -> Worker:
        """A worker that has compiled nothing yet."""
        with self._starting:
            if self._closed:
                raise OverloadedError("the server is shutting down")
            try:
                return self._start()
            except (EOFError, OSError) as error:
                log.warning("a process to enforce a schema could not start: %r", error)
                raise WorkerLostError("no process could be started to enforce the schema") from None

    def keep(self, key: Hashable, worker: Worker) -> None:
        with self._keeping:
            self._idle.append((key, worker))
            if len(self._idle) > _KEPT:
                self._idle.pop(0)[1].close()

    def reuse(self, key: Hashable) -> Worker | None:
        with self._keeping:
            for index, (known, _) in enumerate(self._idle):
                if known == key:
                    return self._idle.pop(index)[1]
        return None

    def close(self) -> None:
        with self._starting:
            self._closed = True
            if self._supervisor:
                self._supervisor.close()
        with self._keeping:
            while self._idle:
                self._idle.pop()[1].close()

    def _start(self) -> Worker:
        if self._supervisor:
            try:
                return self._supervisor.fork()
            except ConnectionError:
                log.warning("the process that enforces schemas has ended, and is being replaced")
                self._supervisor.close()
                self._supervisor = None
        self._supervisor = _Supervisor(self._vocabulary())
        return self._supervisor.fork()


class _Supervisor:
    """A new interpreter. A fork of this process would copy torch's threads and locks, and
    `multiprocessing` would run the user's main script again.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
            "TOKENIZERS_PARALLELISM": "false",  # it forks, so it must have no threads
            "MALLOC_ARENA_MAX": "1",  # a second arena would count against the cap on memory
        }
        command = [sys.executable, "-P", "-m", f"{__package__}.supervisor", str(os.getpid())]
        self._control, theirs = _socket_pair()
        with theirs:
            # In a group of its own, Ctrl-C passes it by, and one signal reaches all its workers.
            process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=environment,
                process_group=0,
            )
        self.pid = process.pid
        self.close = weakref.finalize(self, _stop, process, self._control, os.getpid())
        with Connection(os.dup(self._control.fileno())) as connection:
            connection.send(vocabulary)
            if not connection.poll(_PATIENCE):
                raise TimeoutError("the supervisor did not answer")
            connection.recv()

    def fork(self) -> Worker:
        with ExitStack() as theirs:
            channel, their_channel = Pipe()
            theirs.enter_context(their_channel)
            lifeline, their_lifeline = _socket_pair()
            theirs.enter_context(their_lifeline)
            descriptors = [their_channel.fileno(), their_lifeline.fileno()]
            socket.send_fds(self._control, [b"w"], descriptors)
        return Worker(channel, lifeline)


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # whatever default timeout the program has set
    return pair


def _stop(process: subprocess.Popen[bytes], control: socket.socket, owner: int) -> None:
    with control:
        if os.getpid() != owner:
            return  # a fork of this process runs its finalisers too
        with suppress(OSError):
            control.shutdown(socket.SHUT_RDWR)
    try:
        process.wait(_EXIT_PATIENCE)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
