"""Measure the disk tier: resuming against recomputing, and decode with and without writes.

It needs Linux, since it must empty the page cache of its own files.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common.stepped import SteppedEngine, empty_page_cache
from warmturn.core.request import Outcome
from warmturn.core.spec import Tokens
from warmturn.models import find_model, load_model
from warmturn.settings import KERNELS, format_size

DECODED_TOKENS = 32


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
