"""The server's side of the worker processes."""

import logging
import os
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe
from threading import Lock

from warmturn.chat.grammar.matching.matcher import FORK, MAX_MEMORY, GrammarError
from warmturn.chat.grammar.matching.supervisor import PID_BYTES
from warmturn.chat.grammar.matching.vocabulary import Vocabulary
from warmturn.errors import OverloadedError
from warmturn.settings import format_size

log = logging.getLogger(__name__)

POLL = 0.02  # seconds between looks at whether an answer is still wanted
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

    def __init__(
        self, channel: Connection, lifeline: socket.socket, supervisor: "_Supervisor"
    ) -> None:
        self._channel, self._lifeline, self._supervisor = channel, lifeline, supervisor
        self.can_fork = supervisor.can_adopt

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

    def fork(self) -> "Worker":
        """An independent copy of this worker. If this raises, the worker has been closed."""
        try:
            with ExitStack() as on_failure:
                on_failure.callback(self.close)
                channel, their_channel = Pipe()
                on_failure.enter_context(channel)
                with their_channel:
                    self._ask_to_fork(their_channel)
                _receive(self._channel)  # by now, the copy is the supervisor's child
                pid = _receive(channel)
                assert isinstance(pid, int)
                copy = self._supervisor.adopt(pid, channel)
                on_failure.pop_all()
        except (EOFError, OSError):
            raise WorkerLostError("the process that enforces the schema was lost") from None
        return copy

    def close(self) -> None:
        """Have the supervisor kill it, whatever it is doing."""
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)
        self._lifeline.close()
        self._channel.close()

    def _ask_to_fork(self, their_channel: Connection) -> None:
        self._channel.send((FORK, ()))
        with socket.socket(fileno=os.dup(self._channel.fileno())) as channel:
            channel.setblocking(True)  # whatever default timeout the program has set
            socket.send_fds(channel, [b"c"], [their_channel.fileno()])

    def _exchange(self, check_wanted: CheckWanted, message: object) -> list[bytes] | GrammarError:
        deadline = time.monotonic() + _PATIENCE
        try:
            self._channel.send(message)
            while not self._channel.poll(POLL):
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
    """Starts workers. Any thread may call it."""

    def __init__(self, vocabulary: Callable[[], Vocabulary]) -> None:
        self._vocabulary = vocabulary
        self._starting = Lock()  # guards the supervisor, which starts with the first grammar
        self._supervisor: _Supervisor | None = None
        self._closed = False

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

    def close(self) -> None:
        with self._starting:
            self._closed = True
            if self._supervisor:
                self._supervisor.close()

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
            self.can_adopt = bool(_receive(connection))

    def fork(self) -> Worker:
        with ExitStack() as theirs:
            channel, their_channel = Pipe()
            theirs.enter_context(their_channel)
            lifeline, their_lifeline = _socket_pair()
            theirs.enter_context(their_lifeline)
            descriptors = [their_channel.fileno(), their_lifeline.fileno()]
            socket.send_fds(self._control, [bytes(PID_BYTES)], descriptors)
        return Worker(channel, lifeline, self)

    def adopt(self, pid: int, channel: Connection) -> Worker:
        """Put a worker that another has forked in the supervisor's charge."""
        lifeline, their_lifeline = _socket_pair()
        with their_lifeline, ExitStack() as on_failure:
            on_failure.enter_context(lifeline)
            socket.send_fds(self._control, [pid.to_bytes(PID_BYTES)], [their_lifeline.fileno()])
            on_failure.pop_all()
        return Worker(channel, lifeline, self)


def _receive(connection: Connection) -> object:
    if not connection.poll(_PATIENCE):
        raise TimeoutError("the process did not answer")
    return connection.recv()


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
