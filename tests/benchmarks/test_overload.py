"""The overload benchmarks' parts that need no server."""

from dataclasses import astuple

import pytest

from benchmarks.live_overload import Speeds, fit, scaled_down
from benchmarks.overload import LEVERS, ramped, rows
from warmturn.core.spec import Part, StateClass, StateSpec
from warmturn.sim.closed_loop import ClosedLoop
from warmturn.sim.machine import Machine, Shape, Timer
from warmturn.sim.setup import Setup
from warmturn.sim.traces.formats import parse
from warmturn.sim.traces.generate import generate

SHAPE = Shape("m", StateSpec((Part(0, "kv", StateClass.FULL, (512,), "bfloat16"),), 0), 10**6, 2000)


def test_each_lever_gets_a_row_against_the_baseline():
    text = "\n".join(map(scaled_down, generate(4))).encode()
    trace = ramped(parse("small", text, ""), active=4, seconds=0.1)
    setup = Setup(0, closed_loop=ClosedLoop(4, duration=2))
    ample, *others = rows(trace, SHAPE, setup, [1.5], LEVERS)
    assert "working set" in ample[2]
    assert [row[2] for row in others] == [lever.name for lever in LEVERS]
    assert others[0][4] == "1.00"


def test_the_fit_finds_the_machine_that_gave_the_timings():
    machine = Machine(1e11, 1e10, step_overhead=0.002, sequence_overhead=0.0003)
    step = Timer(SHAPE, machine).step
    speeds = Speeds(
        length=4096,
        prefill=sum(step([(start, start + 512)]) for start in range(0, 4096, 512)),
        one_short=step([(0, 1)]),
        several_short=step([(0, 1)] * 4),
        several_long=step([(4096, 4097)] * 4),
    )
    assert astuple(fit(SHAPE, speeds)) == pytest.approx(astuple(machine), rel=0.01)
