"""The short form of `tests/machine.py`."""

from collections import Counter

import pytest
from machine import GAME_STEPS, Machine
from shadow import SHAPES


@pytest.mark.parametrize("shape", SHAPES)
def test_no_state_is_wrong_no_save_is_lost_and_no_lease_leaks(shape):
    counts = sum((Machine(shape, seed).run(GAME_STEPS) for seed in range(12)), Counter())
    assert all(counts[f"tokens from {tier}"] for tier in ("device", "disk", "remote"))
    assert counts["saves checked"] > 100
