"""Measure vLLM's or SGLang's hit rate and scheduling time, with and without warmturn's plug-in.

    make bench-vllm FLAGS='--gib 256'
    ENV/bin/python -m benchmarks.engines vllm --gib 256

This runs in the engine's own environment, which `make bench-vllm` or `make bench-sglang` sets up.
It replays the reference workload one request at a time, on one tier with Qwen3-Next-80B's state
sizes. "tuned" is the finest --prefix-match-unit for vLLM, and the state_cost policy for SGLang.
"""

from itertools import islice
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import paths
from benchmarks.common.cli import argument_parser, table_head, table_row
from benchmarks.engines.base import Replay, Settings, requests_of
from benchmarks.workload import HALVES, TRACES_HELP, Workload, read_workload

# A + adds the plug-in. In SGLang the plug-in replaces the eviction policy, so it cannot be tuned.
RUNS = {
    "vllm": ("default", "default+", "tuned", "tuned+"),
    "sglang": ("default", "default+", "tuned"),
}


class Result(NamedTuple):
    hit_tokens: int
    prompt_tokens: int
    seconds_a_request: float


def start(engine: str, settings: Settings) -> Replay:
    # An environment has only one of the engines, so the other's module cannot be imported.
    if engine == "vllm":
        from benchmarks.engines.vllm_replay import VllmReplay

        return VllmReplay(settings)
    from benchmarks.engines.sglang_replay import SglangReplay

    return SglangReplay(settings)


def measure(engine: str, settings: Settings, workload: Workload, count: int | None) -> Result:
    """Replay the first `count` requests, or all of them."""
    turns = workload.trace.turns[:count]
    replay = start(engine, settings)
    requests = islice(requests_of(workload, settings, replay.needs_partial_block), len(turns))
    hit_tokens = sum(replay.serve(str(number), request) for number, request in enumerate(requests))
    replay.close()
    prompt_tokens = sum(turn.length for turn in turns) * settings.tokens_per_block
    return Result(hit_tokens, prompt_tokens, replay.stopwatch.seconds / len(turns))


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("engine", choices=RUNS)
    parser.add_argument("traces", nargs="?", type=Path, default=paths.WEKA, help=TRACES_HELP)
    parser.add_argument("--gib", type=int, nargs="+", default=[256, 512], help="the tier's sizes")
    parser.add_argument("--half", choices=HALVES, help="replay only this half of the sessions")
    parser.add_argument("--runs", nargs="+", help="default or tuned, with + for the plug-in")
    parser.add_argument(
        "--full-length",
        type=int,
        metavar="N",
        help="replay only N requests, with all their tokens and replies of the mean length",
    )
    args = parser.parse_args()
    runs = args.runs or RUNS[args.engine]
    if not set(runs) <= set(RUNS[args.engine]):
        parser.error(f"the runs of {args.engine} are {', '.join(RUNS[args.engine])}")
    if args.full_length is not None and args.full_length < 1:
        parser.error("--full-length must be at least 1")
    full_length = args.full_length is not None
    workload = read_workload(args.traces, args.half)
    print(table_head(["GiB", "Settings", "Plug-in", "Hit rate", "Avoidable", "ms a request"]))
    for gib in args.gib:
        for run in runs:
            name = run.removesuffix("+")
            settings = Settings(gib, name == "tuned", run.endswith("+"), full_length)
            result = measure(args.engine, settings, workload, args.full_length)
            avoidable = ""  # the ceiling is known only for the whole workload
            if not full_length:
                avoidable_tokens = workload.trace.reusable - result.hit_tokens
                avoidable = f"{avoidable_tokens / result.prompt_tokens:.2%}"
            plugin = "yes" if settings.plugin else "no"
            hit_rate = f"{result.hit_tokens / result.prompt_tokens:.2%}"
            milliseconds = f"{1e3 * result.seconds_a_request:.2f}"
            print(table_row([gib, name, plugin, hit_rate, avoidable, milliseconds]), flush=True)


if __name__ == "__main__":
    main()
