"""A follower's process. Its arguments are its rank, its socket and its parent's process id."""

import gc
import logging
import os
import signal
import sys
from multiprocessing.connection import Connection

from warmturn.engine.ranks.follower import Follower
from warmturn.engine.ranks.messages import Logged


class _ToServer(logging.Handler):
    def __init__(self, follower: Follower) -> None:
        super().__init__()
        self._follower = follower

    def emit(self, record: logging.LogRecord) -> None:
        self._follower.send(Logged(record.levelno, self.format(record)))


def main() -> None:
    _, descriptor, parent = map(int, sys.argv[1:])  # the rank is for whoever lists processes
    os.set_inheritable(descriptor, False)
    follower = Follower(Connection(descriptor))
    logging.getLogger("warmturn").addHandler(_ToServer(follower))
    # A service manager signals all of a server's processes at once. This one must stay until the
    # cache is saved, so it only tells rank 0.
    signal.signal(signal.SIGTERM, lambda *_: setattr(follower, "is_terminated", True))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.freeze()  # a full collection of the libraries' objects would stall every rank
    # The socket may outlive the parent in a process that it has forked, so its id is watched too.
    follower.run(is_orphan=lambda: os.getppid() != parent, orphaned=lambda: os._exit(1))
    # An orderly exit would tear down NCCL, which may wait for ranks that have gone.
    os._exit(0)


if __name__ == "__main__":
    main()
