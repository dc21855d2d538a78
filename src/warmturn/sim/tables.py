"""Formats simulation results as lines and tables of text, for the terminal and the HTML report."""

from collections.abc import Sequence
from typing import NamedTuple

from warmturn.settings import format_size
from warmturn.sim.answer import gpu_hours_a_day
from warmturn.sim.result import Result
from warmturn.sim.sizing import refusals
from warmturn.sim.study import Study
from warmturn.sim.wording import figure, format_budget, policy_name, tier_name, time_span

_SETTING_COLUMNS = ("Policy", "GPU", "RAM", "Disk")
_RESULT_COLUMNS = ("Hit rate", "TTFT p50", "p99", "Refused")
_CLOSED_LOOP_COLUMNS = ("Turns/h", "Hit rate", "TTFT mean", "p50", "p99", "Refused")
_TIME_COLUMNS = ("Load", "Recompute", "Other prefill")
_DAILY_COLUMN = "GPU h/day"  # left out if the traffic has no duration


class Table(NamedTuple):
    title: str
    head: tuple[str, ...]
    rows: list[tuple[str, ...]]


def background(study: Study, model: str) -> list[str]:
    """Return what the answer rests on: the workload, its ceiling, and the machine assumed."""
    result = study.chosen
    machine = result.setup.machine
    requests = "1 request" if len(result.hits) == 1 else f"{len(result.hits):,} requests"
    workload = f"{study.trace.name} on {model}: {requests}, {result.prompt_tokens:,} prompt tokens"
    if duration := result.times.duration:
        workload += f", over {time_span(duration)}. Figures for a day are scaled from that"
    lines = [
        f"{workload}.",
        f"A cache that lost nothing would hit {result.ceiling:.2%} of them (the ceiling).",
        f"Times are estimates, for {machine.flops / 1e12:g} TFLOPS and "
        f"{machine.memory_rate / 1e9:g}, {machine.host_rate / 1e9:g} and "
        f"{machine.disk_rate / 1e9:g} GB/s from GPU memory, RAM and disk.",
    ]
    if result.working_set is not None:
        lines.append(f"The active sessions' state averaged {format_size(result.working_set)}.")
    return [*lines, *study.trace.notes]


def overviews(results: Sequence[Result]) -> list[Table]:
    """Return two tables with a row for each run: of its hits, and of where its time goes."""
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
    keys = ("Routing", *varying) if workers > 1 else varying
    time_title = "Mean time that a request spends loading and computing its prompt"
    daily = (_DAILY_COLUMN,) if results[0].times.duration else ()
    heads = {title: head, time_title: (*keys, *_TIME_COLUMNS, *daily)}
    return [
        Table(title, head, [tuple(row[name] for name in head) for row in rows])
        for title, head in heads.items()
    ]


def _overview_cells(result: Result) -> dict[str, str]:
    """Return the text of every column that the overview may show for one run."""
    setup = result.setup
    ttft = {name: _seconds(seconds) for name, seconds in result.ttft.items()}
    times = result.times
    requests = len(result.hits)
    return {
        "Routing": setup.routing,
        "Policy": policy_name(setup),
        "GPU": format_budget(setup.device_cache),
        "RAM": format_budget(setup.host_cache),
        "Disk": format_budget(setup.disk_cache),
        "Hit rate": f"{result.hit_rate:.2%}",
        "Turns/h": f"{result.turns_per_hour or 0:,.0f}",
        "TTFT mean": ttft.get("mean", ""),
        "TTFT p50": ttft.get("p50", ""),
        "p50": ttft.get("p50", ""),
        "p99": ttft.get("p99", ""),
        "Refused": f"{sum(refusals(result).values()):,}",
        "Busiest": f"{result.busiest:.2f}",
        "Load": _seconds(times.load / requests),
        "Recompute": _seconds(times.recompute / requests),
        "Other prefill": _seconds((times.prefill - times.recompute) / requests),
        _DAILY_COLUMN: _gpu_hours(result, times.prefill),
    }


def _seconds(seconds: float) -> str:
    return f"{seconds:,.3f} s"


def _gpu_hours(result: Result, seconds: float) -> str:
    hours = gpu_hours_a_day(result, seconds)
    return "" if hours is None else figure(hours)


def details(result: Result) -> list[Table]:
    """Return the tables that break down one run, without any that is empty."""
    tables = [
        _restored(result),
        _computed(result),
        _bytes_moved(result),
        _bytes_written(result),
        _refused(result),
    ]
    return [table for table in tables if table.rows]


def _restored(result: Result) -> Table:
    """Set the time that each tier's loads took beside that of computing the same tokens."""
    head = ("From", "Tokens", "Share", "Time to load", "Time to recompute")
    table = Table("Prompt tokens restored", head, [])
    for tier, tokens in result.restored.items():
        load = _seconds(result.times.loading.get(tier, 0))
        recompute = _seconds(result.times.spared.get(tier, 0))
        table.rows.append((tier_name(tier), *_tokens_and_share(result, tokens), load, recompute))
    return table


def _computed(result: Result) -> Table:
    daily = (_DAILY_COLUMN,) if result.times.duration else ()
    table = Table("Prompt tokens computed", ("Cause", "Tokens", "Share", "Time", *daily), [])
    for cause, tokens in result.computed.items():
        seconds = result.times.computing.get(cause, 0)
        costs = [_seconds(seconds)]
        if daily:
            costs.append(_gpu_hours(result, seconds))
        table.rows.append((cause, *_tokens_and_share(result, tokens), *costs))
    return table


def _tokens_and_share(result: Result, tokens: int) -> tuple[str, str]:
    return f"{tokens:,}", f"{tokens / result.prompt_tokens:.2%}"


def _bytes_moved(result: Result) -> Table:
    table = Table("Bytes moved", ("Class", "From", "To", "Bytes"), [])
    for moved in result.moved:
        tiers = (tier_name(moved.source), tier_name(moved.target))
        table.rows.append((str(moved.state), *tiers, format_size(moved.bytes)))
    for state, size in result.broadcast.items():
        table.rows.append((state, tier_name("device"), "other GPUs", format_size(size)))
    return table


def _bytes_written(result: Result) -> Table:
    """Compare what each tier was written with what saving everything at every turn would write."""
    baseline = result.every_turn_bytes
    table = Table("Bytes written", ("Tier", "Written", "Every class at every turn", "Share"), [])
    for tier, size in result.written.items():
        share = size / max(1, baseline)
        table.rows.append(
            (tier_name(tier), format_size(size), format_size(baseline), f"{share:.0%}")
        )
    return table


def _refused(result: Result) -> Table:
    table = Table("Requests not served, counted as misses", ("Reason", "Requests"), [])
    for reason, count in result.refused.items():
        table.rows.append((reason, f"{count:,}"))
    return table
