"""Line and bar charts as inline SVG, so that a report needs no script and no network."""

from collections.abc import Callable, Mapping, Sequence
from html import escape
from math import ceil, floor, log10

_COLOURS = "#0072b2 #d55e00 #009e73 #cc79a7 #e69f00 #56b4e9 #8c6d31 #7f7f7f #6a3d9a".split()  # noqa: SIM905
_DASHES = ("none", "7 3", "2 3")
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 520, 280, 64, 36, 14, 32

Format = Callable[[float], str]


def lines(
    title: str,
    series: Mapping[str, Sequence[tuple[int, float]]],
    x_text: Callable[[int], str],
    y_text: Format,
    levels: Mapping[str, float],
) -> str:
    """`x` is on a log scale, with 0 at the left edge. `levels` are drawn as rules."""
    xs = sorted({x for points in series.values() for x, _ in points})
    floor_x = min(x for x in xs if x) / 2
    ticks = _ticks([*(y for points in series.values() for _, y in points), *levels.values()])
    right, bottom = _WIDTH - _RIGHT, _HEIGHT - _BOTTOM

    def across(x: int) -> float:
        first = xs[0] or floor_x
        return _LEFT + (right - _LEFT) * log10((x or floor_x) / first) / log10(xs[-1] / first)

    def down(y: float) -> float:
        return bottom - (bottom - _TOP) * (y - ticks[0]) / (ticks[-1] - ticks[0])

    def rule(y: float, kind: str) -> str:
        return f'<path class="{kind}" d="M{_LEFT} {down(y):.1f}H{right}"/>'

    parts = [rule(y, "grid") + _text(_LEFT - 8, down(y) + 4, y_text(y), "end") for y in ticks]
    for number, (name, y) in enumerate(levels.items()):
        parts.append(rule(y, "level") + _text(_LEFT + 4 + 70 * number, down(y) - 4, name, "start"))
    shown = -_WIDTH * 1.0
    for x in xs:
        if across(x) - shown > 62:
            shown = across(x)
            parts.append(_text(shown, bottom + 20, x_text(x), "middle"))
    for number, (name, points) in enumerate(series.items()):
        colour, dashes = _colour(number), _DASHES[number // len(_COLOURS) % len(_DASHES)]
        path = " ".join(f"{across(x):.1f},{down(y):.1f}" for x, y in sorted(points))
        style = f'fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"'
        parts.append(f'<polyline points="{path}" {style}/>')
        for x, y in points:
            tip = f"<title>{escape(f'{name}; {x_text(x)}: {y_text(y)}')}</title>"
            where = f'cx="{across(x):.1f}" cy="{down(y):.1f}"'
            parts.append(f'<circle {where} r="3.5" fill="{colour}">{tip}</circle>')
    return _figure(title, _WIDTH, _HEIGHT, parts, list(series))


def bars(title: str, rows: Mapping[str, Mapping[str, float]], text: Format) -> str:
    """One stacked bar for each row."""
    names = list(dict.fromkeys(name for row in rows.values() for name in row))
    longest = max(sum(row.values()) for row in rows.values()) or 1
    parts, left, room = [], 390, 610
    for number, (label, row) in enumerate(rows.items()):
        x, y = float(left), 6 + 24 * number
        parts.append(_text(left - 8, y + 13, label, "end"))
        for name in (name for name in names if name in row):
            width, colour = room * row[name] / longest, _colour(names.index(name))
            tip = f"<title>{escape(f'{name}: {text(row[name])}')}</title>"
            box = f'x="{x:.1f}" y="{y}" width="{width:.1f}" height="18"'
            parts.append(f'<rect {box} fill="{colour}">{tip}</rect>')
            x += width
        parts.append(_text(x + 6, y + 13, text(sum(row.values())), "start"))
    return _figure(title, 2 * _WIDTH + 24, 12 + 24 * len(rows), parts, names)


def _ticks(values: Sequence[float]) -> list[float]:
    """Round numbers that span the values."""
    low, high = min(values), max(values)
    rough = max(high - low, high / 100, 1e-3) / 4
    power = 10.0 ** floor(log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = floor(low / step)
    return [step * number for number in range(first, max(first + 1, ceil(high / step)) + 1)]


def _colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _figure(title: str, width: int, height: int, parts: list[str], names: list[str]) -> str:
    keys = "".join(
        f'<li><i style="background:{_colour(number)}"></i>{escape(name)}</li>'
        for number, name in enumerate(names)
    )
    return (
        f'<figure style="width:{width}px"><figcaption>{escape(title)}</figcaption>'
        f'<svg role="img" aria-label="{escape(title)}" viewBox="0 0 {width} {height}">'
        f"{''.join(parts)}</svg><ul>{keys}</ul></figure>"
    )
