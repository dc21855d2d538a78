"""The flags of a closed loop, which `simulate` and `bench` share."""

from math import inf
from typing import TYPE_CHECKING, Annotated

from warmturn.cli.options import option, seconds_of
from warmturn.errors import ConfigError

if TYPE_CHECKING:
    from warmturn.sim.closed_loop import ClosedLoop

_PANEL = "Closed loop"

IsClosed = Annotated[
    bool, option(_PANEL, "Send each turn after its session's last reply.", "--closed-loop")
]
ActiveSessions = Annotated[
    int | None, option(_PANEL, "Keep this many sessions going at once.", metavar="N", min=1)
]
Duration = Annotated[str | None, option(_PANEL, "Stop sending after this.", metavar="DURATION")]
MaxThink = Annotated[str | None, option(_PANEL, "Cut longer pauses to this.", metavar="DURATION")]


def parse(
    is_closed: bool, active_sessions: int | None, duration: str | None, max_think: str | None
) -> "ClosedLoop | None":
    """Return the closed loop that the flags describe, or None without `--closed-loop`."""
    from warmturn.sim.closed_loop import ClosedLoop

    if not is_closed:
        limits = {"active-sessions": active_sessions, "duration": duration, "max-think": max_think}
        for flag, value in limits.items():
            if value is not None:
                raise ConfigError(f"--{flag} needs --closed-loop")
        return None
    seconds = inf if duration is None else seconds_of("duration", duration)
    if not seconds:
        raise ConfigError("--duration must be above 0")
    longest_think = inf if max_think is None else seconds_of("max_think", max_think)
    return ClosedLoop(active_sessions, seconds, longest_think)
