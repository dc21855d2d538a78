"""Measure the disk tier: resuming against recomputing, and decode with and without writes.

It needs Linux, since it must empty the page cache of its own files.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from queue import SimpleQueue

import numpy as np

from warmturn.core.commands import Answer
from warmturn.core.request import Outcome, Prompt, Request, Sampling, Token
from warmturn.core.spec import Tokens
from warmturn.engine.build import build_loop
from warmturn.errors import WarmturnError
from warmturn.models import Model, find_model, load_model
from warmturn.settings import KERNELS, Settings, format_size

DISK = 1  # the tier's number
DECODED_TOKENS = 32
NEVER = 10**6  # seconds


class SteppedEngine:
    """A step loop that is driven by hand. It is also the listener of its own requests."""

    calls_tools = False
    at_call_boundary = False

    def __init__(self, model: Model, folder: Path) -> None:
        self._answers: SimpleQueue[Answer] = SimpleQueue()
        context = min(16384, model.context_length)
        settings = Settings(device_cache=2**31, cache_dir=folder, max_context=context)
        self.loop = build_loop(model, settings, self._answers.put, save_delay=NEVER)
        self.cache = self.loop.cache
        self._token_times: list[float] = []
        self.outcome: Outcome | WarmturnError | None = None

    def scored(self, tokens: Sequence[Token]) -> None:
        """Never called, since no request here asks for its prompt's log probabilities."""

    def token(self, token: Token) -> bool:
        self._token_times.append(time.perf_counter())
        return False

    def finish(self, outcome: Outcome | WarmturnError) -> None:
        self.outcome = outcome

    def ask(self, tokens: Tokens, new: int) -> tuple[float, float]:
        """Return the seconds to the first token, and the mean seconds for each later one."""
        self._token_times = []
        self.outcome = None
        started = time.perf_counter()
        self.loop.add(Request(Prompt(tokens), Sampling(max_tokens=new, temperature=0), self))
        while self.outcome is None:
            self._receive_answers(wait=not self.loop.step())
        first, last = self._token_times[0], self._token_times[-1]
        return first - started, (last - first) / max(1, new - 1)

    def finish_copies(self) -> None:
        while self.loop.step() or self.cache.busy:
            self._receive_answers(wait=True)

    def bytes_written(self) -> int:
        moved = self.cache.ledger.moved
        return sum(size for (_, _, target), size in moved.items() if target == "disk")

    def empty_disk(self) -> None:
        """Drop all that the disk has, so that the next save writes it again.

        The cache has no call for this, so this reaches into its parts.
        """
        points = [point for node in self.cache._tree for point in node.points]
        for point in points:
            if DISK in point.kv_tiers:
                self.cache._residency.drop(point, DISK)
        self.finish_copies()
        # Files that were dropped stay as orphans, which a save would reuse without writing.
        while self.cache._transfers.delete_orphan(DISK):
            pass
        self.finish_copies()

    def _receive_answers(self, wait: bool) -> None:
        while wait or not self._answers.empty():
            self.cache.answered(self._answers.get(), time.monotonic())
            wait = False


def empty_page_cache(folder: Path) -> None:
    os.sync()
    for path in folder.rglob("*.state"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def decode_beside_writes(engine: SteppedEngine, prompt: Tokens, rounds: int) -> None:
    alone = []
    slowdowns = []
    write_rates = []
    for _ in range(rounds):
        engine.empty_disk()
        _, quiet = engine.ask(prompt, DECODED_TOKENS)
        engine.cache.save_all()
        before = engine.bytes_written()
        _, writing = engine.ask(prompt, DECODED_TOKENS)
        alone.append(quiet)
        slowdowns.append(writing / quiet - 1)
        write_rates.append((engine.bytes_written() - before) / (DECODED_TOKENS * writing))
        if not engine.cache.busy:
            print("note: the writes ended before the reply did")
        engine.finish_copies()
    slowdown = statistics.median(slowdowns)
    rate = format_size(statistics.mean(write_rates))
    print(f"decode: {1 / statistics.median(alone):.1f} tokens/s alone")
    print(f"with writes running at {rate}/s, it takes {slowdown:+.1%} (median of {rounds} pairs)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--kernels", choices=KERNELS, default="auto")
    parser.add_argument("--dir", help="a folder on the drive to measure")
    args = parser.parse_args()
    model = load_model(find_model(args.model), kernels=args.kernels)
    prompt = np.random.default_rng(0).integers(100, model.vocab_size, args.tokens + 1, np.int32)
    with tempfile.TemporaryDirectory(dir=args.dir) as name:
        engine = SteppedEngine(model, Path(name))
        computed, _ = engine.ask(prompt, 1)
        decode_beside_writes(engine, prompt[:64], args.rounds)
        engine.loop.close()
        empty_page_cache(Path(name))
        engine = SteppedEngine(model, Path(name))
        resumed, _ = engine.ask(prompt, 1)
        assert isinstance(engine.outcome, Outcome)
        assert engine.outcome.reuse.restored == {"disk": args.tokens}
    print(f"first token after {args.tokens} tokens: computed in {computed:.1f} s, ", end="")
    print(f"resumed from a cold disk in {resumed:.2f} s ({resumed / computed:.1%})")


if __name__ == "__main__":
    main()
