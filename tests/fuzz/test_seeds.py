"""Keeps the fuzz targets working between runs of `make fuzz`."""

from importlib import import_module

import pytest

from fuzz import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_passes_its_seeds(name):
    target = import_module(f"fuzz.{name}")
    seeds = list(target.seeds())
    assert seeds
    for seed in seeds:
        target.check(seed)
