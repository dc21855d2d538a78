"""`rig.py` on several ranks. The followers are threads, on real sockets and real gloo."""

import atexit
import shutil
import tempfile
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from threading import Thread

import tiny
from rig import Rig

from warmturn.engine import Engine
from warmturn.engine.ranks.follower import Follower
from warmturn.engine.ranks.team import Team
from warmturn.runner.loading import load
from warmturn.settings import Settings


@cache
def checkpoint(family):
    """A folder with the weights of `rig.pair`."""
    folder = tempfile.mkdtemp(prefix="warmturn-test-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    tiny.save(family, folder, 0)
    return Path(folder)


class FollowerThread:
    """Stands in for a `FollowerProcess`. It cannot be killed, but it ends with its socket."""

    def __init__(self, rank, connection):
        self._connection = Connection(connection.detach())
        self.follower = Follower(self._connection)
        self._thread = Thread(target=self._run, name=f"rank {rank}", daemon=True)
        self._thread.start()

    @property
    def member(self):
        return self.follower._member

    def ending(self, seconds):
        self._thread.join(seconds)
        return None if self._thread.is_alive() else "its thread has ended"

    def kill(self):
        pass

    def _run(self):
        with self._connection:
            self.follower.run(is_orphan=lambda: False, orphaned=self.follower.leave)
        self.follower.leave()


def settings(**fields):
    defaults = {"device": "cpu", "device_cache": 2**22, "disk_cache": 0, "tensor_parallel_size": 2}
    return Settings(**defaults | fields)


def threaded_team(path, settings, loader=load):
    return Team(path, settings, FollowerThread, loader)


def threaded_engine(family, settings):
    team = threaded_team(checkpoint(family), settings)
    return Engine(team.leader.model, settings, team)


def members(team):
    """Each rank's `Member`, in order."""
    return [team.leader, *(peer.launched.member for peer in team.followers._peers)]


class RankedRig(Rig):
    """Give `tensor_parallel_size` or `layer_split`. `pages` are the whole model's, over all ranks.

    A restart ends the ranks, and loads the model again.
    """

    def __init__(self, family, folder=None, *, path=None, start=threaded_team, **options):
        self._path = path or checkpoint(family)
        self._start = start
        super().__init__(family, folder, **options)

    def _start_team(self):
        self.team = self._start(self._path, self.settings)
        self.model = self.team.leader.model
        return self.team

    def _open(self):
        super()._open()
        self.layout = self.cache.config.layout

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.team.close()
