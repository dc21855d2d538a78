"""Measure how the time of a replay grows with the number of requests, and with what is cached.

    python -m benchmarks.replay [--sessions 20] [--policy default]

The model is Qwen3-Next-80B in bfloat16, and the traces are generated. LRU runs beside the policy.
"""

import gc
import tempfile
import time
from dataclasses import replace

from benchmarks.common.cli import argument_parser
from benchmarks.models.qwen import write_qwen3_next_config
from warmturn.models import read_cost, read_spec
from warmturn.sim.machine import Shape
from warmturn.sim.replay import replay
from warmturn.sim.setup import Setup
from warmturn.sim.traces.formats import parse
from warmturn.sim.traces.generate import generate
from warmturn.sim.traces.trace import Trace, merge

GIB = 2**30
HOUR = 3600


def workload(sessions: int, copies: int, hours: int) -> Trace:
    """Return copies of the same sessions. They share nothing, so each is the same work."""
    text = b"".join(generate(sessions))
    parts = [part for copy in range(copies) for part in parse("generated", text, str(copy))]
    return merge("generated", parts, hours * HOUR)


def best_seconds(trace: Trace, shape: Shape, setup: Setup, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        gc.collect()
        started = time.process_time()
        replay(trace, shape, setup)
        times.append(time.process_time() - started)
    return min(times)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--sessions", type=int, default=20)
    parser.add_argument("--policy", default="default")
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_qwen3_next_config(folder)
        shape = Shape("Qwen3-Next", read_spec(folder, "bfloat16"), *read_cost(folder))
    gc.freeze()  # so that collections during a replay do not walk the libraries
    base = workload(args.sessions, 1, 1)
    cases = {
        # The same load and budgets for ten times as long.
        "10x requests": (workload(args.sessions, 10, 10), 1),
        # Ten times the sessions at once, in ten times the budgets.
        "10x requests and entries": (workload(args.sessions, 10, 1), 10),
    }
    for policy in dict.fromkeys((args.policy, "lru")):
        setup = Setup(8 * GIB, 4 * GIB, 16 * GIB, policy, serial=True)
        first = best_seconds(base, shape, setup, args.repeats)
        print(f"{policy:8}{'base':26}{len(base.turns):8,} requests{first:8.2f} s", flush=True)
        for name, (trace, scale) in cases.items():
            larger = replace(
                setup,
                device_cache=scale * setup.device_cache,
                host_cache=scale * setup.host_cache,
                disk_cache=scale * setup.disk_cache,
            )
            took = best_seconds(trace, shape, larger, args.repeats)
            row = f"{policy:8}{name:26}{len(trace.turns):8,} requests{took:8.2f} s"
            print(f"{row}{took / first:7.1f}x", flush=True)
    gc.unfreeze()  # or the last collection passes over Triton's objects, and it reports leaks


if __name__ == "__main__":
    main()
