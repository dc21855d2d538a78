"""Formats simulation results as lines and tables of text, for the terminal and the HTML report."""

from collections.abc import Sequence
from typing import NamedTuple

from warmturn.settings import Settings, format_size
from warmturn.sim.result import Result
from warmturn.sim.setup import Setup
from warmturn.sim.sizing import enough
from warmturn.sim.traces.trace import Trace

_SETTING_COLUMNS = ("Policy", "Device", "Host", "Disk")
_RESULT_COLUMNS = ("Hit rate", "TTFT p50", "p99", "Refused")
_CLOSED_LOOP_COLUMNS = ("Turns/h", "Hit rate", "TTFT mean", "p50", "p99", "Refused")


class Table(NamedTuple):
    title: str
    head: tuple[str, ...]
    rows: list[tuple[str, ...]]


def tier_budgets(setup: Setup) -> dict[str, int]:
    return {"device": setup.device_cache, "host": setup.host_cache, "disk": setup.disk_cache}


def format_budget(size: int) -> str:
    return format_size(size) if size else "0"


def label(setup: Setup, without_tier: str | None = None) -> str:
    """Describe a run's budgets and policy, and its workers and routing if it has several."""
    parts = [
        f"{tier} {format_budget(size)}"
        for tier, size in tier_budgets(setup).items()
        if tier != without_tier
    ]
    parts.append(_policy_name(setup))
    if setup.workers > 1:
        parts += [f"{setup.workers} workers", setup.routing]
    return ", ".join(parts)


def _policy_name(setup: Setup) -> str:
    """Name the policy, and the scheduling too unless that is the default."""
    if setup.scheduling == Settings.scheduling:
        return setup.policy
    return f"{setup.policy}, {setup.scheduling}"


def headline(trace: Trace, model: str, result: Result) -> list[str]:
    """Return the opening lines: the workload, its ceiling, and the machine that is assumed."""
    machine = result.setup.machine
    lines = [
        f"{trace.name} on {model}: {len(result.hits):,} requests, "
        f"{result.prompt_tokens:,} prompt tokens.",
        f"A cache that lost nothing would hit {result.ceiling:.2%} of them (the ceiling).",
        f"Times are estimates, for {machine.flops / 1e12:g} TFLOPS and "
        f"{machine.memory_rate / 1e9:g}, {machine.host_rate / 1e9:g} and "
        f"{machine.disk_rate / 1e9:g} GB/s from device, host and disk.",
    ]
    if result.working_set is not None:
        lines.append(f"The active sessions' state averaged {format_size(result.working_set)}.")
    if result.recorded_hit_rate is not None:
        lines.append(f"The server that recorded the trace hit {result.recorded_hit_rate:.2%}.")
    return lines


def overview(results: Sequence[Result]) -> Table:
    """Return a table with one row for each run."""
    workers = results[0].setup.workers
    rows = [_overview_cells(result) for result in results]
    head: tuple[str, ...]
    is_closed_loop = results[0].setup.closed_loop is not None
    measures = _CLOSED_LOOP_COLUMNS if is_closed_loop else _RESULT_COLUMNS
    # To fit a terminal, the wider tables leave out the settings that are the same in all rows.
    varying = [name for name in _SETTING_COLUMNS if len({row[name] for row in rows}) > 1]
    if workers > 1:
        title = f"{workers} workers. The busiest one's load is over the mean"
        head = ("Routing", *varying, *measures, "Busiest")
    elif is_closed_loop:
        title = "Turns per hour, hit rate and time to first token"
        head = (*varying, *measures)
    else:
        title = "Hit rate and time to first token"
        head = (*_SETTING_COLUMNS, *measures)
    return Table(title, head, [tuple(row[name] for name in head) for row in rows])


def _overview_cells(result: Result) -> dict[str, str]:
    """Return the text of every column that the overview may show for one run."""
    setup = result.setup
    ttft = {name: f"{seconds:,.3f} s" for name, seconds in result.ttft.items()}
    return {
        "Routing": setup.routing,
        "Policy": _policy_name(setup),
        "Device": format_budget(setup.device_cache),
        "Host": format_budget(setup.host_cache),
        "Disk": format_budget(setup.disk_cache),
        "Hit rate": f"{result.hit_rate:.2%}",
        "Turns/h": f"{result.turns_per_hour or 0:,.0f}",
        "TTFT mean": ttft.get("mean", ""),
        "TTFT p50": ttft.get("p50", ""),
        "p50": ttft.get("p50", ""),
        "p99": ttft.get("p99", ""),
        "Refused": f"{sum(result.refused.values()):,}",
        "Busiest": f"{result.busiest:.2f}",
    }


def details(result: Result) -> list[Table]:
    """Return the tables that break down one run, without any that is empty."""
    tables = [
        _prompt_tokens(result),
        _bytes_moved(result),
        _bytes_written(result),
        _refused(result),
    ]
    return [table for table in tables if table.rows]


def _prompt_tokens(result: Result) -> Table:
    by_source = {f"restored from {tier}": tokens for tier, tokens in result.restored.items()}
    by_source |= {f"computed: {cause}": tokens for cause, tokens in result.computed.items()}
    table = Table("Prompt tokens", ("Source", "Tokens", "Share"), [])
    for source, tokens in by_source.items():
        table.rows.append((source, f"{tokens:,}", f"{tokens / result.prompt_tokens:.2%}"))
    return table


def _bytes_moved(result: Result) -> Table:
    table = Table("Bytes moved", ("Class", "From", "To", "Bytes"), [])
    for moved in result.moved:
        table.rows.append((str(moved.state), moved.source, moved.target, format_size(moved.bytes)))
    return table


def _bytes_written(result: Result) -> Table:
    """Compare what each tier was written with what saving everything at every turn would write."""
    baseline = result.every_turn_bytes
    table = Table("Bytes written", ("Tier", "Written", "Every class at every turn", "Share"), [])
    for tier, size in result.written.items():
        share = size / max(1, baseline)
        table.rows.append((tier, format_size(size), format_size(baseline), f"{share:.0%}"))
    return table


def _refused(result: Result) -> Table:
    table = Table("Requests not served, counted as misses", ("Reason", "Requests"), [])
    for reason, count in result.refused.items():
        table.rows.append((reason, f"{count:,}"))
    return table


def answer(results: Sequence[Result], target: float) -> list[str]:
    """Return lines that say which budgets reach the target hit rate, or why none does."""
    if target > results[0].ceiling:
        return [f"No budget reaches {target:.2%}: the ceiling is {results[0].ceiling:.2%}."]
    if cheapest := enough(results, target):
        options = [f"{label(result.setup)}: {result.hit_rate:.2%}" for result in cheapest]
        return [f"The least budgets tried that reach {target:.2%}:", *options]
    best = max(results, key=lambda result: result.hit_rate)
    description = f"{best.hit_rate:.2%}, with {label(best.setup)}"
    return [f"No budget tried reaches {target:.2%}. The best is {description}."]
