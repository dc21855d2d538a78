"""The simulator charges packing's ratio and time."""

from dataclasses import replace

import pytest
from shadow import layout_of

from warmturn.core.spec import StateClass
from warmturn.sim.machine import Machine, Shape
from warmturn.sim.packing import codec_for
from warmturn.sim.replay import replay
from warmturn.sim.setup import Setup
from warmturn.sim.traces.formats import parse
from warmturn.sim.traces.generate import generate
from warmturn.sim.traces.trace import merge

MIB = 2**20
SHAPE = Shape("tiny", layout_of("full").spec, 10**9, 10**5)


@pytest.fixture(scope="module")
def trace():
    whole = merge("generated", parse("generated", b"".join(generate(12)), "0"), 60, False)
    return replace(whole, turns=whole.turns[:150])


@pytest.mark.slow
def test_a_smaller_ratio_gives_more_hits_and_a_slower_codec_later_first_tokens(trace):
    raw = Setup(40 * MIB, serial=True, pack="none")
    packed = replace(raw, pack="all", pack_ratio=0.5)
    slow = replace(packed, machine=Machine(unpack_rate=1e6))
    raw_result, packed_result, slow_result = (replay(trace, SHAPE, s) for s in (raw, packed, slow))
    assert packed_result.hit_rate > raw_result.hit_rate
    assert packed_result.restored.keys() == {"device"}
    assert slow_result.ttft["p50"] > 2 * packed_result.ttft["p50"]
    by_measurement = replay(trace, SHAPE, replace(slow, pack="auto"))
    assert by_measurement.hits == raw_result.hits


def test_written_bytes_are_the_packed_ones(trace):
    raw = Setup(1024 * MIB, disk_cache=4096 * MIB, policy="lru", serial=True, pack="none")
    packed = replace(raw, pack="disk", pack_ratio=0.6)
    written = [replay(trace, SHAPE, setup).written["disk"] for setup in (raw, packed)]
    assert written[1] == pytest.approx(0.6 * written[0], rel=0.01)


def test_the_ratio_follows_the_types_of_the_state():
    spec = layout_of("recurrent").spec
    narrow = spec.narrowed(kv_cache_dtype="int8")
    assert codec_for(spec, False, 1e9, None).ratios == pytest.approx(
        {StateClass.FULL: 0.85, StateClass.RECURRENT: 0.88}
    )
    assert codec_for(narrow, False, 1e9, None).ratios[StateClass.FULL] == 1
