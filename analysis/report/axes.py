"""Placing numbers on a chart. All charts share one frame, in the units of their SVG view box."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

WIDTH, HEIGHT = 560, 300
LEFT, RIGHT, TOP, BOTTOM = 56, 534, 14, 256
_MAX_TICKS = 8


class Tick(NamedTuple):
    position: float
    label: str


@dataclass(frozen=True)
class LogAxis:
    """From 10**first to 10**last, drawn from `start` to `end`."""

    first: int
    last: int
    start: float
    end: float

    @classmethod
    def around(cls, values: Sequence[float], start: float, end: float) -> LogAxis:
        first = math.floor(math.log10(min(values)))
        return cls(first, max(math.ceil(math.log10(max(values))), first + 1), start, end)

    def position(self, value: float) -> float:
        share = (math.log10(value) - self.first) / (self.last - self.first)
        return round(self.start + share * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[Tick]:
        step = math.ceil((self.last - self.first) / _MAX_TICKS)
        values = [10.0**power for power in range(self.first, self.last + 1, step)]
        return [Tick(self.position(value), f"{value:,g}") for value in values]


def count_ticks(highest: int) -> tuple[int, list[Tick]]:
    """The top of a vertical axis of counts, and its round marks."""
    steps = (digit * 10**power for power in range(19) for digit in (1, 2, 5))
    step = next(step for step in steps if step * 5 >= highest)
    top = max(math.ceil(highest / step), 1) * step
    counts = range(0, top + 1, step)
    return top, [Tick(round(BOTTOM - count / top * (BOTTOM - TOP), 1), f"{count:,}") for count in counts]
