"""Simulate the reference workload, and show what eviction by value and packing each gain.

    python -m benchmarks.levers hits [TRACES] [--half held-out] [--gib 128 256 512]
    python -m benchmarks.levers writes [TRACES] [--half held-out] [--gib 64 256 2048]

`hits` runs one tier at each size. `writes` runs a device, a host and a disk of the three sizes, and
compares the bytes written with those of storing all new KV once, and a snapshot at every turn.
"""

import gc
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.common import paths
from benchmarks.common.cli import argument_parser, table_head, table_row
from benchmarks.models.qwen import write_qwen3_next_config
from benchmarks.workload import HALVES, TRACES_HELP, read_workload
from warmturn.models import read_cost, read_spec
from warmturn.settings import format_size
from warmturn.sim.machine import Shape
from warmturn.sim.replay import replay
from warmturn.sim.setup import Setup
from warmturn.sim.traces.trace import Trace

_GIB = 2**30
# Each is a policy and a value of `--pack`. The last is the default.
LEVERS = {
    "LRU, raw": ("lru", "none"),
    "+ eviction by value": ("default", "none"),
    "+ packing": ("default", "auto"),
}
_HIT_COLUMNS = ("Size", "Cache", "Hit rate", "Avoidable", "First token: mean", "p50")
_WRITE_COLUMNS = ("Cache", "Hit rate", "Written to the host", "Written to the disk")


def reference_shape() -> Shape:
    """Return Qwen3-Next-80B in bfloat16."""
    with tempfile.TemporaryDirectory() as folder:
        write_qwen3_next_config(folder)
        return Shape("Qwen3-Next", read_spec(folder, "bfloat16"), *read_cost(folder))


def hit_rows(trace: Trace, shape: Shape, sizes: Sequence[int]) -> Iterator[list[str]]:
    for size in sizes:
        for name, (policy, pack) in LEVERS.items():
            result = replay(trace, shape, Setup(size, policy=policy, pack=pack, serial=True))
            shares = (result.hit_rate, result.ceiling - result.hit_rate)
            times = [f"{1000 * result.ttft[which]:.0f} ms" for which in ("mean", "p50")]
            yield [format_size(size), name, *(f"{share:.2%}" for share in shares), *times]


def write_rows(trace: Trace, shape: Shape, sizes: Sequence[int]) -> Iterator[list[str]]:
    device, host, disk = sizes
    for name, (policy, pack) in LEVERS.items():
        setup = Setup(device, host, disk, policy, pack=pack, serial=True)
        result = replay(trace, shape, setup)
        written = (result.written.get(tier, 0) for tier in ("host", "disk"))
        ratios = [f"{size / result.every_turn_bytes:.3f}" for size in written]
        yield [name, f"{result.hit_rate:.2%}", *ratios]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("measure", choices=["hits", "writes"])
    parser.add_argument("traces", nargs="?", type=Path, default=paths.WEKA, help=TRACES_HELP)
    parser.add_argument("--half", choices=HALVES, help="the default is all the sessions")
    parser.add_argument("--gib", type=float, nargs="+", help="the sizes of the cache")
    args = parser.parse_args()
    if args.measure == "hits":
        columns, rows, gib = list(_HIT_COLUMNS), hit_rows, args.gib or [128, 256, 512]
    else:
        columns, rows, gib = list(_WRITE_COLUMNS), write_rows, args.gib or [64, 256, 2048]
        if len(gib) != 3:
            parser.error("writes takes three sizes: the device's, the host's and the disk's")
    trace = read_workload(args.traces, args.half).trace
    shape = reference_shape()
    gc.freeze()  # so that collections during a replay do not walk the libraries
    print(table_head(columns))
    for row in rows(trace, shape, [int(size * _GIB) for size in gib]):
        print(table_row(row), flush=True)
    gc.unfreeze()  # or the last collection passes over Triton's objects, and it reports leaks


if __name__ == "__main__":
    main()
