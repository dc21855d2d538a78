"""The figures of each engine, and their table."""

from dataclasses import dataclass, field

from benchmarks.common.cli import table_head, table_row


@dataclass
class Figures:
    """One engine's results on one model, by case. Rates are tokens a second, over all streams."""

    prefill: dict[str, float] = field(default_factory=dict)
    decode: dict[str, float] = field(default_factory=dict)
    whole_ms: dict[str, float] = field(default_factory=dict)
    first_token_ms: dict[str, float] = field(default_factory=dict)
    # The largest difference from transformers, among the 20 likeliest first tokens.
    logprob_gap: dict[str, float] = field(default_factory=dict)
    # Turns that did not find their state where they should have. Their times are left out.
    misses: list[str] = field(default_factory=list)


# A field of `Figures`, the title of its rows, and the format of its numbers.
_GROUPS = (
    ("prefill", "Prefill, {} (tokens/s)", ",.0f"),
    ("decode", "Decode, {} (tokens/s)", ",.0f"),
    ("whole_ms", "Whole request, {} (ms)", ",.0f"),
    ("first_token_ms", "First token, {} (ms)", ",.1f"),
    ("logprob_gap", "Logprob gap, {}", ".3f"),
)


def table(name: str, engines: dict[str, Figures], ceiling: Figures) -> str:
    """Return a Markdown table, in which each figure is followed by its share of the ceiling."""
    lines = [table_head([name, *engines, "ceiling"])]
    for group, title, style in _GROUPS:
        columns = [getattr(figures, group) for figures in engines.values()]
        best = getattr(ceiling, group)
        for case in dict.fromkeys(case for column in columns for case in column):
            is_time = group.endswith("_ms")
            cells = [_cell(column.get(case), best.get(case), style, is_time) for column in columns]
            limit = _cell(best.get(case), None, style, is_time)
            lines.append(table_row([title.format(case), *cells, limit]))
    for engine, figures in engines.items():
        lines += [f"{engine} missed {miss}" for miss in figures.misses]
    return "\n".join(lines)


def _cell(value: float | None, best: float | None, style: str, is_time: bool) -> str:
    if value is None:
        return ""
    if best is None:
        return format(value, style)
    share = best / value if is_time else value / best
    return f"{value:{style}} ({share:.0%})"
