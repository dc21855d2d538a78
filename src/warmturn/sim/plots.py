"""Draws line and bar charts as inline SVG, so that a report needs no script and no network."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from html import escape
from math import ceil, floor, log10

_COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"),
    *("#56b4e9", "#8c6d31", "#7f7f7f", "#6a3d9a"),
)
_DASHES = ("none", "7 3", "2 3")  # the next is used each time that the colours run out

# A line chart's size, and the edges of its plotting area. All lengths are in pixels.
_WIDTH = 520
_HEIGHT = 280
_LEFT = 64
_RIGHT = _WIDTH - 36
_TOP = 14
_BOTTOM = _HEIGHT - 32
_LABEL_GAP = 8  # between a label and the axis or bar on its right
_X_LABEL_SPACING = 62  # the least distance between two labels on the x axis
_LEVEL_LABEL_SPACING = 70
_Y_INTERVALS = 4  # the y axis has about this many

# A bar chart is as wide as two line charts and the gap between them.
_BARS_WIDTH = 2 * _WIDTH + 24
_BARS_LEFT = 390
_BARS_MARGIN = 6
_LONGEST_BAR = 610
_BAR_HEIGHT = 18
_BAR_SPACING = 24
_BAR_BASELINE = 13  # from the top of a bar to the baseline of its labels

Format = Callable[[float], str]


def lines(
    title: str,
    series: Mapping[str, Sequence[tuple[int, float]]],
    x_text: Callable[[int], str],
    y_text: Format,
    levels: Mapping[str, float],
) -> str:
    """Return a line chart of named series of (x, y) points, with a labelled rule at each level.

    The x axis has a log scale. An x of 0 is drawn at the left edge.
    """
    all_points = [point for points in series.values() for point in points]
    xs = sorted({x for x, _ in all_points})
    axes = _Axes(xs, [y for _, y in all_points] + list(levels.values()))
    parts = [*_y_axis(axes, y_text, levels), *_x_axis(axes, xs, x_text)]
    for index, (name, points) in enumerate(series.items()):
        colour = _colour(index)
        dashes = _DASHES[index // len(_COLOURS) % len(_DASHES)]
        path = " ".join(f"{axes.x_pixel(x):.1f},{axes.y_pixel(y):.1f}" for x, y in sorted(points))
        style = f'fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"'
        parts.append(f'<polyline points="{path}" {style}/>')
        for x, y in points:
            tooltip = _tooltip(f"{name}; {x_text(x)}: {y_text(y)}")
            centre = f'cx="{axes.x_pixel(x):.1f}" cy="{axes.y_pixel(y):.1f}"'
            parts.append(f'<circle {centre} r="3.5" fill="{colour}">{tooltip}</circle>')
    return _figure(title, _WIDTH, _HEIGHT, parts, list(series))


def bars(title: str, rows: Mapping[str, Mapping[str, float]], text: Format) -> str:
    """Return a chart with one stacked bar for each row. A row maps its segments' names to sizes."""
    names = list(dict.fromkeys(name for row in rows.values() for name in row))
    largest_total = max(sum(row.values()) for row in rows.values()) or 1
    parts = []
    for row_index, (label, row) in enumerate(rows.items()):
        x = float(_BARS_LEFT)
        y = _BARS_MARGIN + _BAR_SPACING * row_index
        parts.append(_text(_BARS_LEFT - _LABEL_GAP, y + _BAR_BASELINE, label, "end"))
        for name_index, name in enumerate(names):
            if name not in row:
                continue
            width = _LONGEST_BAR * row[name] / largest_total
            tooltip = _tooltip(f"{name}: {text(row[name])}")
            box = f'x="{x:.1f}" y="{y}" width="{width:.1f}" height="{_BAR_HEIGHT}"'
            parts.append(f'<rect {box} fill="{_colour(name_index)}">{tooltip}</rect>')
            x += width
        parts.append(_text(x + _BARS_MARGIN, y + _BAR_BASELINE, text(sum(row.values())), "start"))
    height = 2 * _BARS_MARGIN + _BAR_SPACING * len(rows)
    return _figure(title, _BARS_WIDTH, height, parts, names)


class _Axes:
    """Maps a line chart's values to pixels. It owns the range of each axis."""

    def __init__(self, ascending_xs: Sequence[int], ys: Sequence[float]) -> None:
        # A log scale has no 0, so 0 is drawn where half of the smallest other x would be.
        self._x_for_zero = min(x for x in ascending_xs if x) / 2
        self._first_x = ascending_xs[0] or self._x_for_zero
        self._last_x = ascending_xs[-1]
        self.y_ticks = _ticks(ys)

    def x_pixel(self, x: int) -> float:
        decades = log10((x or self._x_for_zero) / self._first_x)
        return _LEFT + (_RIGHT - _LEFT) * decades / log10(self._last_x / self._first_x)

    def y_pixel(self, y: float) -> float:
        lowest = self.y_ticks[0]
        return _BOTTOM - (_BOTTOM - _TOP) * (y - lowest) / (self.y_ticks[-1] - lowest)


def _y_axis(axes: _Axes, y_text: Format, levels: Mapping[str, float]) -> Iterator[str]:
    """Yield the grid lines and the levels, each with its label."""
    for tick in axes.y_ticks:
        y = axes.y_pixel(tick)
        yield _rule(y, "grid") + _text(_LEFT - _LABEL_GAP, y + 4, y_text(tick), "end")
    for index, (name, level) in enumerate(levels.items()):
        y = axes.y_pixel(level)
        x = _LEFT + 4 + _LEVEL_LABEL_SPACING * index
        yield _rule(y, "level") + _text(x, y - 4, name, "start")


def _x_axis(axes: _Axes, xs: Sequence[int], x_text: Callable[[int], str]) -> Iterator[str]:
    """Yield a label for each x that is far enough from the previous label not to overlap it."""
    last_pixel = None
    for x in xs:
        pixel = axes.x_pixel(x)
        if last_pixel is None or pixel - last_pixel > _X_LABEL_SPACING:
            last_pixel = pixel
            yield _text(pixel, _BOTTOM + 20, x_text(x), "middle")


def _ticks(values: Sequence[float]) -> list[float]:
    """Return at least two evenly spaced round numbers that span the values."""
    low = min(values)
    high = max(values)
    span = max(high - low, high / 100, 1e-3)  # above 0 even if all the values are equal
    least_step = span / _Y_INTERVALS
    power = 10.0 ** floor(log10(least_step))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least_step)
    first = floor(low / step)
    last = max(first + 1, ceil(high / step))
    return [step * multiple for multiple in range(first, last + 1)]


def _colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def _rule(y: float, css_class: str) -> str:
    return f'<path class="{css_class}" d="M{_LEFT} {y:.1f}H{_RIGHT}"/>'


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _tooltip(text: str) -> str:
    return f"<title>{escape(text)}</title>"


def _figure(title: str, width: int, height: int, parts: list[str], names: list[str]) -> str:
    """Wrap SVG elements in a figure, with a caption and a legend of `names`."""
    legend = "".join(
        f'<li><i style="background:{_colour(index)}"></i>{escape(name)}</li>'
        for index, name in enumerate(names)
    )
    return (
        f'<figure style="width:{width}px"><figcaption>{escape(title)}</figcaption>'
        f'<svg role="img" aria-label="{escape(title)}" viewBox="0 0 {width} {height}">'
        f"{''.join(parts)}</svg><ul>{legend}</ul></figure>"
    )
