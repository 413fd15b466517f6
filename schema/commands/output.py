"""Printing: data to stdout in the chosen format, notes to stderr."""

from __future__ import annotations

import csv
import json
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any, TextIO

import click

from kerneloracle.schema.text import escape_cell, printable

Rows = Sequence[Mapping[str, Any]]


def note(message: str) -> None:
    click.echo(printable(message), err=True)


def say(message: str = "") -> None:
    click.echo(printable(message))


def print_json(document: Any) -> None:
    click.echo(json.dumps(plain(document), indent=2))


def print_rows(rows: Rows, output_format: str = "table", columns: Sequence[str] | None = None) -> None:
    """`columns` defaults to the first row's keys."""
    columns = list(columns or (rows[0] if rows else ()))
    if output_format == "json":
        print_json([{name: row.get(name) for name in columns} for row in rows])
    elif output_format == "csv":
        write_csv(sys.stdout, columns, rows)
    else:
        say(_aligned(columns, rows))


def write_csv(stream: TextIO, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(map(escape_cell, columns))
    for row in rows:
        cells = (plain(row.get(name)) for name in columns)
        writer.writerow([escape_cell(cell) if isinstance(cell, str) else cell for cell in cells])


def plain(value: Any) -> Any:
    """`value` in the types of JSON, with None for a number that is not finite."""
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return plain(value.tolist()) if hasattr(value, "tolist") else str(value)


def _aligned(columns: Sequence[str], rows: Rows) -> str:
    """Never wraps or cuts a cell, so that kernel names can be copied and lines can be searched."""
    justified = []
    for name in columns:
        values = [plain(row.get(name)) for row in rows]
        cells = [name, *map(_cell_text, values)]
        width = max(map(len, cells))
        is_numeric = any(type(value) in (int, float) for value in values)
        justified.append([cell.rjust(width) if is_numeric else cell.ljust(width) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*justified, strict=True))


def _cell_text(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.2f}" if abs(value) >= 1 or value == 0 else f"{value:.3g}"
    return printable(" ".join(str(value).splitlines()))
