"""Results as rows of text, for the terminal and for the report."""

from collections.abc import Sequence
from typing import NamedTuple

from warmturn.settings import format_size
from warmturn.sim.result import Result
from warmturn.sim.setup import Setup
from warmturn.sim.sizing import enough
from warmturn.sim.traces.trace import Trace


class Table(NamedTuple):
    title: str
    head: tuple[str, ...]
    rows: list[tuple[str, ...]]


def budget(size: int) -> str:
    return format_size(size) if size else "0"


def label(setup: Setup) -> str:
    sizes = {"device": setup.device_cache, "host": setup.host_cache, "disk": setup.disk_cache}
    return ", ".join([*(f"{tier} {budget(size)}" for tier, size in sizes.items()), rules(setup)])


def rules(setup: Setup) -> str:
    fleet = f", {setup.workers} workers, {setup.routing}"
    return setup.policy + fleet * (setup.workers > 1)


def headline(trace: Trace, model: str, result: Result) -> list[str]:
    machine = result.setup.machine
    lines = [
        f"{trace.name} on {model}: {len(result.hits):,} requests, "
        f"{result.prompt_tokens:,} prompt tokens.",
        f"A cache that lost nothing would hit {result.ceiling:.2%} of them (the ceiling).",
        f"Times are estimates, for {machine.flops / 1e12:g} TFLOPS and "
        f"{machine.memory_rate / 1e9:g}, {machine.host_rate / 1e9:g} and "
        f"{machine.disk_rate / 1e9:g} GB/s from device, host and disk.",
    ]
    if result.recorded_hit_rate is not None:
        lines.append(f"The server that recorded the trace hit {result.recorded_hit_rate:.2%}.")
    return lines


def overview(results: Sequence[Result]) -> Table:
    head: tuple[str, ...]
    head = ("Policy", "Device", "Host", "Disk", "Hit rate", "TTFT p50", "p99", "Refused")
    rows: list[tuple[str, ...]] = []
    for result in results:
        setup, ttft = result.setup, result.ttft
        sizes = map(budget, (setup.device_cache, setup.host_cache, setup.disk_cache))
        times = (f"{ttft[rank]:,.3f} s" if ttft else "" for rank in ("p50", "p99"))
        refused = f"{sum(result.refused.values()):,}"
        rows.append((setup.policy, *sizes, f"{result.hit_rate:.2%}", *times, refused))
    if (workers := results[0].setup.workers) == 1:
        return Table("Hit rate and time to first token", head, rows)
    pairs = zip(results, rows, strict=True)
    rows = [(result.setup.routing, *row, f"{result.busiest:.2f}") for result, row in pairs]
    # To fit a terminal, it leaves out the settings that are the same in every row.
    columns = list(zip(("Routing", *head, "Busiest"), *rows, strict=True))
    columns = [each for n, each in enumerate(columns) if not 0 < n < 5 or len(set(each[1:])) > 1]
    head, *rows = zip(*columns, strict=True)
    return Table(f"{workers} workers. The busiest one's load is over the mean", head, rows)


def details(result: Result) -> list[Table]:
    tokens = {f"restored from {tier}": count for tier, count in result.restored.items()}
    tokens |= {f"computed: {cause}": count for cause, count in result.computed.items()}
    moved: list[tuple[str, ...]] = [
        (str(each.state), each.source, each.target, format_size(each.bytes))
        for each in result.moved
    ]
    baseline = result.every_turn_bytes
    tables = [
        Table(
            "Prompt tokens",
            ("Source", "Tokens", "Share"),
            [(k, f"{n:,}", f"{n / result.prompt_tokens:.2%}") for k, n in tokens.items()],
        ),
        Table("Bytes moved", ("Class", "From", "To", "Bytes"), moved),
        Table(
            "Bytes written",
            ("Tier", "Written", "Every class at every turn", "Share"),
            [
                (tier, format_size(size), format_size(baseline), f"{size / max(1, baseline):.0%}")
                for tier, size in result.written.items()
            ],
        ),
        Table(
            "Requests not served, counted as misses",
            ("Reason", "Requests"),
            [(why, f"{count:,}") for why, count in result.refused.items()],
        ),
    ]
    return [table for table in tables if table.rows]


def answer(results: Sequence[Result], target: float) -> list[str]:
    if target > results[0].ceiling:
        return [f"No budget reaches {target:.2%}: the ceiling is {results[0].ceiling:.2%}."]
    if least := enough(results, target):
        options = [f"{label(result.setup)}: {result.hit_rate:.2%}" for result in least]
        return [f"The least budgets tried that reach {target:.2%}:", *options]
    best = max(results, key=lambda result: result.hit_rate)
    found = f"{best.hit_rate:.2%}, with {label(best.setup)}"
    return [f"No budget tried reaches {target:.2%}. The best is {found}."]
