"""Real followers' processes, forked from one that has done the imports."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

from warmturn.engine.ranks.__main__ import main
from warmturn.engine.ranks.processes import FollowerProcess

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, "transformers.models.llama.modeling_llama"])


class ForkedFollower(FollowerProcess):
    def __init__(self, rank, connection):
        with connection:
            self._process = _AsPopen(target=_follow, args=[rank, connection])


class _AsPopen:
    def __init__(self, **arguments):
        self._process = _CONTEXT.Process(**arguments)
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def wait(self, seconds):
        self._process.join(seconds)
        if self._process.exitcode is None:
            raise subprocess.TimeoutExpired("follower", seconds)
        return self._process.exitcode


def _follow(rank, connection):
    sys.argv[1:] = map(str, (rank, connection.detach(), os.getppid()))
    main()


def die(*arguments):
    os.kill(os.getpid(), signal.SIGKILL)


def die_in_mid_pass(member):
    """A stage, after which the last rank's next forward pass kills it between two collectives."""
    world = member.model.ranks.world
    if world.rank == world.size - 1:
        [*_, mlp] = (m for name, m in member.model.network.named_modules() if name.endswith("mlp"))
        mlp.register_forward_pre_hook(die)


def die_while_loading(path, settings, ranks):
    """A loader. Rank 0's would never end."""
    if ranks.world.rank == 1:
        die()
    while True:
        time.sleep(0.01)
