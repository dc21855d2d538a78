"""Hit rate and scheduling time of vLLM or SGLang on the WEKA traces, with and without the plug-in.

ENV/bin/python benchmarks/engines.py vllm|sglang TRACES --peers FOLDER

It runs in the engine's environment. The peers' folder holds the replays of the reference workload,
which drive each engine's real cache manager and are not part of this repository.
"""

import argparse
import importlib
import json
import sys
import time
from collections import Counter
from functools import lru_cache
from pathlib import Path

# Flags of each engine's replay. "tuned" turns on its own setting for hybrid models.
SETTINGS = {
    "vllm": {"default": "", "tuned": "--match-unit 1"},
    "sglang": {"default": "", "tuned": "--policy state_cost"},
}


class FullLength:
    """The first requests, with 64 tokens for each block and replies of the traces' mean length."""

    def __init__(self, rows, count, traces, tail):
        files = (json.loads(path.read_text())["requests"] for path in traces.glob("*.json"))
        replies = [each["out"] for requests in files for each in requests if "out" in each]
        self._rows, self._count, self._tail = rows, count, tail
        self._reply = [6] * (sum(replies) // len(replies))
        self._row = lru_cache(2)(self._expand)  # a replay reads its row again at every step
        self.total = self.reusable = sum(len(self[index]["prompt"]) for index in range(count))

    def __len__(self):
        return self._count

    def __getitem__(self, index):
        return self._row(index)

    def _expand(self, index):
        row = self._rows[index]
        blocks = row["prompt"][: len(row["prompt"]) - len(self._tail)]
        prompt = [block for block in blocks for _ in range(64)] + self._tail
        return row | {"prompt": prompt, "output": self._reply}

    @staticmethod
    def flags(engine, gib):
        tokens = int(0.9 * gib * 2**30 / 24576)
        return "--chunk 8192 " + (
            "--block 1024" if engine == "vllm" else f"--grid 64 --tokens {tokens}"
        )


def timed(owner, name, seconds):
    method = getattr(owner, name)

    def run(*args, **kwargs):
        started = time.thread_time()
        result = method(*args, **kwargs)
        seconds["all"] += time.thread_time() - started
        return result

    return run


def prepare(engine, peer, plugin, flags, seconds):
    """Have the replay take these flags and the plug-in, and count the time in the engine's code."""
    parser, build, serve = peer.parser, peer.build, getattr(peer, "serve", None)
    if engine == "sglang" and plugin:
        importlib.import_module("sglang.srt.plugins").load_plugins()
        flags = f"{flags} --backend warmturn"

    def with_flags():
        made = parser()
        parse = made.parse_args
        made.parse_args = lambda given: parse([*given, *flags.split()])
        return made

    def build_timed(args):
        scheduler, hasher = build(args)
        for name in ("add_request", "schedule", "update_from_output"):
            setattr(scheduler, name, timed(scheduler, name, seconds))
        return scheduler, hasher

    peer.parser = with_flags
    if serve:
        peer.serve = timed(peer, "serve", seconds)
    else:
        peer.build = build_timed
        if plugin:
            peer.Scheduler = importlib.import_module("warmturn.integrations.vllm").Scheduler


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("engine", choices=SETTINGS)
    parser.add_argument("traces", type=Path, help="a folder of WEKA traces")
    parser.add_argument("--peers", type=Path, required=True)
    parser.add_argument("--gib", type=int, nargs="+", default=[256, 512])
    runs = ("default", "default+", "tuned", "tuned+")
    parser.add_argument("--runs", nargs="+", default=runs, help="settings; + adds the plug-in")
    parser.add_argument("--full-length", type=int, metavar="N", help="time N requests at real size")
    args = parser.parse_args()
    sys.path.insert(0, str(args.peers))
    workload = importlib.import_module("weka_replay")
    peer = importlib.import_module(f"{args.engine}_replay")
    tail = [5] * (args.engine == "vllm")
    rows = workload.Workload(args.traces, tail)
    if args.full_length:
        rows, peer.MAX_LEN = FullLength(rows, args.full_length, args.traces, tail), 2**20
    stock = dict(vars(peer))
    print("| GiB | Settings | Plug-in | Hit rate | Avoidable | ms a request |\n" + "|---" * 6 + "|")
    for gib in args.gib:
        for run in args.runs:
            name, plugin, seconds = run.rstrip("+"), run.endswith("+"), Counter()
            vars(peer).update(stock)
            flags = SETTINGS[args.engine].get(name, name)
            flags += f" {rows.flags(args.engine, gib)}" if args.full_length else ""
            prepare(args.engine, peer, plugin, flags, seconds)
            hits = getattr(workload, f"{args.engine}_hits")(rows, gib)
            rate, avoidable = hits / rows.total, (rows.reusable - hits) / rows.total
            cells = (
                gib,
                name,
                "yes" if plugin else "no",
                f"{rate:.2%}",
                "" if args.full_length else f"{avoidable:.2%}",
            )
            print(
                "|", *(f"{cell} |" for cell in cells), f"{1e3 * seconds['all'] / len(rows):.2f} |"
            )
            sys.stdout.flush()


if __name__ == "__main__":
    main()
