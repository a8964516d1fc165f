"""Plots as inline SVG, so that the page needs no script and no other file."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape
from typing import NamedTuple

from evenhand.model.phrases import span
from evenhand.simulator.simulation.figures import Waits

_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 480, 50, 16, 8, 22
_TIME_STEPS = (1, 5, 15, 30, 120, 300, 600, 1800, 3600, 7200, 14400, 28800, 43200, 86400)
_WAIT_TICKS = {"0": 0, "1m": 60, "10m": 600, "1h": 3600, "6h": 21600, "1d": 86400, "7d": 604800, "1y": 31536000}
_WAIT_LEFT, _WAIT_ROW, _LABEL_LENGTH = 120, 20, 18


class Line(NamedTuple):
    """One series of a plot. `style` is one or more CSS classes."""

    label: str
    style: str
    values: Sequence[float]


def over_time(title: str, lines: Sequence[Line], seconds: float, top: float, label: Callable[[float], str]) -> str:
    """A plot over time. `top` is the largest value of all the plots that are to share a scale."""
    height, step = 150, _round_step(top / 4)
    ticks = math.ceil(top / step - 1e-9)
    floor, width = height - _BOTTOM, _WIDTH - _LEFT - _RIGHT

    def y_of(value: float) -> float:
        return floor - (floor - _TOP) * value / (ticks * step)

    parts = []
    for value in (tick * step for tick in range(ticks + 1)):
        parts.append(f'<path class="grid" d="M{_LEFT} {y_of(value):.1f}h{width}"/>')
        parts.append(_text(_LEFT - 6, y_of(value) + 4, label(value), "end"))
    for time, name in _time_ticks(seconds):
        x = _LEFT + width * time / seconds
        parts.append(f'<path class="grid" d="M{x:.1f} {floor}v4"/>' + _text(x, height - 5, name, "middle"))
    for line in lines:
        xs = (_LEFT + width * (index + 0.5) / len(line.values) for index in range(len(line.values)))
        points = " ".join(f"{x:.1f},{y_of(value):.1f}" for x, value in zip(xs, line.values, strict=True))
        if "area" in line.style:
            first, last = points.partition(",")[0], points.rpartition(" ")[2].partition(",")[0]
            points = f"{first},{floor} {points} {last},{floor}"
        parts.append(f'<polyline class="{line.style}" points="{points}"><title>{escape(line.label)}</title></polyline>')
    return _svg(title, height, parts)


def wait_ranges(title: str, waits: Mapping[str, Waits | None], longest: float) -> str:
    """A row for each role, on a scale that is logarithmic beyond the first seconds."""
    top, floor = _BOTTOM, _BOTTOM + _WAIT_ROW * len(waits)
    end = max(longest, 60)

    def x_of(seconds: float) -> float:
        return _WAIT_LEFT + (_WIDTH - _WAIT_LEFT - _RIGHT) * math.log1p(seconds / 10) / math.log1p(end / 10)

    parts = []
    for name, seconds in _WAIT_TICKS.items():
        if seconds <= end:
            parts.append(f'<path class="grid" d="M{x_of(seconds):.1f} {top - 4}V{floor}"/>')
            parts.append(_text(x_of(seconds), top - 8, name, "middle"))
    for row, (role, each) in enumerate(waits.items()):
        y = top + _WAIT_ROW * (row + 0.5)
        name = role if len(role) <= _LABEL_LENGTH else "…" + role[1 - _LABEL_LENGTH :]
        parts.append(_text(_WAIT_LEFT - 10, y + 4, name, "end"))
        if each is not None:
            median, figures = x_of(each.p50), f"{span(each.p50)}, {span(each.p90)}, {span(each.p99)}"
            parts.append(
                f"<g><title>{escape(role)}: {figures}</title>"
                f'<path class="p99" d="M{median:.1f} {y}H{x_of(each.p99):.1f}"/>'
                f'<path class="p90" d="M{median:.1f} {y}H{x_of(each.p90):.1f}"/>'
                f'<circle class="p50" cx="{median:.1f}" cy="{y}" r="4.5"/></g>'
            )
    return _svg(title, floor + _TOP, parts)


def _time_ticks(seconds: float) -> Iterable[tuple[float, str]]:
    step = next((each for each in _TIME_STEPS if seconds / each <= 7), 0) or 86400 * _round_step(seconds / 86400 / 7)
    unit, length = next(each for each in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)) if step >= each[1])
    return ((tick * step, f"{tick * step / length:g}{unit}") for tick in range(int(seconds / step) + 1))


def _round_step(least: float) -> float:
    """One, two or five times a power of ten."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(each * power for each in (1, 2, 2.5, 5, 10) if each * power >= least and (each != 2.5 or least == 0.25))


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _svg(title: str, height: float, parts: Iterable[str]) -> str:
    return f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
