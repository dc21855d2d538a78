"""The process that forks the workers. Its standard input is a socket from the server.

The server first sends a `Vocabulary`. It then sends two sockets for each worker that it wants:

- The worker gets the first, its *channel*, on which it answers the server's calls.
- The supervisor keeps the second, the worker's *lifeline*. When the server shuts that down, the
  supervisor kills the worker, and sends its exit code back on the lifeline.

A worker can also be forked from another. It then becomes a child of the supervisor, and the server
sends its process id with a lifeline.

When the server has gone, the supervisor kills all the workers and exits.
"""

import ctypes
import faulthandler
import os
import selectors
import signal
import socket
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection

import psutil
from llguidance import LLTokenizer

from warmturn.chat.grammar.matching import matcher

_CHECK_SECONDS = 0.25  # between checks on the server and on the workers' memory
_MAX_TOTAL_MEMORY = 4 << 30  # bytes for all workers, or a quarter of the machine's if that is less
_PR_SET_CHILD_SUBREAPER = 36  # see prctl(2)
# A request is a number of this many bytes: the id of a process to adopt, or START_WORKER.
REQUEST_BYTES = 4
START_WORKER = 0
# macOS may shut down a socket that its sender closes while it is on its way, as `multiprocessing`
# also knows. So there the server keeps its copies until a byte says that they have arrived.
CONFIRMS_REQUESTS = sys.platform == "darwin"


class Supervisor:
    """Owns every worker process, and this end of each one's lifeline."""

    def __init__(self, control: socket.socket, tokenizer: LLTokenizer, server_pid: int) -> None:
        self._control = control
        self._tokenizer = tokenizer
        self._server_pid = server_pid
        self._workers: dict[int, psutil.Process] = {}  # by their lifelines' descriptors
        self._selector = selectors.PollSelector()
        self._selector.register(control, selectors.EVENT_READ)
        self._memory_budget = min(_MAX_TOTAL_MEMORY, psutil.virtual_memory().total // 4)

    def run(self) -> None:
        """Serve the server's requests until it has gone, and then kill every worker."""
        try:
            self._serve()
        finally:
            for lifeline in list(self._workers):
                self._end_worker(lifeline)
            for unadopted in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    unadopted.kill()

    def _serve(self) -> None:
        next_memory_check = 0.0
        # The socket may stay open after the server has died, in a process that the server forked.
        # So the parent's id is checked as well.
        while os.getppid() == self._server_pid:
            for key, _ in self._selector.select(_CHECK_SECONDS):
                if key.fileobj is not self._control:  # the server has shut a lifeline down
                    self._end_worker(key.fd)
                    continue
                message, descriptors, _, _ = socket.recv_fds(self._control, REQUEST_BYTES, maxfds=2)
                if not message:
                    return
                if CONFIRMS_REQUESTS:
                    self._control.sendall(b"c")
                request = int.from_bytes(message)
                if request == START_WORKER:
                    self._start_worker(*descriptors)
                else:
                    self._adopt(request, *descriptors)
            if time.monotonic() >= next_memory_check:
                next_memory_check = time.monotonic() + _CHECK_SECONDS
                self._enforce_memory_budget()

    def _start_worker(self, channel: int, lifeline: int) -> None:
        try:
            pid = os.fork()
        except OSError:
            # The server finds the sockets closed, and takes that for a lost worker.
            os.close(channel)
            os.close(lifeline)
            return
        if pid == 0:
            self._run_worker(channel, lifeline)
        os.close(channel)
        self._adopt(pid, lifeline)

    def _adopt(self, pid: int, lifeline: int) -> None:
        self._workers[lifeline] = psutil.Process(pid)
        self._selector.register(lifeline, selectors.EVENT_READ)

    def _run_worker(self, channel: int, lifeline: int) -> None:
        """Run as the newly forked worker. This never returns."""
        try:
            for descriptor in (self._control.fileno(), lifeline, *self._workers):
                os.close(descriptor)
            # A crash is reported to the client, and must not fill the server's log.
            faulthandler.disable()
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
            matcher.serve(Connection(channel), self._tokenizer)
        except MemoryError:
            os.abort()  # llguidance aborts when it gets no memory, so both look alike to the server
        finally:
            os._exit(1)

    def _end_worker(self, lifeline: int) -> None:
        """Kill a worker, and send its exit code to the server."""
        pid = self._workers.pop(lifeline).pid
        self._selector.unregister(lifeline)
        os.kill(pid, signal.SIGKILL)  # a worker that has already ended keeps its own exit code
        _, status = os.waitpid(pid, 0)
        with Connection(lifeline) as connection, suppress(OSError):
            connection.send(os.waitstatus_to_exitcode(status))

    def _enforce_memory_budget(self) -> None:
        """Kill the largest workers, until together they have grown by no more than the budget."""
        shared = psutil.Process().memory_info().rss  # each worker began as a copy of this process
        growth = {}
        for worker in self._workers.values():
            with suppress(psutil.Error):
                growth[worker.pid] = max(0, worker.memory_info().rss - shared)
        while sum(growth.values()) > self._memory_budget:
            largest = max(growth, key=lambda pid: growth[pid])
            os.kill(largest, signal.SIGKILL)
            del growth[largest]


def _become_subreaper() -> bool:
    """Become the parent of any descendant whose own parent exits. Return whether that worked."""
    if sys.platform != "linux":
        return False
    arguments = map(ctypes.c_ulong, (1, 0, 0, 0))
    status: int = ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *arguments)
    return status == 0


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, exit codes are thrown away
    with suppress(EOFError, ConnectionError):
        with Connection(os.dup(sys.stdin.fileno())) as connection:
            tokenizer = connection.recv().to_llguidance()
            connection.send(_become_subreaper())
        control = socket.socket(fileno=sys.stdin.fileno())
        Supervisor(control, tokenizer, server_pid=int(sys.argv[1])).run()


if __name__ == "__main__":
    main()
