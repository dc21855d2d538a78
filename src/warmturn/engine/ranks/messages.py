"""What passes between rank 0 and a follower, besides each `StepInput` and each `Answer`.

Messages are pickled. They travel on a socket pair that the follower inherits, which has no address
and so no third party.
"""

from pathlib import Path
from typing import Any, NamedTuple

from warmturn.engine.ranks.member import Stage
from warmturn.errors import ConfigError, ModelError, RankError, WarmturnError, describe
from warmturn.settings import Settings

# To a follower


class Begin(NamedTuple):
    """The first message."""

    settings: Settings
    rank: int
    folder: Path  # where the ranks meet


class Call(NamedTuple):
    """Run this on the follower's `Member`. The reply is a `Result` or a `Failed`."""

    stage: Stage[Any]


class Stop(NamedTuple):
    """Close the runner and exit."""


# From a follower


class Result(NamedTuple):
    value: Any


class Failed(NamedTuple):
    """A stage or a step has raised. The follower does no more steps, unless a `Call` is next."""

    kind: type[WarmturnError]
    text: str

    @classmethod
    def of(cls, error: Exception) -> "Failed":
        for kind in (ConfigError, ModelError):
            if isinstance(error, kind):
                return cls(kind, str(error))
        return cls(RankError, describe(error))

    def error(self, rank: int) -> WarmturnError:
        if self.kind is RankError:
            return RankError(f"rank {rank} has failed: {self.text}")
        return self.kind(f"{self.text} (on rank {rank})")


class Heartbeat(NamedTuple):
    """Sent several times a second, whatever the follower is doing."""

    collectives: tuple[int, ...]  # as in `Member`
    is_terminated: bool  # whether its process has had a SIGTERM


class Logged(NamedTuple):
    """A line for the server's log."""

    level: int
    text: str
