"""The time to a turn's first token when its history is resumed from each tier, packed and raw.

Two engines, one that packs and one that does not, take turns. Raw state on the device needs no load
at all, so that is what the packed tier is held against.
"""

import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.common.cli import table_head, table_row
from benchmarks.common.servers import HOST, free_port
from benchmarks.common.stepped import SteppedEngine, empty_page_cache
from warmturn.core.request import Outcome
from warmturn.core.spec import StateClass, Tokens
from warmturn.models import Model, load_model

TYPICAL_SHARE = 0.04  # of a typical agent turn's tokens are new
SHORT_TURN = 8  # tokens
HOST_BYTES = 2**30
STORE_PROGRAM = shutil.which("valkey-server") or shutil.which("redis-server")
STORE_START_SECONDS = 1.0


class Resumer:
    """Owns an engine that holds one history, and resumes it from one tier again and again."""

    def __init__(
        self, model: Model, folder: Path, history: Tokens, source: str, **settings: Any
    ) -> None:
        """`folder` holds the history already, which spares computing it."""
        self._folder = folder
        self._history = history
        self._source = source
        self._engine = SteppedEngine(model, folder, **settings)
        self._engine.ask(np.append(history, np.int32(0)), 1)
        self._engine.finish_copies()
        self._engine.empty_disk()

    def first_token_seconds(self, new_tokens: Tokens) -> float:
        engine = self._engine
        engine.push_down(self._source)
        empty_page_cache(self._folder)
        loaded = self._bytes_loaded()
        seconds, _ = engine.ask(np.concatenate([self._history, new_tokens]), 1)
        assert isinstance(engine.outcome, Outcome)
        restored = engine.outcome.reuse.restored
        tier = "device" if self._source == "packed" else self._source
        assert restored == {tier: len(self._history)}, restored
        assert self._source == "device" or self._bytes_loaded() > loaded
        engine.finish_copies()
        return seconds

    def close(self) -> None:
        self._engine.loop.close()

    def _bytes_loaded(self) -> int:
        return self._engine.cache.ledger.moved[StateClass.FULL, self._source, "device"]


@contextmanager
def remote_store() -> Iterator[str]:
    """Run an empty Valkey or Redis on loopback, and yield its URL."""
    assert STORE_PROGRAM
    port = free_port()
    command = [STORE_PROGRAM, "--bind", HOST, "--port", str(port), "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            time.sleep(STORE_START_SECONDS)
            yield f"redis://{HOST}:{port}"
        finally:
            process.kill()


@contextmanager
def resumer(model: Model, seed: Path, history: Tokens, tier: str, pack: bool) -> Iterator[Resumer]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=seed.parent)))
        shutil.copytree(seed, folder, dirs_exist_ok=True)
        settings: dict[str, Any] = {"pack": tier if pack else "none"}
        if tier == "host":
            settings["host_cache"] = HOST_BYTES
        if tier == "remote":
            settings["remote_cache"] = stack.enter_context(remote_store())
        source = "packed" if tier == "device" and pack else tier
        yield stack.enter_context(closing(Resumer(model, folder, history, source, **settings)))


def compare(pair: tuple[Resumer, Resumer], turns: list[Tokens]) -> list[str]:
    """Return the median times, raw and packed, and the median of the pairs' ratios."""
    times = [[each.first_token_seconds(turn) for each in pair] for turn in turns]
    medians = [f"{1000 * median(column):.0f}" for column in zip(*times, strict=True)]
    return [*medians, f"{median(packed / raw for raw, packed in times) - 1:+.1%}"]


def report(path: Path, text: Tokens, length: int, rounds: int, drive: Path | None) -> None:
    model = load_model(path)
    history = text[:length]
    turns = {}
    for number, size in enumerate((round(TYPICAL_SHARE * length), SHORT_TURN)):
        # Each turn begins with a token of its own, so that it finds nothing past the history.
        firsts = range(1 + number * rounds, 1 + (number + 1) * rounds)
        turns[size] = [np.insert(text[length : length + size - 1], 0, first) for first in firsts]
    tiers = ["device", "host", "disk", *(["remote"] if STORE_PROGRAM else [])]
    with tempfile.TemporaryDirectory(dir=drive) as name:
        seed = Path(name, "seed")
        engine = SteppedEngine(model, seed, pack="none")
        engine.ask(np.append(history, np.int32(0)), 1)
        engine.cache.save_all()
        engine.finish_copies()
        engine.loop.close()
        print(f"After a history of {length:,} tokens (medians of {rounds} pairs):\n")
        print(table_head(["Tier", "New tokens", "Raw, ms", "Packed, ms", "Change"]))
        for tier in tiers:
            with (
                resumer(model, seed, history, tier, pack=False) as raw,
                resumer(model, seed, history, tier, pack=True) as packed,
            ):
                for size, sized_turns in turns.items():
                    print(table_row([tier, size, *compare((raw, packed), sized_turns)]), flush=True)
