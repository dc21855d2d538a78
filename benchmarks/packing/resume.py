"""The time to a turn's first token when its history is resumed from each tier, packed and raw.

Two engines, one that packs and one that does not, take turns. Raw state on the device needs no load
at all, so that is what the packed tier is held against.
"""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.common.cli import table_head, table_row
from benchmarks.common.stepped import SteppedEngine, empty_page_cache
from warmturn.core.request import Outcome
from warmturn.core.spec import Tokens
from warmturn.models import Model, load_model

TYPICAL_SHARE = 0.04  # of a typical agent turn's tokens are new
SHORT_TURN = 8  # tokens
HOST_BYTES = 2**30


class Resumer:
    """Owns an engine that holds one history, and resumes it from one tier again and again."""

    def __init__(
        self, model: Model, folder: Path, history: Tokens, tier: str, pack: bool, remote: str | None
    ) -> None:
        """`folder` holds the history already, which spares computing it."""
        self._model = model
        self._folder = folder
        self._history = history
        self._source = "packed" if tier == "device" and pack else tier
        self._fields: dict[str, Any] = {"pack": tier if pack else "none"}
        if tier == "host":
            self._fields["host_cache"] = HOST_BYTES
        self._engine = SteppedEngine(model, folder, **self._fields)
        self._engine.ask(np.append(history, np.int32(0)), 1)
        self._engine.empty_disk()

    def first_token_seconds(self, new_tokens: Tokens) -> float:
        engine = self._engine
        engine.push_down(self._source)
        empty_page_cache(self._folder)
        seconds, _ = engine.ask(np.concatenate([self._history, new_tokens]), 1)
        assert isinstance(engine.outcome, Outcome)
        restored = engine.outcome.reuse.restored
        assert restored == {self._source: len(self._history)}, restored
        engine.finish_copies()
        return seconds

    def close(self) -> None:
        self._engine.loop.close()
