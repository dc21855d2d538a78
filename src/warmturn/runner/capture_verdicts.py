"""Has the ranks agree on whether a capture of graphs has failed, before any of them goes on.

A rank that fails half way through a pass has left the others in a collective. Its next collective
would be paired with that one, so the ranks compare notes without any.
"""

from collections.abc import Sequence
from typing import NamedTuple

from warmturn.errors import ConfigError, RankError
from warmturn.ops.ranks import Ranks

# How long a rank that has failed waits for the others. They may still be compiling kernels.
_PATIENCE_SECONDS = 60.0


class _Report(NamedTuple):
    problem: str | None
    stage: str
    collectives: Sequence[int]


def verdict(ranks: Ranks, stage: str, problem: str | None) -> str | None:
    """Return what has gone wrong on any rank, given what has on this one.

    If the ranks are no longer in step, they cannot even fall back, so this raises.
    """
    if ranks.world.size == 1:
        return problem
    own = _Report(problem, stage, ranks.collectives)
    notes = ranks.world.exchange(own, _PATIENCE_SECONDS if problem else None)
    reports = [_Report(*note) for note in notes or []]
    places = {(report.stage, *report.collectives) for report in reports}
    if len(places) == 1:
        others = (
            f"on rank {rank}, {report.problem}"
            for rank, report in enumerate(reports)
            if report.problem
        )
        return problem or next(others, None)
    if problem:
        raise ConfigError(
            f"a rank failed alone while capturing CUDA graphs, so the ranks cannot fall back: "
            f"{problem}. Use enforce_eager or, if memory ran out, lower device_cache"
        )
    # The server waits a moment after this kind of error, and so reports the other rank's.
    raise RankError("another rank has failed to capture CUDA graphs")
