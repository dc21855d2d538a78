"""Describe the reference workload, which all the figures on the WEKA traces share.

    python -m benchmarks.workload

It is the sessions' top-level requests, in order of arrival. The sessions start evenly over four
hours, in order of file name. `warmturn simulate` replays it with `--spread 4h --no-subagents`.

A half is every second session, over two hours, so that new sessions come at the same rate. Changes
are tuned on the `tuning` half, and reported on the `held-out` one.
"""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.common import paths
from benchmarks.common.cli import argument_parser
from warmturn.errors import ConfigError
from warmturn.sim.traces.formats import read_traces
from warmturn.sim.traces.trace import Trace, merge

SPREAD_SECONDS = 4 * 3600
TRACES_HELP = "WEKA traces; the default is where `benchmarks.fetch` puts them"
HALVES = ("tuning", "held-out")


@dataclass(frozen=True)
class Workload:
    trace: Trace
    session_numbers: dict[str, int]  # by the salt that the session's turns carry


def read_sessions(path: Path, half: str | None = None) -> list[Trace]:
    """Return each session, or those of one of the `HALVES`."""
    if not path.exists():
        raise SystemExit(f"{path} is missing: `python -m benchmarks.fetch` gets the traces")
    try:
        sessions = read_traces([path])
    except ConfigError as error:
        raise SystemExit(str(error)) from None
    return sessions if half is None else sessions[HALVES.index(half) :: 2]


def read_workload(path: Path, half: str | None = None) -> Workload:
    sessions = read_sessions(path, half)
    spread = SPREAD_SECONDS if half is None else SPREAD_SECONDS / 2
    try:
        trace = merge(path.name, sessions, spread, subagents=False)
    except ConfigError as error:
        raise SystemExit(str(error)) from None
    numbers = {}
    for number, session in enumerate(sessions):
        for turn in session.turns:
            numbers[turn.salt] = number
    return Workload(trace, numbers)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("traces", nargs="?", type=Path, default=paths.WEKA, help=TRACES_HELP)
    workload = read_workload(parser.parse_args().traces)
    trace = workload.trace
    early = [turn for turn in trace.turns if turn.time < SPREAD_SECONDS]
    print(f"{len(trace.turns):,} requests in {len(workload.session_numbers):,} sessions")
    print(f"{len(early) / SPREAD_SECONDS:.2f} requests a second in the first four hours")
    print(f"{trace.total * trace.unit / len(trace.turns):,.0f} tokens in the mean prompt")
    print(f"{trace.reusable / trace.total:.2%} of prompt tokens could be hits")


if __name__ == "__main__":
    main()
