"""Measure the disk tier beside its alternative: resuming against computing, and decode with stores
running against decode without. Linux only, since it must empty the page cache of its own files."""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path
from queue import SimpleQueue

import numpy as np

from warmturn.core.request import Prompt, Request, Sampling
from warmturn.engine.build import assemble
from warmturn.models import find_model, load_model
from warmturn.settings import Settings, format_size


class Run:
    """An engine that is stepped by hand, and the listener of its requests."""

    calls_tools = False

    def __init__(self, model, folder):
        self.answers = SimpleQueue()
        settings = Settings(device_cache=2**31, cache_dir=folder, max_context=16384)
        self.stepper = assemble(model, settings, self.answers.put, save_delay=10**6)
        self.cache = self.stepper.cache

    def token(self, token):
        self.times.append(time.perf_counter())
        return False

    def finish(self, outcome):
        self.outcome = outcome

    def ask(self, tokens, new):
        """Return the seconds to the first token, and the mean seconds for each later one."""
        self.times, self.outcome, started = [], None, time.perf_counter()
        self.stepper.add(Request(Prompt(tokens), Sampling(max_tokens=new, temperature=0), self))
        while self.outcome is None:
            self.receive(wait=not self.stepper.step())
        return self.times[0] - started, (self.times[-1] - self.times[0]) / max(1, new - 1)

    def receive(self, wait):
        while wait or not self.answers.empty():
            self.cache.copied(self.answers.get(), time.monotonic())
            wait = False

    def settle(self):
        while self.stepper.step() or self.cache.transfers.busy:
            self.receive(wait=True)

    def written(self):
        return sum(n for (_, _, target), n in self.cache.ledger.moved.items() if target == "disk")


def forget_files(folder):
    os.sync()
    for path in folder.rglob("*.state"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def decode_beside_stores(run, prompt, rounds):
    quiet, storing, rates = [], [], []
    for _ in range(rounds):
        for point in [point for node in run.cache.tree for point in node.points]:
            if point.held & 2:
                run.cache.holdings.drop(point, 1)
        run.settle()
        quiet.append(run.ask(prompt, 32)[1])
        run.cache.save_all()
        before = run.written()
        storing.append(run.ask(prompt, 32)[1])
        rates.append((run.written() - before) / (32 * storing[-1]))
        if not run.cache.transfers.busy:
            print("note: the stores ended before the reply did")
        run.settle()
    slowdown = statistics.median(b / a - 1 for a, b in zip(quiet, storing, strict=True))
    rate = format_size(statistics.mean(rates))
    print(f"decode: {1 / statistics.median(quiet):.1f} tokens/s alone")
    print(f"with stores running at {rate}/s, it takes {slowdown:+.1%} (median of {rounds} pairs)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--dir", help="a folder on the drive to measure")
    args = parser.parse_args()
    model = load_model(find_model(args.model))
    prompt = np.random.default_rng(0).integers(100, model.vocab_size, args.tokens + 1, np.int32)
    with tempfile.TemporaryDirectory(dir=args.dir) as name:
        run = Run(model, Path(name))
        computed, _ = run.ask(prompt, 1)
        decode_beside_stores(run, prompt[:64], args.rounds)
        run.stepper.store.close()
        forget_files(Path(name))
        run = Run(model, Path(name))
        resumed, _ = run.ask(prompt, 1)
        assert run.outcome.reuse.restored == {"disk": args.tokens}
    print(f"first token after {args.tokens} tokens: computed in {computed:.1f} s, ", end="")
    print(f"resumed from a cold disk in {resumed:.2f} s ({resumed / computed:.1%})")


if __name__ == "__main__":
    main()
