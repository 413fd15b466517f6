"""Histograms with fixed, unequal bins: fine where the cases crowd, and the same in every report."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from kerneloracle.analysis.report.axes import BOTTOM, LEFT, RIGHT, TOP, Tick, count_ticks

SPEEDUP_EDGES = (1.01, 1.05, 1.1, 1.2, 1.35, 1.5, 2, 3, 5)
EFFICIENCY_EDGES_PCT = (50, 70, 80, 90, 95, 97, 98, 99, 99.9)
COVERAGE_EDGES_PCT = (1, 2, 5, 10, 25, 50, 75, 90, 100)


@dataclass(frozen=True)
class Bar:
    x: float
    y: float
    width: float
    height: float
    count: int
    label: str


@dataclass(frozen=True)
class Histogram:
    bars: list[Bar]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def histogram(values: Sequence[float], edges: Sequence[float], unit: str) -> Histogram:
    """A value on an edge belongs to the bin above it. The first and last bins are open."""
    counts = Counter(bisect.bisect_right(edges, value) for value in values)
    top, y_ticks = count_ticks(max(counts.values()))
    width = round((RIGHT - LEFT) / (len(edges) + 1), 1)
    labels = [
        f"under {edges[0]:g}{unit}",
        *(f"{low:g} to under {high:g}{unit}" for low, high in itertools.pairwise(edges)),
        f"{edges[-1]:g}{unit} or more",
    ]
    bars = []
    for index, count in sorted(counts.items()):
        height = round(max(count / top * (BOTTOM - TOP), 1), 1)
        bars.append(Bar(LEFT + index * width, BOTTOM - height, width, height, count, labels[index]))
    x_ticks = [Tick(LEFT + index * width, f"{edge:g}{unit}") for index, edge in enumerate(edges, 1)]
    return Histogram(bars, x_ticks, y_ticks)
