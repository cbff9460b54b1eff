"""Draws the report's charts as SVG."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from markupsafe import Markup

Points = Sequence[tuple[float, float]]

_WIDTH, _HEIGHT = 440, 240
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 424, 30, 200
_BINS = 30


class _Scale:
    """Maps values to pixels, over a range that ends at round ticks."""

    def __init__(self, values: Iterable[float], start: int, end: int, whole: bool = False) -> None:
        values = list(values)
        low, high = min(values), max(values)
        rough = (high - low or abs(high) or 1) / 4
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(each * power for each in (1, 2, 5, 10) if each * power >= rough)
        step = max(step, 1) if whole else step
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        self.ticks = [index * step for index in range(first, max(last, first + 1) + 1)]
        self._pixels = start, end

    def __call__(self, value: float) -> float:
        return round(float(np.interp(value, [self.ticks[0], self.ticks[-1]], self._pixels)), 1)


def lines(
    title: str, x_label: str, series: Mapping[str, Points], floor: float | None = None
) -> Markup:
    """Draws a line for each series, leaving out what is not finite. `floor` is on the y axis."""
    finite = {name: [p for p in points if math.isfinite(p[1])] for name, points in series.items()}
    finite = {name: points for name, points in finite.items() if points}
    if not finite:
        return Markup()
    xs, ys = zip(*(point for points in finite.values() for point in points), strict=True)
    x = _Scale([0, *xs], _LEFT, _RIGHT, whole=True)
    y = _Scale(ys if floor is None else [floor, *ys], _BOTTOM, _TOP)
    marks = []
    for index, points in enumerate(finite.values()):
        path = " ".join(f"{x(a)},{y(b)}" for a, b in points)
        marks.append(f'<polyline class="s{index}" points="{path}"/>')
        marks += [
            f'<circle class="s{index}" cx="{x(a)}" cy="{y(b)}" r="3"/>'
            for a, b in (points if len(points) == 1 else ())
        ]
    return _figure(title, x_label, x, y, marks, finite)


def histogram(title: str, x_label: str, series: Mapping[str, np.ndarray]) -> Markup:
    """Draws stacked counts of positive values, by powers of ten. Zeros go in the lowest bin."""
    values = np.concatenate(list(series.values()))
    if not (values > 0).any():
        return Markup()
    least = max(values[values > 0].min(), values.max() * 1e-12)
    logs = [np.log10(np.maximum(each, least)) for each in series.values()]
    x = _Scale(np.concatenate(logs), _LEFT, _RIGHT, whole=True)
    edges = np.linspace(x.ticks[0], x.ticks[-1], _BINS + 1)
    counts = [np.histogram(np.clip(each, edges[0], edges[-1]), edges)[0] for each in logs]
    tops = np.cumsum([np.zeros(_BINS), *counts], 0)
    y = _Scale([0, tops.max()], _BOTTOM, _TOP, whole=True)
    marks = [
        f'<rect class="s{index}" x="{x(edges[at])}" y="{y(tops[index + 1, at])}" '
        f'width="{x(edges[at + 1]) - x(edges[at]) - 1:.1f}" '
        f'height="{y(tops[index, at]) - y(tops[index + 1, at]):.1f}"/>'
        for index, at in np.argwhere(counts)
    ]
    return _figure(title, x_label, x, y, marks, series, x_prefix="1e")


def _figure(
    title: str,
    x_label: str,
    x: _Scale,
    y: _Scale,
    marks: Sequence[str],
    names: Iterable[str],
    x_prefix: str = "",
) -> Markup:
    """Puts axes and a legend around marks, which hold only numbers."""
    axes = [
        f'<path class="grid" d="M{_LEFT} {y(tick)}H{_RIGHT}"/>'
        f'<text x="{_LEFT - 6}" y="{y(tick) + 4}" text-anchor="end">{tick:g}</text>'
        for tick in y.ticks
    ] + [
        f'<text x="{x(tick)}" y="{_BOTTOM + 16}" text-anchor="middle">{x_prefix}{tick:g}</text>'
        for tick in x.ticks
    ]
    keys = [Markup('<span class="key s{}">{}</span>').format(*each) for each in enumerate(names)]
    return Markup(
        "<figure><figcaption><b>{title}</b> {keys}</figcaption>"
        '<svg viewBox="0 {top} {width} {height}" role="img" aria-label="{title}">{marks}'
        '<text x="{middle}" y="{low}" text-anchor="middle">{label}</text></svg></figure>'
    ).format(
        title=title,
        keys=Markup(" ").join(keys),
        top=_TOP - 12,
        width=_WIDTH,
        height=_HEIGHT - _TOP + 12,
        marks=Markup("".join([*axes, *marks])),
        middle=(_LEFT + _RIGHT) // 2,
        low=_HEIGHT - 6,
        label=x_label,
    )
