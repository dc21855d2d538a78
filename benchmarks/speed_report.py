"""The speed benchmark's results as Markdown and as a plot."""

from typing import Any, NamedTuple
from xml.sax.saxutils import escape

Results = dict[str, Any]
WIDTHS = {16: "16-bit", 8: "8-bit"}
PROMPT, STREAMS = 512, 8


class Figure(NamedTuple):
    label: str
    targets: dict[int, float]
    model: str = "large"
    # The tokens that share one read of the weights, and the average history that each reads.
    prefill: bool = False
    together: int = 1
    depth: int = 0


def figures(depth: int) -> dict[str, Figure]:
    level = {16: 1.0, 8: 1.0}
    return {
        "sessions": Figure("Agent sessions, seconds", {16: 0.6, 8: 0.45}),
        "prefill": Figure(
            f"Prefill of {PROMPT}", {16: 1.2, 8: 1.6}, "large", True, PROMPT, PROMPT // 2
        ),
        "deep prefill": Figure(f"Prefill of {depth:,}", {}, "large", True, PROMPT, depth // 2),
        "decode": Figure("Decode at depth 0", level),
        "deep decode": Figure(f"Decode at depth {depth:,}", level, depth=depth),
        "streams": Figure(f"Decode, {STREAMS} streams", {16: 1.2, 8: 1.2}, together=STREAMS),
        "small": Figure("SmolLM2 decode", {16: 0.8, 8: 0.8}, "small"),
    }


class Row(NamedTuple):
    label: str
    ours: float
    peer: float | None
    target: float | None
    is_time: bool = False
    shares: tuple[str, str] = ("", "")

    @property
    def met(self) -> bool:
        if not (self.peer and self.target):
            return True
        ratio = self.ours / self.peer
        return ratio <= self.target if self.is_time else ratio >= self.target


def _shares(results: Results, figure: Figure, width: int, rate: float | None) -> str:
    if not rate or "ceilings" not in results:
        return ""
    top, model = results["ceilings"], results["demands"][figure.model]
    weights = model["body"] + (0 if figure.prefill else model["head"])
    operations = 2 * (weights + figure.depth * model["products_per_key"])
    state = figure.depth * model["bytes_per_key"] + model["state_bytes"]
    read = (weights * width / 8 + state * (1 if figure.prefill else figure.together)) / (
        figure.together
    )
    fastest = max(top["float32"], top["bfloat16"], top["int8"] if width == 8 else 0)
    return f"{rate * operations / fastest:.0%} / {rate * read / top['read']:.0%}"


def _against_llama(results: Results) -> list[Row]:
    rows = []
    for name, figure in figures(results["depth"]).items():
        for width, suffix in WIDTHS.items():
            if not (pair := results.get(f"{name}/{width}")):
                continue
            ours, peer = pair["warmturn"], pair.get("llama.cpp")
            label, target = f"{figure.label}, {suffix}", figure.targets.get(width)
            if name == "sessions":
                rows.append(Row(label, ours["seconds"], peer["seconds"], target, is_time=True))
            else:
                shares = (_shares(results, figure, width, rate) for rate in (ours, peer))
                rows.append(Row(label, ours, peer, target, shares=(next(shares), next(shares))))
    return rows


def _speculation(results: Results) -> list[Row]:
    return [
        Row(f"N-gram speculation, {name}", found["ngram"], found["plain"], target)
        for name, target in (("copy", 1.5), ("prose", 0.97))
        if (found := results.get("speculation", {}).get(name))
    ]


def _cells(row: Row) -> list[str]:
    peer = [f"{row.peer:.1f}", f"{row.ours / row.peer:.2f}"] if row.peer else ["", ""]
    target = f"{'≤' if row.is_time else '≥'} {row.target}" if row.target else ""
    return [row.label, f"{row.ours:.1f}", *peer, target + ("" if row.met else ", missed")]


def _table(head: list[str], rows: list[list[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""


def markdown(results: Results) -> str:
    head = ["Tokens a second", "warmturn", "llama.cpp", "Ratio", "Target"]
    head += ["warmturn, of arithmetic / memory ceiling", "llama.cpp, the same"]
    parts = [_table(head, [[*_cells(row), *row.shares] for row in _against_llama(results)])]
    sessions = [
        [f"{name}, {suffix}", f"{found['avoidable']:,}", f"{found['peak'] / 2**30:.1f} GiB"]
        for width, suffix in WIDTHS.items()
        for name, found in results.get(f"sessions/{width}", {}).items()
    ]
    parts.append(_table(["Agent sessions", "Avoidable tokens", "Peak memory"], sessions))
    replies = zip(_speculation(results), results.get("speculation", {}).values(), strict=True)
    head = ["SmolLM2, tokens a second", "With", "Without", "Ratio", "Target"]
    head += ["Reply tokens", "Copied from the prompt", "Same reply"]
    drafted = [
        [*_cells(row), str(it["tokens"]), f"{it['copied']:.0%}", "yes" if it["same"] else "no"]
        for row, it in replies
    ]
    parts.append(_table(head, drafted))
    if top := results.get("ceilings"):
        rates = ", ".join(f"{top[n] / 1e9:.0f} in {n}" for n in ("float32", "bfloat16", "int8"))
        parts.append(
            f"Ceilings on {results['threads']} threads, in billions of operations a second: "
            f"{rates}. Memory is read at {top['read'] / 1e9:.1f} GB/s."
        )
    return "\n\n".join(filter(None, parts))


def plot(results: Results) -> str:
    """One bar a row: how many times as fast as its peer. A tick marks the target."""
    rows = [row for row in _against_llama(results) + _speculation(results) if row.peer]
    gains = [(row.ours / row.peer) ** (-1 if row.is_time else 1) for row in rows]
    goals = [row.target and row.target ** (-1 if row.is_time else 1) for row in rows]
    left, top, pitch = 230, 50, 22
    unit = 400 / max([1, *gains, *filter(None, goals)])
    bottom = top + pitch * len(rows)
    shapes = [
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="20" font-weight="bold">Times as fast as llama.cpp</text>',
        '<text x="12" y="37" fill="#555">Ticks are targets, and orange bars miss theirs. '
        "Speculation is against warmturn without it.</text>",
    ]
    for index, (row, gain, goal) in enumerate(zip(rows, gains, goals, strict=True)):
        y, label = top + pitch * index, escape(row.label.replace(", seconds", ""))
        shapes += [
            f'<text x="{left - 8}" y="{y + 15}" text-anchor="end">{label}</text>',
            f'<rect x="{left}" y="{y + 4}" width="{gain * unit:.1f}" height="14" '
            f'fill="{"#4c8fc9" if row.met else "#e69f00"}"/>',
            f'<text x="{left + 410}" y="{y + 15}">{gain:.2f}</text>',
        ]
        if goal:
            shapes.append(f'<path d="M{left + goal * unit:.1f} {y + 1}v20" stroke="black"/>')
    shapes += [
        f'<path d="M{left + unit:.1f} {top}V{bottom}" stroke="#555" stroke-dasharray="2 3"/>',
        f'<text x="{left + unit:.1f}" y="{bottom + 14}" text-anchor="middle">1</text>',
    ]
    size = f'width="690" height="{bottom + 24}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *shapes, "</svg>\n"])
