"""One self-contained HTML page for a sweep."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from html import escape

from warmturn.sim import plots, tables
from warmturn.sim.result import Result
from warmturn.sim.traces.trace import Trace

_TIERS = ("device", "host", "disk")
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 1064px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
p { margin: .25rem 0 }
.answer { border-left: 4px solid #0072b2; background: #0072b218; padding: .6rem 1rem;
  margin: 1rem 0 }
.row { display: flex; flex-wrap: wrap; gap: 24px; margin: 1.5rem 0; align-items: start }
figure { margin: 0; max-width: 100% }
figcaption, caption { font-weight: 600; text-align: left }
figure ul { display: flex; flex-wrap: wrap; gap: 0 1rem; list-style: none; margin: 0; padding: 0;
  font-size: 13px }
figure i { display: inline-block; width: .8em; height: .8em; margin-right: .4em }
text { font-size: 12px; fill: currentColor }
.grid { stroke: #8884 }
.level { stroke: currentColor; stroke-dasharray: 4 4 }
.table { max-width: 100%; overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: .2rem .7rem; text-align: right; border-bottom: 1px solid #8884 }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
summary { cursor: pointer }
"""


def render(trace: Trace, model: str, results: Sequence[Result], target: float | None) -> str:
    causes = {
        tables.label(result.setup): {
            cause: tokens / result.prompt_tokens for cause, tokens in result.computed.items()
        }
        for result in results
    }
    body = ["<h1>Cache simulation</h1>", _paragraphs(tables.headline(trace, model, results[0]))]
    if target:
        body.append(f'<div class="answer">{_paragraphs(tables.answer(results, target))}</div>')
    figures = [figure for tier in _TIERS for figure in _curves(results, tier, target)]
    figures.append(plots.bars("Prompt tokens computed, by cause", causes, _percent))
    body += [_row(figures), _row([_table(tables.overview(results))]), "<h2>Each run</h2>"]
    for result in results:
        summary = f"<summary>{escape(tables.label(result.setup))}</summary>"
        content = _row(map(_table, tables.details(result)))
        body.append(f"<details{' open' * (len(results) == 1)}>{summary}{content}</details>")
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>warmturn: {escape(trace.name)}</title><style>{_STYLE}</style>\n"
        + "\n".join(body)
        + "\n</html>\n"
    )


def _curves(results: Sequence[Result], tier: str, target: float | None) -> Iterator[str]:
    """Plots against one tier's budget, with a line for each setting of all else."""
    groups: dict[str, dict[int, Result]] = defaultdict(dict)
    for result in results:
        sizes = {name: getattr(result.setup, f"{name}_cache") for name in _TIERS}
        size = sizes.pop(tier)
        others = (f"{name} {tables.budget(other)}" for name, other in sizes.items())
        groups[", ".join((*others, tables.rules(result.setup)))][size] = result
    groups = {name: group for name, group in groups.items() if len(group) > 1}
    if not groups:
        return
    levels = {"ceiling": results[0].ceiling} | ({"target": target} if target else {})
    hits = {name: [(x, r.hit_rate) for x, r in group.items()] for name, group in groups.items()}
    yield plots.lines(f"Hit rate by {tier} cache", hits, tables.budget, _percent, levels)
    if all(result.ttft for result in results):
        waits = {n: [(x, r.ttft["mean"]) for x, r in group.items()] for n, group in groups.items()}
        title = f"Estimated mean time to first token by {tier} cache"
        yield plots.lines(title, waits, tables.budget, lambda y: f"{y:.4g} s", {})


def _percent(share: float) -> str:
    return f"{share:.1%}"


def _paragraphs(lines: Iterable[str]) -> str:
    return "".join(f"<p>{escape(line)}</p>" for line in lines)


def _row(blocks: Iterable[str]) -> str:
    return f'<div class="row">{"".join(blocks)}</div>'


def _table(table: tables.Table) -> str:
    def cells(tag: str, texts: Iterable[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts) + "</tr>"

    rows = cells("th", table.head) + "".join(cells("td", row) for row in table.rows)
    return f'<div class="table"><table><caption>{escape(table.title)}</caption>{rows}</table></div>'
