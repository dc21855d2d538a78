"""Describe the reference workload, which all the figures on the WEKA traces share.

    python -m benchmarks.workload

It is the sessions' top-level requests, in order of arrival. The sessions start evenly over four
hours, in order of file name. `warmturn simulate` replays it with `--spread 4h --no-subagents`.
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


@dataclass(frozen=True)
class Workload:
    trace: Trace
    session_numbers: dict[str, int]  # by the salt that the session's turns carry


def read_workload(path: Path) -> Workload:
    if not path.exists():
        raise SystemExit(f"{path} is missing: `python -m benchmarks.fetch` gets the traces")
    try:
        sessions = read_traces([path])
        trace = merge(path.name, sessions, SPREAD_SECONDS, subagents=False)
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
