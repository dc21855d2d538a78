"""A few games of `tests/machine.py`, which `make endurance` plays at length."""

from collections import Counter

import pytest
from machine import GAME_STEPS, Machine
from shadow import SHAPES


@pytest.mark.parametrize("shape", SHAPES)
def test_no_state_is_wrong_no_save_is_lost_and_no_lease_leaks(shape):
    counts = sum((Machine(shape, seed).run(GAME_STEPS) for seed in range(5)), Counter())
    assert counts["tokens from device"] and counts["tokens from disk"]
    assert counts["saves checked"]
