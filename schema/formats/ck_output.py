"""The JSON objects that Composable Kernel's tile-engine executables print among their other output."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from kerneloracle.schema.dtypes import canonical_dtype
from kerneloracle.schema.ops import MAX_DIMENSION, cost_of
from kerneloracle.schema.records import Problem

# Not at the start of a line only: without -json_output the object begins inside a banner.
_OBJECT_START = re.compile(r'\{\s*"(?:name|problem|perf_result)"')
# C++ streams print these where JSON has no spelling.
_NOT_FINITE = re.compile(r'(?<=":)\s*-?(?:inf|nan)\b')
_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class CkRecord:
    """One printed object. `offset` is where it starts in the text; `fields` is its `problem` part."""

    offset: int
    name: str
    fields: Mapping[str, Any]
    performance: Mapping[str, Any]

    def problem(self, arch: str = "", dtype: str = "", layout: str = "") -> Problem:
        """`dtype` and `layout` stand in for what the object omits. Raises ValueError if a size is missing."""
        dims: dict[str, Any] = {name: self.fields.get(name) for name in ("m", "n", "k")}
        if not all(type(size) is int and 0 < size <= MAX_DIMENSION for size in dims.values()):
            raise ValueError("m, n and k must be whole numbers above 0")
        dtype_a, dtype_b, dtype_out = (
            canonical_dtype(str(self.fields.get(key) or fallback), arch)
            for key, fallback in (("dtype_a", dtype), ("dtype_b", ""), ("dtype_c", ""))
        )
        orders = "".join(_order(self.fields.get(f"layout_{operand}")) for operand in "abc")
        return Problem("gemm", dims, dtype_a, orders if len(orders) == 3 else layout, dtype_b, dtype_out)

    def latency_us(self, problem: Problem) -> float | None:
        figures = (self.performance.get(key) for key in ("latency(ms)", "tflops(TFlops)", "bandwidth(GB/s)"))
        return recovered_latency_us(problem, *figures)


def record_offsets(text: str) -> list[int]:
    """Where each object starts, whole or torn."""
    return [match.start() for match in _OBJECT_START.finditer(text)]


def ck_records(text: str) -> Iterator[CkRecord]:
    """Every whole object in `text`. Banners, stray braces and torn objects are passed over."""
    starts = record_offsets(text)
    for start, end in zip(starts, [*starts[1:], len(text)], strict=False):
        try:
            document, _ = _DECODER.raw_decode(_NOT_FINITE.sub("null", text[start:end]))
        except (ValueError, RecursionError):
            continue
        name, fields, performance = (document.get(key) for key in ("name", "problem", "perf_result"))
        if isinstance(name, str) and isinstance(performance, dict):
            yield CkRecord(start, name, fields if isinstance(fields, dict) else {}, performance)


def recovered_latency_us(
    problem: Problem, latency_ms: object, tflops: object, bandwidth_gb_s: object
) -> float | None:
    """CK rounds all three figures to the same decimals, so the largest holds the most digits: a latency
    under 5 us is printed as 0.00. None if no figure is above zero."""
    flops, bytes_moved = cost_of(problem)
    readings = []
    if figure := _positive(latency_ms):
        readings.append((figure, figure * 1e3))
    if flops and (figure := _positive(tflops)):
        readings.append((figure, flops / figure / 1e6))
    if bytes_moved and (figure := _positive(bandwidth_gb_s)):
        readings.append((figure, bytes_moved / figure / 1e3))
    return max(readings)[1] if readings else None


def _positive(figure: object) -> float | None:
    return float(figure) if isinstance(figure, int | float) and 0 < figure < math.inf else None


def _order(layout: object) -> str:
    text = str(layout).lower()
    return "r" if "row" in text else "c" if "col" in text else ""
