"""Runs the simulations for `warmturn simulate`, and shows their progress and results.

It imports the simulator, so commands import it only when they run.
"""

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
from warmturn.settings import Settings, parse_pack
from warmturn.sim import tables
from warmturn.sim.closed_loop import ClosedLoop
from warmturn.sim.machine import Machine, Shape
from warmturn.sim.replay import replay
from warmturn.sim.result import Result
from warmturn.sim.setup import Setup
from warmturn.sim.sizing import enough, search
from warmturn.sim.traces.formats import parse, read_traces
from warmturn.sim.traces.generate import generate
from warmturn.sim.traces.trace import Trace, copied, merge

_DEFAULT_DEVICE_CACHE = 32 * 2**30
_PATHS_IN_NAME = 3  # a merged trace is named after this many of its files
_GC_THRESHOLD = 50_000  # allocations between collections, during a replay


@dataclass(frozen=True)
class Sweep:
    """The values that the flags give. Every combination of those in the lists is simulated.

    A budget, policy or scheduling limit that the flags leave out is taken from the server that
    recorded the trace, if one did, and is otherwise the default.
    """

    device: list[int]
    host: list[int]
    disk: list[int]
    policies: list[str]
    scheduling: dict[str, Any]
    serial: bool
    machine: Machine
    target: float | None  # a hit rate for which to search for budgets
    workers: int
    routings: list[str]
    schedulings: Sequence[str] = ()
    closed_loop: ClosedLoop | None = None
    kv_cache_dtype: str | None = None
    snapshot_dtype: str | None = None
    pack: str | None = None
    pack_ratio: float | None = None

    def __post_init__(self) -> None:
        # `Settings` raises if any of these values is out of range.
        state = {name: getattr(self, name) for name in ("kv_cache_dtype", "snapshot_dtype", "pack")}
        given = {name: value for name, value in state.items() if value is not None}
        Settings(device_cache=min(self.device, default=None), **given, **self.scheduling)
        if self.pack and self.pack_ratio is not None and parse_pack(self.pack) == frozenset():
            raise ConfigError("--pack-ratio does nothing under --pack none: leave out one of them")
        if self.workers > 1 and "oracle" in self.policies:
            raise ConfigError("the oracle cannot know a router's choices: use it with one worker")
        if self.closed_loop and "oracle" in self.policies:
            raise ConfigError("the oracle cannot know a closed loop's times: use another --policy")
        if self.closed_loop and self.serial:
            raise ConfigError("no time passes under --serial: give it or --closed-loop, not both")

    def setups(self, trace: Trace) -> list[Setup]:
        """Return a setup for each combination of policy, scheduling, budgets and routing."""
        device = _DEFAULT_DEVICE_CACHE
        host = disk = 0
        policy = Settings.policy
        order = Settings.scheduling
        pack = Settings.pack
        scheduling = self.scheduling
        if server := trace.server:
            device = server.device_cache
            host = server.host_cache
            disk = server.disk_cache
            policy = server.policy
            order = server.scheduling
            pack = server.pack
            recorded = {
                "step_tokens": server.step_tokens,
                "decode_interval": server.decode_interval,
                "max_running": server.max_running,
            }
            scheduling = recorded | scheduling
        combinations = product(
            self.policies or [policy],
            self.schedulings or [order],
            self.device or [device],
            self.host or [host],
            self.disk or [disk],
            self.routings,
        )
        common = {
            "serial": self.serial,
            "closed_loop": self.closed_loop,
            "pack": self.pack or pack,
            "pack_ratio": self.pack_ratio,
            "machine": self.machine,
            "workers": self.workers,
            **scheduling,
        }
        return [
            Setup(device, host, disk, policy, scheduling=order, routing=routing, **common)
            for policy, order, device, host, disk, routing in combinations
        ]


def save_generated(path: Path, sessions: int, seed: int) -> None:
    """Write generated sessions to a new file. An existing one is never overwritten."""
    try:
        with path.open("xb") as file:
            file.writelines(generate(sessions, seed))
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}. Name a new file") from error


def load_trace(
    paths: Sequence[Path], sessions: int, seed: int, spread: float, subagents: bool, copies: int = 1
) -> Trace:
    """Return one trace, merged from the files in `paths` and `sessions` generated sessions.

    Their starts are spread over `spread` seconds, and each is repeated `copies` times.
    """
    with progress("Reading", sessions or None) as advance:
        parts = read_traces(paths, advance)
        for number, line in enumerate(generate(sessions, seed)):
            parts += parse("generated", line, str(number))
            advance()
    name = ", ".join(path.name or str(path) for path in paths[:_PATHS_IN_NAME])
    if len(paths) > _PATHS_IN_NAME:
        name += "..."
    if not name:
        name = f"{sessions} generated sessions (seed {seed})"
    if copies > 1:
        name += f", {copies} times"
    return merge(name, copied(parts, copies), spread, subagents)


def run(
    trace: Trace,
    model: str,
    revision: str | None,
    dtype: str,
    sweep: Sweep,
    as_json: bool,
    report: Path | None,
) -> None:
    """Simulate each setup of the sweep, print the results, and write the report if asked."""
    from warmturn.models import read_cost, read_spec

    if trace.server and dtype == "auto":
        dtype = trace.server.dtype
    shape = Shape(model, read_spec(model, dtype, revision), *read_cost(model, revision))
    server = trace.server or Settings()
    shape = shape.narrowed(
        sweep.kv_cache_dtype or server.kv_cache_dtype, sweep.snapshot_dtype or server.snapshot_dtype
    )

    def run_one(setup: Setup) -> Result:
        with progress(tables.label(setup), len(trace.turns)) as advance, _fewer_collections():
            return replay(trace, shape, setup, advance)

    results = [run_one(setup) for setup in sweep.setups(trace)]
    target = sweep.target
    if target and len(results) == 1:
        results += search(results[0], target, run_one)
    if as_json:
        print(json.dumps(_to_json(results, target), indent=2))
    else:
        _print_tables(trace, model, results, target)
    if report:
        from warmturn.sim.report import render

        try:
            report.write_text(render(trace, model, results, target), "utf-8", "replace")
        except OSError as error:
            message = f"cannot write {report}: {error.strerror}. Give another --report"
            raise ConfigError(message) from error


def _to_json(results: list[Result], target: float | None) -> dict[str, Any]:
    document = results[0].to_json()
    if len(results) > 1:
        document["runs"] = [result.to_json() for result in results]
    if target:
        document["enough"] = [result.to_json() for result in enough(results, target)]
    return document


def _print_tables(trace: Trace, model: str, results: list[Result], target: float | None) -> None:
    console = plain_console()
    console.print(*tables.headline(trace, model, results[0]), sep="\n", soft_wrap=True)
    details = tables.details(results[0]) if len(results) == 1 else []
    for title, header, rows in (tables.overview(results), *details):
        console.print(f"\n{title}", style="bold")
        console.print(table(header, rows))
    if target:
        console.print("\n" + "\n  ".join(tables.answer(results, target)), soft_wrap=True)


@contextmanager
def _fewer_collections() -> Iterator[None]:
    """Make garbage collection rarer and cheaper during a replay.

    The trace and the libraries outlive the replay, so they are frozen and the collector skips them.
    """
    thresholds = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.collect()  # frees the simulated cache, which is full of reference cycles
        gc.unfreeze()
