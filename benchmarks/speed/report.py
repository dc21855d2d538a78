"""Writes the speed benchmark's results as Markdown and as a plot."""

from collections.abc import Iterator
from typing import Any, NamedTuple
from xml.sax.saxutils import escape

from benchmarks.common.cli import table_head, table_row

Results = dict[str, Any]
WIDTHS = {16: "16-bit", 8: "8-bit"}
PROMPT = 512  # tokens in a timed prefill
STREAMS = 8


class Rate(NamedTuple):
    """One kind of measured rate, with what is needed to work out the cost of its tokens."""

    label: str
    model: str = "large"
    is_prefill: bool = False
    batch: int = 1  # tokens that share one read of the weights
    depth: int = 0  # tokens of history that the average token attends to


def _rates(depth: int) -> dict[str, Rate]:
    return {
        "prefill": Rate(f"Prefill of {PROMPT}", is_prefill=True, batch=PROMPT, depth=PROMPT // 2),
        "deep prefill": Rate(
            f"Prefill of {depth:,}", is_prefill=True, batch=PROMPT, depth=depth // 2
        ),
        "decode": Rate("Decode at depth 0"),
        "deep decode": Rate(f"Decode at depth {depth:,}", depth=depth),
        "streams": Rate(f"Decode, {STREAMS} streams", batch=STREAMS),
        "small": Rate("SmolLM2 decode", model="small"),
    }


def _measured_rates(results: Results) -> Iterator[tuple[Rate, int, float, float | None]]:
    """Yield each rate that was measured: its kind, its bits, warmturn's figure and llama.cpp's."""
    for name, rate in _rates(results["depth"]).items():
        for bits in WIDTHS:
            if pair := results.get(f"{name}/{bits}"):
                yield rate, bits, pair["warmturn"], pair.get("llama.cpp")


def _share_of_ceilings(results: Results, rate: Rate, bits: int, tokens_a_second: float) -> str:
    """Return the shares of the machine's arithmetic and memory bandwidth that a rate uses."""
    if "ceilings" not in results:
        return ""
    ceilings = results["ceilings"]
    model = results["demands"][rate.model]
    weights = model["body"]
    state_bytes = rate.depth * model["bytes_per_key"] + model["state_bytes"]
    if not rate.is_prefill:
        # Each decoded token needs logits, and belongs to a sequence with a state of its own.
        weights += model["head"]
        state_bytes *= rate.batch
    operations = 2 * (weights + rate.depth * model["products_per_key"])
    bytes_read = (weights * bits / 8 + state_bytes) / rate.batch
    fastest = max(ceilings["float32"], ceilings["bfloat16"])
    if bits == 8:
        fastest = max(fastest, ceilings["int8"])
    arithmetic = tokens_a_second * operations / fastest
    memory = tokens_a_second * bytes_read / ceilings["read"]
    return f"{arithmetic:.0%} / {memory:.0%}"


def _table(titles: list[str], rows: list[list[str]]) -> str:
    """Return a Markdown table, or nothing if it would have no rows."""
    if not rows:
        return ""
    return "\n".join([table_head(titles), *map(table_row, rows)])


def _sessions_table(results: Results) -> str:
    rows = []
    for bits, width in WIDTHS.items():
        for server, totals in results.get(f"sessions/{bits}", {}).items():
            seconds = f"{totals['seconds']:.1f}"
            peak = f"{totals['peak'] / 2**30:.1f} GiB"
            rows.append([f"{server}, {width}", seconds, f"{totals['avoidable']:,}", peak])
    return _table(["Agent sessions", "Seconds", "Avoidable tokens", "Peak memory"], rows)


def _rates_table(results: Results) -> str:
    rows = []
    for rate, bits, ours, peer in _measured_rates(results):
        label = f"{rate.label}, {WIDTHS[bits]}"
        our_share = _share_of_ceilings(results, rate, bits, ours)
        if peer is None:
            rows.append([label, f"{ours:.1f}", "", "", our_share, ""])
            continue
        peer_share = _share_of_ceilings(results, rate, bits, peer)
        ratio = f"{ours / peer:.2f}"
        rows.append([label, f"{ours:.1f}", f"{peer:.1f}", ratio, our_share, peer_share])
    titles = ["Tokens a second", "warmturn", "llama.cpp", "Ratio"]
    titles += ["warmturn's arithmetic / memory", "llama.cpp's arithmetic / memory"]
    return _table(titles, rows)


def _speculation_table(results: Results) -> str:
    rows = [
        [
            f"N-gram speculation, {task}",
            f"{result['ngram']:.1f}",
            f"{result['plain']:.1f}",
            f"{result['ngram'] / result['plain']:.2f}",
            str(result["tokens"]),
            f"{result['copied']:.0%}",
            "yes" if result["same"] else "no",
        ]
        for task, result in results.get("speculation", {}).items()
    ]
    titles = ["SmolLM2, tokens a second", "With", "Without", "Ratio"]
    titles += ["Reply tokens", "Copied from the prompt", "Same reply"]
    return _table(titles, rows)


def _ceilings_sentence(results: Results) -> str:
    if not (ceilings := results.get("ceilings")):
        return ""
    rates = [f"{ceilings[dtype] / 1e9:.0f} in {dtype}" for dtype in ("float32", "bfloat16", "int8")]
    return (
        f"Ceilings on {results['threads']} threads, in billions of operations a second: "
        f"{', '.join(rates)}. Memory is read at {ceilings['read'] / 1e9:.1f} GB/s."
    )


def markdown(results: Results) -> str:
    sections = (_sessions_table, _rates_table, _ceilings_sentence, _speculation_table)
    return "\n\n".join(text for section in sections if (text := section(results)))


def _speedups(results: Results) -> dict[str, float]:
    """Return how many times as fast as its peer warmturn is, by the label of each comparison."""
    speedups = {}
    for bits, width in WIDTHS.items():
        if pair := results.get(f"sessions/{bits}"):
            speedup = pair["llama.cpp"]["seconds"] / pair["warmturn"]["seconds"]
            speedups[f"Agent sessions, {width}"] = speedup
    for rate, bits, ours, peer in _measured_rates(results):
        if peer is not None:
            speedups[f"{rate.label}, {WIDTHS[bits]}"] = ours / peer
    for task, result in results.get("speculation", {}).items():
        speedups[f"N-gram speculation, {task}"] = result["ngram"] / result["plain"]
    return speedups


def plot(results: Results) -> str:
    """Return an SVG with one bar for each comparison, and a dashed line at equal speed."""
    speedups = _speedups(results)
    left = 230
    top = 50
    row_height = 22
    longest_bar = 400
    bottom = top + row_height * len(speedups)
    unit = longest_bar / max([1, *speedups.values()])
    shapes = [
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="20" font-weight="bold">Times as fast as llama.cpp</text>',
        '<text x="12" y="37" fill="#555">Speculation is compared with warmturn without it.</text>',
    ]
    for row, (label, speedup) in enumerate(speedups.items()):
        y = top + row_height * row
        shapes += [
            f'<text x="{left - 8}" y="{y + 15}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{left}" y="{y + 4}" width="{speedup * unit:.1f}" height="14" '
            'fill="#4c8fc9"/>',
            f'<text x="{left + longest_bar + 10}" y="{y + 15}">{speedup:.2f}</text>',
        ]
    shapes += [
        f'<path d="M{left + unit:.1f} {top}V{bottom}" stroke="#555" stroke-dasharray="2 3"/>',
        f'<text x="{left + unit:.1f}" y="{bottom + 14}" text-anchor="middle">1</text>',
    ]
    size = f'width="690" height="{bottom + 24}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *shapes, "</svg>\n"])
