"""Plots as inline SVG."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from autosched.cli.report.markup import Markup, tag

Point = tuple[float, float]
_LEFT, _RIGHT, _TOP, _BOTTOM = 72, 22, 12, 42
_MOST_DOTS = 1000
_MOST_TICKS = 7
_AROUND = [
    (radius * math.sin(turn * math.pi / 6), radius * math.cos(turn * math.pi / 6))
    for radius in range(15, 120, 12)
    for turn in (0, 1, -1, 2, -2, 3, -3, 6, 5, -5, 4, -4)
]
"""Where a label may lie from its point, nearest and lowest first."""


class Axis(NamedTuple):
    label: str
    low: float
    high: float
    text: Callable[[float], str]
    is_log: bool

    @classmethod
    def logarithmic(
        cls, label: str, values: Iterable[float], text: Callable[[float], str]
    ) -> "Axis":
        values = list(values)
        low, high = (min(max(x, 1e-30), 1e30) for x in (min(values) / 1.4, max(values) * 1.4))
        return cls(label, low, high, text, True)

    @classmethod
    def counting(cls, label: str, count: int) -> "Axis":
        return cls(label, 0, count + 1, "{:,.0f}".format, False)

    def fraction(self, value: float) -> float:
        scale = math.log if self.is_log else float
        value = min(max(value, self.low), self.high)
        return (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low) or 1)

    def ticks(self) -> list[float]:
        if not self.is_log:
            steps = (digit * 10**power for power in range(20) for digit in (1, 2, 5))
            step = next(each for each in steps if self.high / each < _MOST_TICKS)
            return list(range(0, int(self.high) + 1, step))
        for digits in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
            round_ones = (digit * 10.0**power for power in range(-30, 31) for digit in digits)
            ticks = [each for each in round_ones if self.low <= each <= self.high]
            if len(ticks) <= _MOST_TICKS:
                break
        return ticks[:: len(ticks) // (_MOST_TICKS + 1) + 1]


@dataclass(frozen=True)
class Plot:
    x: Axis
    y: Axis
    width: int = 500
    height: int = 290

    def dots(self, points: Sequence[Point], kind: str) -> Markup:
        """One path, whose round ends are the dots, keeps a page of many trials small."""
        shown = points[:: len(points) // _MOST_DOTS + 1]
        return tag("path", d="".join(f"M{self._text(each)}h0" for each in shown), class_=kind)

    def line(self, points: Sequence[Point], kind: str) -> Markup:
        return tag("polyline", points=" ".join(map(self._text, points)), class_=kind)

    def label(self, point: Point, text: object, anchor: str = "start", rise: int = 6) -> Markup:
        x, y = self._at(point)
        x += {"start": 5, "middle": 0, "end": -5}[anchor]
        return tag("text", text, x=x, y=round(y - rise, 1), text_anchor=anchor)

    def numbered(self, points: Sequence[tuple[Point, int, str]]) -> list[Markup]:
        """A link to its section at each point. Each number is written once, where there is room,
        with a line back to its point."""
        places = [self._at(point) for point, _, _ in points]
        taken, marks = list(places), []
        firsts: dict[int, Point] = {}
        for point, number, _ in points:
            firsts.setdefault(number, self._at(point))
        for number, (x, y) in firsts.items():
            around = ((x + dx, y + dy) for dx, dy in _AROUND)
            at = next((each for each in around if self._is_free(each, taken)), (x, y + 14))
            taken.append(at)
            marks.append(tag("polyline", points=f"{x},{y} {at[0]:.1f},{at[1]:.1f}", class_="lead"))
            place = {"x": round(at[0], 1), "y": round(at[1] + 4, 1), "text_anchor": "middle"}
            marks.append(tag("text", number, class_="number", **place))
        marks.sort(key=lambda each: each.startswith("<text"))
        for (x, y), (_, number, about) in zip(places, points, strict=True):
            dot = tag("circle", tag("title", about), cx=x, cy=y, r=4, class_="winner")
            marks.append(tag("a", dot, href=f"#search-{number}"))
        return marks

    def _is_free(self, at: Point, taken: Sequence[Point]) -> bool:
        x, y = at
        is_inside = _LEFT < x - 8 < self.width - _RIGHT and _TOP < y < self.height - _BOTTOM - 8
        return is_inside and all(abs(x - a) > 16 or abs(y - b) > 12 for a, b in taken)

    def figure(self, caption: str, *marks: Markup) -> Markup:
        x, y, frame = self.x, self.y, []
        for tick in x.ticks():
            frame.append(self.line([(tick, y.low), (tick, y.high)], "grid"))
            frame.append(self.label((tick, y.low), x.text(tick), "middle", -16))
        for tick in y.ticks():
            frame.append(self.line([(x.low, tick), (x.high, tick)], "grid"))
            frame.append(self.label((x.low, tick), y.text(tick), "end", -4))
        centred = {"text_anchor": "middle"}
        frame += [
            self.line([(x.low, y.high), (x.low, y.low), (x.high, y.low)], "axis"),
            tag("text", x.label, x=(self.width + _LEFT) // 2, y=self.height - 6, **centred),
            tag(
                "text",
                y.label,
                transform=f"translate(12 {self.height // 2 - 15}) rotate(-90)",
                **centred,
            ),
        ]
        box = f"0 0 {self.width} {self.height}"
        drawing = tag("svg", *frame, *marks, viewBox=box, role="img", aria_label=caption)
        return tag("figure", drawing, tag("figcaption", caption), style=f"max-width:{self.width}px")

    def _at(self, point: Point) -> Point:
        x = _LEFT + self.x.fraction(point[0]) * (self.width - _LEFT - _RIGHT)
        y = self.height - _BOTTOM - self.y.fraction(point[1]) * (self.height - _TOP - _BOTTOM)
        return round(x, 1), round(y, 1)

    def _text(self, point: Point) -> str:
        return "{},{}".format(*self._at(point))
