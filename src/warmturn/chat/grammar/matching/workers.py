"""The server's side of the worker processes. `supervisor.py` explains channels and lifelines."""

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
from multiprocessing.connection import Connection, Pipe, wait
from threading import Lock

from warmturn.chat.grammar.matching.matcher import FORK, MAX_MEMORY, GrammarError
from warmturn.chat.grammar.matching.supervisor import CONFIRMS_REQUESTS, REQUEST_BYTES, START_WORKER
from warmturn.chat.grammar.matching.vocabulary import Vocabulary
from warmturn.errors import OverloadedError
from warmturn.settings import format_size

log = logging.getLogger(__name__)

POLL_SECONDS = 0.02  # between checks of whether an answer is still wanted
# A process that gets no CPU never reaches its limit on CPU time, so elapsed time is limited too.
_ANSWER_TIMEOUT_SECONDS = 120.0
_EXIT_TIMEOUT_SECONDS = 5.0
# What is wrong with a grammar, by the signal that ended its worker.
_FAULT_BY_SIGNAL = {
    signal.SIGPROF: "it takes too much CPU time",
    signal.SIGABRT: f"it needs more than {format_size(MAX_MEMORY)} of memory",
    signal.SIGSEGV: "its references or patterns are nested too deeply",
    signal.SIGBUS: "its references or patterns are nested too deeply",
}

# A function that raises once nobody wants the answer any more.
CheckWanted = Callable[[], object]


class WorkerLostError(OverloadedError):
    """A worker was killed from outside, or could not start. Another one may succeed."""


class Worker:
    """Owns the server's ends of a worker's channel and lifeline. It is not thread-safe."""

    def __init__(
        self, channel: Connection, lifeline: socket.socket, supervisor: "_SupervisorClient"
    ) -> None:
        self._channel = channel
        self._lifeline = lifeline
        self._supervisor = supervisor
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
        """Return an independent copy of this worker. If this raises, the worker has been closed."""
        try:
            with ExitStack() as on_failure:
                on_failure.callback(self.close)
                channel, far_channel = Pipe()
                on_failure.enter_context(channel)
                with far_channel:
                    self._request_fork(far_channel)
                _receive(self._channel)  # once this comes, the copy is the supervisor's child
                pid = _receive(channel)
                assert isinstance(pid, int)
                copy = self._supervisor.adopt(pid, channel)
                on_failure.pop_all()
        except (EOFError, OSError):
            raise WorkerLostError("the process that enforces the schema was lost") from None
        return copy

    def close(self) -> None:
        """Have the supervisor kill the worker, whatever it is doing."""
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)
        self._lifeline.close()
        self._channel.close()

    def _request_fork(self, far_channel: Connection) -> None:
        """Ask the worker to fork, and send it the channel that its copy is to serve."""
        self._channel.send((FORK, ()))
        with socket.socket(fileno=os.dup(self._channel.fileno())) as channel:
            channel.setblocking(True)  # the program may have set a default timeout for sockets
            # A descriptor can be sent only along with some data.
            socket.send_fds(channel, [b"c"], [far_channel.fileno()])

    def _exchange(self, check_wanted: CheckWanted, message: object) -> list[bytes] | GrammarError:
        """Send a message, and wait for the answer for as long as it is wanted."""
        deadline = time.monotonic() + _ANSWER_TIMEOUT_SECONDS
        try:
            self._channel.send(message)
            while not self._channel.poll(POLL_SECONDS):
                check_wanted()
                if time.monotonic() > deadline:
                    raise OverloadedError("the server is too busy to enforce the schema")
            answer: list[bytes] | GrammarError = self._channel.recv()
        except (EOFError, OSError):
            raise self._exit_error() from None
        return answer

    def _exit_error(self) -> Exception:
        """Return the error for a worker that has died. Its exit code tells whose fault that was."""
        with suppress(EOFError, OSError), Connection(os.dup(self._lifeline.fileno())) as lifeline:
            self._lifeline.shutdown(socket.SHUT_WR)
            if lifeline.poll(_EXIT_TIMEOUT_SECONDS):
                exit_code = lifeline.recv()  # minus the signal's number, if a signal ended it
                if fault := _FAULT_BY_SIGNAL.get(-exit_code):
                    return GrammarError(fault)
        return WorkerLostError("the process that enforces the schema was lost")


