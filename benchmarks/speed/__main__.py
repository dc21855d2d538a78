"""Measure warmturn and llama.cpp back to back, through their servers, on the same threads.

    python -m benchmarks.models smollm2 qwen35-0.8b
    python -m benchmarks.llama build
    python -m benchmarks.speed

Each model is a Hugging Face folder that also holds the same weights, in F16, as model.gguf.
warmturn's default settings are compared with F16, and its int8 with Q8_0, which this writes into
the folder as q8.gguf.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks.common import paths
from benchmarks.common.cli import argument_parser
from benchmarks.llama import Llama
from benchmarks.speed.ceilings import ceilings, demands
from benchmarks.speed.comparison import Comparison
from benchmarks.speed.report import WIDTHS, Results, markdown, plot

# Each of these steps runs once for each width of weights.
PAIRED = ("small", "rates", "deep", "sessions")
STEPS = ("ceilings", "speculation", *(f"{step}/{bits}" for step in PAIRED for bits in WIDTHS))


def plan(comparison: Comparison, steps: set[str]) -> Iterator[tuple[str, Callable[[], Results]]]:
    """Yield each step's name and the function that runs it. Short steps come first."""
    if "ceilings" in steps:
        yield "ceilings", lambda: {"ceilings": ceilings()}
    if "speculation" in steps:
        yield "speculation", comparison.speculation
    for bits in WIDTHS:
        if f"small/{bits}" in steps:
            yield f"small/{bits}", partial(comparison.small, bits)
    for bits in WIDTHS:
        # These two steps share one pair of servers.
        rates = f"rates/{bits}"
        deep = f"deep/{bits}"
        if chosen := [name for name in (rates, deep) if name in steps]:
            yield " ".join(chosen), partial(comparison.large, bits, rates in steps, deep in steps)
    for bits in WIDTHS:
        if f"sessions/{bits}" in steps:
            yield f"sessions/{bits}", partial(comparison.sessions, bits)


def parse_arguments() -> argparse.Namespace:
    parser = argument_parser(__doc__)
    add = parser.add_argument
    add("large", nargs="?", type=Path, default=paths.MODELS / "qwen35-0.8b", help="Qwen's folder")
    add("small", nargs="?", type=Path, default=paths.MODELS / "smollm2", help="SmolLM2's folder")
    add("--llama", type=Path, default=paths.LLAMA / "bin", help="holds llama.cpp's programs")
    add("--out", type=Path, default=paths.DATA / "speed.json", help="the plot goes beside it")
    add(
        "--only",
        nargs="*",
        choices=[*STEPS, *PAIRED],
        help="run these steps, and keep the other results in --out; with none, just report",
    )
    add("--threads", type=int, default=torch.get_num_threads())
    add("--depth", type=int, default=8000, help="tokens in the long history")
    add("--flash-attn", choices=["on", "off", "auto"], default="auto", help="llama.cpp's setting")
    args = parser.parse_args()
    for model in (args.large, args.small):
        if not model.is_dir():
            parser.error(f"{model} is missing: `python -m benchmarks.models` writes the models")
    return args


def earlier_results(args: argparse.Namespace) -> Results:
    """Return what this run adds to: the contents of --out if --only is given, or just the setup."""
    setup = {
        "threads": args.threads,
        "depth": args.depth,
        "demands": {"large": demands(args.large), "small": demands(args.small)},
    }
    if args.only is None or not args.out.exists():
        return setup
    results: Results = json.loads(args.out.read_text())
    if any(results.get(name) != value for name, value in setup.items()):
        raise SystemExit(f"{args.out} was measured with other models, threads or depth")
    return results


def main() -> None:
    args = parse_arguments()
    os.environ["OMP_NUM_THREADS"] = str(args.threads)
    torch.set_num_threads(args.threads)
    wanted = STEPS if args.only is None else args.only
    steps = {step for step in STEPS if step in wanted or step.partition("/")[0] in wanted}
    results = earlier_results(args)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        comparison = Comparison(
            large_model=args.large,
            small_model=args.small,
            depth=args.depth,
            llama=Llama(args.llama),
            llama_flags=("-t", str(args.threads), "-fa", args.flash_attn),
            scratch=Path(scratch),
        )
        if any(step.endswith("/8") for step in steps):
            comparison.write_8_bit_weights()
        for name, step in plan(comparison, steps):
            started = time.monotonic()
            try:
                measured = step()
            except (Exception, SystemExit) as error:  # the other steps are still worth having
                failed.append(name)
                outcome = f"failed: {error}"
            else:
                results |= measured
                outcome = str(measured)
            args.out.write_text(json.dumps(results, indent=1) + "\n")
            print(f"{name} ({time.monotonic() - started:.0f} s): {outcome}", file=sys.stderr)
    args.out.with_suffix(".svg").write_text(plot(results))
    print(markdown(results))
    if failed:
        raise SystemExit(f"these steps failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
