"""The benchmark of narrow state, on a tiny model."""

import numpy as np
import pytest
from rig import pair, words

from benchmarks import narrow


def cells(lines):
    return [
        line.strip("| ").split(" | ")
        for line in lines
        if line.startswith("| ") and "\n" not in line
    ]


@pytest.mark.slow
def test_the_tables_show_a_small_loss_that_grows_with_the_rounding(monkeypatch):
    model = pair("qwen3_5")[1]
    chunks = np.array([words(48, 0)], np.int32)
    exact, fp8, int8 = (float(row[2]) for row in cells(narrow.kv_table(model, chunks)))
    assert 0 == exact < int8 < fp8 < 0.01

    monkeypatch.setattr(narrow, "TURN_TOKENS", (24, 4))
    once, often = (float(row[2]) for row in cells(narrow.snapshot_table(model, chunks)))
    assert 0 < once < often < 0.01

    for name, size in {"PREFILL_TOKENS": 16, "DECODES": 2, "ROUNDS": 1}.items():
        monkeypatch.setattr(narrow, name, size)
    assert [row[0] for row in cells(narrow.speed_table(model, chunks[0]))] == [
        "auto",
        "fp8",
        "int8",
    ]