class Workers:
    """Starts workers. Any thread may call it.

    It owns the supervisor, which it starts with the first worker and replaces if it dies.
    """

    def __init__(self, make_vocabulary: Callable[[], Vocabulary]) -> None:
        self._make_vocabulary = make_vocabulary
        self._lock = Lock()  # guards the fields below
        self._supervisor: _SupervisorClient | None = None
        self._closed = False

    def start(self) -> Worker:
        """Return a new worker, which has compiled nothing yet."""
        with self._lock:
            if self._closed:
                raise OverloadedError("the server is shutting down")
            try:
                return self._start()
            except (EOFError, OSError) as error:
                log.warning("a process to enforce a schema could not start: %r", error)
                raise WorkerLostError("no process could be started to enforce the schema") from None

    def close(self) -> None:
        """End the supervisor, and with it every worker."""
        with self._lock:
            self._closed = True
            if self._supervisor:
                self._supervisor.close()

    def _start(self) -> Worker:
        if self._supervisor:
            try:
                return self._supervisor.start_worker()
            except ConnectionError:
                log.warning("the process that enforces schemas has ended, and is being replaced")
                self._supervisor.close()
                self._supervisor = None
        self._supervisor = _SupervisorClient(self._make_vocabulary())
        return self._supervisor.start_worker()


class _SupervisorClient:
    """Starts the supervisor's process, and owns it and the socket to it.

    The process is a new interpreter. A fork of this one would copy torch's threads and locks, and
    `multiprocessing` would run the user's main script again.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
            "TOKENIZERS_PARALLELISM": "false",  # it forks, so it must have no threads
            "MALLOC_ARENA_MAX": "1",  # a second arena would count against the limit on memory
        }
        command = [sys.executable, "-P", "-m", f"{__package__}.supervisor", str(os.getpid())]
        self._control, far_control = _socket_pair()
        with far_control:
            # In its own process group, it gets no Ctrl-C, and one signal kills all its workers.
            process = subprocess.Popen(
                command,
                stdin=far_control.fileno(),
                stdout=subprocess.DEVNULL,
                env=environment,
                process_group=0,
            )
        self.pid = process.pid
        self.close = weakref.finalize(self, _stop_supervisor, process, self._control, os.getpid())
        with Connection(os.dup(self._control.fileno())) as connection:
            connection.send(vocabulary)
            self.can_adopt = bool(_receive(connection))

    def start_worker(self) -> Worker:
        """Have the supervisor fork a new worker."""
        with ExitStack() as far_ends:
            channel, far_channel = Pipe()
            far_ends.enter_context(far_channel)
            lifeline, far_lifeline = _socket_pair()
            far_ends.enter_context(far_lifeline)
            self._send(START_WORKER, [far_channel.fileno(), far_lifeline.fileno()])
        return Worker(channel, lifeline, self)

    def adopt(self, pid: int, channel: Connection) -> Worker:
        """Have the supervisor take charge of a worker that another worker has forked."""
        lifeline, far_lifeline = _socket_pair()
        with far_lifeline, ExitStack() as on_failure:
            on_failure.enter_context(lifeline)
            self._send(pid, [far_lifeline.fileno()])
            on_failure.pop_all()
        return Worker(channel, lifeline, self)

    def _send(self, request: int, descriptors: list[int]) -> None:
        socket.send_fds(self._control, [request.to_bytes(REQUEST_BYTES)], descriptors)
        if CONFIRMS_REQUESTS:
            has_answered = wait([self._control], _ANSWER_TIMEOUT_SECONDS)
            if not has_answered or not self._control.recv(1):
                raise ConnectionError("the supervisor did not take the request")


def _receive(connection: Connection) -> object:
    if not connection.poll(_ANSWER_TIMEOUT_SECONDS):
        raise TimeoutError("the process did not answer")
    return connection.recv()


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # the program may have set a default timeout for sockets
    return pair


def _stop_supervisor(
    process: subprocess.Popen[bytes], control: socket.socket, owner_pid: int
) -> None:
    """Tell the supervisor to exit, and kill it with its workers if it does not."""
    with control:
        if os.getpid() != owner_pid:
            return  # a fork of the server runs this finaliser too, and must leave the process alone
        with suppress(OSError):
            control.shutdown(socket.SHUT_RDWR)
    try:
        process.wait(_EXIT_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
