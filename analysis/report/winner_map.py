"""Which kernel wins where: a grid of bounded size, however many problems there are."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kerneloracle.analysis.report.scopes import Winner

NUM_COLORS = 9
_MAX_COLUMNS, _MAX_ROWS = 16, 20


class Band(NamedTuple):
    """A row or column: one exact size, or a range of them."""

    order: tuple[float, ...]
    label: str


@dataclass(frozen=True)
class Cell:
    """`example` is one of the `num_wins` problems that the cell's most frequent winner takes."""

    example: Winner
    color: int | None
    num_wins: int
    num_problems: int


@dataclass(frozen=True)
class WinnerMap:
    column_title: str
    row_title: str
    columns: list[str]
    rows: list[tuple[str, list[Cell | None]]]


def kernel_colors(wins: Counter[str]) -> dict[str, int]:
    """More colours than these cannot be told apart, so the other winners share grey."""
    return {name: color for color, (name, _) in enumerate(wins.most_common(NUM_COLORS))}


def winner_map(winners: Sequence[Winner], colors: Mapping[str, int]) -> WinnerMap:
    all_dims = [winner.dims for winner in winners]
    across, down = _dimensions(all_dims)
    columns, column_title = _bands([across], all_dims, _MAX_COLUMNS)
    rows, row_title = _bands(down, all_dims, _MAX_ROWS)
    grid: dict[tuple[Band, Band], list[Winner]] = defaultdict(list)
    for winner, row, column in zip(winners, rows, columns, strict=True):
        grid[row, column].append(winner)
    ordered_columns = sorted(set(columns))
    return WinnerMap(
        column_title,
        row_title,
        [column.label for column in ordered_columns],
        [
            (row.label, [_cell(grid[row, column], colors) for column in ordered_columns])
            for row in sorted(set(rows), reverse=True)
        ],
    )


def _dimensions(all_dims: Sequence[Mapping[str, int]]) -> tuple[str, list[str]]:
    """Across: the one that counts tokens, else the one with most values. Down: all the others."""
    values: dict[str, set[int]] = defaultdict(set)
    for dims in all_dims:
        for name, size in dims.items():
            values[name].add(size)
    most_varied = max(values, key=lambda name: len(values[name]), default="")
    across = next((name for name in ("m", "token") if name in values), most_varied)
    down = [name for name in values if name != across and values[name] != {1}]
    return across, sorted(down, key=lambda name: name == "k")


def _bands(names: Sequence[str], all_dims: Sequence[Mapping[str, int]], limit: int) -> tuple[list[Band], str]:
    """Each problem's band, and the axis title. Exact sizes where they fit, else ranges of their product."""
    sizes = [tuple(dims.get(name, 1) for name in names) for dims in all_dims]
    title = " \N{MULTIPLICATION SIGN} ".join(names)
    if len(set(sizes)) <= limit:
        return [
            Band((math.prod(size), *size), "\N{MULTIPLICATION SIGN}".join(map(str, size))) for size in sizes
        ], title
    octaves = [max(math.prod(size), 1).bit_length() - 1 for size in sizes]
    width = next(
        width for width in itertools.count(1) if len({octave // width for octave in octaves}) <= limit
    )
    floors = [octave // width * width for octave in octaves]
    return [Band((floor,), _power_of_two(floor)) for floor in floors], f"{title}, from"


def _power_of_two(exponent: int) -> str:
    """2**12 as 4K."""
    suffixes = ("", "K", "M", "G", "T")
    thousands, rest = divmod(exponent, 10)
    return f"{2**rest}{suffixes[thousands]}" if thousands < len(suffixes) else f"2^{exponent}"


def _cell(winners: Sequence[Winner], colors: Mapping[str, int]) -> Cell | None:
    if not winners:
        return None
    name, num_wins = Counter(winner.row["kernel_name"] for winner in winners).most_common(1)[0]
    example = next(winner for winner in winners if winner.row["kernel_name"] == name)
    return Cell(example, colors.get(name), num_wins, len(winners))
