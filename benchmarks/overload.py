"""Simulate sessions that need more memory than the device has, and show what each lever gains.

    python -m benchmarks.overload [TRACES] [--half held-out] [--loads 2] [--host 256GiB]

A closed loop keeps a number of WEKA sessions going on Qwen3-Next-80B, with the traces' own think
times. A first run, with memory to spare, measures their working set: the mean over time of the
bytes of their latest prompts' state. At a load of 2, the device cache is half of that.

The baseline serves requests in order of arrival, evicts by LRU, and stores raw state.
"""

import gc
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import paths
from benchmarks.common.cli import argument_parser, table_head, table_row
from benchmarks.levers import reference_shape
from benchmarks.workload import HALVES, TRACES_HELP, read_sessions
from warmturn.core.spec import StateClass
from warmturn.settings import format_size, parse_size
from warmturn.sim.closed_loop import ClosedLoop
from warmturn.sim.machine import Shape
from warmturn.sim.replay import replay
from warmturn.sim.result import Result
from warmturn.sim.setup import Setup
from warmturn.sim.traces.trace import Trace, merge

_HOUR = 3600
_RAMP_SECONDS = 300  # the first sessions start over this long, and not all at once
_AMPLE_BLOCKS = 2**22
_COLUMNS = (
    *("Load", "Device", "Server", "Turns per hour", "Over the baseline", "Hit rate"),
    *("First token: mean", "p50", "p99", "Refused"),
)


class Lever(NamedTuple):
    name: str
    policy: str
    scheduling: str
    pack: str

    def applied(self, setup: Setup) -> Setup:
        return replace(setup, policy=self.policy, scheduling=self.scheduling, pack=self.pack)


BASELINE = Lever("Baseline", "lru", "fcfs", "none")
SESSIONS = Lever("+ session scheduling", "default", "sessions", "none")
LEVERS = (
    BASELINE,
    Lever("+ eviction by value", "default", "fcfs", "none"),
    SESSIONS,
    Lever("+ packing", "default", "sessions", "auto"),
)


def ramped(sessions: Sequence[Trace], active: int, seconds: float) -> Trace:
    """Merge sessions so that the first `active` of them start over this many seconds."""
    return merge("overload", sessions, spread=seconds * len(sessions) / active)


def run_ample(trace: Trace, shape: Shape, setup: Setup) -> Result:
    """Run with so much memory that nothing is evicted."""
    ample = _AMPLE_BLOCKS * trace.unit * shape.spec.nbytes(StateClass.FULL)
    return replay(trace, shape, BASELINE.applied(replace(setup, device_cache=ample)))


def rows(
    trace: Trace, shape: Shape, setup: Setup, loads: Sequence[float], levers: Sequence[Lever]
) -> Iterator[list[str]]:
    """Yield a row for the run with ample memory, and then one for each load and lever."""
    ample = run_ample(trace, shape, setup)
    assert ample.working_set
    title = f"The working set is {format_size(ample.working_set)}"
    yield ["", "Ample", title, *_figures(ample, None)]
    for load in loads:
        sized = replace(setup, device_cache=int(ample.working_set / load))
        baseline = None
        for lever in levers:
            result = replay(trace, shape, lever.applied(sized))
            baseline = baseline or result
            budget = format_size(sized.device_cache)
            yield [f"{load:g}", budget, lever.name, *_figures(result, baseline)]


def _figures(result: Result, baseline: Result | None) -> list[str]:
    rate = result.turns_per_hour or 0
    gain = f"{rate / baseline.turns_per_hour:.2f}" if baseline and baseline.turns_per_hour else ""
    seconds = [f"{result.ttft[name]:.1f} s" for name in ("mean", "p50", "p99")]
    refused = sum(result.refused.values())
    return [f"{rate:,.0f}", gain, f"{result.hit_rate:.1%}", *seconds, str(refused)]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("traces", nargs="?", type=Path, default=paths.WEKA, help=TRACES_HELP)
    parser.add_argument("--half", choices=HALVES, help="the default is all the sessions")
    parser.add_argument("--sessions", type=int, default=24, help="how many are active at once")
    parser.add_argument("--hours", type=float, default=8)
    parser.add_argument("--loads", type=float, nargs="+", default=[2.0])
    parser.add_argument("--host", type=parse_size, default=0, help="a host tier's budget")
    parser.add_argument(
        "--brief", action="store_true", help="only the baseline and session scheduling"
    )
    args = parser.parse_args()
    shape = reference_shape()
    trace = ramped(read_sessions(args.traces, args.half), args.sessions, _RAMP_SECONDS)
    setup = Setup(0, args.host, closed_loop=ClosedLoop(args.sessions, args.hours * _HOUR))
    levers = (BASELINE, SESSIONS) if args.brief else LEVERS
    gc.freeze()  # so that collections during a replay do not walk the libraries
    print(table_head(_COLUMNS))
    for row in rows(trace, shape, setup, args.loads, levers):
        print(table_row(row), flush=True)
    gc.unfreeze()  # or the last collection passes over Triton's objects, and it reports leaks


if __name__ == "__main__":
    main()
