"""The process that forks the workers. Its standard input is a socket from the server.

The server sends a Vocabulary, and then two sockets for each worker that it wants. The worker gets
the first. The second is its lifeline: once the server shuts that, the worker is killed, and the
lifeline carries back its exit code. When the server has gone, all workers go, and so does this.

A worker can also be forked from another. It then becomes a child of this process, and the server
sends its process id with a lifeline.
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

_TICK = 0.25  # seconds between looks at the server and at the workers' memory
_MAX_TOTAL_MEMORY = 4 << 30  # bytes for all workers, or a quarter of the machine's if that is less
_PR_SET_CHILD_SUBREAPER = 36  # see prctl(2)
PID_BYTES = 4  # each message is the id of a process to adopt, or 0 to have one started


class Supervisor:
    def __init__(self, control: socket.socket, table: LLTokenizer, server: int) -> None:
        self._control, self._table, self._server = control, table, server
        self._workers: dict[int, psutil.Process] = {}  # by their lifelines' descriptors
        self._selector = selectors.PollSelector()
        self._selector.register(control, selectors.EVENT_READ)
        self._budget = min(_MAX_TOTAL_MEMORY, psutil.virtual_memory().total // 4)

    def run(self) -> None:
        try:
            self._serve()
        finally:
            for lifeline in list(self._workers):
                self._end_worker(lifeline)
            for unadopted in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    unadopted.kill()

    def _serve(self) -> None:
        next_look = 0.0
        # The socket alone is not enough: a process that the server has forked holds it open too.
        while os.getppid() == self._server:
            for key, _ in self._selector.select(_TICK):
                if key.fileobj is not self._control:
                    self._end_worker(key.fd)
                    continue
                message, descriptors, _, _ = socket.recv_fds(self._control, PID_BYTES, 2)
                if not message:
                    return
                if pid := int.from_bytes(message):
                    self._adopt(pid, *descriptors)
                else:
                    self._start_worker(*descriptors)
            if time.monotonic() >= next_look:
                next_look = time.monotonic() + _TICK
                self._keep_to_budget()

    def _start_worker(self, channel: int, lifeline: int) -> None:
        try:
            pid = os.fork()
        except OSError:
            os.close(channel)
            os.close(lifeline)
            return
        if not pid:
            self._be_worker(channel, lifeline)
        os.close(channel)
        self._adopt(pid, lifeline)

    def _adopt(self, pid: int, lifeline: int) -> None:
        self._workers[lifeline] = psutil.Process(pid)
        self._selector.register(lifeline, selectors.EVENT_READ)

    def _be_worker(self, channel: int, lifeline: int) -> None:
        try:
            for descriptor in (self._control.fileno(), lifeline, *self._workers):
                os.close(descriptor)
            # A crash is the client's to hear of, and must not fill the server's log.
            faulthandler.disable()
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
            matcher.serve(Connection(channel), self._table)
        except MemoryError:
            os.abort()  # as llguidance does when it gets no memory
        finally:
            os._exit(1)

    def _end_worker(self, lifeline: int) -> None:
        pid = self._workers.pop(lifeline).pid
        self._selector.unregister(lifeline)
        os.kill(pid, signal.SIGKILL)  # one that has ended already keeps its own exit code
        _, status = os.waitpid(pid, 0)
        with Connection(lifeline) as connection, suppress(OSError):
            connection.send(os.waitstatus_to_exitcode(status))

    def _keep_to_budget(self) -> None:
        """Kill the largest workers, while together they have grown by more than the budget."""
        shared = psutil.Process().memory_info().rss
        growth = {}
        for worker in self._workers.values():
            with suppress(psutil.Error):
                growth[worker.pid] = max(0, worker.memory_info().rss - shared)
        while sum(growth.values()) > self._budget:
            largest = max(growth, key=growth.__getitem__)
            os.kill(largest, signal.SIGKILL)
            del growth[largest]


def _inherit_orphans() -> bool:
    """Become the parent of any descendant whose own has exited. Return whether that worked."""
    arguments = map(ctypes.c_ulong, (1, 0, 0, 0))
    return sys.platform == "linux" and not ctypes.CDLL(None).prctl(
        _PR_SET_CHILD_SUBREAPER, *arguments
    )


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, exit codes are thrown away
    with suppress(EOFError, ConnectionError):
        with Connection(os.dup(sys.stdin.fileno())) as connection:
            table = connection.recv().table()
            connection.send(_inherit_orphans())
        control = socket.socket(fileno=sys.stdin.fileno())
        Supervisor(control, table, server=int(sys.argv[1])).run()


if __name__ == "__main__":
    main()
