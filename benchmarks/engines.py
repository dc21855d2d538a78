"""Hit rate and scheduling time of vLLM or SGLang on the WEKA traces, with and without the plug-in.

ENV/bin/python benchmarks/engines.py vllm|sglang TRACES --peers FOLDER

It runs in the engine's environment. The peers' folder holds the replays of the reference workload,
which drive each engine's real cache manager and are not part of this repository.
"""

import argparse
import importlib
import sys
import time
from collections import Counter
from pathlib import Path

# Flags of each engine's replay. "tuned" is the best that its own settings were found to give.
SETTINGS = {
    "vllm": {"default": "", "tuned": "--match-unit 1"},
    "sglang": {"default": "", "tuned": "--policy state_cost"},
}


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
    args = parser.parse_args()
    sys.path.insert(0, str(args.peers))
    workload = importlib.import_module("weka_replay")
    peer = importlib.import_module(f"{args.engine}_replay")
    stock = dict(vars(peer))
    rows = workload.Workload(args.traces, tail=[5] * (args.engine == "vllm"))
    print("| GiB | Settings | Plug-in | Hit rate | Avoidable | ms a request |\n" + "|---" * 6 + "|")
    for gib in args.gib:
        for run in args.runs:
            name, plugin, seconds = run.rstrip("+"), run.endswith("+"), Counter()
            vars(peer).update(stock)
            prepare(args.engine, peer, plugin, SETTINGS[args.engine].get(name, name), seconds)
            hits = getattr(workload, f"{args.engine}_hits")(rows, gib)
            rate, avoidable = hits / rows.total, (rows.reusable - hits) / rows.total
            cells = gib, name, "yes" if plugin else "no", f"{rate:.2%}", f"{avoidable:.2%}"
            print(
                "|", *(f"{cell} |" for cell in cells), f"{1e3 * seconds['all'] / len(rows):.2f} |"
            )
            sys.stdout.flush()


if __name__ == "__main__":
    main()
