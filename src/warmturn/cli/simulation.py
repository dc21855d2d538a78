"""Runs the simulations for `warmturn simulate`, and shows their progress and results.

It imports the simulator, so commands import it only when they run.
"""

import gc
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from msgspec import structs

from warmturn.cli.output import plain_console, progress, table
from warmturn.errors import ConfigError
from warmturn.plan.gpus import Gpu
from warmturn.plan.plan import Plan
from warmturn.plan.planner import plan_model
from warmturn.settings import Settings, format_size, parse_pack
from warmturn.sim import answer, tables
from warmturn.sim.closed_loop import ClosedLoop
from warmturn.sim.engines.setups import adapt, notes
from warmturn.sim.machine import Machine
from warmturn.sim.replay import replay
from warmturn.sim.report import render
from warmturn.sim.result import Result
from warmturn.sim.setup import ENGINES, EngineOptions, Setup
from warmturn.sim.sizing import enough
from warmturn.sim.study import Study, conduct
from warmturn.sim.traces.formats import parse, read_traces
from warmturn.sim.traces.generate import generate
from warmturn.sim.traces.trace import DEFAULT_DEVICE_CACHE, Trace, copied, merge
from warmturn.sim.wording import label
from warmturn.telemetry.trace_format import Header
from warmturn.traffic.logs import BodyReader

_PATHS_IN_NAME = 3  # a merged trace is named after this many of its files
_GC_THRESHOLD = 50_000  # allocations between collections, during a replay
_NOT_SERVED = (
    "warmturn cannot serve this model. Its figures say what its cache would do if it could."
)


@dataclass(frozen=True)
class ModelFlags:
    """The flags that say which model runs on which GPUs."""

    model: str
    revision: str | None
    dtype: str
    kv_cache_dtype: str | None
    snapshot_dtype: str | None
    tensor_parallel_size: int
    gpu: Gpu | None
    utilization: float | None
    layer_split: int = 1

    def plan(self, server: Header | None = None) -> Plan:
        """A type that the flags leave out is that of the `server` that recorded the trace."""
        defaults = server or Settings()
        return plan_model(
            self.model,
            self.revision,
            defaults.dtype if self.dtype == "auto" else self.dtype,
            defaults.kv_cache_dtype if self.kv_cache_dtype is None else self.kv_cache_dtype,
            defaults.snapshot_dtype if self.snapshot_dtype is None else self.snapshot_dtype,
            self.tensor_parallel_size,
            self.gpu,
            self.utilization,
            self.layer_split,
        )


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
    pack: str | None = None
    pack_ratio: float | None = None
    engine: EngineOptions = field(default_factory=EngineOptions)

    def __post_init__(self) -> None:
        # `Settings` raises if any of these values is out of range.
        pack = Settings.pack if self.pack is None else self.pack
        Settings(device_cache=min(self.device, default=None), pack=pack, **self.scheduling)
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
        device = DEFAULT_DEVICE_CACHE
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
    paths: Sequence[Path],
    sessions: int,
    seed: int,
    spread: float,
    subagents: bool,
    copies: int = 1,
    model: str | None = None,
    revision: str | None = None,
) -> Trace:
    """Return one trace, merged from the files in `paths` and `sessions` generated sessions.

    Their starts are spread over `spread` seconds, and each is repeated `copies` times. Logged
    request bodies become tokens of `model`, or estimated ones without it.
    """
    with progress("Reading", sessions or None) as advance:
        parts = read_traces(paths, advance, BodyReader(model, revision, progress=advance))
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


def show_plan(plan: Plan, as_json: bool) -> None:
    plan.device_cache()  # raises if the weights do not fit
    if as_json:
        print(json.dumps({"plan": plan.to_json()}, indent=2))
    else:
        plain_console().print(*plan.lines(), sep="\n", soft_wrap=True)


def run(trace: Trace, plan: Plan, sweep: Sweep, as_json: bool, report: Path | None) -> None:
    """Simulate each setup of the sweep, print the results, and write the report if asked."""
    if not sweep.device and (left := plan.device_cache()):
        sweep = replace(sweep, device=[left])
    if plan.gpu and trace.server:
        # If the trace was recorded on a CPU, its RAM is now a tier of its own.
        trace = replace(trace, server=structs.replace(trace.server, unified=False))

    def run_one(replayed: Trace, setup: Setup) -> Result:
        with progress(label(setup), len(replayed.turns)) as advance, _fewer_collections():
            return replay(replayed, plan.shape, setup, advance)

    asked = sweep.setups(trace)
    setups = adapt(asked, sweep.engine, sweep.scheduling, plan.shape)
    added_notes = [*notes(asked, sweep.engine, plan.shape), *_notes_on_room(plan, sweep.device)]
    if not plan.shape.is_served and any(setup.policy not in ENGINES for setup in setups):
        added_notes.append(_NOT_SERVED)
    trace = replace(trace, notes=(*trace.notes, *added_notes))
    study = conduct(trace, setups, sweep.target, run_one)
    background = [*tables.background(study, plan.shape.name), *plan.lines()]
    if as_json:
        print(json.dumps(_to_json(study, plan), indent=2))
    else:
        _print_report(study, background)
    if report:
        try:
            report.write_text(render(study, background), "utf-8", "replace")
        except OSError as error:
            message = f"cannot write {report}: {error.strerror}. Give another --report"
            raise ConfigError(message) from error


def _notes_on_room(plan: Plan, budgets: Sequence[int]) -> list[str]:
    """Say so if the GPUs lack room for a --device-cache. That is an estimate, so the flag wins."""
    if plan.gpu is None or plan.weights is None:
        return []
    try:
        left = plan.device_cache() or 0
    except ConfigError:
        left = 0  # the weights alone fill them
    too_large = [format_size(budget) for budget in budgets if budget > left]
    if not too_large:
        return []
    room = format_size(left) if left else "no room"
    return [
        f"Warning: a GPU cache of {' or '.join(too_large)} does not fit on "
        f"{plan.gpus} x {plan.gpu.name}, where the weights leave {room}."
    ]


def _to_json(study: Study, plan: Plan) -> dict[str, Any]:
    results = study.results
    document = {"answer": answer.to_json(study), **results[0].to_json(), "plan": plan.to_json()}
    document["notes"] = study.trace.notes
    if len(results) > 1:
        document["runs"] = [result.to_json() for result in results]
    if study.target:
        document["enough"] = [result.to_json() for result in enough(results, study.target)]
    return document


def _print_report(study: Study, background: list[str]) -> None:
    console = plain_console()
    verdict, *reasons = answer.sentences(study)
    console.print(verdict, style="bold", soft_wrap=True)
    console.print(*reasons, "", *background, sep="\n", soft_wrap=True)
    _print_tables(tables.overviews(study.results))
    if len(study.results) > 1:
        console.print(f"\nIn detail: {label(study.chosen.setup)}", soft_wrap=True)
    _print_tables(tables.details(study.chosen))


def _print_tables(shown: list[tables.Table]) -> None:
    console = plain_console()
    for title, header, rows in shown:
        console.print(f"\n{title}", style="bold")
        console.print(table(header, rows))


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
