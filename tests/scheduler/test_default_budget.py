"""Default budgets come from the memory that is free once the weights are in."""

from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
from rig import Rig, pair

from warmturn.engine.status import capacities

MIB, GIB = 2**20, 2**30


def default_budget(monkeypatch, available, weight_bytes=0, **settings):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=available))
    model = replace(pair("llama")[1], weight_bytes=weight_bytes)
    if model.device.type != "cpu":
        pytest.skip("the device is not the CPU")
    rig = Rig("llama", model=model, device_cache=None, poison=False, **settings)
    rig.close()
    return capacities(rig.scheduler)["device"]


def test_weights_that_are_loaded_are_not_subtracted_again(monkeypatch):
    assert default_budget(monkeypatch, 2560 * MIB, weight_bytes=15 * GIB) == 384 * MIB


def test_the_host_budget_comes_out_of_the_same_memory(monkeypatch):
    pool = default_budget(monkeypatch, 2816 * MIB, host_cache=256 * MIB)
    assert pool == (384 + 256) * MIB


def test_a_machine_that_is_nearly_full_is_not_promised_more_than_it_has(monkeypatch):
    assert default_budget(monkeypatch, 200 * MIB) == 100 * MIB
