"""Runs what `warmturn simulate` was asked for, and shows its progress and results."""

import gc
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from warmturn.cli.output import plain_console, progress, table
from warmturn.errors import ConfigError
from warmturn.settings import Settings
from warmturn.sim import tables
from warmturn.sim.machine import Machine, Shape
from warmturn.sim.replay import replay
from warmturn.sim.result import Result
from warmturn.sim.setup import Setup
from warmturn.sim.sizing import enough, search
from warmturn.sim.traces.formats import parse, read_traces
from warmturn.sim.traces.generate import generate
from warmturn.sim.traces.trace import Trace, copied, merge

_DEVICE = 32 * 2**30


@dataclass(frozen=True)
class Sweep:
    """What the flags say. What they leave out is as a recording's server had it."""

    device: list[int]
    host: list[int]
    disk: list[int]
    policies: list[str]
    scheduling: dict[str, Any]
    serial: bool
    machine: Machine
    target: float | None
    workers: int
    routings: list[str]

    def __post_init__(self) -> None:
        Settings(device_cache=min(self.device, default=None), **self.scheduling)  # checks them
        if self.workers > 1 and "oracle" in self.policies:
            raise ConfigError("the oracle cannot know a router's choices: use it with one worker")

    def setups(self, trace: Trace) -> list[Setup]:
        server = trace.server
        device, host, disk, policy = _DEVICE, 0, 0, Settings.policy
        recorded: dict[str, Any] = {}
        if server:
            device, host, disk = server.device_cache, server.host_cache, server.disk_cache
            policy = server.policy
            names = ("step_tokens", "decode_interval", "max_running")
            recorded = {name: getattr(server, name) for name in names}
        scheduling = recorded | self.scheduling
        budgets = self.device or [device], self.host or [host], self.disk or [disk]
        alike = {"machine": self.machine, "workers": self.workers, **scheduling}
        sweep = product(self.policies or [policy], *budgets, self.routings)
        return [
            Setup(device, host, disk, policy, self.serial, routing=routing, **alike)
            for policy, device, host, disk, routing in sweep
        ]


def save_generated(path: Path, sessions: int, seed: int) -> None:
    try:
        with path.open("xb") as file:
            file.writelines(generate(sessions, seed))
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from error


def load_trace(
    paths: Sequence[Path], sessions: int, seed: int, spread: float, subagents: bool, copies: int = 1
) -> Trace:
    with progress("Reading", sessions or None) as advance:
        parts = read_traces(paths, advance)
        for number, line in enumerate(generate(sessions, seed)):
            parts += parse("generated", line, str(number))
            advance()
    name = ", ".join(path.name or str(path) for path in paths[:3]) + "..." * (len(paths) > 3)
    name = name or f"{sessions} generated sessions (seed {seed})"
    return merge(
        name + f", {copies} times" * (copies > 1), copied(parts, copies), spread, subagents
    )


def run(
    trace: Trace, model: str, dtype: str, sweep: Sweep, as_json: bool, report: Path | None
) -> None:
    from warmturn.models import read_cost, read_spec

    if trace.server and dtype == "auto":
        dtype = trace.server.dtype
    shape = Shape(model, read_spec(model, dtype), *read_cost(model))

    def run_one(setup: Setup) -> Result:
        with progress(tables.label(setup), len(trace.turns)) as advance, _collecting_less():
            return replay(trace, shape, setup, advance)

    results, target = [run_one(setup) for setup in sweep.setups(trace)], sweep.target
    if target and len(results) == 1:
        results += search(results[0], target, run_one)
    if as_json:
        print(json.dumps(_document(results, target), indent=2))
    else:
        _show(trace, model, results, target)
    if report:
        from warmturn.sim.report import render

        try:
            report.write_text(render(trace, model, results, target), "utf-8", "replace")
        except OSError as error:
            raise ConfigError(f"cannot write {report}: {error.strerror}") from error


def _document(results: list[Result], target: float | None) -> dict[str, Any]:
    document = results[0].to_json()
    if len(results) > 1:
        document["runs"] = [result.to_json() for result in results]
    if target:
        document["enough"] = [result.to_json() for result in enough(results, target)]
    return document


def _show(trace: Trace, model: str, results: list[Result], target: float | None) -> None:
    console = plain_console()
    console.print(*tables.headline(trace, model, results[0]), sep="\n", soft_wrap=True)
    details = tables.details(results[0]) if len(results) == 1 else []
    for title, head, rows in (tables.overview(results), *details):
        console.print(f"\n{title}", style="bold")
        console.print(table(head, rows))
    if target:
        console.print("\n" + "\n  ".join(tables.answer(results, target)), soft_wrap=True)


@contextmanager
def _collecting_less() -> Iterator[None]:
    """The trace and the libraries outlast a replay, so the collector need not walk them."""
    thresholds = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(50_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.collect()  # the replay's cache is full of cycles
        gc.unfreeze()
